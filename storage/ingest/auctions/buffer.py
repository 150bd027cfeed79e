"""The buffer of one day's auction rows during an ingest."""

from collections.abc import Iterator
from datetime import date
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.auctions.provenance import RowProvenance
from bidwright.storage.ingest.external_sort import SortedRun, split_into_blocks
from bidwright.storage.parallel import combine_chunks
from bidwright.storage.schemas.auctions import AUCTIONS
from bidwright.storage.store.auction_format import ENCODED_COLUMNS

NON_NULL_COLUMNS = [column.name for column in AUCTIONS.columns if not column.nullable]
ALL_OR_NONE_COLUMNS = ("timestamp", *NON_NULL_COLUMNS)
DEFAULTED_COLUMNS = frozenset({"keyword_bid", "market_price"})
NO_CAMPAIGN = -1
MAX_ARROW_LOOKUP_VALUES = 1 << 18


class DictionaryEncoder:
    """Assigns integer codes to the values of a text column, in order of first appearance."""

    def __init__(self) -> None:
        self.code_by_value: dict[str, int] = {}
        # Arrow's look-up is faster than the dict's, but rebuilds its hash table on each call, so it is bounded.
        self._first_values = pa.array([], pa.string())

    def encode_column(self, column: pa.DictionaryArray) -> pa.Array:
        """Return the int32 code of each value of `column`."""
        is_used = np.zeros(len(column.dictionary), bool)
        is_used[column.indices.drop_null().to_numpy()] = True
        texts = column.dictionary.filter(is_used)
        codes = pc.index_in(texts, self._first_values)
        if codes.null_count:
            unseen_values = texts.filter(codes.is_null())
            unseen_codes = [
                self.code_by_value.setdefault(text, len(self.code_by_value))
                for text in unseen_values.to_numpy(zero_copy_only=False)
            ]
            codes = pc.replace_with_mask(codes, codes.is_null(), pa.array(unseen_codes, pa.int32()))
            self._first_values = pa.concat_arrays([self._first_values, unseen_values.unique()])[
                :MAX_ARROW_LOOKUP_VALUES
            ]
        dictionary_codes = np.zeros(len(is_used), np.int32)
        dictionary_codes[is_used] = codes
        return pc.take(dictionary_codes, column.indices, boundscheck=False)

    def get_values(self) -> pa.Array:
        """Return the values, in order of their codes."""
        return pa.array(list(self.code_by_value), pa.string())

    def sort_values(self) -> tuple[pa.Array, NDArray[np.int32]]:
        """Return the sorted values, and for each code the index of its value among them."""
        texts = self.get_values()
        order = pc.sort_indices(texts).to_numpy()
        return texts.take(order), np.argsort(order).astype(np.int32)


