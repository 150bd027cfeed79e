"""Synthetic advertising results whose true expected values are known."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from bidwright.analyses.results.observations import Floats, Observations, combine_codes


def simulate_results(
    seed: int,
    level_counts: Sequence[int],
    row_count: int,
    *,
    slope: float = 0.8,
    dispersion: float = 0.3,
    sigmas: tuple[float, float, float] = (0.35, 0.15, 0.15),
) -> tuple[Observations, Floats]:
    """Return rows from the pooled model, in segments of very unequal size, and each row's expected results.

    `level_counts` has one entry for each factor, and every combination of levels is a segment. `sigmas` are
    the standard deviations of the factor, interaction and segment effects.
    """
    rng = np.random.default_rng(seed)
    levels = np.indices(level_counts).reshape(len(level_counts), -1)
    segments = np.arange(segment_count := levels.shape[1])
    terms = [(level, sigmas[0]) for level in levels]
    terms += [(combine_codes(*pair), sigmas[1]) for pair in combinations(levels, 2)]
    terms += [(segments, sigmas[2])]
    effects = np.sum([rng.normal(0, sigma, level.max() + 1)[level] for level, sigma in terms], axis=0)
    weights = rng.lognormal(0, 1.3, segment_count)
    sampled_segments = rng.choice(segment_count, row_count - segment_count, p=weights / weights.sum())
    segment_index = np.concatenate([segments, sampled_segments])
    spend = rng.lognormal(2.5, 1, row_count).round(2) + 0.01
    expected = np.exp(effects[segment_index]) * (spend / 12) ** slope
    noise = rng.gamma(1 / dispersion, dispersion, row_count) if dispersion else 1
    results = rng.poisson(expected * noise).astype(float)
    clicks = results + rng.poisson(spend * 1.5)
    impressions = clicks + rng.poisson(spend * 90)
    return Observations(spend, results, impressions, clicks, segment_index, levels), expected
