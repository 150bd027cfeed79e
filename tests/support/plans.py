"""Plans on small logs, and the invariants that every plan must satisfy."""

from collections import defaultdict
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bidwright.analyses.simulator.market import Market
from bidwright.tasks.bids import BidsMetadata
from tests.support import oracle
from tests.support.projects import MONDAY, create_project

COLUMNS = ("auction_id", "ad_id", "campaign_id", "keyword", "bid", "keyword_bid", "pctr", "pcvr", "item_price")
DEFAULT_MARKET = {"campaign_count": 6, "ads_per_campaign": 3, "auction_count": 800, "depth": 6}


def simulate_rows(day_count=1, take_rates=None, **market_options):
    """Return simulated auction rows as dicts, for `day_count` days from MONDAY."""
    market, rows = Market(**DEFAULT_MARKET | market_options), []
    for day in (MONDAY + timedelta(offset) for offset in range(day_count)):
        log = pa.table(market.log(day, take_rates)).select(COLUMNS)
        rows += [row | {"day": day} for row in log.to_pylist()]
    return rows


def create_project_from_rows(directory, rows, goals=(), slots=(1.0, 0.7, 0.5), reserve=0.02, **bid_settings):
    """Create a project, and ingest the dicts in `rows` as auctions and those in `goals` as goals."""
    bids_toml = "".join(f"{name} = {value!r}\n" for name, value in bid_settings.items())
    project = create_project(directory, f"[auction]\nslots = {list(slots)}\nreserve = {reserve}\n[bids]\n{bids_toml}")
    for kind, records in (("auctions", rows), ("goals", goals)):
        if records:
            null_record, path = ({name: None for record in records for name in record}, directory / f"{kind}.parquet")
            pq.write_table(pa.Table.from_pylist([null_record | record for record in records]), path)
            project.ingest(kind, path, replace=True, force=True)
    return project


class CheckedPlan:
    """Runs the `bids` stage, and asserts that totals match the oracle and that statuses and reasons are true."""

    def __init__(self, directory, rows, goals=(), **settings):
        self.project = create_project_from_rows(directory, rows, goals, **settings)
        self.rows, self.goals = rows, goals
        day = max(row["day"] for row in rows)
        self.project.run(day, only=["bids"])
        self.ads = {row["ad_id"]: row for row in self.project.table("bids").to_pylist()}
        self.campaigns = {row["campaign_id"]: row for row in self.project.table("campaigns").to_pylist()}
        self.metadata = BidsMetadata.from_manifest(self.project.store.get_head("bids", day))
        self.take_rates = {ad_id: ad["take_rate"] for ad_id, ad in self.ads.items()}
        self._check_totals()
        for ad in self.ads.values():
            self._check_ad(ad)
        for campaign_id, campaign in self.campaigns.items():
            self._check_campaign(campaign, self.list_ads(campaign_id))

    def list_ads(self, campaign_id):
        """Return the campaign's rows of the `bids` table."""
        return [ad for ad in self.ads.values() if ad["campaign_id"] == campaign_id]

    def _get_goal_value(self, ad, name):
        """Return `name` from the ad's goals, else its campaign's goals, else the settings."""
        rows = [row for row in self.goals if row.get("ad_id") == ad["ad_id"]]
        rows += [row for row in self.goals if row["campaign_id"] == ad["campaign_id"] and "ad_id" not in row]
        default = getattr(self.project.settings.bids, name, None)
        return next((row[name] for row in rows if name in row), default)

    def _check_totals(self):
        auction, days = self.project.settings.auction, sorted({row["day"] for row in self.rows})
        days_by_ad = defaultdict(set)
        for row in self.rows:
            days_by_ad[row["ad_id"]].add(row["day"])
        for prefix, rates in (("", self.take_rates), ("base_", dict.fromkeys(self.take_rates))):
            for ad_id, totals in oracle.replay_rows(self.rows, auction.slots, auction.reserve, rates).items():
                day_count = len(days) - days.index(min(days_by_ad[ad_id]))
                for measure in ("cost", "gmv", "impressions"):
                    assert self.ads[ad_id][prefix + measure] == pytest.approx(totals[measure] / day_count, 1e-9, 0)

    def _check_ad(self, ad):
        reason, step_factor = ad["reason"], 1 + self.project.settings.bids.max_step
        assert reason
        assert (ad["status"] == "keyword") == (ad["take_rate"] is None)
        if self._get_goal_value(ad, "frozen") or self._get_goal_value(ad, "goal") == "off":
            assert ad["take_rate"] is None
        if ad["take_rate"] is None:
            return
        alpha_min, alpha_max = self._get_goal_value(ad, "alpha_min"), self._get_goal_value(ad, "alpha_max")
        assert alpha_min * (1 - 1e-9) <= ad["alpha"] <= alpha_max * (1 + 1e-9)
        assert (reason == "at alpha_min") == (ad["alpha"] < alpha_min * (1 + 1e-10))
        if reason != "at alpha_min":
            assert ad["take_rate"] <= ad["neutral_rate"] * step_factor * (1 + 1e-9)
        if not reason.startswith(("at alpha", "cut past max_step")):
            assert ad["take_rate"] >= ad["neutral_rate"] / step_factor * (1 - 1e-9)

    def _check_campaign(self, campaign, ads):
        status, reason, cost = campaign["status"], campaign["reason"], campaign["cost"]
        assert reason
        for name in ("cost", "gmv", "base_cost", "base_gmv"):
            assert campaign[name] == pytest.approx(sum(ad[name] for ad in ads), 1e-9, 0)
        beta, tolerance, budget, min_roi = (
            self._get_goal_value(ads[0], name) for name in ("beta", "tolerance", "daily_budget", "min_roi")
        )
        budget = np.inf if budget is None else budget
        max_cost = min(beta * campaign["base_cost"], budget)
        is_over_band = cost > min(1.01 * max_cost, budget) * (1 + 1e-9)
        is_under_band = cost < max_cost * (1 - tolerance / beta) * (1 - 1e-9)
        if status == "off" or "none of its ads may move" in reason or (is_over_band and status == "keyword"):
            assert all(ad["take_rate"] is None and "keyword bids are" not in ad["reason"] for ad in ads)
            return
        assert (status == "over_band", status == "under_band") == (is_over_band, is_under_band)
        if is_over_band:  # allowed only if no take rate can be lowered
            fixed_reasons = ("frozen", "too little data", "no predicted", "in no auction")
            assert all(ad["reason"].startswith(("at alpha_min", *fixed_reasons)) for ad in ads)
        else:
            is_below_min_roi = campaign["gmv"] < (min_roi or 0) * cost * (1 - 1e-9)
            assert reason.startswith("below min_roi") == is_below_min_roi
        if not is_over_band and not is_under_band:
            assert (status == "planned") == any(ad["take_rate"] is not None for ad in ads)


