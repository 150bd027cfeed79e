"""The group (multiple-choice) knapsack: choose one option per ad to maximize GMV with total cost in a band.

A greedy pass over the ads' concave hulls gives a solution and an upper bound. If they are not close,
dynamic programming searches the options that the bound cannot exclude.
"""

import numpy as np

from bidwright.analyses.kernels import Floats, Ints, compile_kernel

OPTIMALITY_GAP = 2e-4  # a solution within this fraction of the upper bound is accepted
MIN_BUCKET_COUNT, MAX_BUCKET_COUNT = 16, 2048  # cost buckets per stage of the dynamic program
MAX_STATE_COUNT = 1 << 22  # over all stages


@compile_kernel
def solve_knapsack(offsets: Ints, cost: Floats, gmv: Floats, min_cost: float, max_cost: float) -> Ints:
    """Return the index of each ad's chosen option, shape (ad_count,).

    Ad `i` has the options `offsets[i]:offsets[i + 1]` of `cost` and `gmv`, sorted by cost. If no choice is
    within the band, the result is the best one below it, or else the cheapest.
    """
    choice, bound, shadow_price = _solve_greedily(offsets, cost, gmv, max_cost)
    if len(choice) == 0:
        return choice
    _apply_best_upgrade(offsets, cost, gmv, max_cost, choice)
    for required_cost in (0.0, min_cost):  # enforce `min_cost` only if the best choice without it is too cheap
        total_cost, total_gmv = _sum_chosen(cost, choice), _sum_chosen(gmv, choice)
        if total_cost > max_cost or (required_cost > 0 and total_cost >= required_cost):
            break
        max_loss = bound if total_cost < required_cost else bound * (1 - OPTIMALITY_GAP) - total_gmv
        if max_loss > 0:
            _search_options(offsets, cost, gmv, required_cost, max_cost, shadow_price, max_loss, choice)
    return choice


@compile_kernel
def compute_upper_bound(offsets: Ints, cost: Floats, gmv: Floats, max_cost: float) -> float:
    """Return the GMV of the linear relaxation: an upper bound that is concave in `max_cost`."""
    return _solve_greedily(offsets, cost, gmv, max_cost)[1]


@compile_kernel
def _sum_chosen(values: Floats, choice: Ints) -> float:
    total = 0.0
    for option in choice:
        total += values[option]
    return total


@compile_kernel
def _sort_indices_descending(values: Floats) -> Ints:
    return np.argsort(-values, kind="mergesort")


@compile_kernel
def _solve_greedily(offsets: Ints, cost: Floats, gmv: Floats, max_cost: float) -> tuple[Ints, float, float]:
    """Take hull segments in order of descending slope while they fit in `max_cost`.

    Returns:
        The choice, the upper bound, and the shadow price: the slope of the first segment that does not fit.
    """
    choice = offsets[:-1].copy()
    segment_ad, start, end = np.empty((3, offsets[-1] - offsets[0]), np.int64)
    slope, segment_count = np.empty(len(segment_ad)), 0
    for ad in range(len(choice)):
        first_segment = segment_count
        for option in range(offsets[ad] + 1, offsets[ad + 1]):
            previous = end[segment_count - 1] if segment_count > first_segment else choice[ad]
            if gmv[option] <= gmv[previous]:
                continue
            while segment_count > first_segment and (
                gmv[option] - gmv[previous] >= slope[segment_count - 1] * (cost[option] - cost[previous])
            ):
                segment_count -= 1
                previous = start[segment_count]
            if cost[option] <= cost[previous]:
                choice[ad] = option
                continue
            segment_ad[segment_count], start[segment_count], end[segment_count] = ad, previous, option
            slope[segment_count] = (gmv[option] - gmv[previous]) / (cost[option] - cost[previous])
            segment_count += 1

    slack, bound, shadow_price = max_cost - _sum_chosen(cost, choice), _sum_chosen(gmv, choice), 0.0
    for segment in _sort_indices_descending(slope[:segment_count]):
        if choice[segment_ad[segment]] != start[segment]:
            continue
        extra_cost = cost[end[segment]] - cost[start[segment]]
        if shadow_price == 0:
            bound += slope[segment] * max(min(extra_cost, slack), 0.0)
            shadow_price = slope[segment] if extra_cost > slack else 0.0
        if extra_cost <= slack:
            choice[segment_ad[segment]] = end[segment]
            slack -= extra_cost
    return choice, bound, shadow_price


