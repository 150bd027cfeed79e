"""A slow, direct implementation of the auction, used as a test oracle. Rows are dicts of `auctions` columns."""

import math
from collections import defaultdict

MEASURES = ("impressions", "clicks", "conversions", "cost", "gmv")


def compute_bid(row, take_rates, max_bid_ratio):
    """Return the logged bid if the ad is not in `take_rates`, and the keyword bid if its rate is None."""
    if row["ad_id"] not in take_rates:
        return row["bid"]
    rate, keyword_bid = take_rates[row["ad_id"]], row.get("keyword_bid", row["bid"])
    if rate is None:
        return keyword_bid
    return min(rate * row.get("pcvr", 1.0) * row.get("item_price", 1.0), max_bid_ratio * keyword_bid)


def run_auction(rows, bids, slots, reserve, budgets):
    """Return the winners as (row, click share, cost), and charge them to `budgets`, a dict by campaign."""
    ranked = []
    for row, bid in zip(rows, bids, strict=True):
        score, floor = row["pctr"] * bid, max(reserve * row["pctr"], row.get("market_price", 0.0))
        if score > 0 and score >= floor:
            ranked.append((score, floor, row))
    ranked.sort(key=lambda entry: (-entry[0], entry[2]["ad_id"]))
    while True:
        winners, remaining = [], dict(budgets)
        for rank, (share, (_, floor, row)) in enumerate(zip(slots, ranked, strict=False)):
            cost = share * max(ranked[rank + 1][0] if rank + 1 < len(ranked) else 0.0, floor)
            campaign = row.get("campaign_id", row["ad_id"])
            if cost > remaining.get(campaign, math.inf):
                del ranked[rank]
                break
            if campaign in remaining:
                remaining[campaign] -= cost
            winners.append((row, share, cost))
        else:
            budgets.update(remaining)
            return winners


def replay_rows(rows, slots, reserve, take_rates=None, max_bid_ratio=10.0, budgets=None):
    """Return totals by ad and measure. Auctions run in the order in which they first appear."""
    auctions = defaultdict(list)
    for row in rows:
        auctions[row.get("day"), row.get("timestamp"), row["auction_id"]].append(row)
    totals, remaining = {row["ad_id"]: dict.fromkeys(MEASURES, 0.0) for row in rows}, dict(budgets or {})
    for candidates in auctions.values():
        bids = [compute_bid(row, take_rates or {}, max_bid_ratio) for row in candidates]
        for row, share, cost in run_auction(candidates, bids, slots, reserve, remaining):
            ad_totals, conversions = totals[row["ad_id"]], share * row["pctr"] * row.get("pcvr", 1.0)
            ad_totals["impressions"] += 1
            ad_totals["clicks"] += share * row["pctr"]
            ad_totals["conversions"] += conversions
            ad_totals["cost"] += cost
            ad_totals["gmv"] += conversions * row.get("item_price", 1.0)
    return totals