def generate_plan_inputs(seed):
    """Return random rows, goals and settings: sparse or dense logs, with conflicting constraints."""
    rng = np.random.default_rng(seed)

    def choose_value(*choices):
        return choices[rng.integers(len(choices))]

    campaign_count, ads_per_campaign = choose_value(1, 2, 5), choose_value(1, 2, 4)
    logged_rates = choose_value(None, None, rng.uniform(0.1, 0.4, campaign_count * ads_per_campaign))
    rows = simulate_rows(
        choose_value(1, 2),
        logged_rates,
        seed=seed,
        campaign_count=campaign_count,
        ads_per_campaign=ads_per_campaign,
        auction_count=choose_value(8, 40, 500),
    )
    goals = []
    for campaign_id in sorted({row["campaign_id"] for row in rows}):
        campaign_rows = [row for row in rows if row["campaign_id"] == campaign_id]
        approximate_cost = sum(row["pctr"] * row["bid"] for row in campaign_rows) / 5
        goal = {
            "goal": choose_value("gmv", "gmv", "per_ad", "style", "style_cost", "off"),
            "beta": choose_value(None, None, 0.5, 0.8, 1.3),
            "daily_budget": choose_value(None, None, approximate_cost * rng.random()),
            "min_roi": choose_value(None, None, rng.uniform(3, 15)),
        }
        goals.append({"campaign_id": campaign_id} | {key: value for key, value in goal.items() if value})
        if ad_goal := choose_value(None, None, {"frozen": True}, {"alpha_min": 1.2}, {"alpha_max": 0.7}):
            goals.append({"campaign_id": campaign_id, "ad_id": campaign_rows[0]["ad_id"]} | ad_goal)
    settings = {
        "slots": choose_value((1.0,), (1.0, 0.7, 0.5)),
        "reserve": choose_value(0.0, 0.02),
        "min_auctions": 1,
        "max_step": choose_value(0.0, 0.4, 0.4, 3.0),
    }
    return rows, goals, settings
