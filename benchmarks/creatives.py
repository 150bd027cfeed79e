"""Embedding speed against eager PyTorch, feature stability, and a run on 150,000 creatives. All synthetic."""

import io
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.harness import (
    PEERS_DIRECTORY,
    ResultRow,
    format_duration,
    install_peer_python,
    measure_seconds,
    time_command,
    track_peak_memory,
)
from bidwright import Project
from bidwright.analyses.creatives.images import THUMBNAIL_BYTES
from bidwright.analyses.creatives.parameters import CreativeSettings
from bidwright.storage.ingest.creatives.images import CATALOG_SCHEMA, locate_images, open_image_store, store_images
from bidwright.storage.pretrained import resolve_model_file
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Store, encode_parquet, encode_uncompressed_parquet
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.creatives import ENCODER_FILE_NAMES
from bidwright.tasks.creatives.embedding import ImageEmbeddings, embed_missing_images, open_embedding_store
from bidwright.tasks.creatives.encoder import ImageEncoder, build_onnx_model, load_encoder
from bidwright.tasks.demo.creatives import PATTERN_EFFECTS, draw_ad

IMAGE_SIZE = (1200, 628)
TIMED_IMAGE_COUNT, STORED_IMAGE_COUNT, NEW_IMAGE_COUNT = 500, 150_000, 1500
CAMPAIGN_COUNT, CATEGORY_COUNT, HISTORY_DAYS, CAMPAIGN_DAYS = 900, 10, 180, 7
BATCH_ROWS = 3000
RUN_DAY = date(2026, 6, 30)


class SerialExecutor:
    """An executor that runs on the calling thread."""

    def map_items(self, function: Callable, *arguments: Sequence) -> Iterator:
        return map(function, *arguments)


def run_benchmark(temp_directory: Path) -> Iterator[ResultRow]:
    """Yield the rows of the creatives table in docs/benchmarks.md."""
    weights_path = resolve_model_file(CreativeSettings().encoder, *ENCODER_FILE_NAMES)
    paths = write_images(temp_directory / "timed", range(TIMED_IMAGE_COUNT))
    yield from compare_with_pytorch(temp_directory, weights_path, paths)
    yield measure_stability(weights_path, paths[:100])
    paths += write_images(temp_directory / "new", range(TIMED_IMAGE_COUNT, NEW_IMAGE_COUNT))
    yield measure_nightly_run(temp_directory / "nightly", paths)


def write_images(directory: Path, seeds: range) -> list[Path]:
    """Write one JPEG per seed. Added noise makes each about 120 kB, and as slow to decode as a photograph."""
    directory.mkdir()
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*IMAGE_SIZE[::-1], 3), np.uint8))
    paths = [directory / f"{seed:05d}.jpg" for seed in seeds]
    for seed, path in zip(seeds, paths, strict=True):
        ad = draw_ad(list(PATTERN_EFFECTS)[seed % 4], seed, size=IMAGE_SIZE)
        Image.blend(ad, noise, 0.08).save(path, quality=85)
    return paths


def compare_with_pytorch(temp_directory: Path, weights_path: Path, paths: list[Path]) -> Iterator[ResultRow]:
    """Time files to features with the model loaded. Bidwright also stores the files and the features."""
    peer_output, script = temp_directory / "torch.npy", PEERS_DIRECTORY / "creatives_torch.py"
    command = [install_peer_python("creatives"), script, weights_path, paths[0].parent, peer_output]
    peer_seconds = float(subprocess.run(command, check=True, capture_output=True, text=True).stdout)
    for precision, target in (("int8", "2x, aim 4x"), ("float32", "")):
        store = Store(str(temp_directory / precision))
        seconds = measure_embedding_seconds(store, CreativeSettings(precision=precision), paths)
        yield ResultRow(
            f"Embed 1200x628 JPEGs on one core, {precision}",
            f"{len(paths) / seconds:.0f} images/s",
            f"eager PyTorch: {len(paths) / peer_seconds:.0f} images/s",
            f"{peer_seconds / seconds:.1f}x",
            target,
        )
    encoder = ImageEncoder(build_onnx_model(weights_path, "float32"))
    features = compute_features(encoder, (encode_image(Image.open(path), "PNG") for path in paths[:8]))
    expected = np.load(peer_output)
    np.testing.assert_allclose(features, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=5e-4)


def measure_embedding_seconds(store: Store, settings: CreativeSettings, paths: list[Path]) -> float:
    """Return the time to store and embed `paths` on one core."""
    embedding_store, _ = open_embedding_store(store, settings)
    context = StageContext(Settings(), store, RUN_DAY, SerialExecutor())
    load_encoder(store.bucket, embedding_store.list_objects("model")[0].key)

    def store_and_embed() -> None:
        digests = [result.digest for result in store_images(store, list(map(str, paths)))]
        embed_missing_images(context, embedding_store, pa.array(digests))

    cpu_count = pa.cpu_count()
    pa.set_cpu_count(1)
    try:
        return measure_seconds(store_and_embed)
    finally:
        pa.set_cpu_count(cpu_count)


def encode_image(image: Image.Image, format: str = "JPEG", **options: int) -> bytes:
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def compute_features(encoder: ImageEncoder, files: Iterable[bytes]) -> np.ndarray:
    return ImageEmbeddings.from_table(encoder.embed_images(files)).features


