"""Reads delimited text (CSV, TSV), compressed or not, in chunks of whole rows.

Arrow parses a chunk when it can do so exactly. Python's `csv` module is the slower fallback: it skips blank
rows and repeated headers, and gives the row number of a malformed row.
"""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from bidwright.storage.readers.files import InputFile
from bidwright.storage.readers.header import MAX_TITLE_ROWS, HeaderMatcher
from bidwright.storage.readers.locale_format import LocaleFormat, is_text_type
from bidwright.storage.readers.source import BATCH_ROWS, BatchDecoders, RowBatch, RowSource, build_text_batch

CHUNK_BYTES = 4 << 20
MAX_LINE_BYTES = 4 << 20
# A small compressed file can hold a billion blank lines. A spreadsheet exports up to a million.
MAX_BLANK_LINES, MAX_BLANK_BYTES = 5_000_000, 100 << 20
_MAX_BATCH_BYTES = 24 << 20
_MAX_LINES_PER_CELL = 1000

_COMPRESSION_BY_SUFFIX = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".br": "brotli",
}
_BOMS_BY_ENCODING = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # before UTF-16, whose mark is a prefix of it
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_LF, _CR, _QUOTE = b'\n\r"'
_DELIMITERS = ",;\t|"
_LINE_PATTERN = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())
_UNCLOSED_QUOTE_MESSAGE = 'a quote (") is not closed. Fix the row, or copy the file again if it is truncated.'


@dataclass(frozen=True)
class TextChunk:
    """UTF-8 bytes that contain only whole rows. Line numbers start at 1."""

    data: bytearray
    first_line_number: int
    line_count: int


def open_delimited(file: InputFile, handle: pa.NativeFile, matcher: HeaderMatcher) -> RowSource:
    """Find a text file's delimiter and header, and group its chunks into batches."""
    chunks = _iter_chunks(handle, matcher)
    first_chunk = next(chunks, TextChunk(bytearray(), 1, 0))
    parser = _DelimitedParser(file, matcher, first_chunk)

    def iter_decoders(chunks: Iterable[TextChunk]) -> Iterator[BatchDecoders]:
        pending: list[TextChunk] = []
        for chunk in chunks:
            matcher.validate_row_count(chunk.first_line_number + chunk.line_count - 1)
            pending.append(chunk)
            line_count, byte_count = sum(c.line_count for c in pending), sum(len(c.data) for c in pending)
            if line_count >= BATCH_ROWS or byte_count >= _MAX_BATCH_BYTES:
                yield parser.make_decoders(pending)
                pending = []
        if pending:
            yield parser.make_decoders(pending)

    body_chunks = parser.iter_body_chunks(first_chunk, chunks)
    return RowSource(parser.header, parser.locale_format, iter_decoders(body_chunks))


def _read_utf8_blocks(handle: pa.NativeFile, file_name: str) -> Iterator[bytes]:
    """Decompress by suffix and transcode by byte-order mark. A file without a mark must be UTF-8."""
    compression = _COMPRESSION_BY_SUFFIX.get(PurePath(file_name).suffix.lower())
    stream = pa.CompressedInputStream(handle, compression) if compression else handle
    first_block = stream.read(CHUNK_BYTES)
    blocks = chain([first_block], iter(partial(stream.read, CHUNK_BYTES), b""))
    for encoding, boms in _BOMS_BY_ENCODING.items():
        if first_block.startswith(boms):
            return (text.encode() for text in codecs.iterdecode(blocks, encoding))
    if b"\0" in first_block[:2]:  # NUL is valid UTF-8, so UTF-16 without a mark would decode to garbage
        raise UnicodeError("NUL byte in the first character")
    return blocks


def _iter_chunks(handle: pa.NativeFile, matcher: HeaderMatcher) -> Iterator[TextChunk]:
    blocks = _read_utf8_blocks(handle, matcher.file_name)
    line_number, buffer = 1, bytearray(next(blocks, b""))
    for block in blocks:
        if end := _find_last_row_end(buffer):
            data, buffer = buffer, buffer[end:]
            del data[end:]  # truncates without a copy
            yield (chunk := TextChunk(data, line_number, _count_lines(data)))
            line_number += chunk.line_count
        elif len(buffer) > MAX_LINE_BYTES:
            message = f"the line is over {MAX_LINE_BYTES >> 20} MB long. Save the file as CSV."
            raise matcher.make_error(message, line_number)
        buffer += block
    if buffer:
        yield TextChunk(buffer, line_number, _count_lines(buffer))


