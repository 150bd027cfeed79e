"""Loads the effective rows of all exports, and selects the columns that define a segment."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.results.observations import METRICS, Codes, Floats, combine_codes
from bidwright.storage.errors import InvalidSettingsError
from bidwright.storage.ingest.results.columns import is_alias
from bidwright.storage.ingest.results.metadata import Export
from bidwright.storage.ingest.results.overlaps import select_effective_rows
from bidwright.storage.ingest.results.totals import encode_column
from bidwright.storage.readers.header import to_column_name
from bidwright.storage.schemas.results import AD_HIERARCHY, BREAKDOWNS, RESULTS
from bidwright.tasks.core.stage import StageContext

UNIT_COLUMNS = ("result_type", "currency")  # costs are comparable only where both are equal
UNKNOWN_RESULT_TYPE = "unknown"

_TEXT_TYPE = pa.dictionary(pa.int32(), pa.string())


@dataclass(frozen=True)
class CategoricalColumn:
    """A text column, as each row's index into the sorted `categories`. A null category is last."""

    codes: Codes
    categories: pa.Array

    @staticmethod
    def from_arrow(column: pa.ChunkedArray) -> "CategoricalColumn":
        """Encode a text column."""
        categories = column.unique().cast(pa.string()).unique().sort()
        return CategoricalColumn(pc.index_in(column, categories).to_numpy().astype(np.intp), categories)

    def get_values(self, row_indices: Codes) -> pa.Array:
        """Return the text of the rows at `row_indices`."""
        return self.categories.take(self.codes[row_indices])


@dataclass(frozen=True)
class EffectiveRows:
    """The concatenated rows of all exports. `metrics` are NaN where an export lacks the column."""

    metrics: dict[str, Floats]
    factors: dict[str, CategoricalColumn]
    result_type: CategoricalColumn
    currency: CategoricalColumn
    notes: list[str]


def load_effective_rows(context: StageContext, exports: Sequence[Export]) -> EffectiveRows:
    """Load the rows that are effective on the context's day, with the factors of `[results] by`."""
    requested = context.settings.results.by
    names = [name for name in dict.fromkeys(map(to_column_name, requested or ())) if name not in UNIT_COLUMNS]
    tables, notes = select_effective_rows(
        context.store, exports, context.day, lambda export: all(_resolve_column(export, name) for name in names)
    )
    if requested is None:
        detected = [name for export, _ in tables for name in export.breakdowns]
        names = [name for name in dict.fromkeys((*BREAKDOWNS, *detected)) if name in detected]
    for name in names:
        incomplete_files = [export.file_name for export, _ in tables if not _resolve_column(export, name)]
        if len(incomplete_files) == len(tables):
            available = dict.fromkeys(name for export in exports for name in export.breakdowns)
            raise InvalidSettingsError(
                f"[results] by names {name!r}, but no effective export has such a breakdown. The available ones "
                f"are: {', '.join(available) or 'none'}. Choose among them, or ingest an export with that column."
            )
        if incomplete_files and requested:
            notes.append(f"{incomplete_files[0]} has no {name}, so its spend is in segments where that is empty.")

    def concat_text(name: str) -> pa.ChunkedArray:
        chunks = (_get_text_column(table, _resolve_column(export, name)) for export, table in tables)
        return pa.chunked_array(chunks, _TEXT_TYPE).unify_dictionaries()

    def concat_numbers(name: str) -> Floats:
        return np.concatenate(
            [table[name] if name in table.column_names else np.full(len(table), np.nan) for _, table in tables]
        )

    metrics = {name: concat_numbers(name) for name in METRICS}
    factors = {name: CategoricalColumn.from_arrow(concat_text(name)) for name in names}
    result_type, currency = (CategoricalColumn.from_arrow(concat_text(name)) for name in UNIT_COLUMNS)
    hierarchy = [name for name in AD_HIERARCHY if any(name in export.columns for export, _ in tables)]
    hierarchy_codes = [encode_column(concat_text(name)) for name in hierarchy]
    result_type = _impute_result_types(result_type, [currency.codes, *hierarchy_codes])
    factors = factors if requested else _drop_redundant_factors(factors)
    return EffectiveRows(metrics, factors, result_type, currency, notes)


def _resolve_column(export: Export, name: str) -> str | None:
    """Return the stored column for `name`, which is a schema name, the file's header or an alias."""
    if name == "day":
        return "end" if export.is_dated else None
    if name in export.columns and name not in METRICS:
        return name
    matches = [column for column, source_name in export.source_names.items() if source_name == name]
    matches += [column.name for column in RESULTS.columns for tier in column.aliases if is_alias(name, tier)]
    return next((column for column in matches if column in export.source_names), None)


def _get_text_column(table: pa.Table, name: str | None) -> pa.DictionaryArray:
    column = table[name].combine_chunks() if name else pa.nulls(len(table))
    return column if column.type == _TEXT_TYPE else column.cast(pa.string()).dictionary_encode()


def _drop_redundant_factors(factors: dict[str, CategoricalColumn]) -> dict[str, CategoricalColumn]:
    """Keep the recognized breakdowns, and each other column that increases the number of segments."""
    selected = {name: factor for name, factor in factors.items() if name in BREAKDOWNS}
    unrecognized = [name for name in factors if name not in selected]
    for name in sorted(unrecognized, key=lambda name: len(factors[name].categories)):
        codes = factors[name].codes
        segment_index = combine_codes(np.zeros_like(codes), *(factor.codes for factor in selected.values()))
        if not selected or combine_codes(segment_index, codes).max() > segment_index.max():
            selected[name] = factors[name]
    return selected


def _impute_result_types(result_type: CategoricalColumn, hierarchy: list[Codes]) -> CategoricalColumn:
    """Fill the types that Meta omits in rows without results, from the finest group with exactly one type.

    `hierarchy` has the codes of the currency, account, campaign, ad set and ad, from coarsest to finest.
    """
    if not result_type.categories.null_count:
        return result_type
    null_code, codes = len(result_type.categories) - 1, result_type.codes
    is_known = codes < null_code
    for depth in range(len(hierarchy), 0, -1):
        group_index = combine_codes(*hierarchy[:depth])
        min_code, max_code = np.full(group_index.max() + 1, null_code), np.full(group_index.max() + 1, -1)
        np.minimum.at(min_code, group_index[is_known], codes[is_known])
        np.maximum.at(max_code, group_index[is_known], codes[is_known])
        can_fill = (codes == null_code) & (min_code == max_code)[group_index]
        codes = np.where(can_fill, min_code[group_index], codes)
        if not (codes == null_code).any():
            break
    return CategoricalColumn(codes, result_type.categories.fill_null(UNKNOWN_RESULT_TYPE))
