"""A synthetic sponsored-search market.

A campaign's ads belong to one product category and bid on its keywords, so they compete with each other as
well as with other campaigns. Keyword bids ignore the user's intent, which is what a take rate improves on.
"""

from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidwright.analyses.kernels import Floats, Ints, Mask
from bidwright.analyses.replay import auction
from bidwright.analyses.replay.auction import COST, KEYWORD_BIDS, MEASURES, Auctions
from bidwright.analyses.replay.parameters import AuctionSettings
from bidwright.analyses.simulator.effects import NO_EFFECTS, MarketEffects

AUCTION_SETTINGS = AuctionSettings(slots=(1.0, 0.7, 0.5), reserve=0.02)
TRAFFIC_BY_WEEKDAY = (1.04, 1.0, 0.98, 0.97, 0.92, 0.96, 1.13)  # multipliers, from Monday
INTENT_BY_WEEKDAY = (1.02, 1.0, 0.99, 0.98, 0.96, 1.0, 1.05)
CAMPAIGNS_PER_CATEGORY = 8
KEYWORDS_PER_CATEGORY = 16
SECONDS_PER_DAY = 86_400
BUDGET_REFERENCE_DAY = date(2000, 1, 4)  # a Tuesday, whose traffic is average

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Traffic:
    """A day's auctions under keyword bids. Each array has shape (row_count,); `keyword` is an index."""

    day: date
    auctions: Auctions
    keyword: Ints
    second_of_day: Ints
    true_ctr: Floats
    true_cvr: Floats


