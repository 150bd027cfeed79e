"""The table of `bidwright status`: the state of each input and stage on each day."""

from datetime import date, timedelta

import pyarrow as pa

from bidwright.storage.errors import DamagedObjectError
from bidwright.storage.ingest.metadata import InputMetadata
from bidwright.storage.ingest.request import UNDATED, get_manifest_name
from bidwright.storage.schemas import INPUT_SCHEMAS
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Store
from bidwright.tasks.core.days import get_today, list_days_between, list_days_ending
from bidwright.tasks.core.outcomes import find_failure, get_blocking_ingest_failures, list_failed_days
from bidwright.tasks.core.stage import StageContext, get_stage_status
from bidwright.tasks.handover.history import HANDOVER, LIVE_BIDS_KEY, PublicationHistory
from bidwright.tasks.handover.stage import HELD_MESSAGE_PREFIX
from bidwright.tasks.pipeline.graph import BACKFILL_STAGES, GRAPH, ON_DEMAND_STAGES, SELECTABLE_STAGES
from bidwright.tasks.pipeline.recovery import describe_input

DEFAULT_DAY_COUNT = 14
STATUS_SCHEMA = pa.schema({"day": pa.date32(), "stage": pa.string(), "state": pa.string(), "detail": pa.string()})

StateAndDetail = tuple[str, str]


def get_status_table(settings: Settings, first_day: date | None = None, last_day: date | None = None) -> pa.Table:
    """Return a row for each day and each input or stage in use; by default, the last two weeks with any work."""
    store = Store(settings.store)
    days_by_name = {name: store.list_days(name) + list_failed_days(store, name) for name in BACKFILL_STAGES}
    for kind in INPUT_SCHEMAS:
        name = get_manifest_name(kind)
        days_by_name[name] = store.list_days(name) + list_failed_days(store, f"ingest {kind}")
    if not any(days_by_name.values()) and not (first_day and last_day):
        return STATUS_SCHEMA.empty_table()
    # Goals may be dated far ahead or back, and undated input can only be shown under today.
    active_days = {day for name, days in days_by_name.items() if name != "goals" for day in days} - {UNDATED}
    today = get_today(settings)  # a day in the future must not hide the present ones
    active_days = {day for day in active_days if day <= today} or active_days or {today}
    last_day = last_day or max(*active_days, first_day or date.min)
    first_day = first_day or max(list_days_ending(last_day, DEFAULT_DAY_COUNT)[0], min(*active_days, last_day))
    history, rows = PublicationHistory.from_store(store), []
    for day in list_days_between(first_day, last_day):
        states = {
            get_manifest_name(kind): _get_input_state(store, kind, day)
            for kind in INPUT_SCHEMAS
            if days_by_name[get_manifest_name(kind)]
        }
        states |= _get_stage_states(StageContext(settings, store, day), history)
        rows += [
            {"day": day, "stage": name, "state": state, "detail": detail} for name, (state, detail) in states.items()
        ]
    return pa.Table.from_pylist(rows, STATUS_SCHEMA)


def _get_input_state(store: Store, kind: str, day: date) -> StateAndDetail:
    step, name = f"ingest {kind}", get_manifest_name(kind)
    if failure := find_failure(store, step, day) or find_failure(store, step, UNDATED):
        return "failed", failure.message
    for stored_day in (day, UNDATED):
        try:
            if manifest := store.find_manifest(name, stored_day):
                return "done", f"{InputMetadata.from_manifest(manifest).row_count:,} rows"
        except DamagedObjectError:
            return "damaged", str(describe_input(store, name, stored_day))
    return ("none", "") if INPUT_SCHEMAS[kind].fits_in_memory else ("missing", "")


def _get_stage_states(context: StageContext, history: PublicationHistory) -> dict[str, StateAndDetail]:
    store, day = context.store, context.day
    failed_kinds = dict(get_blocking_ingest_failures(store, day))
    states: dict[str, StateAndDetail] = {}
    for name in SELECTABLE_STAGES:
        node, failure = GRAPH[name], find_failure(store, name, day)
        blockers = [other for other in node.required_stages if states[other][0] in ("failed", "blocked")]
        blockers += [f"ingest {kind}" for kind in node.input_kinds if kind in failed_kinds]
        if not node.stage:
            state, detail = _get_handover_state(context, history)
            is_due = day + timedelta(1) >= get_today(context.settings)
        elif name in ON_DEMAND_STAGES and not (failure or day in store.list_days(name)):
            state, detail, is_due = "none", "It runs on demand.", False
        else:
            (state, detail), is_due = get_stage_status(context, node.stage), True
            if blockers and state == "failed" and not failure:
                state, detail = "missing", ""  # it never ran, and its fingerprint raised the blocker's error
        if blockers and is_due and state in ("missing", "stale", "none"):
            state, detail = "blocked", f"It needs {blockers[0]}, which failed."
        states[name] = state, detail
    return states


def _get_handover_state(context: StageContext, history: PublicationHistory) -> StateAndDetail:
    store, day = context.store, context.day
    plan, failure = store.find_intact_head("bids", day), find_failure(store, HANDOVER, day)
    live_plan = history.live_plan if history.live_plan and history.live_plan.day == day else None
    if history.damage and (live_plan or (plan and not history.plans)):
        return "damaged", str(history.damage)
    if live_plan and not history.is_live_file_current():
        return "failed", f"{LIVE_BIDS_KEY} is not the plan handed over. `bidwright run` writes it again."
    if live_plan and (day in history.rolled_back_days or (plan and history.is_live(plan))):
        return "live", f"Valid on {live_plan.valid_on}."
    if day in history.rolled_back_days:
        return "rolled back", ""
    if failure:
        return "held" if failure.message.startswith(HELD_MESSAGE_PREFIX) else "failed", failure.message
    if live_plan:
        return "stale", "The live plan is an earlier one from this day."
    return ("done", "") if any(published.day == day for published in history.plans) else ("none", "")
