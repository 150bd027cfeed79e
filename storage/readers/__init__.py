"""Readers of Parquet, delimited text and xlsx input files. `read_batches` is the entry point."""

from bidwright.storage.readers.batches import read_batches
from bidwright.storage.readers.source import RowBatch

__all__ = ["RowBatch", "read_batches"]
