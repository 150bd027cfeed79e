"""Converts a raw column to the type that its `Column` declares. See also `numbers` and `dates`."""

import re
import unicodedata
from collections.abc import Callable
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidwright.storage.readers.header import normalize_header
from bidwright.storage.readers.locale_format import is_text_type
from bidwright.storage.readers.numbers import convert_numbers
from bidwright.storage.readers.raw_column import InvalidCellError, RawColumn, try_cast
from bidwright.storage.schemas.base import Column

MAX_ID_BYTES = 4096
ROUNDED_ID_PATTERN = r"^-?\d([.,]\d+[eE]\+?|[eE]\+)\d+$"  # a spreadsheet's scientific notation, as in 1.23457E+18

_TRUE_TOKENS, _FALSE_TOKENS = ("yes", "y", "true", "t", "1"), ("no", "n", "false", "f", "0", "-0")


def convert_column(raw: RawColumn, column: Column) -> pa.Array | None:
    """Validate and convert a column of any type but `date`. Return None if it is optional and all null."""
    values = _CONVERTERS[column.type](raw, column)
    if column.null_value is not None:
        return values.fill_null(column.null_value)
    if values.null_count == len(values) and not column.required:
        return None
    if values.null_count and (column.required or not column.nullable):
        fix = "Fill it in, or " + ("remove the row" if column.required else "leave the whole column out")
        raw.reject_cells(values.is_null(), f"is empty, but every row needs {column.name}. {fix}.")
    return values


