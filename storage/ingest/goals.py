"""Ingest of goals. A new cell overwrites the stored cell of its day; no stored row or cell is ever dropped."""

from collections.abc import Iterator
from datetime import date

import pyarrow as pa

from bidwright.storage.ingest.goal_files import read_new_goals
from bidwright.storage.ingest.goal_history import (
    GOALS_TABLE_SCHEMA,
    PRESENCE_COLUMNS,
    DayGoals,
    decode_day_goals,
    encode_day_goals,
    read_day_tables,
    resolve_history,
)
from bidwright.storage.ingest.goal_limits import (
    RETROACTIVE_TABLE,
    Limit,
    describe_limits,
    find_lifted_limits,
    is_limit,
    read_retroactive_lifts,
)
from bidwright.storage.ingest.goal_validation import validate_last_lines, validate_resolved_rows, validate_undated_goals
from bidwright.storage.ingest.metadata import InputMetadata
from bidwright.storage.ingest.request import UNDATED, IngestRequest, ObjectWriter, StagedDay
from bidwright.storage.schemas.goals import GOALS
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import compute_fingerprint, encode_parquet

LIFTED_NOTE = "This ingest lifts the {column} limit of {names}."
RETAINED_NOTE = "The input omits the {column} limit of {names}, which is kept. To lift it, leave its cell empty."


def prepare_goals(request: IngestRequest, settings: Settings, writer: ObjectWriter) -> Iterator[StagedDay]:
    """Yield each day of `request`, with its new cells merged into the stored ones.

    Only `request.replace` together with `request.force` discards the stored rows of those days.
    """
    new_goals = read_new_goals(request, settings)
    stored_tables = read_day_tables(writer.store, date.max)
    is_reset = request.replace and request.force
    reset_days = {*new_goals.rows_by_day, *request.previous_days} & stored_tables.keys() if is_reset else set()
    kept_tables = {day: table for day, table in stored_tables.items() if day not in reset_days}
    tables, overwritten_limits, retained_limits = {}, {}, []
    for day, new_rows in new_goals.rows_by_day.items():
        stored_rows = decode_day_goals(kept_tables[day]) if day in kept_tables else {}
        overwritten_limits[day], omitted_limits = _compare_limits(day, stored_rows, new_rows, request)
        retained_limits += omitted_limits
        merged_rows = {key: stored_rows.get(key, {}) | row for key, row in new_rows.items()}
        if rows := stored_rows | merged_rows:
            tables[day] = encode_day_goals(rows)

    stored_history, history = resolve_history(stored_tables), resolve_history(kept_tables | tables)
    validate_last_lines(new_goals, stored_history, history)
    validate_undated_goals(new_goals, kept_tables)
    validate_resolved_rows(new_goals, history)
    lifted_limits = set(find_lifted_limits(history)) - set(find_lifted_limits(stored_history))
    notes = [
        *describe_limits(lifted_limits.union(*overwritten_limits.values()), LIFTED_NOTE),
        *describe_limits(retained_limits, RETAINED_NOTE),
        *request.describe_unread_columns(),
    ]
    # A limit that is lifted retroactively applied up to the latest plan, so reports name it from that day.
    last_planned_day = max(writer.store.list_days("bids"), default=UNDATED)
    for day, table in sorted(tables.items()):
        late_lifts = [limit for limit in lifted_limits if limit.day == day < last_planned_day]
        limits = [limit._replace(day=max(day, last_planned_day)) for limit in overwritten_limits[day] + late_lifts]
        yield _stage_day(day, table, limits, notes, writer)
    for day in sorted(reset_days - tables.keys()):
        yield StagedDay(day, compute_fingerprint(None), {}, InputMetadata(row_count=0))


def _compare_limits(
    day: date, stored_rows: DayGoals, new_rows: DayGoals, request: IngestRequest
) -> tuple[list[Limit], list[Limit]]:
    """Return the stored limits that `new_rows` lift, and those that they omit from a file or day that they replace."""
    lifted_limits, omitted_limits, replaced_files = [], [], request.replaced_files
    for key, stored_row in stored_rows.items():
        new_row = new_rows.get(key, {})
        for column, value in stored_row.items():
            if not is_limit(column, value) or is_limit(column, new_row.get(column)):
                continue
            if column in new_row:
                lifted_limits.append(Limit.from_cell(day, key, column, value))
            elif request.replace or stored_row["file"] in replaced_files:
                omitted_limits.append(Limit.from_cell(day, key, column, value))
    return lifted_limits, omitted_limits


def _stage_day(
    day: date, table: pa.Table, retroactive_lifts: list[Limit], notes: list[str], writer: ObjectWriter
) -> StagedDay:
    tables, content = {GOALS.name: table}, table.select(GOALS_TABLE_SCHEMA.names).to_pydict()
    # Omitted where all true, so that unchanged goals stored without presence columns keep their fingerprint.
    content |= {flag: table[flag].to_pylist() for flag in PRESENCE_COLUMNS.values() if not table[flag].to_numpy().all()}
    if limits := sorted({*read_retroactive_lifts(writer.store, writer.find_manifest(day)), *retroactive_lifts}):
        content[RETROACTIVE_TABLE] = [limit._asdict() for limit in limits]
        tables[RETROACTIVE_TABLE] = pa.Table.from_pylist(content[RETROACTIVE_TABLE])
    objects = {name: [writer.put_object(day, encode_parquet(rows), len(rows))] for name, rows in tables.items()}
    return StagedDay(day, compute_fingerprint(content), objects, InputMetadata(row_count=len(table), notes=notes))
