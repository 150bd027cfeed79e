"""The estimation methods by name, and their comparison by cross-validation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from bidwright.analyses.results.observations import Codes, Floats, MethodFit, NotApplicableError, Observations
from bidwright.analyses.results.pooled import fit_pooled
from bidwright.analyses.results.regressions import fit_linear, fit_log_linear, predict_raw_results
from bidwright.analyses.results.simulations import fit_one_step, fit_two_step

METHODS: dict[str, Callable[[Observations], MethodFit]] = {
    "pooled": fit_pooled,
    "linear": fit_linear,
    "log_linear": fit_log_linear,
    "one_step": fit_one_step,
    "two_step": fit_two_step,
}
RAW_METHOD = "raw"
MIN_CV_ROWS, MAX_CV_ROWS = 10, 200_000


@dataclass(frozen=True)
class MethodScore:
    """A method's mean Poisson deviance on held-out rows, or a published `note` on why it has none."""

    method: str
    deviance: float | None = None
    split_count: int = 0
    note: str | None = None


def compute_poisson_deviance(results: Floats, expected: Floats) -> float:
    """Return the mean Poisson deviance of the observed `results` from the `expected` ones."""
    return float(2 * special.kl_div(results, expected).mean())


def iter_half_splits(row_count: int, split_count: int) -> Iterator[list[Codes]]:
    """Yield [training, test] row indices. Each random halving is used in both orders (Dietterich's 5x2cv)."""
    for split_index in range(split_count):
        permutation = np.random.default_rng(split_index // 2).permutation(row_count)
        halves = np.array_split(permutation[:MAX_CV_ROWS], 2)
        yield halves[::-1] if split_index % 2 else halves


def compare_methods(rows: Observations) -> list[MethodScore]:
    """Score every method, and the raw ratio, on ten splits; on two for large inputs, which are less noisy."""
    row_count = len(rows.spend)
    split_count = 10 if row_count <= 20_000 and rows.segment_count <= 300 else 2
    splits = [tuple(map(rows.select_rows, halves)) for halves in iter_half_splits(row_count, split_count)]

    def score_split(method: str, training: Observations, test: Observations) -> float:
        if method == RAW_METHOD:
            return compute_poisson_deviance(test.results, predict_raw_results(training, test))
        return compute_poisson_deviance(test.results, METHODS[method](training).predict_results(test))

    def score_method(method: str) -> MethodScore:
        try:
            if method in ("one_step", "two_step"):
                METHODS[method](rows)  # so that the error message counts all rows, not one half
            if row_count < MIN_CV_ROWS:
                return MethodScore(method, note=f"There are under {MIN_CV_ROWS} rows, too few to hold out.")
            deviances = [score_split(method, *split) for split in splits]
        except NotApplicableError as error:
            return MethodScore(method, note=f"It does not apply: {error}.")
        return MethodScore(method, float(np.mean(deviances)), split_count)

    return [score_method(method) for method in (*METHODS, RAW_METHOD)]
