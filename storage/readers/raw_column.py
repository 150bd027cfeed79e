"""An unconverted column of a batch, with the context that error messages need."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.readers.header import HeaderMatcher
from bidwright.storage.readers.locale_format import LocaleFormat, is_text_type
from bidwright.storage.readers.source import RowNumbers

# Not applied to ids. A single dash is excluded, because accounting formats use it for zero.
_NULL_TOKENS = {"", "na", "n/a", "null", "none", "\\n", "--"}


class InvalidCellError(Exception):
    """A value is invalid. `RawColumn.parse_values` prefixes the message with the value and its location."""


@dataclass(frozen=True)
class RawColumn:
    """One column of a batch, in the type that the file's decoder produced."""

    values: pa.Array
    row_numbers: RowNumbers
    label: str  # the column's name in error messages
    matcher: HeaderMatcher
    locale_format: LocaleFormat
    null_pattern: str = ""

    def raise_cell_error(self, index: int, message: str) -> NoReturn:
        """Raise `InvalidInputError` with the location and value of cell `index`, followed by `message`."""
        scalar = self.values[index]
        value = scalar.cast(pa.string()).as_py() if pa.types.is_temporal(scalar.type) else scalar.as_py()
        text = "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value).strip()
        subject = repr(text if len(text) <= 60 else text[:60] + "...") if text else "the cell"
        raise self.matcher.make_error(f"{subject} {message}", int(self.row_numbers[index]), self.label)

    def reject_cells(self, is_invalid: pa.Array, message: str) -> None:
        """Raise for the first cell where `is_invalid` is true, if there is one."""
        if is_invalid.true_count:
            self.raise_cell_error(pc.index(is_invalid, True).as_py(), message)

    def raise_type_error(self, expected_type: str) -> NoReturn:
        """Raise `InvalidInputError` because the column's Arrow type cannot be converted."""
        message = f"the column contains {self.values.type}, not {expected_type}. Convert it or map another."
        raise self.matcher.make_error(message, column=self.label)

    def normalize_type(self) -> "RawColumn":
        """Return the column without dictionary encoding, with text, decimal and null types cast to string."""
        values = self.values
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if is_text_type(values.type) or pa.types.is_decimal(values.type) or pa.types.is_null(values.type):
            values = values.cast(pa.string())
        return self if values is self.values else replace(self, values=values)

    def parse_values(self, parse: Callable[[Any], object], result_type: pa.DataType) -> pa.Array:
        """Map `parse` over the column, with one call per distinct value. Empty cells become null."""
        encoded = self.normalize_type().values.dictionary_encode()
        results = []
        for code, value in enumerate(encoded.dictionary.to_pylist()):
            is_str = isinstance(value, str)
            value = value.strip() if is_str else value
            try:
                is_null = is_str and (value.lower() in _NULL_TOKENS or re.fullmatch(self.null_pattern, value))
                results.append(None if is_null else parse(value))
            except InvalidCellError as error:
                self.raise_cell_error(pc.index(encoded.indices, code).as_py(), str(error))
        return pa.array(results, result_type).take(encoded.indices)


def try_cast(values: pa.Array, target_type: pa.DataType) -> pa.Array | None:
    """Cast `values`, or return None if any of them cannot be cast."""
    try:
        values[:64].cast(target_type)  # Arrow is slow to fail on a whole column
        return values.cast(target_type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
