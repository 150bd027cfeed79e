"""The default encoder, on the demo's synthetic ads and on public images."""

import csv
import shutil
from datetime import date
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from bidwright.analyses.creatives.families import find_families
from bidwright.analyses.creatives.images import EncodedImages
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.creatives.embedding import ImageEmbeddings
from bidwright.tasks.creatives.encoder import ImageEncoder, build_onnx_model
from bidwright.tasks.demo.creatives import PATTERN_EFFECTS, draw_ad, write_creatives
from bidwright.tasks.report.blocks import Picture
from bidwright.tasks.report.sections.creatives import build_creatives_section
from tests.support.creatives import ONLY_CREATIVES, encode_image, require_default_weights, write_rows
from tests.support.projects import MONDAY, PUBLIC_DATA, create_project, needs_public_data


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def build_section(project):
    context = StageContext(project.settings, project.store, MONDAY)
    return build_creatives_section(context, project.store.get_head("creatives", MONDAY))


@pytest.fixture(scope="module")
def int8_encoder():
    return ImageEncoder(build_onnx_model(require_default_weights(), "int8"))


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def demo_project(demo_directory):
    require_default_weights()
    source = write_creatives(demo_directory, MONDAY)["creatives"]
    project = create_project(demo_directory, f"[sources]\ncreatives = '{source}'")
    project.run(MONDAY, ONLY_CREATIVES)
    return project


def test_stage_recovers_demo_families_clusters_and_effect(demo_project):
    scores = demo_project.table("creative_scores").to_pylist()
    pairs = {(row["family"], row["creative_id"][:-3]) for row in scores}
    assert len(pairs) == len(dict(pairs)) == len({design for _, design in pairs}) == 120
    assert len({(row["cluster"], row["creative_id"].split("-")[0]) for row in scores}) <= 10
    replaced_patterns = [row["creative_id"].split("-")[0] for row in scores if row["action"] == "replace"]
    assert "rays" in replaced_patterns
    assert "bubbles" not in replaced_patterns
    section = build_section(demo_project)
    assert section.warnings
    assert sum(isinstance(block, Picture) for block in section.blocks) == 2


def test_score_creatives_predicts_pattern_rates_and_flags_novel_image(demo_project, tmp_path):
    images = [draw_ad(pattern, 1000) for pattern in PATTERN_EFFECTS]
    images.append(Image.effect_mandelbrot((300, 300), (-2, -1, 1, 1), 50))
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    scores = demo_project.score_creatives(tmp_path, category="cosmetics").to_pydict()
    expected_rates = [0.04 * effect for effect in PATTERN_EFFECTS.values()]
    assert scores["predicted_cr"][:4] == pytest.approx(expected_rates, rel=0.2)
    assert scores["novel"] == [False] * 4 + [True]


@pytest.mark.usefixtures("demo_project")
def test_stage_recommends_nothing_when_images_are_shuffled(demo_directory, tmp_path):
    shutil.copytree(demo_directory, tmp_path, dirs_exist_ok=True)
    rows = read_rows(file := tmp_path / "creatives/figures.csv")
    images = sorted({row["image"] for row in rows})
    shuffled_images = dict(zip(images, np.random.default_rng(0).permutation(images), strict=True))
    project = create_project(tmp_path, "")
    write_rows(file, [row | {"image": shuffled_images[row["image"]]} for row in rows])
    project.ingest("creatives", file, replace=True, force=True)
    assert "finds no gain" in project.run(MONDAY, ONLY_CREATIVES).outcomes[-1].message
    assert all(row["conversions_low"] < 0 for row in project.table("creative_backtest").to_pylist())
    assert "replace" not in project.table("creative_scores")["action"].to_pylist()
    assert not build_section(project).warnings


def test_int8_encoder_matches_float32_and_groups_resized_copies(int8_encoder):
    ads = [draw_ad(pattern, seed, size=(1200, 628)) for seed, pattern in enumerate(PATTERN_EFFECTS)]
    files = [encode_image(ad, "PNG") for ad in ads]
    float32_encoder = ImageEncoder(build_onnx_model(require_default_weights(), "float32"))
    float32_features = ImageEmbeddings.from_table(float32_encoder.embed_images(files)).features
    files += [encode_image(ad.resize(size), quality=60) for size in ((600, 314), (300, 250)) for ad in ads]
    embeddings = ImageEmbeddings.from_table(int8_encoder.embed_images(files))
    assert (embeddings.features[:4] * float32_features).sum(1).min() > 0.95
    assert find_families(embeddings).tolist() == [0, 1, 2, 3] * 3


@needs_public_data
def test_find_families_groups_translated_banners_by_app(int8_encoder):
    directory = PUBLIC_DATA / "creatives/app_banners_languages"
    rows = read_rows(directory / "items.csv")
    files = ((directory / row["file"]).read_bytes() for row in rows)
    embeddings = ImageEmbeddings.from_table(int8_encoder.embed_images(files))
    for seed in range(5):
        order = np.random.default_rng(seed).permutation(len(rows))
        family = find_families(EncodedImages(embeddings.features[order], embeddings.thumbnails[order]))
        apps, pairs = [rows[index]["group"] for index in order], list(combinations(range(len(rows)), 2))
        assert np.mean([family[i] == family[j] for i, j in pairs if apps[i] == apps[j]]) >= 0.95
        assert not any(family[i] == family[j] for i, j in pairs if apps[i] != apps[j])


@needs_public_data
def test_stage_ranks_visuelle_sales_by_season(tmp_path):
    require_default_weights()
    directory, project = PUBLIC_DATA / "creatives/visuelle_sales", create_project(tmp_path, "")
    rows = [
        {"day": date(2000 + int(row["season"][2:]), 3 if row["season"][0] == "S" else 9, 1)}
        | {"creative_id": row["id"], "image": directory / row["file"], "category": row["category"]}
        | {"campaign_id": row["season"], "clicks": 100_000, "conversions": row["total12"]}
        for row in read_rows(directory / "items.csv")
    ]
    project.ingest("creatives", write_rows(tmp_path / "rows.csv", rows))
    project.run("2019-09-01", ONLY_CREATIVES)
    [selected] = [row for row in project.table("creative_methods").to_pylist() if row["chosen"]]
    assert (selected["method"], selected["split"]) == ("neighbours", "time")
    assert selected["rank_correlation"] >= 0.30
    assert len(set(project.table("creative_scores")["family"].to_pylist())) >= 545
