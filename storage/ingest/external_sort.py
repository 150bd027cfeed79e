"""An external merge sort of Arrow tables: sorted runs are spilled to a temporary directory, then merged."""

import uuid
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from math import isqrt
from pathlib import Path
from statistics import median_low
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidwright.storage.errors import UnavailableError
from bidwright.storage.parallel import combine_chunks, map_in_threads

_MAX_DIRECT_RANK_RANGE = 1 << 24  # integer keys within this range serve as their own ranks
_NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def sort_table(table: pa.Table, column: str) -> pa.Table:
    """Return `table` stably sorted by `column`. Fast if it is already sorted, or equal keys are adjacent."""
    keys = combine_chunks(table[column])
    return table if _is_sorted(keys) else reorder_rows(table, compute_stable_order(compute_ranks(keys)))


def reorder_rows(table: pa.Table, order: NDArray[np.int64]) -> pa.Table:
    """Return the rows of `table` at the indices `order`, without a bounds check."""
    return pc.take(table, order, boundscheck=False)


def _is_sorted(keys: pa.Array) -> bool:
    return not pc.less(keys[1:], keys[:-1]).true_count


def mark_key_changes(keys: pa.Array) -> NDArray[np.bool_]:
    """Return a mask of the keys that differ from the previous key. The first is true."""
    differs = pc.not_equal(keys[1:], keys[:-1]).cast(pa.uint8()).to_numpy().view(bool)
    return np.concatenate([[True], differs])


def compute_ranks(keys: pa.Array) -> NDArray[np.int64]:
    """Return small non-negative integers that compare as `keys` do."""
    if keys.type == pa.int64():
        numbers: NDArray[np.int64] = keys.to_numpy()
        if int(numbers.max()) - int(low := numbers.min()) < _MAX_DIRECT_RANK_RANGE:
            return np.subtract(numbers, low)
    starts = np.flatnonzero(mark_key_changes(keys))  # an auction's rows are usually together, so rank only its first
    first_keys = keys.take(starts)
    if _is_sorted(first_keys):
        ranks = np.arange(len(starts))
    elif pa.types.is_integer(keys.type):
        ranks = np.unique(first_keys.to_numpy(), return_inverse=True)[1]
    else:
        encoded = pc.dictionary_encode(first_keys)
        ranks = pc.rank(encoded.dictionary).take(encoded.indices).to_numpy().astype(np.int64) - 1
    return np.repeat(ranks, np.diff(starts, append=len(keys)))


