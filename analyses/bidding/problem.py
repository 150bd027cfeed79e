"""The bidding problem: the ads, their campaigns' goals, and the constraints derived from both."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidwright.analyses.bidding.parameters import BidSettings
from bidwright.analyses.kernels import Floats, Ints, Mask
from bidwright.analyses.replay.auction import COST, GMV, IMPRESSIONS
from bidwright.analyses.replay.curves import ROUNDING_TOLERANCE

Strings = NDArray[np.object_]

MANY_WINS_THRESHOLD = 200  # with fewer wins, a curve is a coarse step function that interpolates poorly
MIN_WINNER_SHARE = 0.99  # of the rows of a log of only winners, allowing for rounded prices
NEGLIGIBLE_SHARE = 0.01  # a share of the groups, or of baseline cost, that does not justify another replay


@dataclass(frozen=True)
class AdArrays:
    """Per-ad inputs, of shape (ad_count,) unless stated.

    Attributes:
        auction_count, win_count: Auctions entered in the whole window, and won on keyword bids.
        is_active: The ad entered an auction on the window's last logged day.
        tk: The take rate that its keyword bids imply; NaN if it has no predicted value.
        neutral_rate: The take rate that would spend what its logged bids spent.
        base_totals: (ad_count, measure_count) daily means when every ad bids its keyword bids.
        is_inconsistent: Its bids or values on one day of the window are in another unit than on the rest.
        day_count: The number of days that its daily means average.
    """

    campaign_index: Ints
    auction_count: Floats
    win_count: Floats
    is_active: Mask
    tk: Floats
    neutral_rate: Floats
    base_totals: Floats
    alpha_min: Floats
    alpha_max: Floats
    frozen: Mask
    is_inconsistent: Mask | np.bool_ = np.False_
    day_count: Floats | float = 1.0

    @property
    def wins_every_auction(self) -> Mask:
        """Whether keyword bids win all of the ad's logged auctions, as in a log of only winners."""
        return self.win_count >= MIN_WINNER_SHARE * self.auction_count

    def clear_base_totals(self, is_cleared: Mask) -> "AdArrays":
        """Return a copy in which the selected ads have `base_totals` of zero."""
        return replace(self, base_totals=self.base_totals * ~is_cleared[:, None])


@dataclass(frozen=True)
class CampaignArrays:
    """Per-campaign goals, shape (campaign_count,). If unset, `daily_budget` is infinite and `min_roi` is 0."""

    goal: Strings
    beta: Floats
    tolerance: Floats
    daily_budget: Floats
    min_roi: Floats


class GroupMembers(NamedTuple):
    """The adjustable ads of group `g` are `ad_index[offsets[g]:offsets[g + 1]]`."""

    offsets: Ints
    ad_index: Ints

    @staticmethod
    def from_group_index(group_index: Ints, group_count: int, is_adjustable: Mask) -> "GroupMembers":
        """Index the adjustable ads by `group_index`, shape (ad_count,)."""
        ads = np.flatnonzero(is_adjustable)
        ends = np.cumsum(np.bincount(group_index[ads], minlength=group_count))
        return GroupMembers(np.concatenate([[0], ends]), ads[np.argsort(group_index[ads], kind="stable")])