class AuctionDayBuffer:
    """One day's rows, in memory until they are flushed, and then in sorted `runs` on disk.

    Attributes:
        campaign_by_ad: Each ad's campaign code, or NO_CAMPAIGN, shape (ad_count,).
        column_types: The type after encoding of each column that has a value in any row.
    """

    def __init__(self, day: date, provenance: RowProvenance, temp_directory: Path) -> None:
        self.day, self.provenance, self.temp_directory = day, provenance, temp_directory
        self.encoders = {name: DictionaryEncoder() for name in (*ENCODED_COLUMNS, "campaign_id")}
        self.campaign_by_ad = np.empty(0, np.int32)
        self.column_types: dict[str, pa.DataType] = {}
        self.runs: list[SortedRun] = []
        self.duplicate_counts: list[int] = []  # duplicates within a file, by block; threads append to it
        self.row_count = self.buffered_row_count = 0
        self._pending: list[pa.Table] = []
        self._first_origin: int | None = None
        self.declared_columns: frozenset[str] = frozenset()
        self._first_source: str | None = None

    def declare_columns(self, source: str, columns: set[str]) -> None:
        """Raise InvalidInputError unless `source` has the same DEFAULTED_COLUMNS as the day's other sources."""
        if self._first_source is None:
            self._first_source, self.declared_columns = source, DEFAULTED_COLUMNS & columns
        for name in sorted(self.declared_columns ^ (DEFAULTED_COLUMNS & columns)):
            having, lacking = (source, self._first_source) if name in columns else (self._first_source, source)
            raise InvalidInputError(
                f"The column {name} is in {having} but not in {lacking}, for the same day, {self.day}. Its default "
                "would distort the baseline. Give it in all files of a day or in none; --replace drops stored rows."
            )

    def add_rows(self, table: pa.Table) -> None:
        """Buffer `table`, which has the columns `origin` and `row` besides those of the schema."""
        if not table.num_rows:
            return
        # A column may have been filled only on other days, or only by rows of a file that is being replaced.
        table = table.select([name for name in table.column_names if table[name].null_count < len(table)])
        self._validate_columns(table)
        for field in table.schema:
            if self.column_types.get(field.name) != pa.string() and field.name != "campaign_id":
                self.column_types[field.name] = pa.int32() if field.name in self.encoders else field.type
        self._pending.append(table)
        self.row_count += table.num_rows
        self.buffered_row_count += table.num_rows

    def flush_rows(self) -> Iterator[pa.Table]:
        """Yield the buffered rows in blocks, with text encoded. Small files are joined to share look-ups."""
        pending, self._pending, self.buffered_row_count = self._pending, [], 0
        for _, tables in groupby(pending, lambda table: table.schema):
            table = pa.concat_tables(tables)
            columns = {name: combine_chunks(table[name]) for name in table.column_names}
            for name in columns.keys() & self.encoders.keys():
                columns[name] = self.encoders[name].encode_column(columns[name])
            self._record_campaigns(columns["ad_id"].to_numpy(), columns.pop("campaign_id", None), table)
            yield from split_into_blocks(pa.table(columns))

    def with_all_columns(self, table: pa.Table) -> pa.Table:
        """Return `table` with the columns that only other files have, and with defaults in place of nulls."""
        defaults = {"keyword_bid": table["bid"], "market_price": 0.0}
        columns = {name: table[name] for name in table.column_names}
        for name, data_type in self.column_types.items():
            column = columns[name].cast(data_type) if name in columns else pa.nulls(table.num_rows, data_type)
            columns[name] = column.fill_null(defaults[name]) if column.null_count and name in defaults else column
        return pa.table(dict(sorted(columns.items())))

    def build_ads_table(self) -> pa.Table:
        """Return each ad's id and campaign, sorted by ad id."""
        campaigns = self.encoders["campaign_id"].get_values()
        campaign = campaigns.take(pa.array(self.campaign_by_ad, mask=self.campaign_by_ad == NO_CAMPAIGN))
        return pa.table({"ad_id": self.encoders["ad_id"].get_values(), "campaign_id": campaign}).sort_by("ad_id")

    def _format_location(self, table: pa.Table, index: int) -> str:
        return f"{self.provenance.describe_origin(table['origin'][index].as_py())}, row {table['row'][index].as_py()}"

    def _validate_columns(self, table: pa.Table) -> None:
        if self._first_origin is None:
            self._first_origin = table["origin"][0].as_py()
            return
        for name in ALL_OR_NONE_COLUMNS:
            if (name in self.column_types) != (name in table.column_names):
                here, there = ("lacks", "has") if name in self.column_types else ("has", "lacks")
                first_file = self.provenance.describe_origin(self._first_origin)
                raise InvalidInputError(
                    f"{self._format_location(table, 0)} {here} column {name}, but {first_file} "
                    f"{there} it on the same day, {self.day}. Give {name} on all of a day's rows or on none; "
                    "--replace drops the rows stored before."
                )

    def _record_campaigns(self, ad_index: NDArray[np.int32], campaigns: pa.Array | None, table: pa.Table) -> None:
        new_ad_count = len(self.encoders["ad_id"].code_by_value) - len(self.campaign_by_ad)
        known = self.campaign_by_ad = np.pad(self.campaign_by_ad, (0, new_ad_count), constant_values=NO_CAMPAIGN)
        if campaigns is None:
            return
        campaign = (campaigns.fill_null(NO_CAMPAIGN) if campaigns.null_count else campaigns).to_numpy()
        differing_rows = np.flatnonzero((known.take(ad_index) != campaign) & (campaign != NO_CAMPAIGN))
        # Reversed, so that the first row of each ad is assigned last, and wins.
        first_seen_rows = differing_rows[known[ad_index[differing_rows]] == NO_CAMPAIGN][::-1]
        known[ad_index[first_seen_rows]] = campaign[first_seen_rows]
        for index in differing_rows[known[ad_index[differing_rows]] != campaign[differing_rows]][:1]:
            other_campaign = self.encoders["campaign_id"].get_values()[known[ad_index[index]]].as_py()
            raise InvalidInputError(
                f"{self._format_location(table, index)}, column 'campaign_id': ad "
                f"{table['ad_id'][index].as_py()!r} is in campaign {table['campaign_id'][index].as_py()!r} "
                f"here, and in {other_campaign!r} elsewhere on {self.day}. "
                "An ad has one campaign a day: give it an ad_id for each, or use --replace to drop stored rows."
            )
