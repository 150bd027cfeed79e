"""The `handover` manifest, which records the live plan and its predecessors, and its recovery from damage."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, timedelta

import pyarrow as pa
from pyarrow import csv

from bidwright.storage.errors import DamagedObjectError, ObjectNotFoundError
from bidwright.storage.store.manifests import Manifest, ObjectRef, Store, compute_digest, parse_key
from bidwright.tasks.handover import HandoverMetadata, PlanRef

HANDOVER = "handover"
LIVE_BIDS_KEY = "current/bids.csv"
FILE_COLUMNS = ("ad_id", "campaign_id", "take_rate", "max_bid_ratio", "valid_on")
MAX_RETAINED_PLANS = 30
HISTORY_DAY = date.min  # the history spans all days, so it is stored under one fixed day


class PublishedPlan(PlanRef):
    """A plan that is or was live, with its CSV file."""

    file: ObjectRef

    @property
    def valid_on(self) -> date:
        """The day on which the bids apply."""
        return self.day + timedelta(1)


@dataclass
class PublicationHistory:
    """The published plans, ending with the live one. Only a release can publish one of `rolled_back_days`.

    `damage` is set if the latest manifest is damaged, and this history was reconstructed in its place.
    """

    store: Store
    plans: list[PublishedPlan] = field(default_factory=list)
    rolled_back_days: list[date] = field(default_factory=list)
    last_action: str = ""
    damage: DamagedObjectError | None = None

    @staticmethod
    def from_store(store: Store) -> "PublicationHistory":
        """Read the latest history, on a new snapshot of `store`."""
        store = store.refresh_snapshot()
        try:
            return _parse_history(store, store.get_head(HANDOVER, HISTORY_DAY))
        except DamagedObjectError as error:
            history = PublicationHistory(store)
            with suppress(DamagedObjectError):
                history = _parse_history(store, store.find_last_intact_version(HANDOVER, HISTORY_DAY))
            history.damage, history.last_action = error, ""
            _reconcile_with_live_file(history)
            return history

    @property
    def live_plan(self) -> PublishedPlan | None:
        """The plan that the ad server should use, or None before the first publication."""
        return self.plans[-1] if self.plans else None

    def is_live(self, plan: Manifest) -> bool:
        """Return whether the `bids` manifest `plan` is the live plan."""
        live_plan = self.live_plan
        return bool(live_plan and (live_plan.day, live_plan.fingerprint) == (plan.day, plan.fingerprint))

    def is_live_file_current(self) -> bool:
        """Return whether LIVE_BIDS_KEY has the digest of the live plan's file. True if no plan is live."""
        return not self.live_plan or compute_digest(_read_live_file(self.store)) == self.live_plan.file.digest

    def drop_future_plans(self, today: date) -> bool:
        """Remove the plans made from days after `today`, without committing. Return whether there were any."""
        plan_count, self.plans = len(self.plans), [plan for plan in self.plans if plan.day <= today]
        return len(self.plans) < plan_count

    def try_commit(self, action: str) -> bool:
        """Commit this history as the result of `action`. Return False if another process committed first."""
        plans = self.plans[-MAX_RETAINED_PLANS:]
        plan_refs = [PlanRef(day=plan.day, fingerprint=plan.fingerprint) for plan in plans]
        metadata = HandoverMetadata(last_action=action, plans=plan_refs, rolled_back_days=self.rolled_back_days)
        tables = {"files": [plan.file for plan in plans]}
        return self.store.commit_manifest(HANDOVER, HISTORY_DAY, "", tables, metadata) is not None


def encode_plan_file(bids: pa.Table) -> pa.Buffer:
    """Return the CSV file of `bids`, a table of FILE_COLUMNS."""
    sink = pa.BufferOutputStream()
    csv.write_csv(bids, sink, csv.WriteOptions(quoting_header="none"))
    return sink.getvalue()


def find_plan_file(store: Store, plan: PublishedPlan) -> pa.Buffer | None:
    """Return the verified bytes of a published plan's file, or None if they are lost.

    A damaged object is restored from the live file or from the day's `bids` table, if either gives its digest.
    """
    with suppress(DamagedObjectError):
        return store.get_object(plan.file)
    for data in (_read_live_file(store), _encode_stored_plan(store, plan.day)):
        if compute_digest(data) == plan.file.digest:
            store.bucket.put_object(plan.file.key, data, is_durable=True)
            return data
    return None


def _parse_history(store: Store, manifest: Manifest | None) -> PublicationHistory:
    if not manifest:
        return PublicationHistory(store)
    metadata = HandoverMetadata.from_manifest(manifest)
    plans = [
        PublishedPlan(day=plan.day, fingerprint=plan.fingerprint, file=file)
        for plan, file in zip(metadata.plans, manifest.objects, strict=True)
    ]
    return PublicationHistory(store, plans, metadata.rolled_back_days, metadata.last_action)


def _reconcile_with_live_file(history: PublicationHistory) -> None:
    """Apply to an earlier version of the history the lost action that the live file shows."""
    store, live_data = history.store, _read_live_file(history.store)
    digest = compute_digest(live_data)
    if any(plan.file.digest == digest for plan in history.plans):
        while history.plans[-1].file.digest != digest:  # a rollback
            history.rolled_back_days.append(history.plans.pop().day)
        return
    # A publication. The live file is trusted only if the object that it was copied from has the same bytes.
    for item in store.bucket.list_objects(f"data/{HANDOVER}") if len(live_data) else ():
        file = ObjectRef(key=item.key, size=item.size, row_count=0, digest=digest)
        if item.size == len(live_data) and store.is_intact(file):
            _, day = parse_key(item.key)
            plan = store.find_intact_head("bids", day)
            fingerprint = plan.fingerprint if plan and _encode_stored_plan(store, day).equals(live_data) else ""
            history.plans.append(PublishedPlan(day=day, fingerprint=fingerprint, file=file))
            history.rolled_back_days = [other_day for other_day in history.rolled_back_days if other_day != day]
            return
    history.plans = []  # the live plan is unknown, so only a new publication may change the live file


def _read_live_file(store: Store) -> pa.Buffer:
    """Return the live file, which is empty if it is missing."""
    try:
        return store.bucket.get_object(LIVE_BIDS_KEY)
    except ObjectNotFoundError:
        return pa.py_buffer(b"")


def _encode_stored_plan(store: Store, day: date) -> pa.Buffer:
    """Return the CSV file of the stored plan of `day`, which is empty if the plan is missing or damaged."""
    with suppress(DamagedObjectError):
        if plan := store.find_manifest("bids", day):
            return encode_plan_file(store.read_table(plan, "bids", FILE_COLUMNS))
    return pa.py_buffer(b"")