def _count_byte(data: bytearray, byte: int) -> int:
    """Equivalent to `data.count(byte)`, and several times faster."""
    if byte not in data:
        return 0
    codes, step = np.frombuffer(data, np.uint8), 1 << 18
    return sum(int(np.count_nonzero(codes[i : i + step] == byte)) for i in range(0, len(data), step))


def _count_lines(data: bytearray) -> int:
    line_count = _count_byte(data, _LF) + (data[-1] != _LF)
    if _CR in data:
        codes = np.frombuffer(data, np.uint8)
        line_count += int(np.count_nonzero((codes[:-1] == _CR) & (codes[1:] != _LF)))
    return line_count


def _find_previous_line_end(data: bytearray, stop: int) -> int:
    lf_index = data.rfind(_LF, 0, max(stop - 1, 0))
    return max(lf_index, data.rfind(_CR, lf_index + 1, max(stop - 2, 0))) + 1  # never between CR and LF


def _find_last_row_end(data: bytearray) -> int:
    """Return the offset of a line end that is outside quotes, near the end of `data`; 0 if there is no line."""
    last_line_end = end = _find_previous_line_end(data, len(data))
    quote_count = _count_byte(data, _QUOTE) - data.count(_QUOTE, end)
    for _ in range(_MAX_LINES_PER_CELL):
        if end and quote_count % 2 == 0:
            return end
        start = _find_previous_line_end(data, end)
        quote_count -= data.count(_QUOTE, start, end)
        end = start
    return last_line_end  # the unpaired quote is a literal character, as in 27" monitor


def _trim_blank_lines(chunk: TextChunk, delimiter: str) -> TextChunk:
    """Remove a long run of blank rows from the end of `chunk`, because both parsers are slow to skip them."""
    data, blank_bytes = chunk.data, b' \t\r\n"' + delimiter.encode()
    if data[-1024:].strip(blank_bytes):
        return chunk
    end = len(data.rstrip(blank_bytes)) if data.translate(None, blank_bytes) else 0
    if end and (last_line := _LINE_PATTERN.match(data, end)):
        end = last_line.end()
    if data.find(_QUOTE, end) >= 0 and data.count(_QUOTE, end) != 2 * data.count(b'""', end):
        return chunk  # an unpaired quote may close a multi-line cell
    return TextChunk(data[:end], chunk.first_line_number, _count_lines(data[:end]) if end else 0)


def _parse_first_row(lines: Iterable[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _are_quotes_closed(lines: Sequence[str], delimiter: str) -> bool:
    """Check the lines of one row. An unclosed quote would make the following rows part of a cell."""
    if len(lines) == 1:
        return "\0" not in "".join(_parse_first_row([*lines, "\0"], delimiter))
    try:
        return bool(list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)))
    except csv.Error:
        return False


def _has_irregular_quotes(data: bytearray, delimiter: str) -> bool:
    """Detect quotes that Arrow misreads: one that follows a space, or one that is unclosed at the end."""
    codes = np.frombuffer(data, np.uint8)
    has_space_before_quote = b" " in data and ((codes[:-1] == ord(" ")) & (codes[1:] == _QUOTE)).any()
    if has_space_before_quote and re.search(rb'(?:^|[%s\r\n]) +"' % re.escape(delimiter.encode()), data):
        return True
    last_line = b"".join(data[-65536:].rstrip(b"\r\n").splitlines()[-1:])
    return not _are_quotes_closed([last_line.decode(errors="replace")], delimiter)


def _concat_batches(batches: Sequence[RowBatch]) -> RowBatch:
    table = pa.concat_tables(batch.table for batch in batches)
    return RowBatch(table, np.concatenate([batch.row_numbers for batch in batches]))


