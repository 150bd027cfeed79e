"""The Prefect automation that marks a run Crashed when its heartbeats stop: a killed run cannot report it."""

from collections.abc import Sequence
from datetime import timedelta

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification

# Persisted: an existing automation is found by this name in the Prefect database.
AUTOMATION_NAME = "Bidwright: mark silent runs as crashed"
HEARTBEAT_INTERVAL_SECONDS = 30
HEARTBEAT_TIMEOUT = timedelta(seconds=3 * HEARTBEAT_INTERVAL_SECONDS)
LIVENESS_EVENTS = ("Pending", "Submitting", "Running", "Cancelling", "heartbeat")


def register_heartbeat_automation(deployment_ids: Sequence[str]) -> None:
    """Create the automation, or extend it to `deployment_ids`.

    It keeps the deployments that it already monitors, because another Bidwright may share the server.
    """
    resource_ids = {f"prefect.deployment.{deployment_id}" for deployment_id in deployment_ids}
    with get_client(sync_client=True) as client:
        existing = next(iter(client.read_automations_by_name(AUTOMATION_NAME)), None)
        if existing and isinstance(existing.trigger, EventTrigger):
            related_resources = existing.trigger.match_related
            if isinstance(related_resources, ResourceSpecification):
                monitored_ids = set(related_resources.get("prefect.resource.id") or ())
                if resource_ids <= monitored_ids:
                    return
                resource_ids |= monitored_ids
        automation = AutomationCore(
            name=AUTOMATION_NAME,
            description="Marks a run Crashed when its heartbeats stop, as they do if its process is killed.",
            trigger=EventTrigger(
                posture=Posture.Proactive,
                match=ResourceSpecification({"prefect.resource.id": "prefect.flow-run.*"}),
                match_related=ResourceSpecification({"prefect.resource.id": sorted(resource_ids)}),
                for_each={"prefect.resource.id"},
                after={f"prefect.flow-run.{event}" for event in LIVENESS_EVENTS},
                expect={"prefect.flow-run.*"},
                within=HEARTBEAT_TIMEOUT,
            ),
            actions=[ChangeFlowRunState(state=StateType.CRASHED, message="The run's heartbeats stopped.")],
        )
        if existing:
            client.update_automation(existing.id, automation)
        else:
            client.create_automation(automation)
