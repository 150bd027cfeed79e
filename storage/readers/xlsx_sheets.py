"""Checks a workbook's XML before Calamine reads it.

Calamine reads an error cell as empty, and an uncalculated formula as empty or 0. Either would silently change a
limit such as `daily_budget`, so these cells are rewritten as text.
"""

import io
import re
import zipfile
from functools import lru_cache
from xml.parsers import expat

from bidwright.storage.readers.header import HeaderMatcher

MAX_WORKBOOK_BYTES = 200 << 20  # uncompressed
MAX_SHEET_CELLS = 20_000_000  # in the bounding box from A1 to the last non-empty row and column
UNCALCULATED = "#UNCALCULATED!"

_SHEET_DATA_PATTERN = re.compile(rb"<(?:[\w.-]+:)?sheetData\b")
# A writer that cannot calculate, such as XlsxWriter, stores 0 for each formula and sets one of these options.
_DEFERRED_CALCULATION_PATTERN = re.compile(rb"""fullCalcOnLoad\s*=\s*["'](1|true)|calcOnSave\s*=\s*["'](0|false)""")


def preprocess_workbook(data: bytes, matcher: HeaderMatcher) -> io.BytesIO:
    """Enforce the size limits, and return the workbook with error cells and uncalculated formulas as text."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as archive, zipfile.ZipFile(output, "w") as output_archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            message = f"the uncompressed workbook is over {MAX_WORKBOOK_BYTES >> 20} MB. Save it as CSV."
            raise matcher.make_error(message)
        workbook_names = (name for name in archive.namelist() if name.lower().endswith("workbook.xml"))
        is_deferred = any(_DEFERRED_CALCULATION_PATTERN.search(archive.read(name)) for name in workbook_names)
        for name in archive.namelist():
            xml = archive.read(name)
            if _SHEET_DATA_PATTERN.search(xml):
                scanner = _SheetScanner(is_calculation_deferred=is_deferred)
                xml = scanner.rewrite_cells(xml)
                if scanner.width * scanner.height > MAX_SHEET_CELLS:
                    raise matcher.make_error(
                        f"a sheet extends to column {scanner.width} and row {scanner.height}, which is over "
                        f"{MAX_SHEET_CELLS:,} cells. Clear the cells outside the table, or save it as CSV."
                    )
            output_archive.writestr(name, xml)
    output.seek(0)
    return output


@lru_cache(maxsize=1024)
def _parse_column_number(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(letters.upper()[::-1]))


class _SheetScanner:
    """Streams one sheet's XML. Tags may have a namespace prefix, and rows and cells may omit their position."""

    def __init__(self, *, is_calculation_deferred: bool) -> None:
        self.width = self.height = 0
        self._is_calculation_deferred = is_calculation_deferred
        self._row_number = self._column_number = self._cell_offset = 0
        self._cell_attributes: dict[str, str] = {}
        self._cell_children: dict[str, str] = {}  # the text of each child element, by tag
        self._text_parts: list[str] = []
        self._replacements: list[tuple[int, int, str]] = []
        self._parser = expat.ParserCreate()
        self._parser.StartElementHandler, self._parser.EndElementHandler = self._start_element, self._end_element
        self._parser.CharacterDataHandler = self._text_parts.append

    def rewrite_cells(self, xml: bytes) -> bytes:
        """Return `xml` with its invalid cells as text, and set `width` and `height`."""
        self._parser.Parse(xml, True)
        parts, offset = [], 0
        for start, end, replacement in self._replacements:
            parts += [xml[offset:start], replacement.encode()]
            offset = end
        return b"".join([*parts, xml[offset:]])

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        self._text_parts.clear()
        if (tag := name.rpartition(":")[2]) == "c":
            self._cell_attributes, self._cell_children = attributes, {}
            self._cell_offset = self._parser.CurrentByteIndex
            letters = attributes.get("r", "").rstrip("0123456789")
            self._column_number = _parse_column_number(letters) if letters else self._column_number + 1
            if letters:
                self._row_number = int(attributes["r"][len(letters) :])
        elif tag == "row":
            self._row_number, self._column_number = int(attributes.get("r", self._row_number + 1)), 0

    def _end_element(self, name: str) -> None:
        if (tag := name.rpartition(":")[2]) != "c":
            self._cell_children[tag] = "".join(self._text_parts)
        elif self._cell_children:
            self.width, self.height = max(self.width, self._column_number), max(self.height, self._row_number)
            if text := self._get_error_text():
                position = f' r="{self._cell_attributes["r"]}"' if "r" in self._cell_attributes else ""
                value_tag = f"{name.removesuffix('c')}v"
                replacement = f'<{name}{position} t="str"><{value_tag}>{text}</{value_tag}>'
                self._replacements.append((self._cell_offset, self._parser.CurrentByteIndex, replacement))

    def _get_error_text(self) -> str | None:
        cell_type, children = self._cell_attributes.get("t"), self._cell_children
        value = children.get("v", children.get("t", "")).strip()
        if cell_type == "e":
            return value if re.fullmatch(r"#[A-Z/0]+[!?]", value) else "#N/A"
        if "f" not in children:
            return None
        if self._is_calculation_deferred:
            return UNCALCULATED if value in ("", "0", "0.0") else None
        is_empty_string = cell_type == "str" and "v" in children
        return None if value or is_empty_string else UNCALCULATED
