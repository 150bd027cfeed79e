"""Normalization of numbers in context columns, which are stored as text: `0,25` and `25%` become `0.25`."""

import re
import unicodedata
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.context import columns
from bidwright.analyses.context.parameters import ContextSettings
from bidwright.storage.errors import InvalidInputError
from bidwright.storage.readers.locale_format import parse_number
from bidwright.storage.readers.source import RowSource
from bidwright.storage.readers.values import ROUNDED_ID_PATTERN

MAX_SAMPLED_VALUES = 200
_NUMBER_LIST = re.compile(r"\d+(, ?\d+){2,}")
_AMBIGUOUS_NUMBER_MESSAGE = (
    "is ambiguous: nothing in the file shows whether it has a decimal or a thousands separator. Remove "
    "thousands separators, add a trailing zero to the decimals, or list the column under categorical in [context]."
)
_ROUNDED_ID_MESSAGE = (
    "is an id that a spreadsheet has rounded, so distinct ids may now be equal. "
    "Export the column as text, or list it under ignore in [context]."
)


class NumberNormalizer:
    """Normalizes the numeric context columns of one file, batch by batch.

    For scoring, `model_columns` limits this to the model's columns, and says whether each is numeric.
    """

    def __init__(
        self, file_name: str, settings: ContextSettings, model_columns: Mapping[str, bool] | None = None
    ) -> None:
        self._file_name, self._settings, self._model_columns = file_name, settings, model_columns
        self._is_numeric: dict[str, bool] = {}
        self._decimal_separators: dict[str, str] = {}  # of each column whose own values determine it

    def normalize_table(self, table: pa.Table, source: RowSource) -> pa.Table:
        """Return `table`, which has a `row` column, normalized; the same object if nothing changes."""
        numeric_columns, separators = {}, self._decimal_separators
        for name, column in columns.get_context_columns(table).items():
            if name not in self._is_numeric:
                self._is_numeric[name] = self._detect_numeric_column(table, source, name, column.dictionary)
            if self._is_numeric[name]:
                numeric_columns[name] = column
                if name not in separators and (separator := _detect_decimal_separator(column.dictionary)):
                    separators[name] = separator
        for name, column in numeric_columns.items():
            if self._is_used(name) and pc.match_substring_regex(column.dictionary, r"\D").true_count:
                separator = separators.get(name) or self._infer_separator(table, source, name, column)
                trimmed = columns.trim_dictionary(column)
                values = _normalize_numbers(trimmed.dictionary, separator)
                if not values.equals(trimmed.dictionary):
                    normalized = columns.replace_dictionary(trimmed, values)
                    table = table.drop_columns(name).append_column(name, normalized)
        return table

    def _is_used(self, name: str) -> bool:
        return self._model_columns is None or bool(columns.find_column(name, self._model_columns))

    def _detect_numeric_column(self, table: pa.Table, source: RowSource, name: str, values: pa.Array) -> bool:
        """Return whether the column is numeric. Raises InvalidInputError for a column of rounded ids."""
        if columns.find_withholding_reason(name, values, self._settings):
            return False  # an IP address rewritten as a number would no longer be detected
        if columns.is_id(name) and self._is_used(name):
            rounded_ids = values.filter(pc.match_substring_regex(values, ROUNDED_ID_PATTERN))
            if len(rounded_ids) >= len(values) / 2:
                self._reject_values(table, source, name, rounded_ids, _ROUNDED_ID_MESSAGE)
        if (role := columns.find_configured_role(name, self._settings)) or columns.is_id(name):
            return role == "number"
        if self._model_columns and (model_name := columns.find_column(name, self._model_columns)):
            return self._model_columns[model_name]
        texts = columns.sample_values(values, MAX_SAMPLED_VALUES).to_pylist()
        parsed = {text: parse_number(text, ".") or parse_number(text, ",") for text in texts}
        numbers = [number for number in parsed.values() if number]
        has_lists = any(_NUMBER_LIST.fullmatch(text) for text, number in parsed.items() if not number)
        currencies = {currency for _, currency in numbers if currency}
        return len(numbers) > len(texts) / 2 and not has_lists and len(currencies) < 2

    def _infer_separator(self, table: pa.Table, source: RowSource, name: str, column: pa.DictionaryArray) -> str:
        """Infer from the rest of the file the decimal separator of a column of ambiguous values like 1,234."""
        texts = [text for text in _filter_with_separators(column.dictionary) if parse_number(text, ".")]
        if not texts:
            return "."
        if separator := source.locale_format.get_decimal_separator():
            return separator
        if len(other_separators := {*self._decimal_separators.values()}) == 1:
            return other_separators.pop()
        ambiguous_separators = source.locale_format.ambiguous_separators
        if ambiguous := [text for text in texts if any(symbol in text for symbol in ambiguous_separators)]:
            self._reject_values(table, source, name, pa.array(ambiguous), _AMBIGUOUS_NUMBER_MESSAGE)
        return "."

    def _reject_values(self, table: pa.Table, source: RowSource, name: str, values: pa.Array, message: str) -> None:
        """Raise for the first row with one of `values`. There may be none: days share a batch's dictionary."""
        for row in table.filter(pc.is_in(table[name], values))[:1].to_pylist():
            source_name = source.header.names[source.header.positions[name]]
            raise InvalidInputError(
                f"{self._file_name}, row {row['row']}, column {source_name!r}: {row[name]!r} {message}"
            )


def _filter_with_separators(values: pa.Array) -> list[str]:
    return values.filter(pc.match_substring_regex(values, "[.,]")).to_pylist()


def _detect_decimal_separator(values: pa.Array) -> str | None:
    for text in _filter_with_separators(values):
        if len(separators := [separator for separator in ".," if parse_number(text, separator)]) == 1:
            return separators[0]
    return None


def _normalize_numbers(values: pa.Array, separator: str) -> pa.Array:
    """Rewrite numbers with a decimal point. Simple numbers keep their digits; other text is unchanged."""

    def normalize_number(text: str) -> str:
        narrow = unicodedata.normalize("NFKC", text)  # converts full-width digits
        number = parse_number(narrow, separator) or parse_number(narrow, "," if separator == "." else ".")
        return np.format_float_positional(number[0], trim="-") if number else text

    simple_pattern = rf"^[+-]?(\d+[{separator}]?\d*|[{separator}]\d+)([eE][+-]?\d+)?$"
    needs_parsing = pc.invert(pc.match_substring_regex(values, simple_pattern))
    texts = pa.array(map(normalize_number, values.filter(needs_parsing).to_pylist()), pa.string())
    return pc.replace_with_mask(pc.replace_substring(values, separator, "."), needs_parsing, texts)
