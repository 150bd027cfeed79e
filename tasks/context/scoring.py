"""Prediction of click rates for the rows of a file, with the latest published model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit

from bidwright.analyses.context import columns
from bidwright.analyses.context.columns import find_column
from bidwright.analyses.context.features import ContextFeature, encode_columns
from bidwright.analyses.context.model_selection import ClickModel
from bidwright.analyses.context.one_class import OneClassModel
from bidwright.analyses.context.sampling import extract_context
from bidwright.analyses.context.text import Vectors
from bidwright.analyses.kernels import Ints
from bidwright.storage.errors import InvalidInputError, InvalidSettingsError
from bidwright.storage.ingest.impressions.numbers import NumberNormalizer
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.readers import RowBatch, read_batches
from bidwright.storage.readers.files import InputFile
from bidwright.storage.readers.header import DATE_COLUMNS, normalize_header
from bidwright.storage.schemas.impressions import UNLABELED
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Store
from bidwright.tasks.context import ContextMetadata
from bidwright.tasks.context.embedding import EmbeddingTable, TextEncoder
from bidwright.tasks.context.serialization import deserialize_features, deserialize_model
from bidwright.tasks.core.executors import logger
from bidwright.tasks.core.stage import get_published_manifest

BATCH_SIZE = 1 << 16
MAX_CACHED_TEXTS, VERIFIED_TEXT_COUNT = 200_000, 30


@dataclass(frozen=True)
class ContextBatch:
    """Rows to score: their columns under the model's names, their row numbers and their text embeddings."""

    columns: dict[str, pa.DictionaryArray]
    row_numbers: Ints
    embeddings: EmbeddingTable | None


class TextEmbeddingCache:
    """A cache that starts with the model's stored embeddings, and loads the encoder only for a new text."""

    def __init__(self, encoder: TextEncoder, stored: EmbeddingTable) -> None:
        self.encoder, self.stored, self.cached = encoder, stored, stored

    def embed_texts(self, texts: pa.Array) -> EmbeddingTable:
        """Return a table that contains all of the distinct `texts`."""
        if len(self.cached.texts) > MAX_CACHED_TEXTS:
            self.cached = self.stored
        new_texts = texts.filter(pc.invert(pc.is_in(texts, self.cached.texts)))
        if len(new_texts):
            # Embedding a few stored texts again detects an encoder that has changed since training.
            probe_texts = self.stored.texts[: VERIFIED_TEXT_COUNT if self.cached is self.stored else 0]
            all_texts = pa.concat_arrays([probe_texts, new_texts])
            vectors = EmbeddingTable.from_texts(all_texts, self.encoder).vectors
            self._verify_encoder(vectors[: len(probe_texts)])
            vectors = np.vstack([self.cached.vectors, vectors[len(probe_texts) :]])
            self.cached = EmbeddingTable(pa.concat_arrays([self.cached.texts, new_texts]), vectors)
        return self.cached

    def _verify_encoder(self, vectors: Vectors) -> None:
        expected = self.stored.vectors[: len(vectors)]
        if expected.shape != vectors.shape or not np.allclose(expected, vectors, atol=1e-3):
            raise InvalidSettingsError(
                f"The text encoder {self.encoder.name} has changed since the model was trained. Restore it, "
                "or run the context stage again."
            )


