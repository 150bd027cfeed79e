"""Converts `number` and `count` columns to float64, and validates their range."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.readers.locale_format import parse_number
from bidwright.storage.readers.raw_column import InvalidCellError, RawColumn, try_cast
from bidwright.storage.schemas.base import MAX_NUMBER, Column


def convert_numbers(raw: RawColumn, column: Column) -> pa.Array:
    """Return `raw` as float64. Raise unless every value is null, or finite and in `column`'s range."""
    normalized = raw.normalize_type()
    if normalized.values.type == pa.float64():
        values = normalized.values
    elif pa.types.is_decimal(raw.values.type):
        values = normalized.values.cast(pa.float64())  # via text, to round as a CSV of the values would
    elif normalized.values.type == pa.string():
        values = _parse_text_numbers(normalized)
    elif pa.types.is_integer(normalized.values.type) or pa.types.is_floating(normalized.values.type):
        values = normalized.values.cast(pa.float64(), safe=False)
    else:
        raw.raise_type_error("numbers")
    if values.null_count == len(values):
        return values
    non_null = (values.drop_null() if values.null_count else values).to_numpy()
    min_value, max_value = non_null.min(), non_null.max()
    limit = MAX_NUMBER if column.maximum is None else column.maximum
    parsed = raw if values is raw.values else replace(raw, values=values)
    if column.signed:
        is_invalid = pc.invert(pc.less_equal(pc.abs(values), limit))
        parsed.reject_cells(is_invalid, f"is not a finite number from -{limit:g} to {limit:g}. Correct it.")
        return pc.add(values, 0.0)  # -0.0 becomes 0.0
    if not ((min_value > 0 if column.positive else min_value >= 0) and max_value <= limit):
        valid_range = "above 0" if column.positive else "0 or more"
        if column.maximum is not None:
            valid_range = f"above 0 and at most {limit:g}" if column.positive else f"between 0 and {limit:g}"
        fix = f"Correct it: {column.name} must be {valid_range}."
        parsed.reject_cells(pc.invert(pc.is_finite(values)), f"is not a finite number. {fix}")
        parsed.reject_cells(pc.less(values, 0), f"is negative. {fix}")
        size_fix = f"Correct it: {column.name} must be at most {limit:g}."
        size_fix = f"{fix} Write a percentage as 0.025 or 2.5%." if limit == 1 else size_fix
        parsed.reject_cells(pc.greater(values, limit), f"is too large. {size_fix}")
        parsed.reject_cells(pc.equal(values, 0), f"is too small. {fix}")
    if column.type == "count":
        parsed.reject_cells(pc.not_equal(pc.floor(values), values), "is not a whole number. Correct it.")
    return pc.abs(values) if min_value == 0 and np.signbit(non_null).any() else values  # -0.0 becomes 0.0


def _parse_text_numbers(raw: RawColumn) -> pa.Array:
    inferred_separator = raw.locale_format.get_decimal_separator()
    separator, other_separator = (",", ".") if inferred_separator == "," else (".", ",")
    ambiguous_separators = "" if inferred_separator else raw.locale_format.ambiguous_separators
    can_cast = separator == "." and "." not in ambiguous_separators
    if can_cast and (numbers := try_cast(raw.values, pa.float64())) is not None:
        return numbers
    currencies = raw.locale_format.currencies.setdefault(raw.label, set())

    def parse_cell(text: str) -> float:
        number = parse_number(text, separator)
        if number is None and parse_number(text, other_separator):
            raise InvalidCellError(
                f"does not match the file's decimal separator, {separator!r}. Write all numbers in one format."
            )
        if number is None:
            raise InvalidCellError("is not a number. Write a finite number, such as 1234.5.")
        if any(character in text for character in ambiguous_separators):
            raise InvalidCellError(
                "is ambiguous: no cell in the file shows whether this is a decimal or a thousands separator. "
                "Omit thousands separators, or append a zero to the decimals."
            )
        value, currency = number
        currencies.update([currency] if currency else [])
        if len(currencies) > 1:
            raise InvalidCellError(f"mixes currencies ({', '.join(sorted(currencies))}). Convert all to one.")
        return value

    return raw.parse_values(parse_cell, pa.float64())
