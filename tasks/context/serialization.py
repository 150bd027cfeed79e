"""Serialization of a click model and its features, as Parquet, NumPy arrays and skops, never pickle.

The stored names below are part of the store format. The attributes that they map to can be renamed freely.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from bidwright.analyses.context.boosting import BoostingModel
from bidwright.analyses.context.features import ContextFeature
from bidwright.analyses.context.logistic import LogisticConfig, LogisticModel
from bidwright.analyses.context.model_selection import ClickModel
from bidwright.analyses.context.one_class import OneClassModel
from bidwright.analyses.context.trees import TreeEnsemble
from bidwright.storage.errors import MissingDataError

# Stored class name: (class, {stored key: attribute}).
STORED_CLASSES: dict[str, tuple[type, dict[str, str]]] = {
    "Model": (ClickModel, {"learner": "learner", "slope": "slope", "intercept": "intercept"}),
    "Logistic": (LogisticModel, {"sizes": "code_counts", "terms": "config", "weights": "weights"}),
    "Terms": (LogisticConfig, {"pairs": "pairs", "texts": "text_indices", "penalties": "penalties"}),
    "Boosting": (
        BoostingModel,
        {"base": "base", "sources": "lookups", "tables": "lookup_bins", "edges": "dense_edges", "trees": "trees"},
    ),
    "Trees": (TreeEnsemble, {"questions": "splits", "leaves": "leaf_values"}),
    "OneClass": (
        OneClassModel,
        {"pipeline": "pipeline", "used": "feature_indices", "modes": "modes", "knots": "score_quantiles"},
    ),
}
ROOT_KEY = "model"
LEARNER_KEY = "model.learner"  # absent from a constant model
PIPELINE_KEY = "model.learner.pipeline"
TRUSTED_SKOPS_TYPES = ["sklearn.tree._tree.Tree"]


def serialize_features(features: Sequence[ContextFeature]) -> pa.Table:
    """Return the stored table of `features`, with one row for each."""
    return pa.Table.from_pylist(
        [
            {
                "column": feature.column,
                "role": feature.role,
                "values": feature.values.to_pylist(),
                "mode": feature.mode,
                "ordered": feature.is_ordered,
                "projection": feature.projection.tolist(),
            }
            for feature in features
        ]
    )


def deserialize_features(table: pa.Table) -> list[ContextFeature]:
    """Return the features in a stored table."""
    return [
        ContextFeature(
            column=row["column"],
            role=row["role"],
            values=pa.array(row["values"], pa.string()),
            mode=row["mode"],
            is_ordered=row["ordered"],
            projection=np.array(row["projection"], np.float32),
        )
        for row in table.to_pylist()
    ]


def serialize_model(model: ClickModel) -> bytes:
    """Return `model` as an npz archive, with one array for each dotted stored key."""
    np.savez_compressed(file := io.BytesIO(), allow_pickle=False, **dict(_iter_arrays(ROOT_KEY, model)))
    return file.getvalue()


def deserialize_model(data: bytes) -> ClickModel:
    """Return the model in an npz archive. Raises MissingDataError if a stored key is absent."""
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return _load_value(ROOT_KEY, arrays)


def _iter_arrays(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    for stored_name, (stored_class, attributes) in STORED_CLASSES.items():
        if isinstance(value, stored_class):
            yield key, np.array(stored_name)
            for stored_key, attribute in attributes.items():
                yield from _iter_arrays(f"{key}.{stored_key}", getattr(value, attribute))
            return
    if key == PIPELINE_KEY:
        import skops.io

        yield key, np.frombuffer(skops.io.dumps(value), np.uint8)
    elif value is not None:
        yield key, np.asarray(value)


def _load_value(key: str, arrays: Mapping[str, Any]) -> Any:
    if key not in arrays:
        if key == LEARNER_KEY and not any(other.startswith(key) for other in arrays):
            return None
        raise MissingDataError(f"The stored click model lacks the key {key!r}. Restore it from a backup.")
    value = arrays[key]
    if key == PIPELINE_KEY:
        import skops.io

        return skops.io.loads(value.tobytes(), trusted=TRUSTED_SKOPS_TYPES)
    if value.dtype.kind == "U":
        stored_class, attributes = STORED_CLASSES[str(value)]
        return stored_class(
            **{name: _load_value(f"{key}.{stored_key}", arrays) for stored_key, name in attributes.items()}
        )
    return value if value.ndim else value.item()
