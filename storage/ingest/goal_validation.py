"""Validation of new goals together with the stored goals whose values they inherit or override."""

from collections.abc import Mapping
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.goal_files import NewGoals
from bidwright.storage.ingest.goal_history import VALUE_COLUMNS, DayGoals, GoalKey, GoalRow, decode_day_goals, get_key
from bidwright.storage.ingest.goal_limits import is_limit
from bidwright.storage.ingest.request import UNDATED

MAX_BETA_WITHOUT_BUDGET = 10  # a larger value is probably a percentage


def validate_undated_goals(new_goals: NewGoals, stored_tables: Mapping[date, pa.Table]) -> None:
    """Reject a changed undated cell that a stored dated cell would override with another value."""
    if not (undated := new_goals.rows_by_day.get(UNDATED)) or not stored_tables.keys() - {UNDATED}:
        return
    stored_undated: DayGoals = decode_day_goals(stored_tables[UNDATED]) if UNDATED in stored_tables else {}
    for day in sorted(stored_tables.keys() - {UNDATED}):
        for key, dated_row in decode_day_goals(stored_tables[day]).items():
            for column, value in undated.get(key, {}).items() - stored_undated.get(key, {}).items():
                if column in VALUE_COLUMNS and dated_row.get(column, value) != value:
                    raise InvalidInputError(
                        f"{new_goals.locations[UNDATED, key]} has no date, so the dated goal already stored for "
                        f"{key[0]} {key[1]!r} would override it. Add a day column, or pass --day with the first day "
                        "that it holds for."
                    )


def validate_last_lines(new_goals: NewGoals, stored_history: pa.Table, history: pa.Table) -> None:
    """Reject a last line without a line break if it lifts a limit, or has only the leading digits of one.

    Other such lines are accepted, because many editors write no final line break.
    """
    for day, key, columns, location in new_goals.unterminated_rows:
        row = new_goals.rows_by_day[day][key]
        earlier_row = _find_latest_row(stored_history.filter(pc.field("day") <= day), key)
        if earlier_row.get("day") != day:
            earlier_row = _find_latest_row(history.filter(pc.field("day") < day), key)
        for column in columns:
            if column in row and _is_possible_truncation(column, row[column], earlier_row.get(column)):
                raise InvalidInputError(
                    f"{location}, column {column!r}: the file may be truncated, because this line has no line "
                    f"break and would lift or shorten the {column} of {key[0]} {key[1]!r}, which is "
                    f"{earlier_row[column]}. Copy the file again or, if the line is complete, end it with a line break."
                )


def validate_resolved_rows(new_goals: NewGoals, history: pa.Table) -> None:
    """Reject contradictory values in the new rows, and in the later rows that inherit from them."""
    is_beta_unbounded = (pc.field("beta") > MAX_BETA_WITHOUT_BUDGET) & pc.field("daily_budget").is_null()
    for row in history.filter(is_beta_unbounded | (pc.field("alpha_min") > pc.field("alpha_max"))).to_pylist()[::-1]:
        key = get_key(row)
        days = [day for day, rows in new_goals.rows_by_day.items() if day <= row["day"] and key in rows]
        if not days:
            continue
        location, new_row = new_goals.locations[max(days), key], new_goals.rows_by_day[max(days)][key]
        is_crossed = (row["alpha_min"] or 0) > (row["alpha_max"] or float("inf"))
        columns = ("alpha_min", "alpha_max") if is_crossed else ("beta", "daily_budget")
        is_inherited = any(new_row.get(name) != row[name] for name in columns)
        since = "" if row["day"] == UNDATED else f" from {row['day']}"
        context = f"with the other goals of {key[0]} {key[1]!r}{since}, " if is_inherited else ""
        if is_crossed:
            raise InvalidInputError(
                f"{location}, column 'alpha_min': {context}{row['alpha_min']:g} is above alpha_max, "
                f"{row['alpha_max']:g}. Swap or correct them."
            )
        raise InvalidInputError(
            f"{location}, column 'beta': {context}this would spend {row['beta']:g} times the baseline. For a "
            f"percentage, write {row['beta'] / 100:g} or {row['beta']:g}%; "
            f"a beta above {MAX_BETA_WITHOUT_BUDGET} needs a daily_budget."
        )


def _find_latest_row(history: pa.Table, key: GoalKey) -> GoalRow:
    is_campaign = pc.field("ad_id").is_null() & (pc.field("campaign_id") == key[1])
    rows = history.filter(pc.field("ad_id") == key[1] if key[0] == "ad" else is_campaign)
    return next(iter(rows[:1].to_pylist()), {})


def _is_possible_truncation(column: str, value: object, earlier_value: object) -> bool:
    if value == earlier_value or not is_limit(column, earlier_value):
        return False
    if not (isinstance(value, float) and isinstance(earlier_value, float)):
        return not is_limit(column, value)
    spellings = [earlier_value, earlier_value * 100] if column == "beta" else [earlier_value]  # 0.9 or 90%
    digits, *earlier_digits = (f"{number:.15g}".replace(".", "") for number in (value, *spellings))
    return not is_limit(column, value) or any(text.startswith(digits) for text in earlier_digits)