@compile_kernel
def _apply_best_upgrade(offsets: Ints, cost: Floats, gmv: Floats, max_cost: float, choice: Ints) -> None:
    """Spend the slack on the best change to one ad's option, which may lie below the hull."""
    slack, best_gain, best_ad, best_option = max_cost - _sum_chosen(cost, choice), 0.0, 0, choice[0]
    for ad, current in enumerate(choice):
        for option in range(current + 1, offsets[ad + 1]):
            if cost[option] - cost[current] > slack:
                break
            if gmv[option] - gmv[current] > best_gain:
                best_gain, best_ad, best_option = gmv[option] - gmv[current], ad, option
    choice[best_ad] = best_option


@compile_kernel
def _search_options(
    offsets: Ints,
    cost: Floats,
    gmv: Floats,
    min_cost: float,
    max_cost: float,
    shadow_price: float,
    max_loss: float,
    choice: Ints,
) -> None:
    """Overwrite `choice` with the best choice in the band whose loss is below `max_loss`, if there is one.

    A choice's loss is its distance from the upper bound: each option's shortfall from its ad's best
    `gmv - shadow_price * cost`, plus `shadow_price` times the unspent budget. Each stage adds one ad. States
    keep their exact cost, and each cost bucket keeps the state with the least loss. Ads with the widest cost
    range go first, so the buckets narrow from stage to stage.
    """
    ad_count = len(choice)
    option_loss = np.empty(offsets[-1] - offsets[0])
    ad_min_cost, ad_max_cost = np.full(ad_count, np.inf), np.zeros(ad_count)
    for ad in range(ad_count):
        best_surplus = -np.inf
        for option in range(offsets[ad], offsets[ad + 1]):
            best_surplus = max(best_surplus, gmv[option] - shadow_price * cost[option])
        for option in range(offsets[ad], offsets[ad + 1]):
            option_loss[option - offsets[0]] = best_surplus - (gmv[option] - shadow_price * cost[option])
            if option_loss[option - offsets[0]] < max_loss:
                ad_min_cost[ad] = min(ad_min_cost[ad], cost[option])
                ad_max_cost[ad] = max(ad_max_cost[ad], cost[option])
    order = _sort_indices_descending(ad_max_cost - ad_min_cost)
    min_future_cost, max_future_cost = np.zeros(ad_count), np.zeros(ad_count)
    for stage in range(ad_count - 1, 0, -1):
        min_future_cost[stage - 1] = min_future_cost[stage] + ad_min_cost[order[stage]]
        max_future_cost[stage - 1] = max_future_cost[stage] + ad_max_cost[order[stage]]

    bucket_count = max(min(MAX_BUCKET_COUNT, MAX_STATE_COUNT // ad_count), MIN_BUCKET_COUNT)
    parent, chosen = np.empty((2, ad_count, bucket_count + 1), np.int32)
    state_cost, state_loss, bucket_cost, bucket_loss = np.zeros((4, bucket_count + 1))
    state_count = 1
    for stage, ad in enumerate(order):
        lower = max(min_cost - max_future_cost[stage], state_cost[0] + ad_min_cost[ad])
        if shadow_price > 0:
            lower = max(lower, max_cost - max_future_cost[stage] - max_loss / shadow_price)
        upper = min(max_cost - min_future_cost[stage], state_cost[state_count - 1] + ad_max_cost[ad])
        scale = bucket_count / (upper - lower) if upper > lower else 0.0
        for bucket in range(bucket_count + 1):
            bucket_loss[bucket] = np.inf
        for option in range(offsets[ad], offsets[ad + 1]):
            if option_loss[option - offsets[0]] >= max_loss:
                continue
            for state in range(state_count):
                new_cost = state_cost[state] + cost[option]
                new_loss = state_loss[state] + option_loss[option - offsets[0]]
                if new_cost > upper:
                    break
                unspendable = max(max_cost - max_future_cost[stage] - new_cost, 0.0)
                if new_cost < lower or new_loss + shadow_price * unspendable >= max_loss:
                    continue
                bucket = min(int((new_cost - lower) * scale), bucket_count)
                if new_loss < bucket_loss[bucket]:
                    bucket_cost[bucket], bucket_loss[bucket] = new_cost, new_loss
                    parent[stage, bucket], chosen[stage, bucket] = state, option
        state_count = 0
        for bucket in range(bucket_count + 1):
            if bucket_loss[bucket] < np.inf:
                state_cost[state_count], state_loss[state_count] = bucket_cost[bucket], bucket_loss[bucket]
                parent[stage, state_count] = parent[stage, bucket]
                chosen[stage, state_count] = chosen[stage, bucket]
                state_count += 1
        if state_count == 0:
            return

    best = 0
    for state in range(state_count):
        if shadow_price * state_cost[state] - state_loss[state] > shadow_price * state_cost[best] - state_loss[best]:
            best = state
    for stage in range(ad_count - 1, -1, -1):
        choice[order[stage]], best = chosen[stage, best], parent[stage, best]
