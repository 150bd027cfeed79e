"""The manifest metadata of an ingested day, for each kind of input."""

from pydantic import Field

from bidwright.storage.store.manifests import Metadata

FILE_NAMES_KEY = "source_files"


class InputMetadata(Metadata):
    """What every kind records. A day that a replacement has emptied records nothing else.

    Attributes:
        file_names: The files that the day's rows came from. It is empty if version 0.3.0 or earlier stored some.
    """

    row_count: int = Field(alias="rows")
    notes: list[str] = Field(default_factory=list)
    file_names: list[str] = Field(default_factory=list, alias="source_files")

    def get_counts(self) -> dict[str, int]:
        """Return the counts that an ingest reports to the user, by plural noun."""
        return {"rows": self.row_count}


class AuctionsMetadata(InputMetadata):
    """The counts, columns and profile of a day of auctions. Versions before 0.4.0 stored no profile.

    Attributes:
        columns: The input columns that have a value in at least one row.
        empty_columns: Those of `keyword_bid` and `market_price` that the files have, but with no value.
        levels: The robust mean of each column that prices depend on.
        real_cost: The sum of `paid` over the `paid_click_count` clicked rows that have it.
    """

    auction_count: int = Field(alias="auctions")
    ad_count: int = Field(alias="ads")
    columns: list[str]
    empty_columns: list[str] = Field(default_factory=list)
    levels: dict[str, float] = Field(default_factory=dict)
    real_cost: float = 0.0
    paid_click_count: int = 0

    def get_counts(self) -> dict[str, int]:
        return super().get_counts() | {"auctions": self.auction_count, "ads": self.ad_count}


class ImpressionsMetadata(InputMetadata):
    """The totals and columns of a day of impressions.

    Attributes:
        has_timestamps: Whether every row has a timestamp.
        columns: The stored context columns.
        withheld_columns: The reason for each column that is not stored.
    """

    impression_count: int = Field(alias="impressions")
    click_count: int = Field(alias="clicks")
    has_timestamps: bool = Field(alias="timed")
    columns: list[str]
    withheld_columns: dict[str, str] = Field(alias="withheld")

    def get_counts(self) -> dict[str, int]:
        return super().get_counts() | {"impressions": self.impression_count, "clicks": self.click_count}
