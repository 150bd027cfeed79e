"""Deduplication of auction rows: one row for each auction and ad, however often it was ingested."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.auctions.provenance import RowProvenance
from bidwright.storage.ingest.external_sort import SORT_KEY

NON_VALUE_COLUMNS = ("origin", "row", SORT_KEY, "auction_id", "ad_id")


def deduplicate_rows(table: pa.Table, provenance: RowProvenance, ad_ids: pa.Array) -> tuple[pa.Table, int]:
    """Drop duplicate keys from `table`, which is sorted by SORT_KEY.

    Within a file, the row with the higher score is kept. Across files, duplicates must be equal.

    Returns:
        The unique rows, each with the union of its origins, and the number of duplicates within files.
    """
    key = table[SORT_KEY].to_numpy()
    if not (key[1:] == key[:-1]).any():
        return table, 0
    value_columns = [name for name in table.column_names if name not in NON_VALUE_COLUMNS]
    kept_rows = _select_best_rows_per_file(table, key, value_columns)
    key = key[kept_rows]
    duplicate_rows = np.flatnonzero(key[1:] == key[:-1]) + 1
    _validate_duplicates_agree(
        table.take(kept_rows[duplicate_rows - 1]),
        table.take(kept_rows[duplicate_rows]),
        value_columns,
        provenance,
        ad_ids,
    )

    origin = table["origin"].to_numpy()[kept_rows]
    first_rows = np.flatnonzero(np.diff(key, prepend=-1))
    copy_counts = np.diff(first_rows, append=len(key))
    merged_origins = origin[first_rows]
    for copy_index in range(1, copy_counts.max()):
        has_copy = copy_counts > copy_index
        merged_origins[has_copy] = provenance.merge_origins(
            merged_origins[has_copy], origin[first_rows[has_copy] + copy_index]
        )
    unique_rows = table.take(kept_rows[first_rows]).set_column(
        table.column_names.index("origin"), "origin", pa.array(merged_origins)
    )
    return unique_rows, len(table) - len(kept_rows)


def _select_best_rows_per_file(table: pa.Table, key: NDArray[np.int64], value_columns: list[str]) -> NDArray[np.intp]:
    """Return the best row of each key and file. Rows of one key are in arrival order, so a file's are adjacent."""
    origin = table["origin"].to_numpy()
    is_group_start = np.concatenate([[True], (key[1:] != key[:-1]) | (origin[1:] != origin[:-1])])
    kept_rows = np.flatnonzero(is_group_start)
    group_sizes = np.diff(kept_rows, append=len(key))
    if group_sizes.max() > 1:
        rows = np.flatnonzero(np.repeat(group_sizes > 1, group_sizes))
        duplicates = table.select(value_columns).take(rows)
        duplicates = duplicates.append_column("group", pa.array(np.cumsum(is_group_start)[rows]))
        duplicates = duplicates.append_column("score", pc.multiply(duplicates["pctr"], duplicates["bid"]))
        # The other values break ties, so that the result does not depend on row order.
        order = [("group", "ascending"), *((name, "descending") for name in ["score", *value_columns])]
        kept_rows[group_sizes > 1] = rows[pc.sort_indices(duplicates, order).to_numpy()][is_group_start[rows]]
    return kept_rows


def _validate_duplicates_agree(
    first: pa.Table, second: pa.Table, value_columns: list[str], provenance: RowProvenance, ad_ids: pa.Array
) -> None:
    for name in value_columns:
        is_one_null = pc.xor(first[name].is_null(), second[name].is_null())
        index = pc.index(pc.not_equal(first[name], second[name]).fill_null(is_one_null), True).as_py()
        if index >= 0:
            first_row, second_row = (table.slice(index, 1).to_pylist()[0] for table in (first, second))
            raise InvalidInputError(
                f"{provenance.describe_origin(first_row['origin'])}, row {first_row['row']}, column {name!r}: auction "
                f"{first_row['auction_id']}, ad {ad_ids[first_row['ad_id']].as_py()!r} has another value in "
                f"{provenance.describe_origin(second_row['origin'])}. Correct one of the two, or ingest the whole day "
                "with --replace to drop the rows stored before."
            )
