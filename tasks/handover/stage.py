"""Publication of a plan to the ad server: the only step that reads the clock or changes the live bids.

The `handover` manifest records the live plan and its predecessors. `current/bids.csv` is a copy of the live
plan's file. Each change is an optimistic commit, which is retried if another process commits first.
"""

from datetime import date, timedelta

import numpy as np
import pyarrow as pa
from pyarrow import csv

from bidwright.storage.errors import BidwrightError, DamagedObjectError, MissingDataError
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Manifest, Store
from bidwright.tasks.core.days import get_today
from bidwright.tasks.core.outcomes import Outcome, record_failure
from bidwright.tasks.handover.history import FILE_COLUMNS, PublishedPlan, encode_plan_file, find_plan_file
from bidwright.tasks.handover.history import HANDOVER as HANDOVER
from bidwright.tasks.handover.history import LIVE_BIDS_KEY as LIVE_BIDS_KEY
from bidwright.tasks.handover.history import MAX_RETAINED_PLANS as MAX_RETAINED_PLANS
from bidwright.tasks.handover.history import PublicationHistory as PublicationHistory

# Persisted: `status` recognizes a held plan by this prefix in its stored failure.
HELD_MESSAGE_PREFIX = "The plan is held, and the live bids stay."


class PlanHeldError(BidwrightError):
    """The gate blocked the publication of a plan."""


def publish_plan(settings: Settings, plan: Manifest, hold_reasons: list[str]) -> Outcome:
    """Make `plan` live, unless it is outdated or rolled back. Raises PlanHeldError if it has `hold_reasons`."""
    store, day, today = Store(settings.store), plan.day, get_today(settings)
    release_hint = f"`bidwright release --day {day}` publishes it."
    _reject_future_day(day, today)
    while True:
        history = PublicationHistory.from_store(store)
        had_future_plans = history.drop_future_plans(today)
        if blocking_reason := _get_blocking_reason(history, day, today):
            sync_live_file(store, today)
            return Outcome(HANDOVER, day, "skipped", blocking_reason)
        if not _is_published(history, plan):
            if day in history.rolled_back_days:
                sync_live_file(store, today)
                return Outcome(HANDOVER, day, "skipped", f"This day's plan was rolled back. {release_hint}")
            if hold_reasons:
                sync_live_file(store, today)
                raise PlanHeldError(" ".join([HELD_MESSAGE_PREFIX, *hold_reasons, release_hint]))
            _append_plan(history, plan)
        elif not had_future_plans:
            return Outcome(HANDOVER, day, "unchanged", _finish_publication(store, day, today))
        if history.try_commit("handover"):
            return Outcome(HANDOVER, day, "done", _finish_publication(store, day, today))


def release_plan(settings: Settings, day: date) -> str:
    """Make the stored plan of `day` live, overriding the gate and any rollback. Return a confirmation."""
    store, today = Store(settings.store), get_today(settings)
    if not (plan := store.find_manifest("bids", day)):
        raise MissingDataError(f"There is no plan from {day}. Create one with `bidwright run --day {day}`.")
    _reject_future_day(day, today)
    while True:
        history = PublicationHistory.from_store(store)
        history.drop_future_plans(today)
        if blocking_reason := _get_blocking_reason(history, day, today):
            raise BidwrightError(blocking_reason)
        history.rolled_back_days = [other_day for other_day in history.rolled_back_days if other_day != day]
        if not _is_published(history, plan):
            _append_plan(history, plan)
        if history.try_commit("release"):
            return _finish_publication(store, day, today)


def restore_previous_plan(settings: Settings) -> str:
    """Roll back to the previously live plan. Return a confirmation."""
    store, today = Store(settings.store), get_today(settings)
    while True:
        history = PublicationHistory.from_store(store)
        if history.last_action == "rollback" and not history.is_live_file_current():
            return sync_live_file(store, today)  # complete an interrupted rollback instead of starting another
        if history.plans and (undone_day := history.plans.pop().day) <= today:
            history.rolled_back_days.append(undone_day)
        history.drop_future_plans(today)
        if not history.live_plan:
            raise history.damage or MissingDataError("No earlier plan was published, so there is none to restore.")
        _read_plan_file(store, history.live_plan)  # verified before the history changes
        if history.try_commit("rollback"):
            return sync_live_file(store, today)


