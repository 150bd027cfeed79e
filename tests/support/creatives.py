"""Synthetic creatives: as arrays with known true rates, and as files."""

import csv
import io
from datetime import timedelta

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from bidwright.analyses.creatives.history import AdTotals, CreativeHistory, DailyCounts, Designs
from bidwright.analyses.creatives.parameters import CreativeSettings
from bidwright.storage.pretrained import ModelUnavailableError, resolve_model_file
from bidwright.tasks.creatives import ENCODER_FILE_NAMES
from bidwright.tasks.demo.creatives import PATTERN_EFFECTS, draw_ad
from tests.support.projects import MONDAY, create_project

ONLY_CREATIVES = ["creatives"]
TUESDAY = MONDAY + timedelta(1)


def normalize_rows(vectors):
    """Return `vectors` scaled to unit length, as float32."""
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def simulate_history(seed, effect, campaign_count=40, ads_per_design=1, launch_interval_days=2, mean_clicks=600):
    """Return a history and each ad's true rate. A campaign has 8 ads and runs for 3 days.

    Each design has one of 4 patterns, whose log rates are `effect` apart.
    """
    rng, design_count = np.random.default_rng(seed), campaign_count * 8
    pattern = rng.integers(4, size=design_count)
    features = normalize_rows(rng.normal(size=(4, 32))[pattern] + 0.4 * rng.normal(size=(design_count, 32)))
    rate = 0.03 * np.exp(effect * (pattern - 1.5)) * rng.lognormal(0, 0.2, design_count)
    indices = np.arange(design_count)
    design = np.tile(indices, ads_per_design)
    campaign = design // 8 + np.repeat(np.arange(ads_per_design), design_count) * campaign_count
    day = campaign[:, None] * launch_interval_days + np.arange(3)
    clicks = rng.poisson(mean_clicks / 3 * rng.lognormal(0, 0.5, (len(design), 1)), day.shape).astype(float)
    conversions = rng.binomial(clicks.astype(int), rate[design, None]).astype(float)
    ad_clicks, ad_conversions, order = (clicks.sum(1), conversions.sum(1), np.argsort(day.ravel(), kind="stable"))
    history = CreativeHistory(
        Designs(features, features, indices, indices, np.zeros(design_count, np.int64)),
        AdTotals(design, campaign, day[:, 0], ad_clicks, ad_conversions, 30 * ad_conversions, ad_clicks / 2),
        DailyCounts(*(values.ravel()[order] for values in (day, np.repeat(design, 3), clicks, conversions))),
    )
    return history, rate[design]


def encode_image(image, format="JPEG", **options):
    """Return the bytes of `image` saved in `format`."""
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def write_tiny_encoder(path, seed=0):
    """Write a one-layer ONNX encoder. Its random filters are enough to distinguish images."""
    kernel = np.random.default_rng(seed).normal(size=(48, 3, 4, 4)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["y"], strides=[4, 4]), helper.make_node("Relu", ["y"], ["z"])],
        "tiny",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, 96, 96])],
        [helper.make_tensor_value_info("z", TensorProto.FLOAT, ["batch", 48, 24, 24])],
        [numpy_helper.from_array(kernel, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def require_default_weights():
    """Return the path of the default encoder's weights, or skip the test if they are unavailable."""
    try:
        return resolve_model_file(CreativeSettings().encoder, *ENCODER_FILE_NAMES)
    except ModelUnavailableError as error:
        pytest.skip(str(error))


def create_tiny_project(directory, settings=""):
    """Create a project whose encoder is `tiny.onnx`. `settings` is appended to its [creatives] section."""
    encoder_path = write_tiny_encoder(directory / "tiny.onnx")
    return create_project(directory, f"[creatives]\nencoder = '{encoder_path}'\n{settings}")


def write_rows(path, rows):
    """Write the dictionaries `rows` as CSV, and return `path`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def make_small_ads(directory, numbers, day_offset=0, **columns):
    """Return one input row for each of `numbers`, dated from MONDAY, and write its image if it is missing."""
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for number in numbers:
        if not (path := directory / "images" / f"{number}.png").exists():
            draw_ad(list(PATTERN_EFFECTS)[number % 4], number, size=(160, 84)).save(path)
    day = MONDAY + timedelta(day_offset)
    return [
        {"day": day, "creative_id": f"{number:03d}", "image": f"images/{number}.png"}
        | {"clicks": 200 + number, "conversions": 3 + number % 7}
        | columns
        for number in numbers
    ]
