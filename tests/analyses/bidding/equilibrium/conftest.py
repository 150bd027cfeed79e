"""An analytic market, whose optimal take rates have a closed form."""

import numpy as np
import pytest

from bidwright.analyses.bidding.equilibrium.state import IterationState
from bidwright.analyses.bidding.parameters import BidSettings
from bidwright.analyses.bidding.problem import AdArrays, BiddingProblem, CampaignArrays
from bidwright.analyses.replay import grid
from bidwright.analyses.replay.curves import Curves

POINTS = np.arange(*grid.to_grid_points(np.array([1 / 8, 8.0])))


class AnalyticMarket:
    """At take rate `r`, an ad costs `100 * r**2` and earns a GMV of `100 * value * r`.

    Keyword bids are equivalent to `r = 1`, and the alpha limits are 0.25 and 4 by default. For a given
    campaign cost, GMV is maximal where `r` is proportional to `value`.

    Args:
        values: (campaign_count, ads_per_campaign) each ad's ROI on its keyword bids.
        Other arguments: A scalar, or one value per campaign or ad. `settings` go to `BidSettings`.
    """

    def __init__(
        self,
        values,
        *,
        goal="gmv",
        beta=1.0,
        daily_budget=np.inf,
        min_roi=0.0,
        alpha_min=0.25,
        win_count=10_000.0,
        frozen=False,
        **settings,
    ):
        campaign_count, ads_per_campaign = np.shape(values)
        self.values = np.ravel(values).astype(float)
        ad_count = len(self.values)
        ad_index, ones = np.arange(ad_count), np.ones(ad_count)
        totals = np.array([self.compute_totals(rate * ones) for rate in grid.to_take_rates(POINTS)])
        impressions, _, _, cost, gmv = totals.T.reshape(5, -1)
        self.curves = Curves.from_cells(
            ad_count, ad_index.repeat(len(POINTS)), np.tile(POINTS, ad_count), cost, gmv, impressions
        )
        ads = AdArrays(
            campaign_index=ad_index // ads_per_campaign,
            auction_count=1e5 * ones,
            win_count=win_count * ones,
            is_active=ones > 0,
            tk=ones,
            neutral_rate=ones,
            base_totals=self.compute_totals(ones),
            alpha_min=alpha_min * ones,
            alpha_max=4 * ones,
            frozen=np.full(ad_count, frozen),
        )
        limits = (np.full(campaign_count, limit, float) for limit in (beta, 0.05, daily_budget, min_roi))
        campaigns = CampaignArrays(np.full(campaign_count, goal, object), *limits)
        self.problem = BiddingProblem(ads, campaigns, BidSettings(**settings))

    def compute_totals(self, take_rates, cost_factor=1.0):
        """Return totals, shape (ad_count, measure_count). `cost_factor` is the effect of rivals' changes."""
        rates = np.nan_to_num(take_rates, nan=1.0)
        impressions, cost, gmv = 1000 * rates, 100 * rates**2 * cost_factor, 100 * self.values * rates
        return np.column_stack([impressions, impressions / 10, impressions / 100, cost, gmv])

    def make_state(self, rates, cost_factor=1.0, round_index=5):
        """Return the state in which every group is planned at `rates`, by default after exploration."""
        rates, is_planned = np.full(len(self.values), rates, float), np.ones(self.problem.group_count, bool)
        totals = self.compute_totals(rates, cost_factor)
        return IterationState(self.problem, self.curves, rates, is_planned, totals, round_index)


@pytest.fixture
def make_market():
    return AnalyticMarket
