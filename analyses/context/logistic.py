"""Ridge logistic regression on categorical features, feature pairs and text vectors, for binomial rows.

The one-hot matrix is never built: a row's codes index the weights. A term is a feature or a feature pair.
"""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from bidwright.analyses.context.features import FeatureMatrix, TextVectors
from bidwright.analyses.context.metrics import compute_click_rate, compute_dispersion, compute_log_losses
from bidwright.analyses.kernels import Floats, Ints, compile_kernel

PENALTY_GRID = (1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03)
CODE_PENALTY_INDEX, TEXT_PENALTY_INDEX = range(2)
MIN_LOSS_DECREASE = 0.3  # in log likelihood; a smaller decrease is noise
MAX_PAIR_CODES = 65_521  # a prime; pairs with more combinations are hashed into this many codes
MAX_PAIRS, MAX_PAIRED_FEATURES, MAX_PAIR_SEARCH_ROWS = 6, 24, 300_000


@dataclass(frozen=True)
class Examples:
    """Encoded rows with their weighted click and impression counts, each of shape (row_count,)."""

    matrix: FeatureMatrix
    clicks: Floats
    impressions: Floats

    def select_rows(self, rows: Ints | slice) -> "Examples":
        """Return the examples at the indices `rows`."""
        return Examples(self.matrix.select_rows(rows), self.clicks[rows], self.impressions[rows])

    def compute_loss(self, logits: Floats) -> float:
        """Return the total log loss of `logits`."""
        return float(compute_log_losses(logits, self.clicks, self.impressions).sum())


@dataclass(frozen=True)
class LogisticConfig:
    """The hyperparameters of a logistic regression.

    Attributes:
        pairs: The indices of the crossed features, shape (pair_count, 2).
        text_indices: The indices of the features whose text vectors are used.
        penalties: The L2 penalty of the features' codes, that of the text vectors, then that of each pair.
    """

    pairs: Ints
    text_indices: Ints
    penalties: Floats


