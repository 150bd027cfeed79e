"""The stored keys of a click model are part of the store format."""

import io

import numpy as np
import pytest

from bidwright import BidwrightError
from bidwright.tasks.context.serialization import deserialize_model, serialize_model

CONSTANT_ARRAYS = {"model": "Model", "model.slope": 1.0, "model.intercept": -2.0}
BOOSTING_ARRAYS = CONSTANT_ARRAYS | {
    "model.learner": "Boosting",
    "model.learner.base": "Logistic",
    "model.learner.base.sizes": [3],
    "model.learner.base.terms": "Terms",
    "model.learner.base.terms.pairs": [[0, 0]],
    "model.learner.base.terms.texts": [0],
    "model.learner.base.terms.penalties": [1.0, 2.0],
    "model.learner.base.weights": [0.1, 0.2, 0.3, 0.4],
    "model.learner.sources": [[0, 0]],
    "model.learner.tables": [0, 1, 2],
    "model.learner.edges": [[0.5]],
    "model.learner.trees": "Trees",
    "model.learner.trees.questions": [[[0, 1]]],
    "model.learner.trees.leaves": [[-0.5, 0.5]],
}


def encode_arrays(arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.mark.parametrize("arrays", [CONSTANT_ARRAYS, BOOSTING_ARRAYS], ids=["constant", "boosting"])
def test_model_round_trip_keeps_stored_keys(arrays):
    with np.load(io.BytesIO(serialize_model(deserialize_model(encode_arrays(arrays))))) as stored:
        assert {key: value.tolist() for key, value in stored.items()} == arrays


@pytest.mark.parametrize("missing_key", BOOSTING_ARRAYS)
def test_missing_stored_key_raises_error(missing_key):
    arrays = {key: value for key, value in BOOSTING_ARRAYS.items() if key != missing_key}
    with pytest.raises(BidwrightError, match=f"lacks the key '{missing_key}'"):
        deserialize_model(encode_arrays(arrays))