class BiddingProblem:
    """The constraints on a plan, by ad and by group.

    A group is a set of ads that share a cost band: a campaign, or one adjustable ad of a `per_ad` campaign.
    An ad that is not adjustable is fixed: it keeps its keyword bids, and its cost counts toward its group's.

    Attributes of shape (ad_count,):
        fixed_reason: Why the ad is fixed; empty if it is adjustable.
        min_rate, max_rate: `alpha_min` and `alpha_max` as take rates. These are hard limits.
        min_step_rate, max_step_rate: The step range: within `max_step` of the neutral rate, and those limits.
        is_capped: `cap_rates` has lowered its `max_step_rate`.

    Attributes of shape (group_count,):
        max_cost, min_cost_ratio: The band is from `min_cost_ratio * max_cost` to `max_cost`.
        min_roi: 0 in a `per_ad` campaign, where the limit applies only to the campaign as a whole.
        allows_keyword_bids: The alpha limits of all its adjustable ads include 1.
    """

    def __init__(self, ads: AdArrays, campaigns: CampaignArrays, settings: BidSettings) -> None:
        self.ads, self.campaigns, self.settings = ads, campaigns, settings
        ad_goal, min_auctions = campaigns.goal[ads.campaign_index], settings.min_auctions
        self.ad_count, self.campaign_count = len(ad_goal), len(campaigns.goal)
        fixed_conditions = {
            "the campaign's goal is off": ad_goal == "off",
            "frozen": ads.frozen,
            "no predicted GMV, or no keyword bid": ~(ads.tk > 0),
            f"too little data: fewer than {min_auctions} auctions": ads.auction_count < min_auctions,
            "its keyword_bid, pcvr or item_price changes too much between days": ads.is_inconsistent,
            "in no auction on the last logged day": ~ads.is_active,
        }
        self.fixed_reason: Strings = select_first_label(fixed_conditions, "")
        self.is_adjustable: Mask = self.fixed_reason == ""
        self._set_rate_limits()
        self._set_groups(ad_goal)
        self._set_bands()

    def sum_by_group(self, ad_values: Floats | Mask) -> Floats:
        """Sum an array of shape (ad_count,) to shape (group_count,)."""
        return np.bincount(self.group_index, ad_values, self.group_count).astype(float)

    def sum_by_campaign(self, ad_values: Floats | Mask) -> Floats:
        """Sum an array of shape (ad_count,) to shape (campaign_count,)."""
        return np.bincount(self.ads.campaign_index, ad_values, self.campaign_count).astype(float)

    def is_negligible_spend(self, group_mask: Mask) -> bool:
        """Return whether the selected groups have at most NEGLIGIBLE_SHARE of the total baseline cost."""
        return bool(self.base_cost[group_mask].sum() <= NEGLIGIBLE_SHARE * self.base_cost.sum())

    def is_below_min_roi(self, ad_cost: Floats, ad_gmv: Floats) -> Mask:
        """Return whether each campaign's GMV over cost is below its `min_roi`."""
        min_gmv = self.campaigns.min_roi * self.sum_by_campaign(ad_cost)
        return self.sum_by_campaign(ad_gmv) < min_gmv * (1 - ROUNDING_TOLERANCE)

    def is_below_step_range(self, rates: Floats) -> Mask:
        """Return whether each group has an ad whose rate is lower than `max_step` allows."""
        return self.sum_by_group(rates < self.min_step_rate) > 0

    def compute_min_next_rates(self, rates: Floats) -> Floats:
        """Return each ad's lowest rate for the next round.

        A group may go below its step range only when all its ads are already at or below its lower end.
        """
        has_slack = self.sum_by_group(self.is_adjustable & (rates > self.min_step_rate)) > 0
        return np.where(has_slack[self.group_index], np.minimum(self.min_step_rate, rates), self.min_rate)

    def compute_objective(self, ad_cost: Floats, ad_gmv: Floats, ad_impressions: Floats) -> Floats:
        """Return what each group maximizes: its GMV, or `1 / (1 + relative deviation)` for a style goal."""
        if not self.has_style_goal.any():
            return self.sum_by_group(ad_gmv)
        amounts = np.where(self.equalizes_impressions, ad_impressions, ad_cost)
        deviation = compute_relative_deviation(amounts, self.group_index, self.group_count)
        return np.where(self.has_style_goal, np.nan_to_num(1 / (1 + deviation)), self.sum_by_group(ad_gmv))

    def _set_rate_limits(self) -> None:
        ads, step_factor = self.ads, 1 + self.settings.max_step
        tk = np.where(self.is_adjustable, ads.tk, 1.0)  # 1.0 keeps the unused rates of fixed ads finite
        neutral_rate = np.where(self.is_adjustable, ads.neutral_rate, 1.0)
        self.min_rate, self.max_rate = tk * ads.alpha_min, tk * ads.alpha_max
        self.min_step_rate = np.clip(neutral_rate / step_factor, self.min_rate, self.max_rate)
        self.max_step_rate = np.clip(neutral_rate * step_factor, self.min_rate, self.max_rate)
        self.neutral_rate = np.clip(neutral_rate, self.min_rate, self.max_rate)
        self.is_capped = np.zeros(self.ad_count, bool)

    def cap_rates(self, max_rates: Floats) -> None:
        """Lower the upper end of the step range to `max_rates`, shape (ad_count,), but not below its lower end."""
        self.is_capped |= max_rates < self.max_step_rate
        self.max_step_rate = np.clip(max_rates, self.min_step_rate, self.max_step_rate)
        self.neutral_rate = np.minimum(self.neutral_rate, self.max_step_rate)

    def _set_groups(self, ad_goal: Strings) -> None:
        ads, is_adjustable = self.ads, self.is_adjustable
        is_own_group = (ad_goal == "per_ad") & is_adjustable
        label = np.where(is_own_group, self.campaign_count + np.arange(self.ad_count), ads.campaign_index)
        _, first_ad, self.group_index = np.unique(label, return_index=True, return_inverse=True)
        self.group_count = len(first_ad)
        self.group_campaign, self.goal = ads.campaign_index[first_ad], ad_goal[first_ad]
        self.group_members = GroupMembers.from_group_index(self.group_index, self.group_count, is_adjustable)
        self.campaign_members = GroupMembers.from_group_index(ads.campaign_index, self.campaign_count, is_adjustable)
        self.has_adjustable_ads: Mask = np.diff(self.group_members.offsets) > 0
        self.win_count = self.sum_by_group(ads.win_count * is_adjustable)
        self.has_many_wins: Mask = self.win_count >= MANY_WINS_THRESHOLD
        self.has_style_goal: Mask = (self.goal == "style") | (self.goal == "style_cost")
        self.equalizes_impressions: Mask = ad_goal == "style"  # (ad_count,)
        excludes_tk = is_adjustable & ((ads.alpha_min > 1) | (ads.alpha_max < 1))
        self.allows_keyword_bids: Mask = self.sum_by_group(excludes_tk) == 0

    def _set_bands(self) -> None:
        campaigns, group_campaign = self.campaigns, self.group_campaign
        cost, gmv, impressions = (self.ads.base_totals[:, measure] for measure in (COST, GMV, IMPRESSIONS))
        self.base_cost, self.base_gmv = self.sum_by_group(cost), self.sum_by_group(gmv)
        self.base_objective = self.compute_objective(cost, gmv, impressions)
        campaign_cost = self.sum_by_campaign(cost)
        min_cost_ratio = np.maximum(1 - campaigns.tolerance / campaigns.beta, 0)
        self.campaign_max_cost = np.minimum(campaigns.beta * campaign_cost, campaigns.daily_budget)
        self.campaign_min_cost = self.campaign_max_cost * min_cost_ratio
        cost_share = divide_or_default(self.base_cost, campaign_cost[group_campaign], 0.0)
        self.max_cost = self.campaign_max_cost[group_campaign] * cost_share
        self.min_cost_ratio = min_cost_ratio[group_campaign]
        self.min_roi = np.where(self.goal == "per_ad", 0.0, campaigns.min_roi[group_campaign])


def compute_relative_deviation(values: Floats, group_index: Ints, group_count: int) -> Floats:
    """Return each group's standard deviation divided by its mean; NaN where the mean is 0."""
    size = np.maximum(np.bincount(group_index, minlength=group_count), 1)
    mean = np.bincount(group_index, values, group_count) / size
    variance = np.bincount(group_index, (values - mean[group_index]) ** 2, group_count) / size
    return divide_or_default(np.sqrt(variance), mean)


def divide_or_default(numerator: Floats, denominator: Floats, default: float = np.nan) -> Floats:
    """Divide elementwise, giving `default` where `denominator` is not positive."""
    return np.divide(numerator, denominator, out=np.full(np.shape(numerator), default), where=denominator > 0)


def select_first_label(conditions: dict[str, Mask], default: str) -> Strings:
    """Return, for each element, the first key of `conditions` whose mask is true there, or `default`."""
    index = np.select(list(conditions.values()), list(range(len(conditions))), len(conditions))
    return np.array([*conditions, default], object)[index]
