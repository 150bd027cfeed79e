from datetime import date

import numpy as np
import pytest
from scipy import sparse

from bidwright.analyses.simulator.market import Market
from bidwright.analyses.study.baselines import KeywordValueModel, sum_by_ad_and_keyword


def test_value_model_predicts_pair_mean_if_frequent_and_ad_mean_if_unseen():
    market = Market(campaign_count=2, ads_per_campaign=2, auction_count=20_000)
    traffic = market.generate_traffic(date(2026, 3, 2))
    auctions, unseen_index = traffic.auctions, len(market.keywords)
    sums = sum_by_ad_and_keyword(auctions, auctions.ad_index, traffic.keyword, (4, unseen_index + 1))
    model = KeywordValueModel.from_sums(sums, np.bincount(auctions.ad_index).astype(float))
    for keyword_index, is_selected in ((3, traffic.keyword == 3), (unseen_index, True)):
        clicks = auctions.pctr * (is_selected & (auctions.ad_index == 1))
        expected = np.average(auctions.pcvr * auctions.item_price, weights=clicks)
        assert model.predict_values(np.array([1]), np.array([keyword_index])) == pytest.approx([expected], rel=1e-3)


@pytest.mark.parametrize("density", [0, 0.05, 0.9])
def test_value_model_lookup_matches_dense_matrix(density):
    random = np.random.default_rng(0)
    residuals = random.normal(size=(70, 9)) * (random.random((70, 9)) < density)
    residuals[:, [0, -1]] = 0
    model = KeywordValueModel(random.random(70), random.random(9), sparse.csc_array(residuals))
    ad_index, keyword_index = np.indices(residuals.shape).reshape(2, -1)
    expected = np.maximum(np.outer(model.ad_value, model.keyword_factor) + residuals, 0)
    assert model.predict_values(ad_index, keyword_index).tolist() == expected.ravel().tolist()