def repair_publications(store: Store) -> list[str]:
    """Restore the history and its plans' files, and drop each earlier plan whose file is lost.

    Returns:
        A message for each loss.
    """
    while True:
        history = PublicationHistory.from_store(store)
        lost_plans = [plan for plan in history.plans if find_plan_file(store, plan) is None]
        messages = [
            f"The file of the plan for {plan.valid_on} is lost, so no rollback can restore it." for plan in lost_plans
        ]
        if history.damage and not history.plans:
            messages.append("The history of hand-overs is lost. The next hand-over starts a new one.")
        retained_plans = [plan for plan in history.plans[:-1] if plan not in lost_plans] + history.plans[-1:]
        is_changed, history.plans = history.damage or retained_plans != history.plans, retained_plans
        if not is_changed or history.try_commit(history.last_action):
            return messages


def sync_live_file(store: Store, today: date) -> str:
    """Copy the live plan to LIVE_BIDS_KEY until they match, so that the last of concurrent commits wins.

    Only verified bytes are copied, and never those of a plan made from a day after `today`. Returns a
    confirmation, which is empty if no plan is live.
    """
    while plan := (history := PublicationHistory.from_store(store)).live_plan:
        if plan.day > today:
            return f"The live plan is for {plan.valid_on}, in the future. The next hand-over replaces it."
        if not history.is_live_file_current():
            store.bucket.put_object(LIVE_BIDS_KEY, _read_plan_file(store, plan), is_durable=True)
        elif not history.damage or history.try_commit("repair"):
            return f"{store.bucket.get_address(LIVE_BIDS_KEY)} holds the plan for {plan.valid_on}."
    return ""


def _reject_future_day(day: date, today: date) -> None:
    if day > today:
        raise BidwrightError(
            f"The plan is made from {day}, which is after today, {today}, so it cannot be published. "
            "Check the dates in the log, and this machine's clock."
        )


def _get_blocking_reason(history: PublicationHistory, day: date, today: date) -> str | None:
    if (valid_on := day + timedelta(1)) < today:
        return f"The plan is for {valid_on}, which is past; only a plan for today or later can be published."
    if history.live_plan and history.live_plan.day > day:
        return f"A later plan, for {history.live_plan.valid_on}, is live. `bidwright rollback` undoes it."
    return None


def _is_published(history: PublicationHistory, plan: Manifest) -> bool:
    """Return whether `plan` is the live plan, and its file is intact or was restored."""
    return history.is_live(plan) and find_plan_file(history.store, history.plans[-1]) is not None


def _read_plan_file(store: Store, plan: PublishedPlan) -> pa.Buffer:
    if (data := find_plan_file(store, plan)) is None:
        raise DamagedObjectError(
            f"{store.bucket.get_address(plan.file.key)}, the file of the plan for {plan.valid_on}, is damaged or "
            f"missing. {LIVE_BIDS_KEY} is unchanged. Run `bidwright repair`.",
            plan.file.key,
        )
    return data


def _append_plan(history: PublicationHistory, plan: Manifest) -> None:
    """Write the plan's CSV file, and append it to `history` without committing."""
    store, live_plan = history.store, history.live_plan
    bids = store.read_table(plan, "bids", FILE_COLUMNS)
    file = store.put_object(HANDOVER, plan.day, encode_plan_file(bids), len(bids), suffix="csv")
    # The live file is about to be replaced, so this is the last chance to restore a damaged object from it.
    live_data = find_plan_file(store, live_plan) if live_plan else None
    if live_plan and live_plan.day == plan.day and (live_data is None or _has_same_bids(live_data, bids)):
        history.plans.pop()  # otherwise a rollback would restore the same bids
    history.plans.append(PublishedPlan(day=plan.day, fingerprint=plan.fingerprint, file=file))


def _has_same_bids(csv_data: pa.Buffer, bids: pa.Table) -> bool:
    """Return whether `csv_data` equals `bids` up to rounding, as after a rerun on a later version."""
    options = csv.ParseOptions(newlines_in_values=True), csv.ConvertOptions(column_types=bids.schema)
    file_bids = csv.read_csv(csv_data, None, *options)
    return file_bids.drop_columns("take_rate").equals(bids.drop_columns("take_rate")) and np.allclose(
        file_bids["take_rate"].to_numpy(), bids["take_rate"].to_numpy(), rtol=1e-6, atol=0, equal_nan=True
    )


def _finish_publication(store: Store, day: date, today: date) -> str:
    """Update the live file, clear any recorded hand-over failure of `day`, and return a confirmation."""
    message = sync_live_file(store, today)
    record_failure(store.refresh_snapshot(), HANDOVER, day, "", None)
    return message
