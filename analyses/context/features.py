"""Encoding of context columns as integer codes and text vectors. Fitted features are stored with the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.context.columns import NUMBER_PATTERN, Role, compute_match_share, trim_dictionary
from bidwright.analyses.context.sampling import MAX_COLUMN_VALUES, TIME_VALUES, extract_hosts, rank_values
from bidwright.analyses.context.text import Vectors
from bidwright.analyses.kernels import Floats, Ints

MISSING_CODE, RARE_CODE, FIRST_VALUE_CODE = range(3)  # an unseen value gets RARE_CODE
NUMBER_BIN_COUNT = 24
MAX_TEXT_WIDTH = 50  # the width of the reference study's GloVe vectors

Embed = Callable[[pa.Array], Vectors]


@dataclass(frozen=True)
class ContextFeature:
    """The fitted encoding of one column.

    Attributes:
        role: The column's role, or `host` for the host name of a URL.
        values: The values that have their own code; for a number, the bin edges.
        mode: The most frequent code.
        is_ordered: Whether codes increase with a numeric value.
        projection: An affine map of embeddings, with the bias in its last row. Empty unless embedded.
    """

    column: str
    role: str
    values: pa.Array
    mode: int
    is_ordered: bool
    projection: Vectors

    @property
    def code_count(self) -> int:
        return FIRST_VALUE_CODE + len(self.values) + (self.role == "number")

    @property
    def is_derived(self) -> bool:
        """Whether the feature is derived from the time, and is not an input column."""
        return self.column.startswith("@")

    def encode_values(self, column: pa.DictionaryArray) -> Ints:
        """Return the code of each row of `column`."""
        if self.role == "host":
            column = extract_hosts(column)
        if self.role == "number":
            numbers = _parse_numbers(column.dictionary)
            codes = np.searchsorted(_parse_numbers(self.values), numbers) + FIRST_VALUE_CODE
            codes[np.isnan(numbers)] = MISSING_CODE
        else:
            codes = pc.index_in(column.dictionary, self.values).fill_null(-1).to_numpy() + FIRST_VALUE_CODE
        return np.append(codes, MISSING_CODE).astype(np.int32).take(_get_dictionary_indices(column))

    def embed_values(self, column: pa.DictionaryArray, embed: Embed) -> "TextVectors":
        """Return the projected embeddings of `column`."""
        column = trim_dictionary(column)
        vectors = np.zeros((len(column.dictionary) + 1, self.projection.shape[1]), np.float32)
        if len(column.dictionary):
            vectors[:-1] = embed(column.dictionary) @ self.projection[:-1] + self.projection[-1]
        return TextVectors(vectors, _get_dictionary_indices(column))


@dataclass(frozen=True)
class TextVectors:
    """An embedded column: `vectors[indices]` has each row's vector. The last vector, of zeros, is for nulls."""

    vectors: Vectors
    indices: Ints


@dataclass(frozen=True)
class FeatureMatrix:
    """Encoded rows: `codes` of shape (feature_count, row_count), and `texts` by feature index."""

    codes: Ints
    texts: dict[int, TextVectors]

    def __len__(self) -> int:
        return self.codes.shape[1]

    def select_rows(self, rows: Ints | slice) -> "FeatureMatrix":
        """Return the matrix of `rows`, with contiguous codes."""
        texts = {index: TextVectors(text.vectors, text.indices[rows]) for index, text in self.texts.items()}
        return FeatureMatrix(np.ascontiguousarray(self.codes[:, rows]), texts)

    def iter_batches(self, size: int) -> Iterator["FeatureMatrix"]:
        """Yield consecutive batches of at most `size` rows."""
        return (self.select_rows(slice(start, start + size)) for start in range(0, len(self), size))


def filter_counts(counts: pa.Table, column: str) -> pa.Table:
    """Return the value counts of one context column."""
    return counts.filter(pc.equal(counts["column"], column)).combine_chunks()


def get_values(counts: pa.Table) -> pa.DictionaryArray:
    """Return the `value` column of `counts`, dictionary-encoded."""
    return counts["value"].combine_chunks().dictionary_encode()


