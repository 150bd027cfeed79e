"""Decoding of stored log partitions into the arrays that the auction kernels take."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bidwright.analyses.kernels import Floats
from bidwright.analyses.replay.auction import Auctions
from bidwright.storage.store.auction_format import REPLAY_COLUMNS, decode_ad_column
from bidwright.storage.store.manifests import ObjectRef, Store

COLUMN_DEFAULTS = {"pcvr": 1.0, "item_price": 1.0, "market_price": 0.0}


def iter_auctions(
    store: Store, partitions: Iterable[ObjectRef], extra_columns: Sequence[str] = ()
) -> Iterator[tuple[Auctions, pa.Table]]:
    """Yield each row group as whole auctions, with a table of those `extra_columns` that were logged."""
    for partition in partitions:
        yield from map(_decode_row_group, store.iter_row_groups(partition, [*REPLAY_COLUMNS, *extra_columns]))


def _decode_row_group(table: pa.Table) -> tuple[Auctions, pa.Table]:
    arrays = {name: table[name].to_numpy() for name in REPLAY_COLUMNS if name in table.column_names}
    arrays["ad_index"], starts = decode_ad_column(arrays.pop("ad_id"))
    arrays["starts"] = np.append(starts, len(table))
    arrays.setdefault("keyword_bid", arrays["bid"])
    for name, value in COLUMN_DEFAULTS.items():
        if name not in arrays:
            arrays[name] = get_constant_column(value, len(table))
    return Auctions.from_arrays(**arrays), table


def group_partitions(partitions: Sequence[ObjectRef], target_row_count: float) -> list[list[ObjectRef]]:
    """Split `partitions` into consecutive groups of similar size, about `target_row_count` rows each.

    The split depends only on the data, so floating-point sums do not depend on the number of workers.
    """
    row_counts = np.array([partition.row_count for partition in partitions])
    total_row_count = int(row_counts.sum())
    group_count = min(max(round(total_row_count / target_row_count), 1), len(partitions))
    midpoints = row_counts.cumsum() - row_counts / 2
    group_indices = (midpoints * group_count // total_row_count).astype(int)
    return [
        [partitions[index] for index in np.flatnonzero(group_indices == group_index).tolist()]
        for group_index in np.unique(group_indices)
    ]


def get_constant_column(value: float, row_count: int) -> Floats:
    """Return `row_count` copies of `value`. The array is cached and shared, so callers must not modify it."""
    return _allocate_constant_array(value, row_count.bit_length())[:row_count]


@functools.lru_cache(maxsize=8)
def _allocate_constant_array(value: float, log2_length: int) -> Floats:
    return np.full(1 << log2_length, value)


def get_logged_column(table: pa.Table, name: str, fill_value: object) -> NDArray[Any] | None:
    """Return the column `name` with its nulls replaced by `fill_value`, or None if the day's log lacks it.

    Ingest drops a column that is null all day, so nulls in a stored column mean that no event occurred.
    """
    return table[name].fill_null(fill_value).to_numpy() if name in table.column_names else None
