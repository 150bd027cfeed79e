"""Scoring of new images with the latest run's model, which is loaded entirely from the store."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.creatives.history import Designs
from bidwright.analyses.creatives.model import CreativeModel
from bidwright.analyses.creatives.new_images import match_new_images, predict_new_rates
from bidwright.analyses.creatives.rates import RateEstimator
from bidwright.storage.errors import DamagedObjectError, InvalidInputError
from bidwright.storage.ingest.creatives.files import MAX_IMAGE_BYTES, TOO_LARGE_PROBLEM
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.readers.files import InputFile
from bidwright.storage.settings import Settings
from bidwright.storage.store.content_store import ContentStore
from bidwright.storage.store.manifests import Store
from bidwright.tasks.core.executors import logger
from bidwright.tasks.core.stage import get_published_manifest
from bidwright.tasks.creatives import CreativesMetadata
from bidwright.tasks.creatives.clusters import read_clusters
from bidwright.tasks.creatives.dataset import to_codes
from bidwright.tasks.creatives.embedding import ImageEmbeddings, get_verified_model_key, read_embeddings
from bidwright.tasks.creatives.encoder import ImageEncoder, load_encoder
from bidwright.tasks.creatives.tables import build_rate_columns, build_similarity_columns, select_or_null


def score_creatives(settings: Settings, images: Sequence[InputFile], category: str | None) -> pa.Table:
    """Return one row per image. If `category` is None, each image takes that of its most similar design."""
    if not images:
        raise InvalidInputError("Specify at least one image to score.")
    store = Store(settings.store)
    manifest = get_published_manifest(store, "creatives", None)
    metadata, table = CreativesMetadata.from_manifest(manifest), store.read_table(manifest, "designs")
    categories = pc.unique(table["category"]).to_pylist()
    if category is not None and category not in categories:
        choices = ", ".join(sorted(filter(None, categories))[:30])
        fix = f"Use one of {choices}, or omit" if choices else "It has no categories, so omit"
        raise InvalidInputError(f"The run for {manifest.day} has no category {category!r}. {fix} the category.")

    embedding_store = ContentStore(store, metadata.embedding_store_name)
    model_key = get_verified_model_key(embedding_store)
    known_images = _read_known_images(embedding_store, pc.unique(table["content"]))
    new_images = _embed_files(load_encoder(store.bucket, model_key), images)
    codes = (to_codes(table[name]) for name in ("content", "family", "category"))
    designs = Designs(known_images.features, known_images.descriptors, *codes)
    columns = (table[name].to_numpy() for name in ("cluster", "clicks", "conversions"))
    estimator = RateEstimator(designs.category, *columns)
    model = CreativeModel(designs, estimator, metadata.method, metadata.dispersion)
    fitted = read_clusters(store, manifest)
    clusters = [fitted[name][0] for name in categories]
    code = None if category is None else categories.index(category)
    matches = match_new_images(model, known_images, new_images, code, clusters, metadata.novelty_threshold)

    scores = pa.table(
        build_rate_columns(predict_new_rates(model, new_images, matches, metadata.family_dispersion))
        | {
            "category": select_or_null(pa.array(categories, pa.string()), matches.category),
            "family": select_or_null(table["family"], matches.original),
            "cluster": matches.cluster,
        }
        | build_similarity_columns(table, matches.neighbors, matches.similarity, matches.is_novel)
    )
    problems = new_images.problems
    scores = scores.take(pa.array([None if problem else row for row, problem in enumerate(problems)]))
    scores = scores.add_column(0, "image", pa.array([file.name for file in images]))
    return scores.append_column("problem", pa.array(problems, pa.string()))


def _read_known_images(embedding_store: ContentStore, digests: pa.Array) -> ImageEmbeddings:
    try:
        return read_embeddings(embedding_store, digests)
    except DamagedObjectError:  # scoring takes no lease, so a concurrent prune may have rewritten the objects
        store = embedding_store.store.refresh_snapshot()
        return read_embeddings(ContentStore(store, embedding_store.name), digests)


def _embed_files(encoder: ImageEncoder, files: Sequence[InputFile]) -> ImageEmbeddings:
    tables = map_in_threads(lambda file: _embed_file(encoder, file), files)
    images = ImageEmbeddings.from_table(pa.concat_tables(tables))
    errors = [f"{file.name} {text}" for file, text in zip(files, images.problems, strict=True) if text]
    if len(errors) == len(files):
        raise InvalidInputError(f"{errors[0]}. Specify JPEG, PNG, WebP or GIF files.")
    for error in errors:
        logger.warning("%s, so it has no score.", error)
    return images


def _embed_file(encoder: ImageEncoder, file: InputFile) -> pa.Table:
    try:
        with file.open() as handle:
            if handle.size() <= MAX_IMAGE_BYTES:
                return encoder.embed_images([handle.read()])
        problem = TOO_LARGE_PROBLEM
    except OSError as error:
        problem = f"cannot be read ({error})"
    # Empty input gives a row of zeros with the encoder's schema.
    return encoder.embed_images([b""]).drop_columns("problem").append_column("problem", pa.array([problem]))