@dataclass(frozen=True)
class LogisticModel:
    """A regression whose `weights` are the intercept, then those of each feature, each pair and each text."""

    code_counts: Ints
    config: LogisticConfig
    weights: Floats

    @staticmethod
    def from_config(code_counts: Ints, config: LogisticConfig, matrix: FeatureMatrix) -> "LogisticModel":
        """Return a model with zero weights. `matrix` gives the widths of the text vectors."""
        model = LogisticModel(code_counts, config, np.empty(0))
        text_width = sum(text.vectors.shape[1] for text in model.get_texts(matrix))
        return replace(model, weights=np.zeros(model.offsets[-1] + text_width))

    @property
    def offsets(self) -> Ints:
        """The index in `weights` at which each term starts, then that at which the texts start."""
        pair_code_counts = (_count_pair_codes(self.code_counts, *pair) for pair in self.config.pairs)
        return np.cumsum([1, *self.code_counts, *pair_code_counts])

    def get_texts(self, matrix: FeatureMatrix) -> list[TextVectors]:
        """Return the embedded columns of `matrix` that the model uses."""
        return [matrix.texts[index] for index in self.config.text_indices]

    def encode_terms(self, matrix: FeatureMatrix) -> Ints:
        """Return the codes of the features and then the pairs, shape (term_count, row_count)."""
        pair_codes = [_encode_pair(matrix.codes, self.code_counts, *pair) for pair in self.config.pairs]
        return np.vstack([matrix.codes, *pair_codes]) if pair_codes else matrix.codes

    def predict_logits(self, matrix: FeatureMatrix, codes: Ints | None = None) -> Floats:
        """Return the click logit of each row. `codes` is the result of `encode_terms`, if already known."""
        logits, offset = np.full(len(matrix), self.weights[0]), self.offsets[-1]
        codes = self.encode_terms(matrix) if codes is None else codes
        _gather_weights(codes, self.offsets, self.weights, logits)
        for text in self.get_texts(matrix):
            width = text.vectors.shape[1]
            logits += (text.vectors @ self.weights[offset : offset + width]).take(text.indices)
            offset += width
        return logits

    def fit_weights(self, examples: Examples) -> "LogisticModel":
        """Return the model fitted by L-BFGS, starting from its current weights."""
        matrix, clicks, impressions = examples.matrix, examples.clicks, examples.impressions
        codes, offsets, initial_weights = self.encode_terms(matrix), self.offsets, self.weights.copy()
        initial_weights[0] = initial_weights[0] or logit(compute_click_rate(clicks, impressions))
        code_penalty, text_penalty, *pair_penalties = self.config.penalties
        block_penalties = [1e-3, *[code_penalty] * len(self.code_counts), *pair_penalties, text_penalty]
        penalties = np.repeat(block_penalties, np.diff([0, *offsets, len(initial_weights)]))

        def sum_by_weight(values: Floats, power: int) -> Floats:
            """Return `values @ X**power`, where X is the implicit design matrix."""
            sums, texts = np.zeros(offsets[-1]), self.get_texts(matrix)
            sums[0] = values.sum()
            _sum_by_code(codes, offsets, values, sums)
            text_sums = [np.bincount(t.indices, values, len(t.vectors)) @ t.vectors**power for t in texts]
            return np.concatenate([sums, *text_sums])

        # Diagonal preconditioning makes the weights of rare codes converge as fast as the others.
        rates = expit(replace(self, weights=initial_weights).predict_logits(matrix, codes))
        curvature = sum_by_weight(impressions * rates * (1 - rates), 2)
        active = np.flatnonzero(curvature)
        scale = (curvature + penalties)[active] ** -0.5

        def to_weights(point: Floats) -> Floats:
            weights = np.zeros(len(initial_weights))
            weights[active] = point * scale
            return weights

        def compute_objective(point: Floats) -> tuple[float, Floats]:
            weights = to_weights(point)
            logits = replace(self, weights=weights).predict_logits(matrix, codes)
            loss, row_gradients = _compute_loss_and_gradients(logits, clicks, impressions)
            gradient = sum_by_weight(row_gradients, 1) + penalties * weights
            return loss + penalties @ weights**2 / 2, gradient[active] * scale

        start, options = initial_weights[active] / scale, {"maxiter": 200, "ftol": 3e-6, "maxcor": 8}
        solution = minimize(compute_objective, start, jac=True, method="L-BFGS-B", options=options)
        return replace(self, weights=to_weights(solution.x))


def tune_logistic(code_counts: Ints, text_indices: Ints, training: Examples, validation: Examples) -> LogisticModel:
    """Fit a regression to `training`, with the penalties and pairs that lower the loss on `validation`."""

    def compute_loss(model: LogisticModel) -> float:
        return validation.compute_loss(model.predict_logits(validation.matrix))

    def tune_penalty(model: LogisticModel, penalty_index: int) -> LogisticModel:
        """Step down PENALTY_GRID while the loss decreases; if the first step does not help, step up."""
        initial_model, grid_index = model, PENALTY_GRID.index(model.config.penalties[penalty_index])
        for path in (PENALTY_GRID[grid_index + 1 :], PENALTY_GRID[:grid_index][::-1]):
            for penalty in path:
                config = replace(model.config, penalties=model.config.penalties.copy())
                config.penalties[penalty_index] = penalty
                trial = replace(model, config=config).fit_weights(training)
                if compute_loss(trial) > compute_loss(model) - MIN_LOSS_DECREASE:
                    break
                model = trial
            if model is not initial_model:
                break
        return model

    # Text vectors start with the lower penalty, since unlike codes they generalize to unseen texts.
    config = LogisticConfig(np.empty((0, 2), np.int64), text_indices, np.array([30.0, 1.0]))
    model = LogisticModel.from_config(code_counts, config, training.matrix).fit_weights(training)
    model = tune_penalty(model, CODE_PENALTY_INDEX)
    if len(text_indices):
        model = tune_penalty(tune_penalty(model, TEXT_PENALTY_INDEX), CODE_PENALTY_INDEX)
    return min(model, _add_pairs(model, training), key=compute_loss)


