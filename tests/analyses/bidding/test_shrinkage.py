"""The cap on thin curves, judged by true spend on unseen days."""

from datetime import timedelta

import numpy as np

from bidwright.analyses.bidding import shrinkage
from bidwright.analyses.replay.auction import COST, GMV, IMPRESSIONS
from bidwright.analyses.simulator.market import Market
from tests.support.closed_loop import ingest_columns, read_take_rates
from tests.support.projects import MONDAY, create_project


def test_shrinkage_halves_overspending_of_small_campaigns(tmp_path, monkeypatch):
    market = Market(campaign_count=1500, ads_per_campaign=2, auction_count=3000)
    days = [MONDAY + timedelta(offset) for offset in range(14)]

    def sum_by_campaign(days, take_rates=None):
        totals = np.mean([market.compute_true_totals(day, take_rates) for day in days], axis=0)
        return totals.reshape(len(market.campaign_ids), 2, -1).sum(axis=1)

    daily_wins, baseline = sum_by_campaign(days[:7])[:, IMPRESSIONS], sum_by_campaign(days[7:])
    is_small = (daily_wins >= 1) & (daily_wins < 3)

    def evaluate_plan(name):
        project = create_project(tmp_path / name)
        for day in days[:7]:
            ingest_columns(project, day, market.log(day))
        project.run(days[6], ["gate"])
        assert "held" not in project.table("checks")["status"].to_pylist()
        totals = sum_by_campaign(days[7:], read_take_rates(project, days[6], market))
        return np.mean(totals[is_small, COST] > 1.2 * baseline[is_small, COST]), totals[:, GMV].sum()

    overspending_share, gmv = evaluate_plan("shrunk")
    monkeypatch.setattr(shrinkage, "MIN_POOL_SIZE", 10**9)
    unshrunk_share, unshrunk_gmv = evaluate_plan("unshrunk")
    assert overspending_share < unshrunk_share / 2
    assert gmv > max(0.98 * unshrunk_gmv, baseline[:, GMV].sum())
