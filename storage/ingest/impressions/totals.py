"""Detection of a report's total rows by their sums, since a search term or campaign may also be named Total."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.context.columns import get_context_columns
from bidwright.analyses.results.observations import Floats
from bidwright.storage.errors import InvalidInputError
from bidwright.storage.readers.header import Header
from bidwright.storage.schemas.impressions import TOTAL_LABEL_PATTERN
from bidwright.storage.schemas.results_aliases import DASH_PATTERN, TOTAL_PATTERN

_ACCOUNT_LABEL = re.compile("(total|gesamt) ?: (account|cuenta|conta|compte|konto)", re.IGNORECASE)
_QUALIFIED_LABEL = re.compile(f":|{DASH_PATTERN}")  # as in Google's "Total: Video"
_SUBTOTAL_LABEL, _EMPTY_LABEL = "... Total", ""


class TotalRowDetector:
    """Buffers one file's candidate total rows, by label, until the sum of its other rows is known."""

    def __init__(self, file_name: str) -> None:
        self._file_name = file_name
        self._candidates: dict[str, list[tuple[date, pa.Table]]] = defaultdict(list)
        self._first_locations: dict[str, str] = {}
        self._data_sums = np.zeros(2)  # impressions and clicks of the rows that are not candidates

    def buffer_candidates(self, day: date, table: pa.Table, header: Header) -> pa.Table:
        """Buffer the rows with a total label, and large rows with an empty first cell. Return the rest."""
        for name, column in get_context_columns(table).items():
            for label, texts in _group_by_label(column.dictionary).items():
                if len(rows := table.filter(has_label := pc.field(name).isin(texts))):
                    self._candidates[label].append((day, rows))
                    location = f"row {rows['row'][0]}, column {header.names[header.positions[name]]!r}"
                    self._first_locations.setdefault(label, f"{location}: {rows[name][0].as_py()!r}")
                    table = table.filter(~has_label)
        if header.extra_columns and header.extra_columns[0] in table.column_names:
            is_large = pc.field("impressions") >= _sum_counts(table)[0] / 2
            is_candidate = pc.field(header.extra_columns[0]).is_null() & is_large
            if len(rows := table.filter(is_candidate)):
                self._candidates[_EMPTY_LABEL].append((day, rows))
                table = table.filter(~is_candidate)
        self._data_sums += _sum_counts(table)
        return table

    def resolve_candidates(self) -> Iterator[tuple[date, pa.Table, bool]]:
        """Yield `(day, rows, is_data)` for the buffered rows, where `is_data` is false for totals."""
        data_labels = self._find_data_labels()
        for label, batches in self._candidates.items():
            yield from ((day, rows, label in data_labels) for day, rows in batches)

    def _find_data_labels(self) -> set[str]:
        """Return the labels of data rows. Rows are summed by label, since each day may have its own total."""
        sums = {label: _sum_counts(*(rows for _, rows in batches)) for label, batches in self._candidates.items()}
        large = {label for label in sums if sums[label][0] >= self._data_sums[0]}
        unqualified = {label for label in sums if not _QUALIFIED_LABEL.search(label)}
        # Accept the first hypothesis under which another label's rows equal the sum of all data rows.
        for data_labels in (unqualified, unqualified - large, set(), sums.keys() - large):
            expected_total = self._data_sums + sum(sums[label] for label in data_labels)
            if any((sums[label] == expected_total).all() for label in large - data_labels):
                return data_labels
        if any(map(_ACCOUNT_LABEL.fullmatch, large)):  # an account total also covers rows outside the report
            return unqualified
        if ambiguous := large - {_SUBTOTAL_LABEL, _EMPTY_LABEL}:
            raise InvalidInputError(
                f"{self._file_name}, {self._first_locations[min(ambiguous)]} looks like a total, but is not the "
                f"sum of the other rows ({self._data_sums[0]:,.0f} impressions, {self._data_sums[1]:,.0f} clicks). "
                "Remove the total rows; if this is a data row, rename it."
            )
        return set(sums)


def _group_by_label(values: pa.Array) -> dict[str, list[str]]:
    texts_by_label = defaultdict(list)
    for text in values.filter(pc.match_substring_regex(values, TOTAL_LABEL_PATTERN)).to_pylist():
        label = text if re.fullmatch(TOTAL_PATTERN, text, re.IGNORECASE) else _SUBTOTAL_LABEL
        texts_by_label[label].append(text)
    return texts_by_label


def _sum_counts(*tables: pa.Table) -> Floats:
    names = ("impressions", "clicks")
    return np.array([sum(table[name].to_numpy().sum() for table in tables) for name in names])
