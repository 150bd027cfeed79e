"""Which goal values are limits, and the detection and description of lifted limits."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.ingest.goal_history import GoalKey, build_key_array, get_key
from bidwright.storage.store.manifests import Manifest, Store

LIMIT_COLUMNS = ("daily_budget", "min_roi", "goal", "frozen", "beta", "alpha_min", "alpha_max")
# The lifts that the history cannot date: they overwrote a cell of their own day, or were ingested late.
RETROACTIVE_TABLE = "retroactive_lifts"
MAX_LISTED_LIMITS = 100  # for each column


class Limit(NamedTuple):
    """The `value`, as text, of one column of a campaign or ad. `day` is when it was set or lifted."""

    day: date
    key_type: str
    key_id: str
    column: str
    value: str

    @classmethod
    def from_cell(cls, day: date, key: GoalKey, column: str, value: object) -> "Limit":
        """Return the limit for a cell for which `is_limit` is true."""
        return cls(day, *key, column, "yes" if value is True else str(value).removesuffix(".0"))


def is_limit(column: str, value: object) -> bool:
    """Return whether `value` in `column` restricts bidding. A `daily_budget` of 0 does; a `min_roi` of 0 does not."""
    if column not in LIMIT_COLUMNS or value is None:
        return False
    return value == "off" if column == "goal" else column == "daily_budget" or bool(value)


def find_lifted_limits(history: pa.Table, first_day: date = date.min) -> list[Limit]:
    """Return the limits that a row of `history` (see `resolve_history`) lifts on `first_day` or later."""
    rows, previous_rows, keys = history[:-1], history[1:], build_key_array(history)
    is_candidate = pc.and_(pc.equal(keys[:-1], keys[1:]), pc.greater_equal(rows["day"], first_day))
    lifted_limits = []
    for column in LIMIT_COLUMNS:
        is_changed = pc.and_(
            previous_rows[column].is_valid(), pc.not_equal(rows[column], previous_rows[column]).fill_null(True)
        )
        changes = rows.append_column("previous", previous_rows[column]).filter(pc.and_(is_candidate, is_changed))
        lifted_limits += [
            Limit.from_cell(row["day"], get_key(row), column, row["previous"])
            for row in changes.select(["day", "campaign_id", "ad_id", column, "previous"]).to_pylist()
            if is_limit(column, row["previous"]) and not is_limit(column, row[column])
        ]
    return lifted_limits


def read_retroactive_lifts(store: Store, manifest: Manifest | None) -> list[Limit]:
    """Return the rows of RETROACTIVE_TABLE in a goals manifest, if it has that table."""
    if not manifest or RETROACTIVE_TABLE not in manifest.tables:
        return []
    return [Limit(**row) for row in store.read_table(manifest, RETROACTIVE_TABLE).to_pylist()]


def describe_limits(limits: Iterable[Limit], template: str) -> list[str]:
    """Return a note for each column of `limits`: `template`, formatted with `column` and the `names` and values."""
    labels_by_column: dict[str, dict[str, None]] = defaultdict(dict)
    for limit in sorted(limits):
        labels_by_column[limit.column][f"{limit.key_type} {limit.key_id!r} ({limit.value})"] = None
    notes = []
    for column in filter(labels_by_column.__contains__, LIMIT_COLUMNS):
        labels = list(labels_by_column[column])
        suffix = f" and {len(labels) - MAX_LISTED_LIMITS:,} more" if len(labels) > MAX_LISTED_LIMITS else ""
        notes.append(template.format(column=column, names=", ".join(labels[:MAX_LISTED_LIMITS]) + suffix))
    return notes
