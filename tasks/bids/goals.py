"""The effective goals of a day, as arrays over ads and their campaigns."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidwright.analyses.bidding.parameters import BidSettings
from bidwright.analyses.bidding.problem import CampaignArrays
from bidwright.analyses.kernels import Floats, Ints, Mask
from bidwright.storage.ingest.goal_history import GOALS_TABLE_SCHEMA, build_key_array, list_goal_manifests, read_goals
from bidwright.storage.ingest.goal_limits import describe_limits, find_lifted_limits, is_limit, read_retroactive_lifts
from bidwright.tasks.core.formatting import format_names
from bidwright.tasks.core.stage import StageContext

NO_GOALS = GOALS_TABLE_SCHEMA.empty_table()
LIFT_NOTE_DAYS = 7  # more than one, because the run for the day of a lift may fail or be skipped
LIFTED_NOTE = "The goals recently lifted the {column} limit of {names}."


@dataclass(frozen=True)
class GoalArrays:
    """Goals with defaults applied. `campaign_ids` (sorted) and `campaigns` are per campaign; the arrays per ad."""

    campaign_ids: pa.Array
    campaigns: CampaignArrays
    campaign_index: Ints
    alpha_min: Floats
    alpha_max: Floats
    frozen: Mask
    notes: list[str]


def list_goal_fingerprints(context: StageContext) -> object:
    """Return the day and fingerprint of each goals manifest that applies on the context's day."""
    return [(goals.day, goals.fingerprint) for goals in list_goal_manifests(context.store, context.day)]


def get_effective_goals(context: StageContext, ad_ids: pa.Array, ad_campaign_ids: pa.Array) -> GoalArrays:
    """Return the goals that apply on the context's day. `ad_campaign_ids` has the campaign of each ad."""
    goal_table = read_goals(context.store, context.day)
    goals = build_goal_arrays(goal_table, context.settings.bids, ad_ids, ad_campaign_ids)
    return replace(goals, notes=[*_describe_lifted_limits(context, goal_table), *goals.notes])


def build_goal_arrays(
    goal_table: pa.Table, settings: BidSettings, ad_ids: pa.Array, ad_campaign_ids: pa.Array
) -> GoalArrays:
    """Resolve `goal_table`, newest rows first. An ad's row overrides its campaign's, which overrides `settings`."""
    campaign_ids = pc.unique(ad_campaign_ids).sort()
    campaign_index = pc.index_in(ad_campaign_ids, campaign_ids).to_numpy().astype(np.int64)
    campaign_goals = goal_table.filter(goal_table["ad_id"].is_null())
    ad_goals = goal_table.filter(goal_table["ad_id"].is_valid())
    campaign_rows = lookup_rows(campaign_goals, "campaign_id", campaign_ids)
    ad_rows = lookup_rows(ad_goals, "ad_id", ad_ids)
    campaigns = CampaignArrays(
        goal=_get_column(campaign_rows, "goal", settings.goal),
        beta=_get_column(campaign_rows, "beta", settings.beta),
        tolerance=_get_column(campaign_rows, "tolerance", settings.tolerance),
        daily_budget=_get_column(campaign_rows, "daily_budget", np.inf),
        min_roi=_get_column(campaign_rows, "min_roi", 0.0),
    )
    campaign_limits = _resolve_alpha_limits(campaign_rows, settings.alpha_min, settings.alpha_max)
    alpha_min, alpha_max = _resolve_alpha_limits(ad_rows, *(limit[campaign_index] for limit in campaign_limits))
    frozen = _get_column(campaign_rows, "frozen", False)[campaign_index]
    frozen |= _get_column(ad_rows, "frozen", False)
    notes = [
        *_describe_unknown_ids("campaign", campaign_goals["campaign_id"], campaign_ids),
        *_describe_unknown_ids("ad", ad_goals["ad_id"], ad_ids),
    ]
    return GoalArrays(campaign_ids, campaigns, campaign_index, alpha_min, alpha_max, frozen, notes)


def lookup_rows(table: pa.Table, key_column: str, ids: pa.Array) -> pa.Table:
    """Return, for each of `ids`, the first row with that value in `key_column`, or else a row of nulls."""
    return table.take(pc.index_in(ids, table[key_column].combine_chunks()))


def _get_column(table: pa.Table, name: str, default: object) -> NDArray[Any]:
    return np.array(table[name].fill_null(default))


def _resolve_alpha_limits(
    rows: pa.Table, inherited_min: Floats | float, inherited_max: Floats | float
) -> tuple[Floats, Floats]:
    """Fill null limits with inherited ones, clamped so that they do not cross a row's explicit limit."""
    explicit_min, explicit_max = rows["alpha_min"].to_numpy(), rows["alpha_max"].to_numpy()
    return (
        np.where(np.isnan(explicit_min), np.fmin(inherited_min, explicit_max), explicit_min),
        np.where(np.isnan(explicit_max), np.fmax(inherited_max, explicit_min), explicit_max),
    )


def _describe_lifted_limits(context: StageContext, goal_table: pa.Table) -> list[str]:
    """Name the limits that were lifted in the last LIFT_NOTE_DAYS days, and not set again since."""
    first_day = context.day - timedelta(LIFT_NOTE_DAYS - 1)
    limits = find_lifted_limits(goal_table, first_day)
    for manifest in list_goal_manifests(context.store, context.day):
        retroactive_lifts = read_retroactive_lifts(context.store, manifest)
        limits += [limit for limit in retroactive_lifts if first_day <= limit.day <= context.day]
    if not limits:
        return []
    keys = pa.array([f"{limit.key_type} {limit.key_id}" for limit in limits])
    rows = goal_table.take(pc.index_in(keys, build_key_array(goal_table))).to_pylist()
    still_lifted = (
        limit for limit, row in zip(limits, rows, strict=True) if not is_limit(limit.column, row[limit.column])
    )
    return describe_limits(still_lifted, LIFTED_NOTE)


def _describe_unknown_ids(noun: str, goal_ids: pa.ChunkedArray, logged_ids: pa.Array) -> list[str]:
    ids = pc.unique(goal_ids.filter(pc.invert(pc.is_in(goal_ids, logged_ids)))).sort().to_pylist()
    return [f"Goals name {len(ids)} {noun}(s) with no auctions here: {format_names(ids)}."] if ids else []
