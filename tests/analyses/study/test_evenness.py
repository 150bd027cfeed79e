import numpy as np
import pytest

from bidwright.analyses.replay.auction import IMPRESSIONS, MEASURES
from bidwright.analyses.study.evenness import compute_deviation_metrics


def test_deviation_ignores_campaigns_with_one_ad_or_no_wins():
    totals = np.zeros((1, 5, len(MEASURES)))
    totals[..., IMPRESSIONS] = [1, 3, 7, 0, 0]
    metrics = compute_deviation_metrics(np.array([0, 0, 1, 2, 2]), totals)
    assert metrics["impression_deviation"] == pytest.approx([0.5])
