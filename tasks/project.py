"""The Python API: everything that the command line does, without Prefect.

Methods import what they use, so that reading a table does not load the numerical libraries.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from datetime import date
from typing import TYPE_CHECKING

import pyarrow as pa

from bidwright.storage.errors import InvalidInputError, NonStringIdError
from bidwright.storage.settings import Settings, load_settings
from bidwright.storage.store.garbage_collection import PruneResult, prune_store
from bidwright.storage.store.leases import acquire_lease
from bidwright.storage.store.manifests import Store
from bidwright.tasks.core.days import Day, list_days_between, parse_day, parse_optional_day, validate_run_days
from bidwright.tasks.core.outcomes import Outcome, Run
from bidwright.tasks.handover.stage import release_plan, restore_previous_plan
from bidwright.tasks.pipeline import tables

if TYPE_CHECKING:
    from distributed import Client

    from bidwright.tasks.bids.what_if import WhatIf
    from bidwright.tasks.curves.lookup import ResponseCurves
    from bidwright.tasks.repair import RepairResult

Location = str | os.PathLike[str]


class Project:
    """A settings file and its store. An error that the caller can fix raises `BidwrightError`."""

    def __init__(self, config: Location | Settings | None = None) -> None:
        self.settings = config if isinstance(config, Settings) else load_settings(config)

    @property
    def store(self) -> Store:
        return Store(self.settings.store)

    def ingest(
        self, kind: str, *files: Location, day: Day | None = None, replace: bool = False, force: bool = False
    ) -> list[Outcome]:
        """Validate and store files: all of them, or none. Each may be a path, directory, URL or pattern.

        Args:
            day: The day of rows that have no date.
            replace: Replace the days that the files contain, instead of adding to them.
            force: Allow `replace` to drop most of a stored day. Without `replace`, allow that to changed files
                under `[sources]`, which are then ingested as in a run.
        """
        from bidwright.tasks.ingest.files import ingest_files, to_outcome
        from bidwright.tasks.ingest.sources import force_source_files

        ingested = force_source_files(self.settings, kind, files) if force and not replace else []
        ingested = ingested or ingest_files(self.settings, kind, files, parse_optional_day(day), replace, force)
        return list(map(to_outcome, ingested))

    def run(self, day: Day, only: Iterable[str] = (), *, client: "Client | None" = None) -> Run:
        """Run the stages in `only`, or a whole night's, for `day`: on threads or on the Dask cluster of `client`."""
        return self._run_days([parse_day(day)], only, client, include_handover=True)

    def backfill(self, first: Day, last: Day, only: Iterable[str] = (), *, client: "Client | None" = None) -> Run:
        """Run each day from `first` to `last`, both included. It never changes the live bids."""
        return self._run_days(
            list_days_between(parse_day(first), parse_day(last)), only, client, include_handover=False
        )

    def table(self, name: str, day: Day | None = None) -> pa.Table:
        """Return a published table for `day`, or for the latest day that has it."""
        return tables.find_published_table(self.store, name, parse_optional_day(day)).read_all()

    def replay(self, day: Day, bids: Location | Mapping[str, float | None] | None = None) -> "WhatIf":
        """Replay one day with other bids. `bids` is a file of `ad_id,take_rate`, or a mapping of the same."""
        from bidwright.tasks.bids.what_if import read_take_rates, run_what_if
        from bidwright.tasks.core.stage import StageContext
        from bidwright.tasks.ingest.files import require_files

        if not isinstance(bids, Mapping):
            bids = read_take_rates(require_files([bids])) if bids else {}
        for ad_id, rate in bids.items():
            if not isinstance(ad_id, str):
                raise NonStringIdError
            if rate is not None and (isinstance(rate, str) or not 0 <= rate < float("inf")):
                raise InvalidInputError(f"The take rate of ad {ad_id!r} is {rate!r}. Give a number from 0, or None.")
        return run_what_if(StageContext(self.settings, self.store, parse_day(day)), bids)

    def curves(self, day: Day | None = None) -> "ResponseCurves":
        """Return forward and inverse look-ups on the curves of the run for `day`."""
        from bidwright.tasks.curves.lookup import ResponseCurves

        return ResponseCurves(self.store, parse_optional_day(day))

    def budget_curve(self, campaign_id: str, day: Day | None = None) -> pa.Table:
        """Return a campaign's cost, GMV and marginal ROI against its budget."""
        from bidwright.tasks.bids.budget_curve import compute_budget_curve
        from bidwright.tasks.core.stage import StageContext, get_published_manifest

        if not isinstance(campaign_id, str):
            raise NonStringIdError
        store = self.store
        day = get_published_manifest(store, "curves", parse_optional_day(day)).day
        return compute_budget_curve(StageContext(self.settings, store, day), campaign_id)

    def study(self, day: Day, *, client: "Client | None" = None) -> pa.Table:
        """Compare bidding strategies on days up to `day` that the plans did not see."""
        self.run(day, ["study"], client=client)
        return self.table("study", day)

    def score_creatives(self, *images: Location, category: str | None = None) -> pa.Table:
        """Return each image's `predicted_cr` from the latest model, in the order given."""
        from bidwright.tasks.creatives.scoring import score_creatives
        from bidwright.tasks.ingest.files import require_files

        return score_creatives(self.settings, [file for image in images for file in require_files([image])], category)

    def score_context(self, file: Location, day: Day | None = None) -> pa.Table:
        """Return each row's `pctr` from the latest model, in file order. `day` is for rows with no date."""
        return pa.concat_tables(self.stream_context_scores(file, day))

    def stream_context_scores(self, file: Location, day: Day | None = None) -> Iterator[pa.Table]:
        """Like `score_context`, but in batches, for a file larger than memory."""
        from bidwright.tasks.context.scoring import score_context
        from bidwright.tasks.ingest.files import require_files

        return score_context(self.settings, require_files([file]), parse_optional_day(day))

    def status(self, first: Day | None = None, last: Day | None = None) -> pa.Table:
        """Return the state of each input and stage on each day; by default, for the last two weeks."""
        from bidwright.tasks.pipeline.status import get_status_table

        return get_status_table(self.settings, parse_optional_day(first), parse_optional_day(last))

    def release(self, day: Day) -> str:
        """Hand over the plan made from `day`, even if it is held or was rolled back."""
        bucket = self.store.bucket
        with nullcontext() if bucket.is_absent else acquire_lease(bucket):
            return release_plan(self.settings, parse_day(day))

    def rollback(self) -> str:
        """Restore the plan that was live before the present one."""
        return restore_previous_plan(self.settings)

    def prune(self) -> PruneResult:
        """Delete the objects that nothing refers to. It is safe while other work runs."""
        from bidwright.tasks.creatives.garbage_collection import collect_image_garbage

        collect_image_garbage(self.store)
        return prune_store(self.store)

    def repair(self) -> "RepairResult":
        """Verify the store, restore damaged days from `[sources]`, and name the inputs that are needed again."""
        from bidwright.tasks.ingest.sources import heal_sources
        from bidwright.tasks.repair import repair_store

        outcomes = heal_sources(self.settings)
        result = repair_store(self.settings)
        result.notes += (f"From [sources]: {outcome}" for outcome in outcomes if outcome.state != "unchanged")
        return result

    def _run_days(
        self, days: Sequence[date], only: Iterable[str], client: "Client | None", *, include_handover: bool
    ) -> Run:
        from bidwright.tasks.pipeline.graph import select_stages
        from bidwright.tasks.pipeline.local import run_locally

        stages = select_stages(only.split(",") if isinstance(only, str) else only, include_handover=include_handover)
        return run_locally(self.settings, validate_run_days(self.settings, days), stages, client).raise_on_failure()
