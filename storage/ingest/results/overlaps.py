"""Selects the effective rows of stored exports: two that overlap in time may report the same spend."""

from collections.abc import Callable, Sequence
from datetime import date
from functools import cache
from itertools import combinations

import numpy as np
import pyarrow as pa

from bidwright.storage.ingest.results.metadata import Export
from bidwright.storage.ingest.results.totals import Mask
from bidwright.storage.schemas.results import AD_HIERARCHY, BREAKDOWNS
from bidwright.storage.store.manifests import Store

MAX_OVERLAP_NOTES = 5


class _ExportView:
    """An export's table, and a mask of the rows that have ended by `day` and are not superseded."""

    def __init__(self, export: Export, table: pa.Table, day: date) -> None:
        self.export, self.table = export, table
        self.starts = table["start"].fill_null(date.min).to_numpy()
        self.ends = table["end"].fill_null(date.max).to_numpy()
        self.is_effective: Mask = (self.ends <= np.datetime64(day)) | (not export.is_dated)
        self.get_values = cache(lambda name: set(table[name].unique().to_pylist()) - {None})

    def get_period(self) -> tuple[np.datetime64, np.datetime64]:
        return self.starts[self.is_effective].min(), self.ends[self.is_effective].max()

    def find_overlapping_rows(self, other: "_ExportView") -> Mask:
        """Return a mask of the effective rows that share a day with the period of `other`. It may be empty."""
        if not (self.export.has_overlap(other.export) and other.is_effective.any()):
            return np.zeros(0, bool)
        start, end = other.get_period()
        return self.is_effective & (self.starts <= end) & (self.ends >= start)

    def has_enclosing_row(self, other: "_ExportView") -> bool:
        """Return whether one row's period strictly contains that of `other`, which then cannot supersede it."""
        start, end = other.get_period()
        is_enclosing = (self.starts <= start) & (self.ends >= end) & (self.ends - self.starts > end - start)
        return self.export.is_dated and bool((self.is_effective & is_enclosing).any())

    def sum_column(self, name: str, is_selected: Mask) -> float:
        return float(self.table[name].to_numpy()[is_selected].sum())


def _are_disjoint(first: set[str], second: set[str]) -> bool:
    """Disjoint sets count only if both are ids or both are names: one campaign has an id and a name."""
    are_comparable = all(map(str.isdigit, first)) == all(map(str.isdigit, second))
    return bool(first and second) and are_comparable and first.isdisjoint(second)


def _is_same_spend(first: _ExportView, second: _ExportView) -> bool:
    """True unless there is evidence of a difference, because double counting is the worse error."""
    codes = [{code for code in view.get_values("currency") if len(code) == 3} for view in (first, second)]
    networks = {first.export.network, second.export.network} - {""}
    if len(networks) > 1 or (all(codes) and codes[0].isdisjoint(codes[1])):
        return False
    candidates = BREAKDOWNS if first.export.breakdowns == second.export.breakdowns else AD_HIERARCHY
    shared_names = set(candidates).intersection(first.export.breakdowns, second.export.breakdowns)
    if not any(_are_disjoint(first.get_values(name), second.get_values(name)) for name in shared_names):
        return True
    first_rows, second_rows = first.find_overlapping_rows(second), second.find_overlapping_rows(first)
    return all(  # equal totals mean that an entity was renamed
        np.isclose(first.sum_column(name, first_rows), second.sum_column(name, second_rows), rtol=1e-3)
        for name in ("spend", "results", "impressions")
        if name in first.export.columns and name in second.export.columns
    )


def select_effective_rows(
    store: Store, exports: Sequence[Export], day: date, is_preferred: Callable[[Export], bool] = lambda _: True
) -> tuple[list[tuple[Export, pa.Table]], list[str]]:
    """Return each export's rows that have ended by `day` and are not superseded, and notes on those that are.

    Of two exports of the same spend, one that `is_preferred` takes precedence, and then the later in `exports`.
    """
    views = [
        _ExportView(export, store.read_parquet(export.object_ref).unify_dictionaries(), day)
        for export in reversed(exports)
    ]
    notes = []

    def discard_rows(view: _ExportView, is_superseded: Mask, replacement: _ExportView) -> None:
        view.is_effective = view.is_effective & ~is_superseded
        are_dated = view.export.is_dated and replacement.export.is_dated
        notes.append(
            f"{replacement.export.file_name} supersedes {np.count_nonzero(is_superseded):,} rows of "
            f"{view.export.file_name} (spend {view.sum_column('spend', is_superseded):,.2f}), since their "
            f"periods overlap.{'' if are_dated else ' If they do not, date them with --day.'}"
        )

    for newer, older in combinations(views, 2):
        is_replacement = newer.export.is_replacement and newer.export.is_dated == older.export.is_dated
        if is_replacement and (is_overlapping := older.find_overlapping_rows(newer)).any():
            discard_rows(older, is_overlapping, newer)
    ranked_views = sorted(views, key=lambda view: not is_preferred(view.export))
    for first, second in combinations(ranked_views, 2):
        is_enclosed = second.find_overlapping_rows(first).any() and second.has_enclosing_row(first)
        if is_enclosed and _is_same_spend(first, second):
            discard_rows(first, first.is_effective, second)
    for first, second in combinations(ranked_views, 2):
        if (is_overlapping := second.find_overlapping_rows(first)).any() and _is_same_spend(first, second):
            discard_rows(second, is_overlapping, first)
    if omitted_count := len(notes[MAX_OVERLAP_NOTES:]):
        notes[MAX_OVERLAP_NOTES:] = [f"{omitted_count} more overlaps were resolved in the same way."]
    effective_views = [view for view in reversed(views) if view.is_effective.any()]
    return [(view.export, view.table.filter(view.is_effective)) for view in effective_views], notes
