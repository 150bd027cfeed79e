"""The Gaussian linear mixed model that underlies both the pooled model and the regressions.

    value = intercept + slope * covariate + one effect for each term + a segment effect

The segment effects and the largest term have diagonal precision matrices. They are eliminated first (a Schur
complement), so only the remaining terms need a dense matrix.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import linalg, sparse

from bidwright.analyses.results.observations import Codes, Floats, combine_codes

MAX_DENSE_EFFECTS = 800
MAX_CROSS_ENTRIES = 20_000_000  # dense effects times the levels of the largest term


@dataclass(frozen=True)
class EffectTerm:
    """A factor, or an interaction of two. `level_index` is each segment's level, shape (segment_count,)."""

    level_index: Codes
    is_interaction: bool = False

    @property
    def level_count(self) -> int:
        return int(self.level_index.max()) + 1


def select_terms(levels: Codes, *, include_interactions: bool) -> list[EffectTerm]:
    """Return terms that partition the segments in distinct ways, within the size limits, the largest last."""
    segment_count = levels.shape[1]
    candidates = [EffectTerm(combine_codes(level)) for level in levels]
    pairs = combinations([term.level_index for term in candidates] if include_interactions else [], 2)
    candidates += [EffectTerm(combine_codes(*pair), True) for pair in pairs]
    terms: list[EffectTerm] = []
    for candidate in sorted(candidates, key=lambda term: (term.is_interaction, term.level_count)):
        is_trivial = candidate.level_count in (1, segment_count if include_interactions else 1)
        if is_trivial or any(_is_same_partition(term, candidate) for term in terms):
            continue
        *dense_counts, largest_count = sorted(term.level_count for term in (*terms, candidate))
        if sum(dense_counts) <= min(MAX_DENSE_EFFECTS, MAX_CROSS_ENTRIES // largest_count):
            terms.append(candidate)
    return sorted(terms, key=lambda term: term.level_count) or [EffectTerm(np.zeros(segment_count, np.intp))]


def _is_same_partition(a: EffectTerm, b: EffectTerm) -> bool:
    return a.level_count == b.level_count == combine_codes(a.level_index, b.level_index).max() + 1


@dataclass(frozen=True)
class GaussianEvidence:
    """One observation for each segment, and Gaussian priors on the intercept (with mean 0) and the slope."""

    value: Floats
    precision: Floats
    covariate: Floats
    intercept_precision: float
    slope: float = 0.0
    slope_precision: float = 1.0


class EffectsPosterior:
    """The exact posterior, given `variances`: one for each term's effects, and last the segment effects'.

    Attributes:
        slope: The posterior mean of the slope.
        mean, variance: Of each segment's value at its covariate, shape (segment_count,).
        sums_of_squares, degrees_of_freedom: For each entry of `variances`, the sum of its squared posterior
            mean effects, and their effective number.
    """

    def __init__(self, terms: list[EffectTerm], variances: Floats, evidence: GaussianEvidence) -> None:
        # The design matrix has the intercept, the slope, and one column for each level of each dense term.
        *dense_terms, largest_term = terms
        segment_count, segment_variance = len(evidence.value), variances[-1]
        offsets = np.cumsum([2, *(term.level_count for term in dense_terms)])
        columns = np.column_stack(
            [np.zeros(segment_count, np.intp), np.ones(segment_count, np.intp)]
            + [term.level_index + offset for term, offset in zip(dense_terms, offsets, strict=False)]
        )
        entries = np.ones(columns.shape)
        entries[:, 1] = evidence.covariate
        indptr = np.arange(segment_count + 1)
        design = sparse.csr_array(
            (entries.ravel(), columns.ravel(), indptr * columns.shape[1]), (segment_count, offsets[-1])
        )

        # Eliminate the segment effects, and then the largest term, whose levels are the groups.
        reliability = evidence.precision * segment_variance / (1 + evidence.precision * segment_variance)
        weight = evidence.precision / (1 + evidence.precision * segment_variance)
        group_index, group_count = largest_term.level_index, largest_term.level_count
        group_matrix = sparse.csc_array((weight, group_index, indptr), (group_count, segment_count))
        conditional_variance = 1 / (np.bincount(group_index, weight) + 1 / variances[-2])
        cross_precision, group_sum = group_matrix @ design, group_matrix @ evidence.value
        gain = sparse.diags_array(conditional_variance) @ cross_precision

        # Solve for the dense effects, and back-substitute.
        prior_precisions = [evidence.intercept_precision, evidence.slope_precision, *1 / variances[:-2]]
        precision = (design.T @ (sparse.diags_array(weight) @ design) - cross_precision.T @ gain).toarray()
        precision += np.diag(np.repeat(prior_precisions, np.diff([0, 1, *offsets])))
        right_hand_side = design.T @ (weight * evidence.value) - gain.T @ group_sum
        right_hand_side[1] += evidence.slope * evidence.slope_precision
        covariance_root = linalg.lapack.dtrtri(linalg.cholesky(precision))[0]
        covariance = covariance_root @ covariance_root.T
        dense_effects = covariance @ right_hand_side
        group_effects = conditional_variance * group_sum - gain @ dense_effects
        shared_mean = design @ dense_effects + group_effects[group_index]
        segment_effects = reliability * (evidence.value - shared_mean)

        gain_covariance = gain @ covariance
        group_variance = conditional_variance + gain.multiply(gain_covariance).sum(axis=1)
        shared_variance = group_variance[group_index]
        for column, entry in zip(columns.T, entries.T, strict=True):
            dense_covariance = (covariance[column[:, None], columns] * entries).sum(1)
            shared_variance += entry * (dense_covariance - 2 * gain_covariance[group_index, column])
        shared_variance, shrinkage = np.maximum(shared_variance, 0), 1 - reliability

        self.slope = float(dense_effects[1])
        self.mean: Floats = shared_mean + segment_effects
        self.variance: Floats = shrinkage**2 * shared_variance + segment_variance * shrinkage
        effect_means = [*np.split(dense_effects, offsets)[1:-1], group_effects, segment_effects]
        effect_variances = [*np.split(covariance.diagonal(), offsets)[1:-1], group_variance]
        effect_variances.append(reliability**2 * shared_variance + segment_variance * shrinkage)
        self.sums_of_squares = np.array([mean @ mean for mean in effect_means])
        variance_ratios = map(np.divide, effect_variances, variances)
        self.degrees_of_freedom = np.array([max((1 - ratio).sum(), 0) for ratio in variance_ratios])
        self._covariance_root, self._design, self._gain = covariance_root, design, gain
        self._group_index, self._conditional_variance = group_index, conditional_variance
        self._shrinkage, self._residual_variance = shrinkage, segment_variance * shrinkage

    def draw_errors(self, rng: np.random.Generator, draw_count: int) -> tuple[Floats, Floats]:
        """Draw joint deviations from the posterior mean, in antithetic pairs. `draw_count` must be even.

        Returns:
            Those of the values, shape (segment_count, draw_count), and of the slope, shape (draw_count,).
        """

        def draw_noise(variance: Floats) -> Floats:
            return np.sqrt(variance)[:, None] * rng.standard_normal((len(variance), draw_count // 2))

        dense_errors = self._covariance_root @ draw_noise(np.ones(len(self._covariance_root)))
        group_errors = draw_noise(self._conditional_variance) - self._gain @ dense_errors
        shared_errors = self._design @ dense_errors + group_errors[self._group_index]
        errors = self._shrinkage[:, None] * shared_errors + draw_noise(self._residual_variance)
        return np.hstack([errors, -errors]), np.hstack([dense_errors[1], -dense_errors[1]])
