"""The embedding cache: an image's features are computed once per digest and encoder, and stored."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.creatives.images import EncodedImages
from bidwright.analyses.creatives.parameters import CreativeSettings
from bidwright.storage.errors import DamagedObjectError, MissingDataError, UnavailableError
from bidwright.storage.ingest.creatives.images import IMAGE_STORE_NAME, ImageLocation, locate_images
from bidwright.storage.pretrained import hash_model_file, resolve_model_file
from bidwright.storage.store.content_store import ContentStore
from bidwright.storage.store.manifests import Store, compute_digest, compute_fingerprint, encode_uncompressed_parquet
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.creatives import EMBEDDING_STORE_PREFIX, ENCODER_FILE_NAMES
from bidwright.tasks.creatives.encoder import build_onnx_model, load_encoder

EMBEDDING_VERSION = 1  # increment it when the same image and weights would give different features
IMAGES_PER_BATCH = 64
IMAGES_PER_OBJECT = 4096  # also the maximum that an interrupted run must embed again


@dataclass(frozen=True)
class ImageEmbeddings(EncodedImages):
    """Encoded images with each one's decoding error, or None. An image with an error has rows of zeros."""

    problems: list[str | None]

    @staticmethod
    def from_table(table: pa.Table) -> "ImageEmbeddings":
        """Decode a table from `ImageEncoder.embed_images`."""

        def to_matrix(name: str, dtype: str) -> np.ndarray:
            column = table[name].combine_chunks()
            data = np.frombuffer(column.buffers()[1], np.uint8)[column.offset * column.type.byte_width :]
            return data[: len(column) * column.type.byte_width].view(dtype).reshape(len(column), -1)

        features = to_matrix("features", "<f2").astype(np.float32)
        return ImageEmbeddings(features, to_matrix("sketch", "u1"), table["problem"].to_pylist())


def open_embedding_store(store: Store, settings: CreativeSettings) -> tuple[ContentStore, str]:
    """Return the encoder's content store, adding its ONNX model if absent, and a description of the encoder."""
    path = resolve_model_file(settings.encoder, *ENCODER_FILE_NAMES)
    variant, digest = "ONNX" if path.suffix.lower() == ".onnx" else settings.precision, hash_model_file(path)
    name = EMBEDDING_STORE_PREFIX + compute_fingerprint([EMBEDDING_VERSION, digest, variant])
    embedding_store = ContentStore(store, name).cancel_garbage_collection()
    if not embedding_store.list_objects("model"):
        model = build_onnx_model(path, settings.precision)
        embedding_store.add_objects(model=[embedding_store.put_object(model, 0, "onnx")])
    return embedding_store, f"{settings.encoder} ({variant}, weights {digest[:8]})"


def get_verified_model_key(embedding_store: ContentStore) -> str:
    """Return the key of the stored ONNX model. Raises DamagedObjectError if it is damaged or was dropped."""
    if not (models := embedding_store.list_objects("model")):
        raise DamagedObjectError("The stored image encoder was damaged. Run the creatives stage again.")
    embedding_store.store.get_object(models[0])
    return models[0].key


def read_image(store: Store, digest: str, location: ImageLocation) -> bytes:
    """Return the bytes of a stored image, verified against `digest`."""
    with suppress(UnavailableError):
        if compute_digest(data := store.bucket.get_object(*location)) == digest:
            return bytes(data)
    # The whole pack distinguishes damage from an outage.
    packs = [pack for pack in ContentStore(store, IMAGE_STORE_NAME).list_objects("packs") if pack.key == location.key]
    if packs and compute_digest(data := store.get_object(packs[0]).slice(location.start, location.length)) == digest:
        return bytes(data)
    raise store.make_damaged_error(location.key)


def embed_missing_images(context: StageContext, embedding_store: ContentStore, digests: pa.Array) -> None:
    """Embed and store those of `digests` that are not yet in `embedding_store`."""
    store = embedding_store.store
    for object_ref in embedding_store.list_objects("embeddings"):
        stored_digests = store.read_parquet(object_ref, ["content"])["content"]
        digests = digests.filter(pc.invert(pc.is_in(digests, stored_digests)))
    try:
        images = list(zip(digests.to_pylist(), locate_images(store, digests), strict=True))
    except MissingDataError as error:  # the key makes the run copy the lost images again, or name their files
        raise DamagedObjectError(str(error), f"manifests/{IMAGE_STORE_NAME}/{date.min}/") from None
    batches = [images[start : start + IMAGES_PER_BATCH] for start in range(0, len(images), IMAGES_PER_BATCH)]
    if not batches:
        return
    embed, buffer = partial(_embed_batch, store, get_verified_model_key(embedding_store)), []
    for batch_count, table in enumerate(context.map_items("Embedding images, batches", embed, batches), 1):
        buffer.append(table)
        if batch_count == len(batches) or len(buffer) * IMAGES_PER_BATCH >= IMAGES_PER_OBJECT:
            table, buffer = pa.concat_tables(buffer), []
            object_ref = embedding_store.put_object(encode_uncompressed_parquet(table), len(table))
            embedding_store.add_objects(embeddings=[object_ref])


def read_embeddings(embedding_store: ContentStore, digests: pa.Array) -> ImageEmbeddings:
    """Return the embeddings in the order of `digests`, which must be distinct and all embedded."""
    result, row_by_digest = None, {digest: row for row, digest in enumerate(digests.to_pylist())}
    for object_ref in embedding_store.list_objects("embeddings"):
        table = embedding_store.store.read_parquet(object_ref)
        stored = ImageEmbeddings.from_table(table)
        result = result or ImageEmbeddings(
            np.zeros((len(digests), stored.features.shape[1]), np.float32),
            np.zeros((len(digests), stored.thumbnails.shape[1]), np.uint8),
            [None] * len(digests),
        )
        rows = np.array([row_by_digest.get(digest, -1) for digest in table["content"].to_pylist()])
        is_requested = rows >= 0
        result.features[rows[is_requested]] = stored.features[is_requested]
        result.thumbnails[rows[is_requested]] = stored.thumbnails[is_requested]
        for index in np.flatnonzero(is_requested & table["problem"].is_valid().to_numpy()):
            result.problems[rows[index]] = stored.problems[index]
    assert result is not None
    return result


def _embed_batch(store: Store, model_key: str, images: list[tuple[str, ImageLocation]]) -> pa.Table:
    encoder = load_encoder(store.bucket, model_key)
    table = encoder.embed_images(read_image(store, *image) for image in images)
    return table.append_column("content", pa.array([digest for digest, _ in images]))