def measure_stability(weights_path: Path, paths: list[Path]) -> ResultRow:
    """Compare each image's features with those of a smaller, more compressed copy."""
    encoder = ImageEncoder(build_onnx_model(weights_path, "int8"))
    originals = compute_features(encoder, (path.read_bytes() for path in paths))
    copies = compute_features(encoder, (encode_image(Image.open(path).reduce(2), quality=50) for path in paths))
    cosines = copies @ originals.T
    recall = np.mean(cosines.argmax(1) == np.arange(len(paths)))
    result = f"median cosine {np.median(cosines.diagonal()):.3f}; {recall:.0%} are nearest their original"
    return ResultRow("Features after halving the size and saving at JPEG quality 50", result)


def measure_nightly_run(directory: Path, new_paths: list[Path]) -> ResultRow:
    """Time `bidwright run` from a cold start: ingest, embedding, a refit of every cluster, backtest and scores."""
    directory.mkdir()
    (directory / "bidwright.toml").write_text('[sources]\ncreatives = "latest.parquet"\n')
    project, rng = Project(directory / "bidwright.toml"), np.random.default_rng(0)
    addresses = [str(directory / f"{index}.jpg") for index in range(STORED_IMAGE_COUNT)]
    effect = np.append(store_embeddings(project.store, addresses, new_paths[0]), np.ones(NEW_IMAGE_COUNT))
    campaign = np.append(
        np.arange(STORED_IMAGE_COUNT) * CAMPAIGN_COUNT // STORED_IMAGE_COUNT,
        CAMPAIGN_COUNT + np.arange(NEW_IMAGE_COUNT) % 9,
    )
    ad_index, age_days = np.divmod(np.arange(len(campaign) * CAMPAIGN_DAYS), CAMPAIGN_DAYS)
    days_ago = np.maximum(HISTORY_DAYS - campaign[ad_index] * HISTORY_DAYS // CAMPAIGN_COUNT, 0) - age_days
    ad_index, days_ago = ad_index[days_ago >= 0], days_ago[days_ago >= 0]
    clicks = rng.poisson(40, len(ad_index))
    conversions = rng.binomial(clicks, 0.03 * effect[ad_index])
    rows = pa.table(
        {
            "day": np.datetime64(RUN_DAY) - days_ago.astype("m8[D]"),
            "creative_id": ad_index,
            "campaign_id": campaign[ad_index],
            "image": pa.array([*addresses, *map(str, new_paths)]).take(ad_index),
            "category": campaign[ad_index] % CATEGORY_COUNT,
        }
        | {"clicks": clicks, "conversions": conversions, "cost": clicks / 2, "revenue": conversions * 30}
    )
    pq.write_table(rows.filter(days_ago > 0), directory / "past.parquet")
    pq.write_table(rows.filter(days_ago == 0), directory / "latest.parquet")
    project.ingest("creatives", directory / "past.parquet")
    with track_peak_memory() as peak_gb:
        seconds = time_command(directory, "run", "--day", RUN_DAY, "--only", "creatives")
    assert len(project.table("creative_scores")) == STORED_IMAGE_COUNT + NEW_IMAGE_COUNT
    return ResultRow(
        f"A night that adds {NEW_IMAGE_COUNT:,} creatives to {STORED_IMAGE_COUNT:,}, "
        f"with {len(rows):,} rows of history",
        f"{format_duration(seconds)}, {peak_gb[0]:.1f} GB",
        target="3 minutes, 4 GB",
    )


def store_embeddings(store: Store, addresses: list[str], placeholder_image: Path) -> np.ndarray:
    """Store catalog entries and random embeddings for `addresses`, as if earlier runs had written them.

    The features form 200 clusters, and every third image is a copy. Returns each image's rate multiplier.
    """
    rng, image_count = np.random.default_rng(1), len(addresses)
    embedding_store, _ = open_embedding_store(store, CreativeSettings())
    centers, cluster = rng.normal(size=(200, 512)), rng.integers(200, size=image_count)
    original = np.arange(image_count) - (np.arange(image_count) % 3 == 2)
    digests = [f"{index:012x}{0:020d}" for index in range(image_count)]
    for start in range(0, image_count, BATCH_ROWS):
        batch = slice(start, start + BATCH_ROWS)
        source_rows = original[batch] - start
        features = np.maximum(centers[cluster[batch]] + 0.6 * rng.normal(size=(BATCH_ROWS, 512)), 0)
        features = (features / np.linalg.norm(features, axis=1, keepdims=True)).astype("<f2")[source_rows]
        thumbnails = rng.integers(0, 256, (BATCH_ROWS, THUMBNAIL_BYTES), np.uint8)[source_rows]
        table = pa.table(
            {
                name: pa.array(map(np.ndarray.tobytes, rows), pa.binary(rows[0].nbytes))
                for name, rows in (("features", features), ("sketch", thumbnails))
            }
            | {"problem": pa.nulls(BATCH_ROWS, pa.string()), "content": digests[batch]}
        )
        object_ref = embedding_store.put_object(encode_uncompressed_parquet(table), len(table))
        embedding_store.add_objects(embeddings=[object_ref])
    [location] = locate_images(store, pa.array([store_images(store, [str(placeholder_image)])[0].digest]))
    location_columns = ([value] * image_count for value in location)
    catalog = pa.table([addresses, [""] * image_count, digests, *location_columns], schema=CATALOG_SCHEMA)
    image_store = open_image_store(store)
    image_store.add_objects(catalogue=[image_store.put_object(encode_parquet(catalog), image_count)])
    return rng.lognormal(0, 0.3, 200)[cluster[original]]
