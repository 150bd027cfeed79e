import shutil
from datetime import timedelta

import pytest
from distributed import Client

from bidwright.storage.errors import BidwrightError
from bidwright.tasks.creatives import TABLES
from tests.support.creatives import (
    ONLY_CREATIVES,
    TUESDAY,
    create_tiny_project,
    make_small_ads,
    write_rows,
    write_tiny_encoder,
)
from tests.support.projects import MONDAY, create_project, read_records, run_command


def read_rows_by_id(project, table="creative_scores", day=None):
    return {row["creative_id"]: row for row in project.table(table, day).to_pylist()}


def ingest_and_run(directory, rows, day=MONDAY):
    project = create_tiny_project(directory)
    project.ingest("creatives", write_rows(directory / "rows.csv", rows))
    project.run(day, ONLY_CREATIVES)
    return project


def test_backfill_on_dask_matches_nightly_runs(tmp_path):
    days, files = [MONDAY + timedelta(offset) for offset in range(3)], []
    for offset in range(3):
        rows = make_small_ads(tmp_path, range(20 * offset, 20 * offset + 30), offset, campaign_id=f"c{offset}")
        files.append(write_rows(tmp_path / f"{offset}.csv", rows))
    nightly, backfilled = (create_tiny_project(tmp_path / name, "refit_days = 2") for name in "ab")
    for day, file in zip(days, files, strict=True):
        nightly.ingest("creatives", file)
        nightly.run(day, ONLY_CREATIVES)
    backfilled.ingest("creatives", *files[::-1])
    shutil.rmtree(tmp_path / "images")
    backfilled.run(days[2], ONLY_CREATIVES)
    backfilled.prune()
    with Client(
        processes=False, protocol="tcp", n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:
        backfilled.backfill(days[0], days[2], ONLY_CREATIVES, client=client)
    for day in days:
        for table in TABLES:
            assert nightly.table(table, day).equals(backfilled.table(table, day)), (table, day)
    fit_days = [nightly.table("creative_clusters", day)["fitted_on"][0].as_py() for day in days]
    assert fit_days == [days[0], days[0], days[2]]
    first_scores, second_scores = (read_rows_by_id(nightly, day=day) for day in days[:2])
    assert all(second_scores[name]["cluster"] == row["cluster"] for name, row in first_scores.items())
    outcomes = backfilled.backfill(days[0], days[2], ONLY_CREATIVES).outcomes
    assert {outcome.state for outcome in outcomes} == {"unchanged"}


def test_stage_embeds_each_image_once_per_encoder(tmp_path, embedded_images):
    rows = make_small_ads(tmp_path, range(5))
    rows += [rows[0] | {"creative_id": "duplicate"}, *make_small_ads(tmp_path, range(7), day_offset=1)]
    project = ingest_and_run(tmp_path, rows)
    assert len(embedded_images) == 5
    project.prune()
    project.run(TUESDAY, ONLY_CREATIVES)
    assert len(embedded_images) == 7
    scores = read_rows_by_id(project)
    assert scores["duplicate"]["family"] == scores["000"]["family"]
    write_tiny_encoder(tmp_path / "tiny.onnx", seed=1)
    assert "tiny.onnx (ONNX" in project.run(TUESDAY, ONLY_CREATIVES).outcomes[-1].message
    assert len(embedded_images) == 14


def test_stage_skips_and_lists_unusable_images(tmp_path):
    rows = make_small_ads(tmp_path, range(4))
    (tmp_path / "images/0.png").write_bytes((tmp_path / "images/0.png").read_bytes()[:200])
    (tmp_path / "images/1.png").unlink()
    project = ingest_and_run(tmp_path, rows)
    assert list(read_rows_by_id(project)) == ["002", "003"]
    skipped = read_rows_by_id(project, "creative_skipped")
    assert [row["problem"][:10] for row in skipped.values()] == ["is damaged", "is missing"]

    project.ingest("creatives", write_rows(tmp_path / "next.csv", make_small_ads(tmp_path, [1], day_offset=1)))
    project.run(TUESDAY, ["creatives", "report"])
    assert read_rows_by_id(project)["001"]["clicks"] == 2 * 201


def test_stage_reports_cause_when_no_image_is_usable(tmp_path):
    with pytest.raises(BidwrightError, match=r"No creative has a usable image.*absent\.png is missing"):
        ingest_and_run(tmp_path, make_small_ads(tmp_path, [0], image="absent.png"))


def test_stage_resets_counts_on_new_image_and_ends_inactive_ads(tmp_path):
    rows = make_small_ads(tmp_path, range(3))
    rows += make_small_ads(tmp_path, [5], day_offset=9, creative_id="000", clicks=7)
    scores = read_rows_by_id(ingest_and_run(tmp_path, rows, MONDAY + timedelta(30)))
    assert [(row["clicks"], row["action"]) for row in scores.values()] == [(7, "keep"), (201, "ended"), (202, "ended")]


def test_stage_preserves_declared_families_and_keeps_user_text_out_of_keys(tmp_path):
    rows = make_small_ads(tmp_path, range(2), family="<b>x", category="../$a$")
    project = ingest_and_run(tmp_path, rows + make_small_ads(tmp_path, [2]))
    project.run(MONDAY, ["report"])
    scores = read_rows_by_id(project)
    assert [row["family"][:7] for row in scores.values()] == ["<b>x", "<b>x", "design-"]
    assert scores["000"]["similar_1"] == "002"
    assert not [info for info in project.store.bucket.list_objects("") if "$" in info.key]


@pytest.mark.parametrize("counts", [{"conversions": 0}, {"clicks": 1, "conversions": 2.5}])
@pytest.mark.parametrize("ad_count", [1, 40])
def test_scores_are_finite_for_degenerate_counts(tmp_path, ad_count, counts):
    rows = make_small_ads(tmp_path, range(ad_count), **counts)
    project = ingest_and_run(tmp_path, rows + make_small_ads(tmp_path, [99], clicks=0, conversions=0))
    project.run(MONDAY, ["report"])
    new_scores = project.score_creatives(tmp_path / "images/0.png").to_pylist()
    for row in [*read_rows_by_id(project).values(), *new_scores]:
        assert 0 <= row["low"] <= row["predicted_cr"] <= row["high"] < 100


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing.onnx", "does not exist"), ("bad.onnx", "cannot be used"), ("bad.safetensors", "cannot be used")],
)
def test_stage_reports_missing_or_invalid_encoder(tmp_path, name, message):
    if name != "missing.onnx":
        (tmp_path / name).write_text("no model")
    project = create_project(tmp_path, f"[creatives]\nencoder = '{tmp_path / name}'")
    project.ingest("creatives", write_rows(tmp_path / "rows.csv", make_small_ads(tmp_path, [0])))
    with pytest.raises(BidwrightError, match=f"{name} {message}"):
        project.run(MONDAY, ONLY_CREATIVES)


