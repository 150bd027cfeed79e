"""The classes that declare an input schema. Validation, column mapping and the reference page use them."""

from dataclasses import dataclass
from typing import Literal

ColumnType = Literal["key", "id", "choice", "number", "count", "flag", "text", "date"]

MAX_NUMBER = 1e15  # far above any real amount or count, and low enough that sums and products stay finite


@dataclass(frozen=True)
class Column:
    """One column of an input schema.

    `type` determines the validation, and the Arrow type that the reader returns:

    - `key`: a high-cardinality id. int64 if every value in the batch is a canonical integer (`7`, not `007`
      or `7.0`), and otherwise string.
    - `id`: a low-cardinality id, as dictionary<int32, string>.
    - `choice`: one of `choices`, case-insensitive, as dictionary<int32, string>.
    - `number`: from 0 to `maximum`, or else to `MAX_NUMBER`, as float64. If `signed`, it may be negative too.
    - `count`: a `number` that is an integer, as float64.
    - `flag`: yes or no, as bool.
    - `text`: any value, as dictionary<int32, string>.
    - `date`: as date32.

    `aliases`, if set, lists every header that the column may have, in groups of descending priority. Matching
    ignores accents, punctuation and a currency suffix such as `(USD)`.
    """

    name: str
    type: ColumnType
    description: str
    required: bool = False
    nullable: bool = True  # whether cells may be empty; ignored if `required`
    positive: bool = False  # whether zero is rejected
    signed: bool = False  # whether a `number` may be negative
    maximum: float | None = None
    choices: tuple[str, ...] = ()
    aliases: tuple[tuple[str, ...], ...] = ()
    similar_names: tuple[str, ...] = ()  # unmapped headers that are rejected if this column is absent
    null_pattern: str = ""  # a regex for additional null tokens in a number or date column
    null_value: float | None = None  # replaces null in a number column


@dataclass(frozen=True)
class InputSchema:
    """The columns and reader options of one kind of input."""

    name: str
    row_description: str
    columns: tuple[Column, ...]
    fits_in_memory: bool = False  # whether a file is loaded whole: this allows xlsx and limits the row count
    allows_empty_files: bool = False  # whether a file with no rows is valid, and means that nothing happened
    is_dated: bool = True  # whether `day` and `timestamp` are read in addition to `columns`
    reads_extra_columns: bool = False  # whether undeclared columns are read, as text with snake-case names
    sheet_name: str = ""  # the name of the preferred sheet in a workbook
    total_label_pattern: str = ""  # a regex for the date cell of a total row, which is read as TOTALS_DAY
    mappable: bool = True  # whether the settings accept a [columns.NAME] section
    manifest_name: str = ""  # replaces `name` in the store, if a stage has the same name

    @property
    def text_columns(self) -> list[str]:
        """The names of the columns of type `text`."""
        return [column.name for column in self.columns if column.type == "text"]
