"""The stored layout of one day of auctions.

The table `partitions` holds whole auctions in time order, as does each of its row groups. An auction's rows are
sorted by ad. On its first row `ad_id` has all bits inverted, which is faster to read than a column of flags.

Each of ENCODED_COLUMNS is stored as indices into a sorted table of the same name; the table `ad_id` also has
each ad's campaign. The table `origins` has one object for each partition, with the source files of its rows.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bidwright.storage.store.manifests import Manifest, Store, encode_uncompressed_parquet

ENCODED_COLUMNS = ("ad_id", "keyword", "bucket", "category")
REPLAY_COLUMNS = ("ad_id", "bid", "pctr", "pcvr", "item_price", "keyword_bid", "market_price")
PARTITION_ROWS = 1 << 19
ROW_GROUP_ROWS = 1 << 17  # a replay takes a row group at a time, which stays in cache
LOW_CARDINALITY_COLUMNS = ("bid", "item_price", "keyword_bid", "keyword", "bucket", "category", "slot", "sale")


def encode_partition(table: pa.Table) -> pa.Buffer:
    """Return `table` as Parquet. Its column `is_auction_start` must be true on each auction's first row."""
    is_auction_start = table["is_auction_start"].to_numpy()
    marked_ads = table["ad_id"].to_numpy() ^ -is_auction_start.view(np.int8)
    row_group_starts = {
        row + is_auction_start[row:].argmax()
        for row in range(ROW_GROUP_ROWS, len(table), ROW_GROUP_ROWS)
        if is_auction_start[row:].any()
    }
    table = table.drop_columns(["is_auction_start", "ad_id"]).append_column("ad_id", pa.array(marked_ads))
    replay_columns = [name for name in REPLAY_COLUMNS if name in table.column_names]
    other_columns = sorted(set(table.column_names) - set(replay_columns))
    increasing_columns = [name for name in other_columns if table[name].type in (pa.int64(), pa.timestamp("us", "UTC"))]
    text_columns = [name for name in other_columns if table[name].type == pa.string()]
    return encode_uncompressed_parquet(
        table.select(replay_columns + other_columns).combine_chunks(),
        [*LOW_CARDINALITY_COLUMNS, *text_columns],
        sorted(row_group_starts),
        column_encoding=dict.fromkeys(increasing_columns, "DELTA_BINARY_PACKED"),
        dictionary_pagesize_limit=1 << 22 if text_columns else 1 << 19,
    )


def decode_ad_column(marked_ads: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Return each row's ad index, and the first row of each auction, from a stored `ad_id` column."""
    ad_index = ~marked_ads
    return np.maximum(marked_ads, ad_index, out=ad_index), np.flatnonzero(marked_ads < 0)


def iter_decoded_partitions(store: Store, manifest: Manifest) -> Iterator[pa.Table]:
    """Yield each partition of a day with its encoded columns as text again, and with `campaign_id`."""
    dictionaries = {name: store.read_table(manifest, name) for name in ENCODED_COLUMNS if name in manifest.tables}
    campaigns = dictionaries["ad_id"]["campaign_id"].combine_chunks().dictionary_encode()
    for object_ref in manifest.tables["partitions"]:
        partition = store.read_parquet(object_ref)
        columns = {name: partition[name].combine_chunks() for name in partition.column_names}
        columns["ad_id"] = pa.array(decode_ad_column(partition["ad_id"].to_numpy())[0])
        columns["campaign_id"] = campaigns.take(columns["ad_id"])
        for name, dictionary in dictionaries.items():
            columns[name] = pa.DictionaryArray.from_arrays(columns[name], dictionary[name].combine_chunks())
        yield pa.table(columns)
