import numpy as np

from bidwright.analyses.calibration.screening import find_anomalous_counts


def test_consecutive_days_without_events_are_anomalous_together():
    counts = np.array([4, 3, 5, 0, 4, 6, 5] + [0] * 7, float)
    assert find_anomalous_counts(counts, np.full(14, 4.0)).tolist() == [False] * 7 + [True] * 7


def test_sparse_poisson_counts_are_not_anomalous():
    rng = np.random.default_rng(0)
    samples = [rng.poisson(rate, 28).astype(float) for rate in (0.1, 0.5, 2) for _ in range(50)]
    assert not any(find_anomalous_counts(counts, np.ones(28)).any() for counts in samples)
