"""The pooled model with the same priors, sampled by Bambi with its default draws on two chains.

Usage: results_bambi.py INPUT.npz OUTPUT.npz. The output has `expected`, the test rows' results as predicted
from the training rows, and `seconds`, the time to fit all rows.
"""

import sys
import time
from collections.abc import Callable
from itertools import combinations
from typing import Any

import bambi
import numpy as np
import pandas as pd

inputs = np.load(sys.argv[1])
factors = [f"f{index}" for index in range(len(inputs["levels"]))]
rows = pd.DataFrame(dict(zip(factors, inputs["levels"][:, inputs["segment_index"]].astype(str), strict=True)))
for first, second in combinations(factors, 2):
    rows[first + second] = rows[first] + "/" + rows[second]
rows["segment"] = inputs["segment_index"].astype(str)
terms = list(rows.columns)
rows["results"], rows["spend"] = inputs["results"].astype(int), inputs["spend"]


def fit_model(training: pd.DataFrame, test: pd.DataFrame) -> Callable[[], Any]:
    """Sample the posterior given `training`, and return a function that predicts `test`."""
    mean_log_spend = np.average(np.log(training.spend), weights=training.spend)
    offset = np.log(training.results.sum() / training.spend.sum()) + mean_log_spend
    priors = {
        "Intercept": bambi.Prior("Normal", mu=offset, sigma=2),
        "log_spend": bambi.Prior("Normal", mu=1, sigma=0.5),
        "alpha": bambi.Prior("InverseGamma", alpha=1, beta=1),
    }
    for term in terms:
        sigma = bambi.Prior("HalfNormal", sigma=1 if term in factors else 0.5)
        priors[f"1|{term}"] = bambi.Prior("Normal", mu=0, sigma=sigma)
    training, test = (frame.assign(log_spend=np.log(frame.spend) - mean_log_spend) for frame in (training, test))
    formula = "results ~ log_spend + " + " + ".join(f"(1|{term})" for term in terms)
    model = bambi.Model(formula, training, family="negativebinomial", priors=priors, center_predictors=False)
    trace = model.fit(chains=2, cores=2, random_seed=0, progressbar=False)
    return lambda: model.predict(trace, data=test, inplace=False, sample_new_groups=True)


# The held-out fit runs first, so that the timed fit excludes compilation.
prediction = fit_model(rows.iloc[inputs["training_indices"]], rows.iloc[inputs["test_indices"]])()
start = time.perf_counter()
fit_model(rows, rows)
seconds = time.perf_counter() - start
np.savez(sys.argv[2], seconds=seconds, expected=prediction.posterior["mu"].mean(("chain", "draw")).to_numpy())
