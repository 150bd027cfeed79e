"""Training of the click model: reduce the window, evaluate the candidates on the executor, refit the best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.context.features import ContextFeature, encode_columns, fit_features
from bidwright.analyses.context.logistic import Examples
from bidwright.analyses.context.model_selection import (
    CONSTANT,
    Candidate,
    CandidateResult,
    ModelSelection,
    choose_model,
)
from bidwright.analyses.context.one_class import OneClassConfig
from bidwright.analyses.context.parameters import ContextSettings
from bidwright.analyses.context.sampling import PARTS_OF_DAY, TRAINING, WEEKDAYS, rank_values
from bidwright.storage.store.manifests import ObjectRef, Store, encode_uncompressed_parquet
from bidwright.tasks.context import ContextMetadata, EncoderMetadata, tables
from bidwright.tasks.context.dataset import ColumnSelection, ImpressionWindow
from bidwright.tasks.context.embedding import EmbeddingTable, TextEncoder
from bidwright.tasks.context.serialization import deserialize_features, serialize_features, serialize_model
from bidwright.tasks.core.executors import limit_blas_threads
from bidwright.tasks.core.stage import StageContext, StageOutput

MAX_STORED_TEXTS = 20_000


@dataclass(frozen=True)
class TrainingData:
    """The inputs of a ModelSelection, before encoding. `counts` are those of the training period."""

    settings: ContextSettings
    negative_sampling_rate: float
    sample: pa.Table
    counts: pa.Table
    features: list[ContextFeature]
    embeddings: EmbeddingTable | None

    def create_selection(self) -> ModelSelection:
        """Encode the sample, and return the model selection over it."""
        sample, features, rate = self.sample, self.features, self.negative_sampling_rate
        columns = {name: sample[name].combine_chunks() for name in sample.column_names}
        matrix = encode_columns(features, columns, len(sample), self.embeddings)
        examples = Examples(matrix, sample["#clicks"].to_numpy(), sample["#impressions"].to_numpy())
        periods, days = sample["#period"].to_numpy(), sample["#day"].to_numpy()
        return ModelSelection(self.settings, features, examples, periods, days, self.counts, rate)

    def write_objects(self, store: Store, day: date) -> list[ObjectRef]:
        """Write the sample, counts, features and any embeddings as temporary objects for the workers."""
        shared_tables = [self.sample, self.counts, serialize_features(self.features)]
        shared_tables += [self.embeddings.to_table()] if self.embeddings else []
        dictionary_names = [field.name for field in self.sample.schema if pa.types.is_dictionary(field.type)]
        return [
            store.put_object("context", day, encode_uncompressed_parquet(table, dictionary_names), len(table))
            for table in shared_tables
        ]


def train_click_model(context: StageContext) -> StageOutput:
    """Select a model on the window's holdout periods, refit it on all periods, and build the tables."""
    settings, window = context.settings.context, ImpressionWindow.from_context(context)
    split, split_note = window.choose_split(context)
    sample, counts = window.reduce_partitions(context, split)
    training_counts = counts.filter(pc.equal(counts["period"], TRAINING))
    columns = ColumnSelection.from_counts(training_counts, window, settings)
    sample = sample.select([name for name in sample.column_names if name in columns.roles or name[0] == "#"])
    embeddings = _embed_texts(context, columns, counts)
    features = fit_features(columns.roles, training_counts, embeddings)
    negative_rate = np.divide(*window.compute_sampling_rates(settings)) if window.has_rates else np.nan
    data = TrainingData(settings, negative_rate, sample, training_counts, features, embeddings)
    selection = data.create_selection()
    results = [selection.evaluate_constant(), *_fit_candidates(context, data, selection.list_candidates())]
    chosen = choose_model(results, window.has_rates)

    features = [] if chosen.name == CONSTANT else fit_features(columns.roles, counts, embeddings)
    sample = sample.drop_columns("#period").append_column("#period", [np.full(len(sample), TRAINING)])
    refit_data = replace(data, sample=sample, counts=counts, features=features)
    model = refit_data.create_selection().refit_model(chosen)

    one_class = next((result for result in results if isinstance(result.config, OneClassConfig)), None)
    placement_column = columns.find_placement_column(settings, counts) if window.has_rates else None
    outputs: dict[str, pa.Table | list[ObjectRef]] = {
        "context_models": tables.build_models_table(results, chosen),
        "context_columns": columns.to_table(),
        "context_calibration": tables.build_calibration_table(results),
        "context_placements": tables.build_placements_table(counts, placement_column),
        "context_projection": tables.build_projection_table(selection, one_class),
        "model": [context.store.put_object("context", context.day, serialize_model(model), 1, suffix="npz")],
    }
    encoder = None
    if features:
        outputs["features"] = serialize_features(features)
    if features and embeddings:
        outputs["texts"] = embeddings.to_table()[:MAX_STORED_TEXTS]
        encoder = EncoderMetadata(glove_path=settings.glove, model_name=settings.text_model)
    notes = [split_note, *window.notes, *columns.build_notes()]
    for name in selection.click_sample[1] if one_class else []:
        notes.append(f"The one-class models skip the filter {name}: too few clicks would pass it.")
    metadata = ContextMetadata(
        summary=tables.build_summary(window, chosen, len(results) > 1),
        notes=notes,
        row_count=window.row_count,
        impression_count=window.impression_count,
        click_count=window.click_count,
        chosen_model=chosen.name,
        one_class_model=one_class.name if one_class else None,
        has_rates=window.has_rates,
        timezone=context.settings.timezone,
        encoder=encoder,
    )
    return StageOutput(outputs, metadata)


def _embed_texts(context: StageContext, columns: ColumnSelection, counts: pa.Table) -> EmbeddingTable | None:
    """Embed the texts of every period, most frequent first. The encoder is pretrained, so nothing leaks."""
    settings = context.settings.context
    names = [name for name, role in columns.roles.items() if role in ("text", "url")]
    if not (settings.embed_text and (names or settings.glove)):
        return None
    text_counts = counts.filter(pc.is_in(counts["column"], pa.array(names, pa.string())))
    texts = rank_values(text_counts)["value"].combine_chunks().drop_null()[: settings.max_texts]
    texts = pa.concat_arrays([pa.array(WEEKDAYS + PARTS_OF_DAY), texts]).unique()
    return EmbeddingTable.from_texts(texts, TextEncoder(settings.glove, settings.text_model), context)


def _fit_candidates(
    context: StageContext, data: TrainingData, candidates: Sequence[Candidate]
) -> list[CandidateResult]:
    if not candidates:
        return []
    objects = data.write_objects(context.store, context.day)
    try:
        fit = partial(_fit_candidate, context.store, data.settings, data.negative_sampling_rate, objects)
        result_lists = context.map_items("Fitting click models", fit, candidates)
        return [result for results in result_lists for result in results]
    finally:
        context.store.delete_objects(objects)


def _fit_candidate(
    store: Store, settings: ContextSettings, negative_rate: float, objects: list[ObjectRef], candidate: Candidate
) -> list[CandidateResult]:
    sample, counts, features, *texts = map(store.read_parquet, objects)
    embeddings = EmbeddingTable.from_table(texts[0]) if texts else None
    data = TrainingData(settings, negative_rate, sample, counts, deserialize_features(features), embeddings)
    with limit_blas_threads():
        return list(data.create_selection().evaluate_candidate(candidate))