def _add_pairs(model: LogisticModel, training: Examples) -> LogisticModel:
    """Refit `model` with the feature pairs that pass a score test for a random effect on its residuals."""
    sample, code_counts = training.select_rows(slice(MAX_PAIR_SEARCH_ROWS)), model.code_counts
    clicks, impressions, text_offset = sample.clicks, sample.impressions, model.offsets[-1]
    rates = expit(model.predict_logits(sample.matrix))
    residuals, curvatures = clicks - impressions * rates, impressions * rates * (1 - rates)
    effects = np.add.reduceat(model.weights[:text_offset] ** 2, model.offsets[:-1]) / code_counts
    candidates, dispersion = [], compute_dispersion(rates, clicks, impressions)
    for pair in combinations(sorted(np.argsort(-effects, kind="stable")[:MAX_PAIRED_FEATURES]), 2):
        codes = _encode_pair(sample.matrix.codes, code_counts, *pair)
        code_count = _count_pair_codes(code_counts, *pair)
        score, null_variance, information = _sum_residuals(codes, code_count, residuals, curvatures)
        shrinkage = 1 / (information + 10)
        gain = (score**2 - null_variance) @ shrinkage
        if gain > 4 * np.sqrt(2 * ((null_variance * shrinkage) ** 2).sum()):
            candidates.append((gain, pair, dispersion * np.clip(information**2 @ shrinkage / gain, 1, 1000)))
    if not candidates:
        return model
    _, pairs, penalties = zip(*sorted(candidates, reverse=True)[:MAX_PAIRS], strict=True)
    all_penalties = np.append(model.config.penalties, penalties)
    config = replace(model.config, pairs=np.array(pairs), penalties=all_penalties)
    extended = LogisticModel.from_config(code_counts, config, training.matrix)
    extended.weights[:text_offset] = model.weights[:text_offset]
    extended.weights[extended.offsets[-1] :] = model.weights[text_offset:]
    return extended.fit_weights(training)


def _count_pair_codes(code_counts: Ints, first_index: int, second_index: int) -> int:
    return min(int(code_counts[first_index]) * int(code_counts[second_index]), MAX_PAIR_CODES)


def _encode_pair(codes: Ints, code_counts: Ints, first_index: int, second_index: int) -> Ints:
    return _combine_codes(codes[first_index], codes[second_index], code_counts[second_index])


@compile_kernel
def _combine_codes(first_codes: Ints, second_codes: Ints, second_code_count: int) -> Ints:
    codes = np.empty(len(first_codes), np.int32)
    for row in range(len(first_codes)):
        codes[row] = (first_codes[row] * second_code_count + second_codes[row]) % MAX_PAIR_CODES
    return codes


@compile_kernel
def _sum_residuals(codes: Ints, code_count: int, residuals: Floats, curvatures: Floats) -> Floats:
    sums = np.zeros((code_count, 3))
    for row in range(len(codes)):
        sums[codes[row], 0] += residuals[row]
        sums[codes[row], 1] += residuals[row] ** 2
        sums[codes[row], 2] += curvatures[row]
    return sums.T


@compile_kernel
def _gather_weights(codes: Ints, offsets: Ints, weights: Floats, logits: Floats) -> None:
    for term in range(len(codes)):
        term_weights, term_codes = weights[offsets[term] :], codes[term]
        for row in range(len(logits)):
            logits[row] += term_weights[np.uint32(term_codes[row])]


@compile_kernel
def _sum_by_code(codes: Ints, offsets: Ints, values: Floats, sums: Floats) -> None:
    for term in range(len(codes)):
        term_sums, term_codes = sums[offsets[term] :], codes[term]
        for row in range(len(values)):
            term_sums[np.uint32(term_codes[row])] += values[row]


def _compute_loss_and_gradients(logits: Floats, clicks: Floats, impressions: Floats) -> tuple[float, Floats]:
    """Return the log loss and its gradient by logit. Works in place, since it is half of a fit's time."""
    np.clip(logits, -40, 40, out=logits)
    gradients = np.exp(logits)
    normalizers, loss = gradients + 1, -clicks @ logits
    gradients /= normalizers
    gradients *= impressions
    gradients -= clicks
    return loss + impressions @ np.log(normalizers, out=normalizers), gradients