def fit_features(roles: Mapping[str, Role], counts: pa.Table, embed: Embed | None) -> list[ContextFeature]:
    """Fit each column's features to exact value counts, since a sample over-represents clicked values."""
    features = []
    for column, role in roles.items():
        value_counts = filter_counts(counts, column)
        feature = _fit_feature(column, role, value_counts)
        if embed and (role in ("text", "url") or column in ("@weekday", "@part_of_day")):
            texts = rank_values(value_counts)["value"].drop_null().combine_chunks()[:20_000]
            feature = replace(feature, projection=_fit_projection(embed(texts))) if len(texts) else feature
        features.append(feature)
        if role == "url":
            hosts = extract_hosts(get_values(value_counts)).dictionary_decode()
            host_counts = value_counts.drop_columns("value").append_column("value", hosts)
            features.append(_fit_feature(column, "host", host_counts))
    return features


def _fit_feature(column: str, role: str, counts: pa.Table) -> ContextFeature:
    counts = rank_values(counts).drop_null()
    all_values, row_counts = counts["value"].combine_chunks(), counts["rows"].to_numpy()
    values, is_ordered = all_values.filter(row_counts > 1)[:MAX_COLUMN_VALUES].sort(), True
    if column in TIME_VALUES:
        values = TIME_VALUES[column]
    elif role == "number":
        numbers = _parse_numbers(all_values)
        is_finite, levels = np.isfinite(numbers), np.arange(1, NUMBER_BIN_COUNT) / NUMBER_BIN_COUNT
        edges, weights = np.empty(0), row_counts[is_finite]
        if is_finite.any():
            edges = np.quantile(numbers[is_finite], levels, weights=weights, method="inverted_cdf")
        values = pa.array([repr(float(edge)) for edge in np.unique(edges)], pa.string())
    elif is_ordered := compute_match_share(values, NUMBER_PATTERN) == 1:
        values = values.take(np.argsort(_parse_numbers(values), kind="stable"))
    feature = ContextFeature(column, role, values, MISSING_CODE, is_ordered, np.empty((0, 0), np.float32))
    codes = feature.encode_values(all_values.dictionary_encode())
    return replace(feature, mode=int(np.bincount(codes, row_counts, feature.code_count).argmax()))


def _fit_projection(vectors: Vectors) -> Vectors:
    """Return the identity map up to MAX_TEXT_WIDTH, or else the map to the leading principal components."""
    width = vectors.shape[1]
    if width <= MAX_TEXT_WIDTH:
        return np.eye(width + 1, width, dtype=np.float32)
    mean, component_count = vectors.mean(axis=0), min(MAX_TEXT_WIDTH, max(len(vectors) - 1, 1))
    centered = (vectors - mean).astype(np.float64)
    axes = np.linalg.eigh(centered.T @ centered)[1][:, ::-1][:, :component_count]
    return np.vstack([axes, -mean @ axes]).astype(np.float32)


def encode_columns(
    features: Sequence[ContextFeature], columns: Mapping[str, pa.DictionaryArray], row_count: int, embed: Embed | None
) -> FeatureMatrix:
    """Encode `columns` with fitted `features`. An absent column is missing in every row."""
    null_column = pa.nulls(row_count, pa.dictionary(pa.int32(), pa.string()))
    codes, texts = np.empty((len(features), row_count), np.int32), {}
    for index, feature in enumerate(features):
        column = columns.get(feature.column, null_column)
        codes[index] = feature.encode_values(column)
        if embed and feature.projection.size:
            texts[index] = feature.embed_values(column, embed)
    return FeatureMatrix(codes, texts)


def _parse_numbers(values: pa.Array) -> Floats:
    numeric_values = pc.if_else(pc.match_substring_regex(values, NUMBER_PATTERN), values, None)
    return numeric_values.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _get_dictionary_indices(column: pa.DictionaryArray) -> Ints:
    return column.indices.fill_null(len(column.dictionary)).to_numpy()