def test_stage_on_s3_matches_local_run(tmp_path, s3):
    rows = make_small_ads(tmp_path, range(4))
    local = ingest_and_run(tmp_path, rows)
    rows[1]["image"], bucket = f"{s3.url}/in/images/1.png", s3.url.removeprefix("s3://")
    write_rows(tmp_path / "rows.csv", [*rows, rows[0] | {"creative_id": "x", "image": "images/x.png"}])
    for path in [tmp_path / "rows.csv", *tmp_path.glob("images/*")]:
        s3.client.put_object(Bucket=bucket, Key=f"in/{path.relative_to(tmp_path)}", Body=path.read_bytes())
    remote = create_project(tmp_path, f"store = '{s3.url}/store'\n[creatives]\nencoder = 'tiny.onnx'")
    remote.ingest("creatives", f"{s3.url}/in/rows.csv")
    remote.run(MONDAY, ["creatives", "report"])
    expected, actual = (project.table("creative_scores").drop_columns("image") for project in (local, remote))
    assert actual.equals(expected)
    assert list(read_rows_by_id(remote, "creative_skipped")) == ["x"]


def test_score_command_uses_stored_encoder_and_keeps_argument_order(tmp_path):
    project = create_tiny_project(tmp_path)
    write_rows(tmp_path / "rows.csv", make_small_ads(tmp_path, range(6), category="hair"))
    run_command(tmp_path, "ingest", "creatives", "rows.csv")
    project.run(MONDAY, ONLY_CREATIVES)
    (tmp_path / "tiny.onnx").unlink()
    scores = read_records(tmp_path, "score", "creatives", "images/4.png", "rows.csv", "images/1.png", "images/4.png")
    assert [row["similar_1"] for row in scores] == ["004", None, "001", "004"]
    assert scores[1]["predicted_cr"] is None
    assert scores[0]["family"] == read_records(tmp_path, "show", "creative_scores")[4]["family"]
    with pytest.raises(BidwrightError, match="Use one of hair"):
        project.score_creatives(tmp_path / "images/1.png", category="skin")
