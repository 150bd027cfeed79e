"""The grammar of localized numbers, and the inference of a file's decimal separator and date order."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.readers.header import CURRENCY_CODES, HeaderMatcher

DAY_FIRST, MONTH_FIRST = "day first", "month first"
NUMERIC_DATE_PATTERN = re.compile(r"(?<![\d:./-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")

_CURRENCY = r"[A-Z]{0,2}\$|[£¥￥฿৳\u20a0-\u20c0]|kr\.?|zł|S/|Rs\.?|RM|Rp|Kč|Ft|lei|" + CURRENCY_CODES
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"(?P<sign>[+-]?)(?P<prefix>{_CURRENCY})?\s*(?=-?[{decimal}]?[0-9])(?P<minus>-?)"
        rf"(?P<integer>[0-9]*|[1-9][0-9]{{0,2}}(?:{thousands}[0-9]{{2,3}})*{thousands}[0-9]{{3}})"
        rf"(?:[{decimal}](?P<fraction>[0-9]*))?(?P<exponent>[eE][+-]?[0-9]{{1,3}})?\s*(?P<suffix>%|{_CURRENCY})?"
    )
    for decimal, thousands in ((".", r"[,'\u2019\s]"), (",", r"[.'\u2019\s]"))
}
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


def parse_number(text: str, decimal_separator: str) -> tuple[float, str | None] | None:
    """Return the value and currency of text such as `$1,234.5` or `2,5%`, or None if it is not a number."""
    if not (match := _NUMBER_PATTERNS[decimal_separator].fullmatch(text)):
        return None
    sign = "-" if "-" in (match["sign"], match["minus"]) else ""
    integer = re.sub("[^0-9]", "", match["integer"])
    literal = f"{sign}0{integer}.{match['fraction'] or 0}{match['exponent'] or ''}"
    if match["suffix"] == "%":
        return float(Decimal(literal).scaleb(-2)), match["prefix"]
    return float(literal), match["prefix"] or match["suffix"]


def _detect_decimal_separator(text: str) -> str | None:
    separators = [separator for separator in ".," if parse_number(text, separator)]
    return separators[0] if len(separators) == 1 else None


def _detect_date_order(text: str) -> str | None:
    if (match := NUMERIC_DATE_PATTERN.search(text)) and match[2] != ".":
        return DAY_FIRST if int(match[1]) > 12 else MONTH_FIRST if int(match[3]) > 12 else None
    return None


class LocaleFormat:
    """A file's number and date format, inferred lazily from the first unambiguous cell in the whole file.

    Args:
        scan_tables: Starts a new pass over the file. It must retain none of the file's data between calls.
        matcher: Names the number and date columns.
        ambiguous_separators: The separators that make a number such as 1.234 or 1,234 an error when no
            cell determines the decimal separator. The others are then read as in English.
    """

    def __init__(
        self, scan_tables: Callable[[], Iterable[pa.Table]], matcher: HeaderMatcher, ambiguous_separators: str
    ) -> None:
        self.ambiguous_separators = ambiguous_separators
        self.currencies: dict[str, set[str]] = {}  # the symbols parsed so far, by the file's column name
        self._scan_tables = scan_tables
        self._matcher = matcher
        self._cache: dict[str, str | None] = {}
        self._lock = threading.Lock()

    def get_decimal_separator(self) -> str | None:
        """Return "." or ",", or None if no cell determines the separator."""
        return self._infer_format(self._matcher.number_columns, "[.,]", _detect_decimal_separator)

    def get_date_order(self) -> str | None:
        """Return `DAY_FIRST` or `MONTH_FIRST`, or None if no cell determines the order."""
        return self._infer_format(self._matcher.date_columns, "[/-]", _detect_date_order)

    def _infer_format(self, names: Sequence[str], pattern: str, detect: Callable[[str], str | None]) -> str | None:
        with self._lock:
            if pattern not in self._cache:
                self._cache[pattern] = next(filter(None, map(detect, self._iter_cells(names, pattern))), None)
            return self._cache[pattern]

    def _iter_cells(self, names: Sequence[str], pattern: str) -> Iterator[str]:
        for table in self._scan_tables():
            for name in names:
                if name in table.column_names and is_text_type(table[name].type):
                    texts = table[name].cast(pa.string()).unique()
                    for text in texts.filter(pc.match_substring_regex(texts, pattern)):
                        yield text.as_py().strip()


def is_text_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a string or binary type, or a dictionary of one."""
    return (data_type.value_type if pa.types.is_dictionary(data_type) else data_type) in _TEXT_TYPES
