"""The deployments of `bidwright serve`. `prefect.yaml` declares the same flows for a work pool."""

from functools import partial

from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType

from bidwright.flows import runs
from bidwright.storage.errors import InvalidSettingsError
from bidwright.storage.settings import Settings
from bidwright.tasks.pipeline.graph import SELECTABLE_STAGES, select_stages

_create_deployment = partial(RunnerDeployment.from_flow, entrypoint_type=EntrypointType.MODULE_PATH)

STAGE_DESCRIPTIONS = {
    "curves": "Replay the window's auctions into each ad's cost and GMV at every take rate.",
    "bids": "Plan the next day's take rates. Does not change the live bids.",
    "evaluation": "Replay the day's auctions with the plan from the previous day.",
    "gate": "Check whether the plan may go live. Does not change the live bids.",
    "handover": "Replace the live bids with the plan, if it is for today or later and passes the gate.",
    "results": "Estimate each segment's cost per result.",
    "creatives": "Score the creatives.",
    "context": "Train the contextual click model.",
    "study": "Run the paper's comparisons, on held-out days.",
    "report": "Write the report on what has been computed for the day.",
}


def build_nightly_schedule(settings: Settings) -> CronSchedule:
    """Return `schedule.cron` in `timezone`. Raises InvalidSettingsError if the expression is invalid."""
    try:
        return CronSchedule(cron=settings.schedule.cron, timezone=settings.timezone)
    except ValueError:
        raise InvalidSettingsError(
            f"schedule.cron: {settings.schedule.cron!r} is not a cron expression. Specify minute, hour, day of "
            'month, month and day of week, such as "0 3 * * *" for 03:00 every day.'
        ) from None


def build_deployments(settings: Settings) -> list[RunnerDeployment]:
    """Return the deployments nightly, backfill, ingest and what-if, and one for each selectable stage."""
    return [
        # Late runs are queued, so that they do not all catch up on the same missed days.
        _create_deployment(runs.nightly, "nightly", schedules=[build_nightly_schedule(settings)], concurrency_limit=1),
        _create_deployment(runs.backfill, "backfill"),
        _create_deployment(runs.ingest, "ingest"),
        _create_deployment(runs.replay, "what-if"),
        *map(_create_stage_deployment, SELECTABLE_STAGES),
    ]


def _create_stage_deployment(stage: str) -> RunnerDeployment:
    description = STAGE_DESCRIPTIONS.get(stage, "")
    if upstream := [name for name in select_stages([stage], include_handover=True) if name != stage]:
        description += f" Also runs these upstream stages, unless they are up to date: {', '.join(upstream)}."
    return _create_deployment(runs.run, stage, parameters={"only": [stage]}, description=description, tags=["stage"])
