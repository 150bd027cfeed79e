"""The interface between the reader of each file format and the validation in `batches`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from bidwright.storage.readers.header import Header
from bidwright.storage.readers.locale_format import LocaleFormat

BATCH_ROWS = 1 << 18  # larger batches use more memory and are no faster

RowNumbers = npt.NDArray[np.int64]


@dataclass(frozen=True)
class RowBatch:
    """Rows of a file under the schema's column names, with their 1-based row numbers in the file."""

    table: pa.Table
    row_numbers: RowNumbers
    source: "RowSource | None" = None  # set on validated batches only


# Alternative decoders of one batch, fastest first. Only the last decoder's error is reported.
BatchDecoders = Sequence[Callable[[], RowBatch]]


@dataclass(frozen=True)
class RowSource:
    """An open input file: its header, its number and date format, and the decoders of each batch."""

    header: Header
    locale_format: LocaleFormat
    batch_decoders: Iterator[BatchDecoders]


def build_text_batch(records: Iterable[tuple[int, Sequence[str]]], header: Header) -> RowBatch:
    """Build a batch of string columns from (row number, cells) pairs."""
    rows = list(records)
    columns = {
        name: pa.array([cells[position] for _, cells in rows], pa.string())
        for name, position in header.positions.items()
    }
    return RowBatch(pa.table(columns), np.array([row_number for row_number, _ in rows], np.int64))