def _get_string_buffers(texts: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Return a string array's concatenated bytes, and its `len(texts) + 1` offsets into them."""
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[texts.offset : texts.offset + len(texts) + 1]
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def _are_ids_clean(texts: pa.Array) -> bool:
    """A fast, conservative check on the raw bytes that no id needs to be trimmed or rejected."""
    if not len(texts):
        return True
    data, offsets = _get_string_buffers(texts)
    lengths = np.diff(offsets)
    if lengths.min() == 0 or lengths.max() > MAX_ID_BYTES or data.min() == 0:
        return False
    first, last = data.take(offsets[:-1]), data.take(offsets[1:] - 1)  # each id's first and last byte
    if min(first.min(), last.min()) <= ord(" ") or max(first.max(), last.max()) > ord("~"):
        return False
    may_be_rounded = first.min() <= ord("9") and any((data == byte).any() for byte in b".,+")
    return not may_be_rounded


def _normalize_ids(raw: RawColumn, values: pa.Array, indices: pa.Array | None = None) -> pa.Array:
    """Return `values` as trimmed strings, null where empty. If they are a dictionary, pass its `indices`."""

    def reject_values(is_invalid: pa.Array, message: str) -> None:
        if is_invalid.true_count:
            raw.reject_cells(is_invalid if indices is None else is_invalid.take(indices), message)

    rounded_message = "is an id that has been rounded. Export the column as text, from the original data."
    if pa.types.is_floating(values.type):
        exact_limit = 2.0 ** (np.finfo(f"float{values.type.bit_width}").nmant + 1)
        values = values.cast(pa.float64())
        reject_values(pc.not_equal(pc.floor(values), values), "is not a whole number. Store ids as text.")
        reject_values(pc.greater_equal(pc.abs(values), exact_limit), rounded_message)
        return values.cast(pa.int64(), safe=False).cast(pa.string())
    if pa.types.is_decimal(values.type):
        decimals = values.to_pylist()
        return pa.array([v if v is None else f"{int(v) if v == int(v) else v}" for v in decimals], "string")
    if values.type == pa.uuid():
        return pa.array([value and str(value) for value in values.to_pylist()], pa.string())
    if pa.types.is_integer(values.type) or pa.types.is_null(values.type) or pa.types.is_boolean(values.type):
        return values.cast(pa.string())
    if not is_text_type(values.type):
        raw.raise_type_error("ids")
    if (texts := try_cast(values, pa.string())) is None:
        raw.raise_type_error("UTF-8 text")
    if _are_ids_clean(texts):
        return texts
    texts = pc.utf8_trim_whitespace(texts)
    lengths = pc.binary_length(texts)
    reject_values(pc.greater(lengths, MAX_ID_BYTES), f"is longer than {MAX_ID_BYTES} bytes. Shorten the id.")
    reject_values(pc.match_substring_regex(texts, ROUNDED_ID_PATTERN), rounded_message)
    reject_values(pc.match_substring(texts, "\0"), "has a NUL character in it. Export ids without padding.")
    is_empty = pc.equal(lengths, 0)
    return pc.if_else(is_empty, None, texts) if is_empty.true_count else texts


def _convert_ids(raw: RawColumn, column: Column) -> pa.Array:
    if isinstance(raw.values, pa.ExtensionArray):
        return _normalize_ids(raw, raw.values).dictionary_encode()
    encoded = raw.values.dictionary_encode()
    return _replace_dictionary(encoded, _normalize_ids(raw, encoded.dictionary, encoded.indices))


def _replace_dictionary(encoded: pa.DictionaryArray, dictionary: pa.Array) -> pa.DictionaryArray:
    """The new `dictionary` may contain duplicates and nulls; the result's dictionary has neither."""
    indices = encoded.indices.cast(pa.int32())
    if dictionary.null_count or not dictionary.equals(encoded.dictionary):
        deduplicated = dictionary.dictionary_encode()
        indices, dictionary = deduplicated.indices.take(indices), deduplicated.dictionary
    return pa.DictionaryArray.from_arrays(indices, dictionary, safe=False)


def _normalize_float_text(text: str) -> str | None:
    """Expand the exponent, unless the number is too large to be exact: it then identifies a rounded id."""
    if "e" in text and abs(float(text)) < 2**53:
        return np.format_float_positional(float(text), trim="-")
    return None if text == "nan" else text


def _convert_texts(raw: RawColumn, column: Column) -> pa.Array:
    """Convert a column of any type to the text that a CSV export of it would contain."""
    values = raw.values.storage if isinstance(raw.values, pa.ExtensionArray) else raw.values
    encoded = values.dictionary_encode()
    distinct = encoded.dictionary
    if raw.values.type == pa.uuid():
        distinct = pa.array([str(UUID(bytes=value)) for value in distinct.to_pylist()], pa.string())
    elif pa.types.is_floating(distinct.type):  # integer columns with nulls are often stored as floats
        distinct = pa.array(map(_normalize_float_text, distinct.cast(pa.string()).to_pylist()), pa.string())
    elif pa.types.is_timestamp(distinct.type):
        distinct = pc.replace_substring_regex(distinct.cast(pa.string()), r"\.0+($|[Z+-])", r"\1")
    if (texts := try_cast(distinct, pa.string())) is None:
        raw.raise_type_error("UTF-8 text")
    if pc.string_is_ascii(texts).false_count:  # visually identical strings must compare equal
        composed = (t and unicodedata.normalize("NFC", t).replace("\xa0", " ") for t in texts.to_pylist())
        texts = pa.array(composed, pa.string())
    texts = pc.utf8_trim_whitespace(texts)
    return _replace_dictionary(encoded, pc.if_else(pc.equal(texts, ""), None, texts))


def _parse_canonical_integers(texts: pa.Array) -> pa.Array | None:
    """Return `texts` as int64, or None if the cast would lose information, as from 007 to 7."""
    numbers = try_cast(texts, pa.int64())
    if numbers is None or texts.null_count:
        return None
    data, offsets = _get_string_buffers(texts)
    indices = np.flatnonzero(data.take(offsets[:-1]) < ord("1"))  # values with a leading sign or zero
    return numbers if numbers.take(indices).cast(pa.string()).equals(texts.take(indices)) else None


def _convert_keys(raw: RawColumn, column: Column) -> pa.Array:
    values = raw.values
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_integer(values.type) and (numbers := try_cast(values, pa.int64())) is not None:
        return numbers
    if values.type == pa.string() and (numbers := _parse_canonical_integers(values)) is not None:
        return numbers
    texts = _normalize_ids(raw, values)
    return texts if (numbers := _parse_canonical_integers(texts)) is None else numbers


def _convert_choices(raw: RawColumn, column: Column) -> pa.Array:
    choices = {normalize_header(choice): choice for choice in column.choices}

    def parse_choice(value: object) -> str:
        if (choice := choices.get(normalize_header(str(value)))) is None:
            raise InvalidCellError(f"is not allowed. Write one of {', '.join(column.choices)}.")
        return choice

    return raw.parse_values(parse_choice, pa.string()).dictionary_encode()


def _convert_flags(raw: RawColumn, column: Column) -> pa.Array:
    def parse_flag(value: object) -> bool:
        token = re.sub(r"[.,]00?$", "", str(value).lower())
        if token not in _TRUE_TOKENS + _FALSE_TOKENS:
            raise InvalidCellError("is neither yes nor no. Write yes or no, true or false, 1 or 0.")
        return token in _TRUE_TOKENS

    return raw.values if raw.values.type == pa.bool_() else raw.parse_values(parse_flag, pa.bool_())


_CONVERTERS: dict[str, Callable[[RawColumn, Column], pa.Array]] = {
    "key": _convert_keys,
    "id": _convert_ids,
    "text": _convert_texts,
    "choice": _convert_choices,
    "number": convert_numbers,
    "count": convert_numbers,
    "flag": _convert_flags,
}
