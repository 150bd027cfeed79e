"""`bidwright repair`: verification of the whole store, and recovery from the damage that it finds."""

from dataclasses import dataclass, field
from datetime import date

from bidwright.storage.errors import DamagedObjectError
from bidwright.storage.ingest.creatives.images import IMAGE_STORE_NAME
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.settings import Settings
from bidwright.storage.store.leases import acquire_lease
from bidwright.storage.store.manifests import Store
from bidwright.tasks.core.days import get_today
from bidwright.tasks.creatives.recovery import list_lost_images
from bidwright.tasks.curves.increments import DAY_CURVES
from bidwright.tasks.handover.history import LIVE_BIDS_KEY, PublicationHistory
from bidwright.tasks.handover.stage import sync_live_file
from bidwright.tasks.pipeline.graph import GRAPH, Step
from bidwright.tasks.pipeline.recovery import Recovery, RequiredInput, recover_from_damage


@dataclass
class RepairResult(Recovery):
    """What `repair_store` verified and found. `str()` gives the report that the command prints."""

    object_count: int = 0
    damaged_keys: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"Verified {self.object_count:,} objects. Damaged or missing: {len(self.damaged_keys) or 'none'}."]
        lines += [f"  {key}" for key in self.damaged_keys]
        if self.steps:
            lines.append("A run that reads a damaged result computes it again. To compute them now:")
            lines += dict.fromkeys(f"  {_format_command(step)}" for step in self.steps)
        return "\n".join([*lines, *self.notes, *map(str, self.required_inputs)])


def repair_store(settings: Settings) -> RepairResult:
    """Verify every current manifest and object, and the live file. It is safe while other work runs.

    Damaged derived results are invalidated, so that a run computes them again. Damaged inputs are left
    unchanged, and are returned in `required_inputs`.
    """
    store, result = Store(settings.store), RepairResult()
    if store.bucket.is_absent:
        return result
    with acquire_lease(store.bucket):
        for name in store.list_names():
            for day in store.list_days(name):
                _repair_manifest(store, name, day, result)
        store = store.refresh_snapshot()
        if not any(f"/{IMAGE_STORE_NAME}/" in key for key in result.damaged_keys):  # lost in an earlier recovery
            result.required_inputs += (RequiredInput("creatives", *lost) for lost in list_lost_images(store).items())
        if not PublicationHistory.from_store(store).is_live_file_current():
            result.damaged_keys.append(LIVE_BIDS_KEY)
            try:
                result.notes.append(sync_live_file(store, get_today(settings)))
            except DamagedObjectError as error:
                result.notes.append(str(error))
        result.steps = sorted(
            Step(day, name)
            for name, node in GRAPH.items()
            for day in store.list_days(name)
            if node.stage and not store.find_intact_head(name, day)
        )
    return result


def _repair_manifest(store: Store, name: str, day: date, result: RepairResult) -> None:
    try:
        objects = head.objects if (head := store.get_head(name, day)) else []
        verdicts = map_in_threads(store.is_intact, objects)
        damaged_keys = [ref.key for ref, is_intact in zip(objects, verdicts, strict=True) if not is_intact]
        result.object_count += len(objects)
    except DamagedObjectError as error:
        damaged_keys = [error.key]
    if damaged_keys:
        recovery = recover_from_damage(store, damaged_keys[0])
        result.damaged_keys += damaged_keys
        result.required_inputs += recovery.required_inputs
        result.notes += recovery.notes


def _format_command(step: Step) -> str:
    if step.stage == "study":
        return f"bidwright study --day {step.day}"
    return f"bidwright run --day {step.day} --only {'curves' if step.stage == DAY_CURVES else step.stage}"
