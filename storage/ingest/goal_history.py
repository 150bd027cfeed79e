"""The stored goals: each day's own cells, and the values that result when days are applied in order.

A day stores only the cells that its files specified. Absent cells are resolved on read, so the result does not
depend on the order in which the days were ingested.
"""

from collections.abc import Mapping
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.schemas.goals import GOALS
from bidwright.storage.store.manifests import Manifest, Store

GoalRow = dict[str, Any]  # an absent column has no entry; an empty cell is None
GoalKey = tuple[str, str]  # "campaign" or "ad", and its id
DayGoals = dict[GoalKey, GoalRow]

STORED_TYPES = {"id": pa.string(), "choice": pa.string(), "number": pa.float64(), "flag": pa.bool_()}
GOALS_TABLE_SCHEMA = pa.schema([(column.name, STORED_TYPES[column.type]) for column in GOALS.columns])
VALUE_COLUMNS = [column.name for column in GOALS.columns if column.type != "id"]
PRESENCE_COLUMNS = {name: f"has_{name}" for name in VALUE_COLUMNS}
DAY_TABLE_SCHEMA = pa.schema(
    [*GOALS_TABLE_SCHEMA, ("file", pa.string()), *((flag, pa.bool_()) for flag in PRESENCE_COLUMNS.values())]
)


def get_key(row: GoalRow) -> GoalKey:
    """Return the key of `row`. An ad's omits its campaign, so that its limits still apply if it moves to another."""
    return ("campaign", row["campaign_id"]) if row["ad_id"] is None else ("ad", row["ad_id"])


def build_key_array(table: pa.Table) -> pa.Array:
    """Return the `get_key` of each row of `table`, joined by a space."""
    prefixes = pc.if_else(table["ad_id"].is_null(), "campaign", "ad")
    ids = pc.coalesce(table["ad_id"], table["campaign_id"])
    return pc.binary_join_element_wise(prefixes, ids, " ").combine_chunks()


def list_goal_manifests(store: Store, day: date) -> list[Manifest]:
    """Return the manifests of goals up to `day`, oldest first."""
    manifests = (store.find_manifest(GOALS.name, earlier) for earlier in store.list_days(GOALS.name) if earlier <= day)
    return [manifest for manifest in manifests if manifest]


def read_day_tables(store: Store, day: date) -> dict[date, pa.Table]:
    """Return the stored table of each day up to `day`, with DAY_TABLE_SCHEMA."""
    tables = {}
    for manifest in list_goal_manifests(store, day):
        table = store.read_table(manifest, GOALS.name)
        # A table without presence columns was stored when a row replaced the whole earlier row.
        defaults = {flag: name in table.column_names for name, flag in PRESENCE_COLUMNS.items()}
        for field in DAY_TABLE_SCHEMA:
            if field.name not in table.column_names:
                value = pa.scalar(defaults.get(field.name), field.type)
                table = table.append_column(field, pa.repeat(value, len(table)))
        tables[manifest.day] = table.select(DAY_TABLE_SCHEMA.names)
    return tables


def encode_day_goals(goals: DayGoals) -> pa.Table:
    """Return `goals` as a table with DAY_TABLE_SCHEMA, sorted by key."""
    rows = [goals[key] for key in sorted(goals)]
    columns = {name: [row.get(name) for row in rows] for name in (*GOALS_TABLE_SCHEMA.names, "file")}
    flags = {flag: [name in row for row in rows] for name, flag in PRESENCE_COLUMNS.items()}
    return pa.table(columns | flags, DAY_TABLE_SCHEMA)


def decode_day_goals(table: pa.Table) -> DayGoals:
    """Return the inverse of `encode_day_goals`."""
    rows = table.to_pylist()
    for row in rows:
        for name, flag in PRESENCE_COLUMNS.items():
            if not row.pop(flag):
                del row[name]
    return {get_key(row): row for row in rows}


def resolve_history(tables_by_day: Mapping[date, pa.Table]) -> pa.Table:
    """Return all rows with their `day`, each absent cell filled from the previous row of the same key.

    The rows of a key are adjacent, latest day first.
    """
    tables = [
        table.append_column("day", pa.repeat(pa.scalar(day, pa.date32()), len(table)))
        for day, table in sorted(tables_by_day.items() or [(date.min, DAY_TABLE_SCHEMA.empty_table())])
    ]
    table = pa.concat_tables(tables)
    key_codes = build_key_array(table).dictionary_encode().indices.to_numpy()
    order = np.argsort(key_codes, kind="stable")
    is_first_of_key = np.diff(key_codes[order], prepend=-1) != 0
    columns = {name: table[name].take(order[::-1]) for name in ("day", "campaign_id", "ad_id")}
    for name, flag in PRESENCE_COLUMNS.items():
        is_specified = table[flag].to_numpy()[order] | is_first_of_key
        source_indices = np.maximum.accumulate(np.where(is_specified, np.arange(len(order)), 0))
        columns[name] = table[name].take(order[source_indices][::-1])
    return pa.table(columns)


def read_goals(store: Store, day: date) -> pa.Table:
    """Return the `resolve_history` of the goals up to `day`. The first row of each key applies on `day`."""
    return resolve_history(read_day_tables(store, day))