class Market:
    """A generator of auction logs. The same seed and day give the same traffic, regardless of the bids.

    Args:
        auction_count: The mean number of auctions per day.
        depth: The mean number of candidates per auction.
        bids_follow_value: Make every keyword bid the same multiple of the click's predicted value, so that
            take rates cannot improve on it.
        effects: Errors in `pcvr`, late sales, budgets, changes of level and truncation.
    """

    def __init__(
        self,
        seed: int = 1,
        *,
        campaign_count: int = 40,
        ads_per_campaign: int = 6,
        auction_count: int = 20_000,
        depth: int = 10,
        auction_settings: AuctionSettings = AUCTION_SETTINGS,
        bids_follow_value: bool = False,
        effects: MarketEffects = NO_EFFECTS,
    ) -> None:
        self.seed, self.auction_settings, self.effects = seed, auction_settings, effects
        self._auction_count, self._bids_follow_value = auction_count, bids_follow_value
        rng, ad_count = np.random.default_rng(seed), campaign_count * ads_per_campaign
        self.campaign_index = np.arange(ad_count) // ads_per_campaign
        self.ad_ids = np.array([f"ad-{index:06d}" for index in range(ad_count)])
        self.campaign_ids = np.array([f"campaign-{index:05d}" for index in range(campaign_count)])

        self._ctr = 0.04 * _draw_noise(rng, 0.35, ad_count)
        self._cvr = 0.03 * _draw_noise(rng, 0.45, ad_count)
        campaign_price = 45 * _draw_noise(rng, 0.4, campaign_count)
        self._item_price = np.round(campaign_price[self.campaign_index] * _draw_noise(rng, 0.35, ad_count), 2)
        self._ctr_bias, self._cvr_bias = _draw_noise(rng, 0.08, ad_count), _draw_noise(rng, 0.12, ad_count)

        categories = np.array_split(np.arange(ad_count), max(campaign_count // CAMPAIGNS_PER_CATEGORY, 1))
        bidders_per_keyword = min(2 * depth, min(map(len, categories)))
        self._bidders = np.array(  # ad indices, shape (keyword_count, bidders_per_keyword)
            [
                np.sort(rng.choice(category_ads, bidders_per_keyword, replace=False))
                for category_ads in categories
                for _ in range(KEYWORDS_PER_CATEGORY)
            ]
        )
        self._participation_rate = min(depth / bidders_per_keyword, 1)
        keyword_count = len(self._bidders)
        self.keywords = np.array([f"keyword-{index:05d}" for index in range(keyword_count)])
        popularity = rng.permutation(np.arange(5, keyword_count + 5) ** -0.7)
        self._keyword_share = popularity / popularity.sum()
        self._keyword_intent = _draw_noise(rng, 0.3, keyword_count)
        campaign_take_rate = 0.2 * _draw_noise(rng, 0.2, campaign_count)
        take_rate = campaign_take_rate[self.campaign_index] * _draw_noise(rng, 0.25, ad_count)
        estimated_intent = np.sqrt(self._keyword_intent)[:, None] * _draw_noise(rng, 0.2, self._bidders.shape)
        base_bid = take_rate * self._cvr * self._item_price
        self._keyword_bid = np.round(base_bid[self._bidders] * estimated_intent, 2).clip(0.01)
        self._pcvr_error = _draw_noise(rng, effects.pcvr_ad_bias_sigma, ad_count)
        self.daily_budgets = np.full(campaign_count, np.inf)
        if effects.budget_share:
            usual_cost = np.bincount(self.campaign_index, self.compute_true_totals(BUDGET_REFERENCE_DAY)[:, COST])
            self.daily_budgets[::4] = effects.budget_share * usual_cost[::4]

    def generate_traffic(self, day: date) -> Traffic:
        """Return the auctions of `day`, with each candidate's predicted and true rates."""
        rng = np.random.default_rng([self.seed, day.toordinal()])
        auction_count = rng.poisson(self._auction_count * TRAFFIC_BY_WEEKDAY[day.weekday()])
        keyword_count, bidders_per_keyword = self._bidders.shape
        auction_keyword = rng.choice(keyword_count, auction_count, p=self._keyword_share)
        second_of_day = np.sort(rng.beta(2.2, 1.7, auction_count) * SECONDS_PER_DAY).astype(np.int64)
        user_intent = _draw_noise(rng, 0.45, auction_count) * INTENT_BY_WEEKDAY[day.weekday()]
        is_candidate = rng.random((auction_count, bidders_per_keyword)) < self._participation_rate
        auction_index, bidder_index = np.nonzero(is_candidate)
        keyword_index, row_count = auction_keyword[auction_index], len(auction_index)
        ad_index = self._bidders[keyword_index, bidder_index]
        pctr = np.minimum(self._ctr[ad_index] * _draw_noise(rng, 0.3, row_count), 0.5)
        mean_cvr = self._cvr[ad_index] * self._keyword_intent[keyword_index] * user_intent[auction_index]
        signal = np.minimum(mean_cvr * _draw_noise(rng, 0.3, row_count), 0.5) * self.effects.get_true_level(day)
        true_ctr = np.minimum(pctr * self._ctr_bias[ad_index] * _draw_noise(rng, 0.15, row_count), 1)
        true_cvr = np.minimum(signal * self._cvr_bias[ad_index] * _draw_noise(rng, 0.25, row_count), 1)
        # Drawn last, so that the rest of the traffic is the same with and without effects.
        pcvr_error = self._pcvr_error[ad_index] * _draw_noise(rng, self.effects.pcvr_noise_sigma, row_count)
        pcvr = np.minimum(signal * pcvr_error * self.effects.get_pcvr_bias(day), 1)
        item_price = self._item_price[ad_index]
        bid = 0.2 * pcvr * item_price if self._bids_follow_value else self._keyword_bid[keyword_index, bidder_index]
        auctions = Auctions.from_arrays(
            starts=np.flatnonzero(np.diff(auction_index, prepend=-1, append=auction_count)),
            ad_index=ad_index.astype(np.int32),
            bid=bid,
            pctr=pctr,
            pcvr=pcvr,
            item_price=item_price,
            keyword_bid=bid,
            market_price=np.zeros(row_count),
        )
        return Traffic(day, auctions, keyword_index, second_of_day[auction_index], true_ctr, true_cvr)

    def log(
        self, day: date, take_rates: Floats | None = None, max_bid_ratio: float = 10.0, control_share: float = 0.0
    ) -> Columns:
        """Return the log of `day` as columns of the `auctions` input. The arguments are those of `generate_logs`."""
        return self.generate_logs(day, take_rates, max_bid_ratio, control_share)[0]

    def generate_logs(
        self, day: date, take_rates: Floats | None = None, max_bid_ratio: float = 10.0, control_share: float = 0.0
    ) -> tuple[Columns, Columns]:
        """Return the `auctions` of `day` with sampled clicks, and the `conversions` that follow them on any day.

        If sales have no lag, they are also in the column `sale` of the auctions.

        Args:
            take_rates: The live plan, in the order of `ad_ids`. NaN, the default, keeps an ad's keyword bids.
            max_bid_ratio: The cap on a bid, as a multiple of its keyword bid.
            control_share: The fraction of auctions kept on keyword bids, for an A/B test. Adds `bucket`.
        """
        traffic = self.generate_traffic(day)
        auctions, rng = traffic.auctions, np.random.default_rng([self.seed, day.toordinal(), 1])
        row_count, candidate_counts = len(auctions.ad_index), np.diff(auctions.starts)
        click_draws, sale_draws = rng.random((2, row_count))
        is_control = np.repeat(rng.random(len(candidate_counts)) < control_share, candidate_counts)
        plan_bids = self._compute_bids(auctions, take_rates, max_bid_ratio)
        bids = np.where(is_control, auctions.keyword_bid, plan_bids)
        is_active = self._find_active_rows(traffic, bids)
        winners, ranks, prices, click_rates = self._run_auctions(traffic, bids * is_active)
        slot, paid, clicked = np.zeros(row_count, np.int64), np.zeros(row_count), np.zeros(row_count, bool)
        slot[winners], paid[winners] = ranks + 1, prices / auctions.pctr[winners]
        clicked[winners] = click_draws[winners] < click_rates
        columns: Columns = {
            "timestamp": np.datetime64(day, "s") + traffic.second_of_day,
            "auction_id": np.repeat(np.arange(len(candidate_counts)), candidate_counts),
            "ad_id": self.ad_ids[auctions.ad_index],
            "campaign_id": self.campaign_ids[self.campaign_index[auctions.ad_index]],
            "keyword": self.keywords[traffic.keyword],
            "bid": bids,
            "keyword_bid": auctions.keyword_bid,
            "pctr": auctions.pctr,
            "pcvr": auctions.pcvr,
            "item_price": auctions.item_price,
            "slot": slot,
            "paid": paid,
            "clicked": clicked,
            "sale": auctions.item_price * (clicked & (sale_draws < traffic.true_cvr)),
        }
        if control_share:
            columns["bucket"] = np.where(is_control, "control", "plan")
        sale_rows = np.flatnonzero(columns["sale"])
        lag_seconds = (self.effects.draw_lag_days(rng, len(sale_rows)) * SECONDS_PER_DAY).astype(np.int64)
        conversions = {name: columns[name][sale_rows] for name in ("timestamp", "auction_id", "ad_id", "sale")}
        conversions["click_day"] = np.full(len(sale_rows), np.datetime64(day))
        if self.effects.mean_lag_days:
            conversions["timestamp"] += lag_seconds
            del columns["sale"]
        is_logged = is_active
        if candidate_count := self.effects.logged_candidate_count:
            order = np.lexsort((-bids * is_active * auctions.pctr, columns["auction_id"]))
            is_logged[order] &= np.arange(row_count) - auctions.starts[columns["auction_id"]] < candidate_count
        return columns if is_logged.all() else {
            name: values[is_logged] for name, values in columns.items()
        }, conversions

    def compute_true_totals(self, day: date, take_rates: Floats | None = None, max_bid_ratio: float = 10.0) -> Floats:
        """Return each ad's expected `MEASURES` under the true rates, shape (ad_count, measure_count)."""
        traffic = self.generate_traffic(day)
        auctions = traffic.auctions
        bids = self._compute_bids(auctions, take_rates, max_bid_ratio)
        winners, _, prices, clicks = self._run_auctions(traffic, bids * self._find_active_rows(traffic, bids))
        conversions = clicks * traffic.true_cvr[winners]
        amounts = {
            "impressions": np.ones(len(winners)),
            "clicks": clicks,
            "conversions": conversions,
            "cost": clicks * prices / auctions.pctr[winners],
            "gmv": conversions * auctions.item_price[winners],
        }
        return np.column_stack(
            [np.bincount(auctions.ad_index[winners], amounts[name], len(self.ad_ids)) for name in MEASURES]
        )

    def _compute_bids(self, auctions: Auctions, take_rates: Floats | None, max_bid_ratio: float) -> Floats:
        rates = np.full(len(self.ad_ids), KEYWORD_BIDS) if take_rates is None else np.array(take_rates, float)
        return auction.compute_bids(auctions, rates, max_bid_ratio)

    def _find_active_rows(self, traffic: Traffic, bids: Floats) -> Mask:
        """Return the rows up to the auction in which their campaign's expected spend reaches its daily budget."""
        auctions, is_active = traffic.auctions, np.ones(len(bids), bool)
        row_campaign = self.campaign_index[auctions.ad_index]
        remaining_campaigns = np.flatnonzero(np.isfinite(self.daily_budgets)).tolist()
        while remaining_campaigns:  # an exit changes the others' later costs, so each pass applies only the first
            winners, _, prices, clicks = self._run_auctions(traffic, bids * is_active)
            costs, exits = clicks * prices / auctions.pctr[winners], []
            for campaign in remaining_campaigns:
                spend = np.cumsum(costs * (row_campaign[winners] == campaign))
                exits += [(row, campaign) for row in winners[spend >= self.daily_budgets[campaign]][:1]]
            if not exits:
                break
            row, campaign = min(exits)
            next_start = auctions.starts[np.searchsorted(auctions.starts, row, "right")]
            is_active[next_start:] &= row_campaign[next_start:] != campaign
            remaining_campaigns.remove(campaign)
        return is_active

    def _run_auctions(self, traffic: Traffic, bids: Floats) -> tuple[Ints, Ints, Floats, Floats]:
        """Return each winner's row index, rank, price and true click probability in its slot."""
        settings = self.auction_settings
        winners, ranks, prices = auction.rank_candidates(traffic.auctions, bids, settings).get_winners()
        return winners, ranks, prices, np.array(settings.slots)[ranks] * traffic.true_ctr[winners]


def _draw_noise(rng: np.random.Generator, sigma: float, shape: int | tuple[int, ...]) -> Floats:
    """Draw log-normal multipliers with a mean of 1."""
    return np.exp(sigma * rng.standard_normal(shape) - sigma**2 / 2)