def compute_stable_order(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the stable argsort of non-negative keys. Packing the row index into them allows a SIMD sort."""
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    packed = keys << bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def are_numbers(ids: pa.Array) -> bool:
    """Return whether every text in `ids` is a decimal number."""
    return all(
        pc.all(pc.match_substring_regex(sample, _NUMBER_PATTERN)).as_py()
        for sample in (ids[:1], ids.filter(mark_key_changes(ids)))
    )


def make_numeric_sort_keys(ids: pa.Array) -> pa.Array:
    """Return bytes that sort as `ids` do as numbers. The text follows the value, so 007 and 7 stay distinct."""
    bits = (ids.cast(pa.float64()).to_numpy() + 0.0).view(np.int64)
    sortable = (bits ^ ((bits >> 63) | np.int64(-(1 << 63)))).astype(">i8")
    prefix = pa.Array.from_buffers(pa.binary(8), len(ids), [None, pa.py_buffer(sortable.tobytes())])
    return pc.binary_join_element_wise(prefix.cast(pa.binary()), ids.cast(pa.binary()), b"")


Key = Any  # int, str or bytes

_PROBE_ROWS = 256  # each encoding is first tested on this many rows


@dataclass(frozen=True)
class Spill:
    """A table in a temporary file, with compact encodings. `schema` is that of the original table."""

    path: Path
    schema: pa.Schema

    @staticmethod
    def from_table(table: pa.Table, temp_directory: Path) -> "Spill":
        """Write `table` to a new file in `temp_directory`."""
        columns = {name: combine_chunks(table[name]) for name in table.column_names}
        if "row" in columns:  # consecutive row numbers become one repeated value
            columns["row"] = pc.add(columns["row"], np.arange(len(table), 0, -1))
        packed = pa.record_batch({name: _pack_column(values) for name, values in columns.items()})
        path = temp_directory / uuid.uuid4().hex
        try:
            with pa.OSFile(str(path), "w") as sink, pa.ipc.new_file(sink, packed.schema) as writer:
                writer.write_batch(packed)
        except OSError as error:
            raise UnavailableError(
                f"Cannot sort rows in the temporary directory {temp_directory.parent}: {error}. "
                "Free some space there, or set TMPDIR to another directory."
            ) from None
        return Spill(path, table.schema)

    def read_rows(self, column: str = "", low: Key | None = None, high: Key | None = None) -> pa.Table:
        """Return the rows with `low <= column < high`; by default, all. The spill must be sorted by `column`."""
        packed = pa.ipc.open_file(pa.memory_map(str(self.path))).get_batch(0)
        start, end = (
            default if key is None else bisect_left(packed[column], key, key=lambda scalar: scalar.as_py())
            for key, default in ((low, 0), (high, len(packed)))
        )
        columns = {
            field.name: _unpack_column(values, field.type)
            for field, values in zip(self.schema, packed[start:end].columns, strict=True)
        }
        if "row" in columns:
            columns["row"] = pc.add(columns["row"], np.arange(start - len(packed), end - len(packed)))
        return pa.table(columns)


def _pack_column(values: pa.Array) -> pa.Array:
    """Run-end encode repeated values, or else store numbers in the narrowest integer type that is exact."""
    if pa.types.is_dictionary(values.type) or pa.types.is_boolean(values.type):
        return values
    if len(pc.run_end_encode(values[:_PROBE_ROWS]).values) < _PROBE_ROWS // 2:
        return pc.run_end_encode(values)
    if values.null_count:
        return values
    if values.type == pa.float64() and _to_cents(values[:_PROBE_ROWS]) is not None:
        numbers = _to_cents(values)
    else:
        numbers = values.to_numpy() if pa.types.is_integer(values.type) else None
    if numbers is None or numbers.min() < 0 or (maximum := numbers.max()) >= 1 << 32:
        return values
    return pa.array(numbers.astype(np.min_scalar_type(int(maximum))))


def _to_cents(values: pa.Array) -> NDArray[np.float64] | None:
    """Return `values` times 100 if all are whole cents and convert back exactly, or else None."""
    numbers = values.to_numpy()
    with np.errstate(over="ignore"):
        cents = np.floor(numbers * 100 + 0.5)
    return cents if np.array_equal((cents / 100).view(np.int64), numbers.view(np.int64)) else None


def _unpack_column(packed: pa.Array, data_type: pa.DataType) -> pa.Array:
    if pa.types.is_run_end_encoded(packed.type):
        return pc.run_end_decode(packed)
    if packed.type == data_type:
        return packed
    return pa.array(packed.to_numpy() / 100) if data_type == pa.float64() else packed.cast(data_type, safe=False)


Block = TypeVar("Block")

SORT_KEY = "order"  # a temporary column
BLOCK_ROWS = 1 << 18
SAMPLE_INTERVAL = 256
MAX_SLICES_PER_BLOCK = 100  # with more, a second pass costs less than opening them all


@dataclass(frozen=True)
class SortedRun:
    """A spill sorted by `column`. `sample` has every SAMPLE_INTERVAL-th key, and `last_key` is the largest."""

    spill: Spill
    column: str
    sample: list[Key]
    last_key: Key

    @staticmethod
    def from_table(table: pa.Table, column: str, temp_directory: Path) -> "SortedRun":
        """Sort `table` by `column` and spill it."""
        table = sort_table(table, column)
        keys = table[column]
        sample = keys.take(np.arange(0, len(keys), SAMPLE_INTERVAL)).to_pylist()
        return SortedRun(Spill.from_table(table, temp_directory), column, sample, keys[-1].as_py())

    def overlaps_range(self, low: Key | None, high: Key | None) -> bool:
        """Return whether the run may have keys with `low <= key < high`. None is unbounded."""
        return (high is None or self.sample[0] < high) and (low is None or self.last_key >= low)


def merge_overlapping_runs(runs: Sequence[SortedRun]) -> Sequence[SortedRun]:
    """Return runs that are cheap to merge. If many overlap, an intermediate pass merges them in groups."""
    median_key = median_low(run.sample[len(run.sample) // 2] for run in runs)
    if sum(run.sample[0] <= median_key <= run.last_key for run in runs) <= MAX_SLICES_PER_BLOCK:
        return runs
    column, temp_directory, group_size = runs[0].column, runs[0].spill.path.parent, isqrt(len(runs))

    def combine_slices(slices: list[pa.Table]) -> SortedRun:
        return SortedRun.from_table(pa.concat_tables(slices, promote_options="default"), column, temp_directory)

    return [
        run
        for start in range(0, len(runs), group_size)
        for run in merge_runs(runs[start : start + group_size], combine_slices)
    ]


def merge_runs(runs: Sequence[SortedRun], combine: Callable[[list[pa.Table]], Block]) -> Iterator[Block]:
    """Yield blocks in key order, and delete each run's file once it is consumed.

    Args:
        combine: Builds a block from the runs' slices of one key range. Equal keys are never split.
    """
    sample = sorted(chain.from_iterable(run.sample for run in runs))
    step = max(BLOCK_ROWS // SAMPLE_INTERVAL, 1)
    key_ranges = list(pairwise([None, *sorted(set(sample[step::step]) - set(sample[:1])), None]))

    def load_block(key_range: tuple[Key | None, Key | None]) -> Block:
        return combine([run.spill.read_rows(run.column, *key_range) for run in runs if run.overlaps_range(*key_range)])

    unfinished = sorted(runs, key=lambda run: run.last_key, reverse=True)
    for (_, high), block in zip(key_ranges, map_in_threads(load_block, key_ranges), strict=True):
        while unfinished and (high is None or unfinished[-1].last_key < high):
            unfinished.pop().spill.path.unlink()
        yield block


def split_into_blocks(table: pa.Table) -> Iterator[pa.Table]:
    """Return equal slices of `table`, of about BLOCK_ROWS rows each."""
    block_count = max(round(len(table) / BLOCK_ROWS), 1)
    return (
        table[len(table) * index // block_count : len(table) * (index + 1) // block_count]
        for index in range(block_count)
    )