class _DelimitedParser:
    """Infers one file's delimiter, header and row width from its first chunk, and parses its chunks."""

    def __init__(self, file: InputFile, matcher: HeaderMatcher, first_chunk: TextChunk) -> None:
        self.file, self.matcher = file, matcher
        raw_lines = [m[0] for m in islice(_LINE_PATTERN.finditer(first_chunk.data), MAX_TITLE_ROWS + 10)]
        lines = [line.decode() for line in raw_lines]
        sep_line = re.match(r'"?sep=([^"\w\r\n])', lines[0], re.IGNORECASE | re.ASCII) if lines else None
        (header_index, self.delimiter), names = matcher.find_header_row(
            ((index, delimiter), _parse_first_row(lines[index:], delimiter))
            for index in range(bool(sep_line), min(len(lines), MAX_TITLE_ROWS + 1))
            for delimiter in (sep_line[1] if sep_line and sep_line[1].isascii() else _DELIMITERS)
        )
        title_rows = [_parse_first_row([line], self.delimiter) for line in lines[:header_index]]
        self.header = matcher.resolve_columns(names, title_rows)
        body_index = header_index + 1 + len(re.findall(r"\r\n?|\n", " ".join(names)))
        self._header_line_count, self._header_bytes = body_index, sum(map(len, raw_lines[:body_index]))
        # The first data row sets the width. Trailing delimiters are allowed only if every row has the same
        # number, since otherwise an unquoted 1,500 could shift cells undetected.
        min_width = max(index for index, name in enumerate(self.header.names) if name) + 1
        rows = (_parse_first_row(lines[index:], self.delimiter) for index in range(body_index, len(lines)))
        first_row = next((cells for cells in rows if not self.header.is_blank_or_header(cells)), [])
        fits_header = len(first_row) >= min_width and not "".join(first_row[len(names) :]).strip()
        self.width = len(first_row) if fits_header else len(names)
        self.sample_rows = [first_row] if fits_header else []
        self.number_columns = [name for name in matcher.number_columns if name in self.header.positions]
        # Decimal commas are as likely as points with semicolons, and with tabs in a manually edited file.
        default_separators = ".," if matcher.schema.fits_in_memory else ","
        ambiguous_separators = {",": "", ";": ".,"}.get(self.delimiter, default_separators)
        self.locale_format = LocaleFormat(self._scan_tables, matcher, ambiguous_separators)

    def iter_body_chunks(self, first_chunk: TextChunk, later_chunks: Iterable[TextChunk]) -> Iterator[TextChunk]:
        """Yield the file's chunks without the title rows, the header and long runs of blank lines."""
        line_count = first_chunk.line_count - self._header_line_count
        body = TextChunk(first_chunk.data[self._header_bytes :], self._header_line_count + 1, line_count)
        blank_line_count = blank_byte_count = 0
        for chunk in chain([body], later_chunks):
            trimmed = _trim_blank_lines(chunk, self.delimiter)
            min_empty_line_count = max(2 * trimmed.line_count - len(trimmed.data) - 1, 0)  # others have 2+ bytes
            blank_line_count += chunk.line_count - trimmed.line_count + min_empty_line_count
            blank_byte_count += len(chunk.data) - len(trimmed.data)
            if blank_line_count > MAX_BLANK_LINES or blank_byte_count > MAX_BLANK_BYTES:
                raise self.matcher.make_error(
                    f"the file has over {MAX_BLANK_LINES:,} blank lines, or over {MAX_BLANK_BYTES >> 20} MB of them. "
                    "Remove them, or export it again."
                )
            if trimmed.data:
                yield trimmed

    def make_decoders(self, chunks: Sequence[TextChunk]) -> BatchDecoders:
        """Return the fast typed decoder of `chunks`, and the fallback that reads every column as text."""
        return [partial(self._parse_typed, chunks), lambda: _concat_batches([*map(self._parse_as_text, chunks)])]

    def _scan_tables(self) -> Iterator[pa.Table]:
        yield build_text_batch(enumerate(self.sample_rows), self.header).table  # usually avoids a second read
        with self.file.open() as handle:
            chunks = _iter_chunks(handle, self.matcher)
            for chunk in self.iter_body_chunks(next(chunks), chunks):
                yield self._parse_as_text(chunk).table

    def _parse_typed(self, chunks: Sequence[TextChunk]) -> RowBatch:
        decimal_separator = self.locale_format.get_decimal_separator()
        text_columns = [*self.header.extra_columns, *self.matcher.schema.text_columns]
        types = dict.fromkeys(text_columns, _DICTIONARY_TYPE)
        if decimal_separator or "." not in self.locale_format.ambiguous_separators:
            types |= dict.fromkeys(self.number_columns, pa.float64())
        day_index = self.header.positions.get("day")
        if day_index is not None and all(_ISO_DATE_PATTERN.fullmatch(row[day_index]) for row in self.sample_rows):
            types["day"] = pa.date32()
        results = (self._parse_with_arrow(chunk, types, decimal_separator or ".") for chunk in chunks)
        batches = [batch for batch in results if batch]
        if len(batches) < len(chunks):
            raise pa.ArrowInvalid("a chunk needs the text decoder")
        return _concat_batches(batches)

    def _parse_as_text(self, chunk: TextChunk) -> RowBatch:
        with suppress(pa.ArrowInvalid):
            if batch := self._parse_with_arrow(chunk, {}):
                return batch
        return build_text_batch(self._iter_records(chunk), self.header)

    def _parse_with_arrow(
        self, chunk: TextChunk, types: dict[str, pa.DataType], decimal_separator: str = "."
    ) -> RowBatch | None:
        """Return None if Arrow would misread the chunk or misnumber its rows. `types` defaults to string."""
        data, start, positions = chunk.data, chunk.first_line_number, self.header.positions
        if not positions or (b'"' in data and _has_irregular_quotes(data, self.delimiter)):
            return None
        shared_positions = {i for i in positions.values() if list(positions.values()).count(i) > 1}
        column_types = {
            str(position): pa.string() if position in shared_positions else types.get(name, pa.string())
            for name, position in positions.items()
        }
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=[*map(str, range(self.width))]
            ),
            arrow_csv.ParseOptions(delimiter=self.delimiter),
            arrow_csv.ConvertOptions(
                column_types=column_types,
                include_columns=[*column_types],
                null_values=[""],
                decimal_point=decimal_separator,
            ),
        )
        row_numbers = np.arange(start, start + chunk.line_count, dtype=np.int64)
        if len(table) != chunk.line_count:  # Arrow skips empty lines
            row_numbers = row_numbers[np.fromiter(map(bool, data.splitlines()), bool)]
            if len(table) != len(row_numbers):
                return None
        table = pa.table({name: table[str(position)] for name, position in positions.items()})
        return None if self._has_blank_or_header_candidates(table) else RowBatch(table, row_numbers)

    def _has_blank_or_header_candidates(self, table: pa.Table) -> bool:
        """Filter for rows that may be blank or repeat the header. The first column usually excludes all."""
        for name in dict.fromkeys([*self.number_columns, *table.column_names]):
            values = table[name]
            if is_text_type(values.type):
                letters = re.sub(r"[^a-z0-9]", "", self.header.names[self.header.positions[name]].lower())
                pattern = "(?i)^(" + "".join(f"[^a-z0-9]*{letter}" for letter in letters) + ")?[^a-z0-9]*$"
                distinct = values.unique().cast(pa.string())
                candidates = distinct.filter(pc.match_substring_regex(distinct, pattern))
                if not len(candidates):
                    return False
                table = table.filter(pc.is_in(values, candidates))
            elif values.null_count:
                table = table.filter(values.is_null())
            else:
                return False
        return bool(len(table))

    def _iter_records(self, chunk: TextChunk) -> Iterator[tuple[int, list[str]]]:
        """Yield the row number and cells of each data row, parsed by Python's `csv` module."""
        lines = [line.decode() for line in chunk.data.splitlines(keepends=True)]
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        start = 0
        try:
            for cells in reader:
                row_number, end = chunk.first_line_number + start, reader.line_num
                may_be_unclosed = end - start > 1 or end == len(lines)
                if may_be_unclosed and not _are_quotes_closed(lines[start:end], self.delimiter):
                    raise self.matcher.make_error(_UNCLOSED_QUOTE_MESSAGE, row_number)
                if not self.header.is_blank_or_header(cells):
                    if len(cells) != self.width:
                        message = self._format_width_error(cells, lines[end - 1])
                        raise self.matcher.make_error(message, row_number)
                    yield row_number, cells
                start = end
        except csv.Error as error:
            message = f"a cell is too long, or {_UNCLOSED_QUOTE_MESSAGE}"
            raise self.matcher.make_error(message, chunk.first_line_number + start) from error

    def _format_width_error(self, cells: Sequence[str], line: str) -> str:
        if len(cells) > self.width:
            fix = f"Quote the cells that contain {self.delimiter!r}, and remove extra delimiters."
        elif line.endswith(("\n", "\r")):
            fix = "Add the missing cells, or remove the row if it is not data."
        else:
            fix = "The file may be truncated: copy it again, or remove the row if it is not data."
        return f"{line.strip()[:80]!r} has {len(cells)} cells where {self.width} are expected. {fix}"
