"""The schemas of campaign goals, and of the bids of a what-if replay."""

from typing import get_args

from bidwright.analyses.bidding.parameters import Goal
from bidwright.storage.schemas.base import Column, InputSchema

GOALS = InputSchema(
    "goals",
    "a campaign's goal, or one ad's limits, from its day onward",
    (
        Column("campaign_id", "id", "The campaign", required=True),
        Column("goal", "choice", "What to optimise", choices=get_args(Goal)),
        Column("beta", "number", "The share of the baseline cost to spend", positive=True),
        Column("tolerance", "number", "The share of the baseline that may go unspent", positive=True, maximum=1),
        Column("daily_budget", "number", "The campaign's maximum spend per day"),
        Column("min_roi", "number", "The minimum GMV per unit of cost"),
        Column("ad_id", "id", "If set, the row contains this ad's limits"),
        Column("alpha_min", "number", "Minimum multiple of an ad's own take rate", positive=True),
        Column("alpha_max", "number", "Maximum multiple of an ad's own take rate", positive=True),
        Column("frozen", "flag", "Keep the keyword bids"),
    ),
    fits_in_memory=True,
)
CAMPAIGN_COLUMNS = ("goal", "beta", "tolerance", "daily_budget", "min_roi")

_BUDGET = "budget|bdgt|presupuesto|orcamento|begroting|бюджет|预算|預算|予算"
_BOUND = "max(imum)?|min(imum)?|target|limite?|cap|ceiling|floor"
_AMOUNT = "spend(ing)?|costs?|bid|amount|gasto|kosten|roas|roi|acos|cp[acm]"
_PERIOD = "daily|weekly|monthly|lifetime|tages"
# Searched for in an unread header after `normalize_alias`. Metrics such as `cost` and `roas` do not match.
MONEY_LIMIT_PATTERN = (
    f"({_BUDGET})(?!(owner|name|id|notes?|type|status)$)"
    f"|({_BOUND}|{_PERIOD})({_AMOUNT})|({_AMOUNT})({_BOUND}|goal)"
    f"|^(({_PERIOD})({_BOUND})|({_BOUND})({_PERIOD})|cap|limite?|tcpa|troas)$"
)

WHAT_IF_BIDS = InputSchema(
    "bids",
    "an ad's take rate in a what-if replay",
    (
        Column("ad_id", "id", "The ad", required=True),
        Column("take_rate", "number", "Empty: the ad uses its keyword bids"),
    ),
    fits_in_memory=True,
    is_dated=False,
    mappable=False,
)
