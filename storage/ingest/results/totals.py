"""Detects an export's total and subtotal rows, by their labels and by their sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidwright.analyses.results.observations import Codes, Floats, combine_codes
from bidwright.storage.schemas.results_aliases import ALL_PATTERN, DASH_PATTERN, PERIOD_COLUMNS, TOTAL_PATTERN

Mask = NDArray[np.bool_]

_RELATIVE_TOLERANCE = 0.01  # the platforms' totals differ slightly from the sums of their rows
_MAX_KEY_COLUMNS = 60  # each takes one bit of an int64
_MAX_GROUPING_SETS = 30


def match_cells(column: pa.ChunkedArray, pattern: str) -> Mask:
    """Return a mask of the cells of a text column that fully match `pattern`, ignoring case."""
    values = column.combine_chunks().dictionary_encode()
    is_match = pc.match_substring_regex(values.dictionary, f"(?is)^({pattern})$")
    return is_match.take(values.indices).fill_null(False).to_numpy(zero_copy_only=False)


def encode_column(column: pa.ChunkedArray) -> Codes:
    """Return a positive code for each distinct value, and 0 for null."""
    return column.combine_chunks().dictionary_encode().indices.fill_null(-1).to_numpy().astype(np.intp) + 1


def find_total_rows(
    table: pa.Table, breakdowns: Sequence[str], extra_columns: Sequence[str], entity_column: str | None
) -> Mask:
    """Return a mask of the total and subtotal rows.

    `extra_columns` are outside the schema, and may hold a label. `entity_column` is the finest level of
    `AD_HIERARCHY` in the table.
    """
    spend = table["spend"].to_numpy()
    # Weeks, months and ids define no segments, but a pivot table has subtotals over them too.
    pivots = [name for name in extra_columns if name in PERIOD_COLUMNS or match_cells(table[name], ALL_PATTERN).any()]
    keys = [name for name in dict.fromkeys(("day", *breakdowns, *pivots)) if name in table.column_names]
    keys = keys[:_MAX_KEY_COLUMNS]
    if not keys:
        is_first_or_last = np.isin(np.arange(len(spend)), (0, len(spend) - 1))
        return is_first_or_last & _is_close(spend, spend.sum() - spend) & (np.count_nonzero(spend) > 2)
    is_empty = {name: table[name].is_null().to_numpy() for name in keys}
    has_label, is_ambiguous, is_total = np.zeros((3, len(spend)), bool)
    for name in extra_columns:
        has_label |= match_cells(table[name], TOTAL_PATTERN)
    is_unset = dict(is_empty)
    for name in set(keys) - {"day"}:
        column = table[name]
        is_empty[name] = is_empty[name] | match_cells(column, DASH_PATTERN)
        is_label, contains_total = (match_cells(column, TOTAL_PATTERN), match_cells(column, ".+ total|total .+"))
        has_label |= is_label | match_cells(column, "(?-i:.+ Total|Total .+)")  # a pivot table's labels
        is_ambiguous |= contains_total & ~is_label
        is_unset[name] = is_empty[name] | is_label | contains_total | match_cells(column, ALL_PATTERN)

    for name in set(extra_columns) - set(breakdowns):  # Google puts its labels under Campaign status
        is_total |= match_cells(table[name], "(total|gesamt) ?:.+")
    # A campaign may be named "Total: Summer", so a label counts only with a null in a rarely null column.
    for is_null in is_empty.values():
        if np.count_nonzero(is_null & ~has_label) <= 0.1 * np.count_nonzero(~has_label):
            is_total |= has_label & is_null
    if entity_column and "day" in keys:
        is_total |= is_empty["day"] & is_empty[entity_column]  # the label was in the day column
    has_no_keys = np.logical_and.reduce(list(is_unset.values()))
    # "Total Gym" or "Liquidación total" may be the largest campaign, so such a row must match a sum.
    can_exceed = bool(entity_column or "day" in keys or (has_label & ~is_ambiguous).any())
    is_total |= _find_grand_totals(spend, has_no_keys & ~is_ambiguous | is_total, can_exceed=can_exceed)
    is_total |= _find_block_totals(spend, has_no_keys & ~is_total, is_total)
    return _add_subtotals(table, is_unset, is_total)


def _is_close(values: Floats, sums: NDArray[Any]) -> Mask:
    return np.abs(values - sums) <= _RELATIVE_TOLERANCE * sums + 0.011


def _find_grand_totals(spend: Floats, is_candidate: Mask, *, can_exceed: bool) -> Mask:
    """Mask the leading or trailing candidates, if one equals the other rows' spend or `can_exceed` it."""
    is_total, other_spend = np.zeros(len(spend), bool), spend[~is_candidate].sum()
    is_match = _is_close(spend, other_spend) | (can_exceed & (spend > other_spend))
    for step in (1, -1):
        is_in_run = np.logical_and.accumulate(is_candidate[::step])[::step]
        if other_spend and is_match[is_in_run].any():
            is_total |= is_in_run
    return is_total


def _find_block_totals(spend: Floats, is_candidate: Mask, is_total: Mask) -> Mask:
    """Mask the candidates, if each is the sum of the block of rows above it, or each of the block below."""
    block_sums = np.bincount(np.cumsum(is_candidate), np.where(is_candidate | is_total, 0, spend))
    above_and_below = block_sums[:-1], block_sums[1:]
    return is_candidate & any(_is_close(spend[is_candidate], sums).all() for sums in above_and_below)


def _add_subtotals(table: pa.Table, is_unset: dict[str, Mask], is_total: Mask) -> Mask:
    """Add the rows that leave some keys unset, and equal the sum of the finer rows with the same other keys."""
    unset_bits = np.sum([mask.astype(np.int64) << bit for bit, mask in enumerate(is_unset.values())], axis=0)
    grouping_sets, row_counts = np.unique(unset_bits[~is_total], return_counts=True)
    grouping_sets = grouping_sets[np.argsort(-row_counts, kind="stable")[:_MAX_GROUPING_SETS]]
    metric_names = [name for name in ("spend", "results", "impressions") if name in table.column_names]
    metrics = {name: table[name].to_numpy() for name in metric_names}
    for bits in sorted(grouping_sets.tolist(), key=int.bit_count):
        is_candidate = ~is_total & (unset_bits == bits)
        is_finer = ~is_total & (unset_bits | bits == bits) & (unset_bits != bits)
        if not is_finer.any():
            continue
        key_codes = [encode_column(table[name]) for bit, name in enumerate(is_unset) if not bits >> bit & 1]
        group_index = combine_codes(np.zeros(len(table), np.intp), *key_codes)
        is_match = is_candidate & (np.bincount(group_index, is_finer)[group_index] > 0)
        for name, values in metrics.items():
            sums = np.bincount(group_index, values * is_finer)[group_index]
            # Meta leaves a total's results blank where they are of several types.
            is_match &= _is_close(values, sums) | ((name == "results") & (values == 0))
        if metrics["spend"][is_match].sum() > metrics["spend"][is_candidate].sum() / 2:  # else a coincidence
            is_total = is_total | is_match
    return is_total