@dataclass(frozen=True)
class ContextScorer:
    """A published click model, with what it needs to encode new rows."""

    model: ClickModel
    features: list[ContextFeature]
    timezone: str
    embedding_cache: TextEmbeddingCache | None

    @staticmethod
    def from_store(store: Store) -> "ContextScorer":
        """Load the model of the latest day that has one."""
        manifest = get_published_manifest(store, "context", None)
        metadata, features, cache = ContextMetadata.from_manifest(manifest), [], None
        model = deserialize_model(store.get_object(manifest.tables["model"][0]).to_pybytes())
        if "features" in manifest.tables:
            features = deserialize_features(store.read_table(manifest, "features"))
        if metadata.encoder:
            encoder = TextEncoder(metadata.encoder.glove_path, metadata.encoder.model_name)
            embeddings = EmbeddingTable.from_table(store.read_table(manifest, "texts"))
            cache = TextEmbeddingCache(encoder, embeddings)
        return ContextScorer(model, features, metadata.timezone, cache)

    @property
    def is_numeric_by_column(self) -> dict[str, bool]:
        """Whether each of the model's input columns was numeric in training."""
        return {
            feature.column: columns.compute_match_share(feature.values, columns.NUMBER_PATTERN) > 0.5
            for feature in self.features
            if not feature.is_derived
        }

    def prepare_batch(self, table: pa.Table) -> ContextBatch:
        """Match the columns of `table` to the model's, and embed its new texts. Not thread-safe."""
        available, matched = extract_context(table, table["day"].combine_chunks(), self.timezone), {}
        for feature in self.features:
            names = [name for name in available if name.startswith("@") == feature.is_derived]
            name = feature.column if feature.column in available else find_column(feature.column, names)
            if name and feature.role == "categorical" and pc.match_substring(feature.values, "?").true_count:
                matched[feature.column] = available[name]  # the model was trained with the query strings
            elif name:
                matched[feature.column] = columns.strip_url_queries(available[name])
        text_names = {feature.column for feature in self.features if feature.projection.size} & matched.keys()
        dictionaries = [columns.trim_dictionary(matched[name]).dictionary for name in sorted(text_names)]
        texts = pa.chunked_array(dictionaries, pa.string())
        embeddings = self.embedding_cache.embed_texts(texts.unique()) if self.embedding_cache else None
        return ContextBatch(matched, table["row"].to_numpy(), embeddings)

    def score_batch(self, batch: ContextBatch) -> pa.Table:
        """Return `row` and `pctr`, and for a one-class model also `likeness` and `predicted_click`."""
        model, row_count = self.model, len(batch.row_numbers)
        matrix = encode_columns(self.features, batch.columns, row_count, batch.embeddings)
        scores = np.concatenate([np.empty(0), *map(model.score_rows, matrix.iter_batches(BATCH_SIZE))])
        rates = pa.array(expit(model.to_logits(scores)), from_pandas=True)
        output = {"row": batch.row_numbers, "pctr": rates}
        if isinstance(model.learner, OneClassModel):
            output |= {"likeness": model.normalize_scores(scores), "predicted_click": scores >= 0}
        return pa.table(output)

    def validate_columns(self, file: InputFile, matched_names: set[str]) -> None:
        """Raise InvalidInputError if `file` has none of the model's columns; warn if it lacks some."""
        expected_names = sorted({feature.column for feature in self.features if not feature.is_derived})
        missing_names = [name for name in expected_names if name not in matched_names]
        if expected_names and missing_names == expected_names:
            raise InvalidInputError(
                f"{file.name} has none of the columns that the model was trained on: {', '.join(expected_names)}. "
                "Use the same column names as in the impressions."
            )
        if missing_names:
            logger.warning("%s has no values for %s: scored as missing.", file.name, ", ".join(missing_names))


def score_context(settings: Settings, files: Sequence[InputFile], day: date | None) -> Iterator[pa.Table]:
    """Yield the scores of the rows of `files`, in order, in at least one table. `day` dates undated rows."""
    scorer = ContextScorer.from_store(Store(settings.store))
    if np.isnan(scorer.model.intercept):
        logger.warning("The model was trained on clicks only, so it predicts no click rate: pctr is empty.")
    has_output = False
    for file in files:
        for table in map_in_threads(scorer.score_batch, _iter_batches(scorer, file, settings, day)):
            has_output = True
            yield table
    if not has_output:
        yield scorer.score_batch(ContextBatch({}, np.arange(0), None))


def _iter_batches(
    scorer: ContextScorer, file: InputFile, settings: Settings, day: date | None
) -> Iterator[ContextBatch]:
    read = partial(read_batches, file, UNLABELED, timezone=scorer.timezone, day=day, require_day=False)
    normalizer = NumberNormalizer(file.name, settings.context, scorer.is_numeric_by_column)
    for index, rows in enumerate(read(mapping=_get_date_mapping(settings, read))):
        assert rows.source
        table = normalizer.normalize_table(rows.table.append_column("row", [rows.row_numbers]), rows.source)
        batch = scorer.prepare_batch(table)
        if index == 0:
            scorer.validate_columns(file, set(batch.columns))
        yield batch


def _get_date_mapping(settings: Settings, read: Callable[..., Iterator[RowBatch]]) -> dict[str, str]:
    """Return the date entries of `[columns.impressions]` that are constants or name a column of the file."""
    configured = settings.columns.get(UNLABELED.name, {})
    mapping = {name: source_name for name, source_name in configured.items() if name in DATE_COLUMNS}
    with suppress(InvalidInputError):
        if mapping and (first_batch := next(read(mapping={}, day=None), None)):
            header_names = {*map(normalize_header, first_batch.table.column_names)}
            return {
                name: source_name
                for name, source_name in mapping.items()
                if source_name.startswith("=") or normalize_header(source_name) in header_names
            }
    return mapping
