from dataclasses import replace
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

from bidwright import Project
from bidwright.storage.errors import BidwrightError, InvalidInputError
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.report.blocks import Picture
from bidwright.tasks.report.sections.context import build_context_section
from tests.support.impressions import (
    FRIDAY,
    SATURDAY,
    SIMULATOR,
    SUPERVISED_SETTINGS,
    compute_divergence,
    predict_rates,
    read_context_metadata,
    read_models,
    simulate_impressions,
    train_project,
    write_parquet,
)
from tests.support.projects import MONDAY, PUBLIC_DATA, create_project, needs_public_data, read_records, run_command

NEXT_DAY_LOG, TRUE_RATES = SIMULATOR.generate_log(SATURDAY)
LOGISTIC_SETTINGS = '[context]\nmodels = ["logistic"]\n'


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    log = simulate_impressions()
    log = log.append_column("user_id", [np.arange(len(log)) % 50])
    log = log.append_column("seconds", [log["clicked"].to_numpy() * 9])
    train_project(directory := tmp_path_factory.mktemp("context"), log, "")
    return directory


@pytest.fixture
def project(project_directory):
    return Project(project_directory / "bidwright.toml")


def build_section(project, day=FRIDAY):
    return build_context_section(
        StageContext(project.settings, project.store, day), project.store.get_head("context", day)
    )


def with_clicks(log, clicked):
    return log.drop_columns("clicked").append_column("clicked", [clicked])


def aggregate_log(log, keys):
    counts = log.group_by(keys).aggregate([("clicked", "count"), ("clicked", "sum")])
    return counts.rename_columns([*keys, "impressions", "clicks"])


def test_supervised_model_beats_one_class_and_approaches_true_rates(project, tmp_path):
    models = read_models(project)
    chosen = models[read_context_metadata(project).chosen_model]
    assert [name for name in models if models[name]["chosen"]] in (["logistic"], ["boosting"])
    assert chosen["auc_low"] > max(models["isolation_forest_pca50"]["auc"], models["lof_pca50_time"]["auc"])
    assert chosen["gain_low"] > 0
    assert chosen["calibration_low"] < 1 < chosen["calibration_high"]
    rates = predict_rates(project, tmp_path, NEXT_DAY_LOG)
    assert compute_divergence(TRUE_RATES, rates) < 0.4 * compute_divergence(TRUE_RATES, TRUE_RATES.mean())


def test_notes_list_split_and_excluded_columns(project):
    assert read_context_metadata(project).notes[:3] == [
        "Split by day: validation starts 2026-03-05, test starts 2026-03-06.",
        "Excluded columns (identifies a person or device): user_id.",
        "Excluded columns (known only after the click): seconds.",
    ]


def test_placements_have_exact_counts_and_section_has_all_blocks(project):
    placements, log = project.table("context_placements"), simulate_impressions()
    expected = log.group_by("site_id").aggregate([("clicked", "sum")]).to_pydict()
    actual = placements.select(["placement", "clicks"]).to_pydict()
    assert dict(zip(*actual.values(), strict=True)) == dict(zip(*expected.values(), strict=True))
    blocks = [block for block in build_section(project).blocks if not isinstance(block, str)]
    assert [type(block).__name__ for block in blocks] == ["Table", "Picture", "Table", "Table", "Picture"]
    assert blocks[2].rows["Low"][0].as_py() > blocks[3].rows["High"][0].as_py()


def test_score_command_keeps_order_with_unseen_and_missing_values(project, project_directory, tmp_path):
    placements = project.table("context_placements")["placement"].to_pylist()
    (tmp_path / "rows.csv").write_text(f"Site ID,ad_id\n{placements[-1]},\nnew,new\n{placements[0]},\n,x\n")
    worst, new, best, empty = (
        row["pctr"] for row in read_records(project_directory, "score", "context", tmp_path / "rows.csv")
    )
    assert 0.005 < worst < min(new, empty) <= max(new, empty) < best < 0.3
    (tmp_path / "rows.csv").write_text("site_id,ad_id\na,b\n,\nc,d\n")
    assert project.score_context(tmp_path / "rows.csv")["row"].to_pylist()[-1] == 4
    (tmp_path / "rows.csv").write_text("color,size\nred,1\n")
    assert (
        "none of the columns"
        in run_command(project_directory, "score", "context", tmp_path / "rows.csv", check=False).stderr
    )


def test_score_context_skips_validation_of_unused_columns(project, tmp_path):
    (tmp_path / "rows.csv").write_text("site_id;reach;order_id\na;1.234;1.2E+17\n")
    assert project.score_context(tmp_path / "rows.csv")["pctr"].equals(
        project.score_context(write_parquet(tmp_path, {"site_id": ["a"]}))["pctr"]
    )


def test_model_ignores_later_days_and_uses_test_day_only_for_refit(tmp_path):
    log = simulate_impressions()
    first = train_project(tmp_path / "first", log)
    later = train_project(tmp_path / "later", simulate_impressions(day_count=6))
    assert read_models(later) == read_models(first)
    first_rates = predict_rates(first, tmp_path, NEXT_DAY_LOG)
    assert (predict_rates(later, tmp_path, NEXT_DAY_LOG) == first_rates).all()
    assert first.run(FRIDAY, ["context"]).outcomes[0].state == "unchanged"

    clicked = log["clicked"].to_numpy().copy()
    clicked[-5000::10] = True
    changed = train_project(tmp_path / "changed", with_clicks(log, clicked))
    for name, row in read_models(first).items():
        assert read_models(changed)[name]["validation_log_loss"] == pytest.approx(row["validation_log_loss"], rel=2e-3)
    assert predict_rates(changed, tmp_path, NEXT_DAY_LOG).mean() > first_rates.mean() + 0.01


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_labels_select_constant_model(tmp_path, seed):
    clicked = np.random.default_rng(seed).permutation(simulate_impressions()["clicked"].to_numpy())
    project = train_project(tmp_path, with_clicks(simulate_impressions(), clicked))
    assert build_section(project).warnings[0].startswith("No signal")
    np.testing.assert_allclose(predict_rates(project, tmp_path, NEXT_DAY_LOG), clicked.mean())


def test_rates_stay_calibrated_after_downsampling(tmp_path):
    log = simulate_impressions(replace(SIMULATOR, impression_count=40_000))
    predicted = predict_rates(
        train_project(tmp_path, log, SUPERVISED_SETTINGS + "sample_rows = 16000\n"), tmp_path, NEXT_DAY_LOG
    )
    for tercile in np.array_split(np.argsort(predicted), 3):
        assert predicted[tercile].mean() == pytest.approx(TRUE_RATES[tercile].mean(), rel=0.12)


@pytest.mark.parametrize("keys", [["site_id"], ["site_id", "ad_id", "position"]])
def test_aggregated_rows_match_accuracy_of_single_impressions(tmp_path, keys):
    log = simulate_impressions().select([*keys, "clicked"])
    single_divergence, aggregated_divergence = (
        compute_divergence(TRUE_RATES, predict_rates(train_project(tmp_path / name, table), tmp_path, NEXT_DAY_LOG))
        for name, table in (("single", log), ("aggregated", aggregate_log(log, keys)))
    )
    assert aggregated_divergence == pytest.approx(single_divergence, rel=0.1)
    assert aggregated_divergence < 0.9 * compute_divergence(TRUE_RATES, TRUE_RATES.mean())


@pytest.mark.parametrize(
    ("day_count", "has_timestamps", "expected_text"),
    [(1, True, "split by time"), (1, False, "split at random"), (2, False, "trained on 2026-03-02")],
)
def test_short_window_note_describes_split(tmp_path, day_count, has_timestamps, expected_text):
    log = simulate_impressions(day_count=day_count)
    if not has_timestamps:
        log = log.append_column("day", log["timestamp"].cast(pa.date32())).drop_columns("timestamp")
    assert expected_text in read_context_metadata(train_project(tmp_path, log, LOGISTIC_SETTINGS)).notes[0]


def test_clicks_only_log_selects_one_class_model_without_rates(tmp_path):
    log = simulate_impressions()
    clicks = log.filter(log["clicked"]).drop_columns("clicked")
    project = train_project(tmp_path, clicks, '[columns.impressions]\nclicked = "=1"\n')
    assert set(read_models(project)) == {"constant", "isolation_forest_pca50", "lof_pca50_time"}
    assert read_models(project)[read_context_metadata(project).chosen_model]["click_recall"] > 0.6
    scores = project.score_context(write_parquet(tmp_path, clicks))
    assert scores["pctr"].null_count == len(clicks)
    assert scores["likeness"].to_numpy().mean() == pytest.approx(0.5, abs=0.05)
    assert any(isinstance(block, Picture) for block in build_section(project).blocks)


def test_full_grid_trains_on_clicks_and_tests_on_both_classes(tmp_path):
    log = simulate_impressions(day_count=4)
    log = pa.concat_tables([log.filter(log["clicked"]), SIMULATOR.generate_log(FRIDAY)[0][:400]])
    project = train_project(tmp_path, log, '[context]\nfull_grid = true\nmodels = ["isolation_forest"]\n')
    models = read_models(project)
    assert len(models) == 7
    assert all(row["log_loss"] is None and 0.3 < row["balanced_accuracy"] < 0.7 for row in models.values())
    scores = project.score_context(write_parquet(tmp_path, NEXT_DAY_LOG))
    assert 0 < scores["predicted_click"].to_numpy().mean() < 1


def test_window_excludes_clicks_only_day(tmp_path):
    friday = SIMULATOR.generate_log(FRIDAY)[0]
    project = train_project(
        tmp_path,
        pa.concat_tables([simulate_impressions(day_count=4), friday.filter(friday["clicked"])]),
        LOGISTIC_SETTINGS,
    )
    metadata = read_context_metadata(project)
    assert (metadata.impression_count, metadata.notes[1][:19]) == (20_000, f"Left out {FRIDAY}")


@pytest.mark.parametrize("clicked", [[0], [1], [0, 1], [0] * 50, [0, 0, 1] * 3, [0, 0, 1] * 40])
@pytest.mark.parametrize("has_context", [True, False])
def test_tiny_log_selects_constant_model(tmp_path, clicked, has_context):
    log = {"clicked": clicked} | ({"site": ["ab"[index % 2] for index in range(len(clicked))]} if has_context else {})
    project = train_project(tmp_path, log, "")
    assert build_section(project).metrics[0].value == "constant"
    (rate,) = project.score_context(write_parquet(tmp_path, {"site": ["a"]}))["pctr"].to_pylist()
    assert rate is None if all(clicked) else 0 < rate < 1


def test_numeric_feature_scores_unseen_values(tmp_path):
    rng = np.random.default_rng(0)
    price = rng.random(8000)
    project = train_project(tmp_path, {"floor": price, "clicked": rng.random(8000) < price / 2})
    np.testing.assert_allclose(
        predict_rates(project, tmp_path, {"floor": [0.1, 0.5, 7.5]}), [0.05, 0.25, 0.5], atol=0.06
    )


def test_number_format_does_not_change_scores(tmp_path):
    rng = np.random.default_rng(0)
    cents, views = rng.integers(1, 100, (2, 2000))
    clicked = rng.random(2000) < (cents + views) / 200
    rows = list(zip(cents, views, clicked, strict=True))
    files = {
        "clean": ["floor,viewed,clicked", *(f"{c / 100},{v / 100},{label}" for c, v, label in rows)],
        "localized": ["floor;viewed;clicked", *(f"{c / 100};{v}%;{label}".replace(".", ",") for c, v, label in rows)],
    }
    for name, lines in files.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
    scores = []
    for name in files:
        project = create_project(tmp_path / name, LOGISTIC_SETTINGS)
        project.ingest("impressions", tmp_path / f"{name}.csv", day=FRIDAY)
        project.run(FRIDAY, ["context"])
        scores += [project.score_context(tmp_path / f"{stem}.csv")["pctr"].to_numpy() for stem in files]
    assert np.corrcoef(scores[0], cents + views)[0, 1] > 0.8
    assert all((predicted == scores[0]).all() for predicted in scores)


@pytest.mark.parametrize("form", ["counts", "undated", "timed"])
def test_row_order_does_not_change_model(tmp_path, form):
    log = simulate_impressions(day_count=3).select(["site_id", "ad_id", "clicked", *["timestamp"] * (form == "timed")])
    log = aggregate_log(log, ["site_id"]) if form == "counts" else log
    shuffled = log.take(np.random.default_rng(0).permutation(len(log)))
    original, reordered = (train_project(tmp_path / "original", log), train_project(tmp_path / "reordered", shuffled))
    assert read_models(original) == read_models(reordered)
    assert (predict_rates(original, tmp_path, NEXT_DAY_LOG) == predict_rates(reordered, tmp_path, NEXT_DAY_LOG)).all()


def test_score_context_accepts_rows_without_mapped_timestamp(tmp_path):
    log = simulate_impressions().rename_columns({"timestamp": "seen"})
    project = train_project(tmp_path, log, LOGISTIC_SETTINGS + '[columns.impressions]\ntimestamp = "seen"\n')
    timed, untimed = (predict_rates(project, tmp_path, log), predict_rates(project, tmp_path, log.drop_columns("seen")))
    assert 0.8 < np.corrcoef(timed, untimed)[0, 1] < 0.9999


def test_errors_name_missing_column_model_and_file(tmp_path):
    with pytest.raises(BidwrightError, match=r"names the column 'headline'.*site_id"):
        train_project(tmp_path, simulate_impressions(day_count=1), '[context]\ntext = ["headline"]\n')
    project = create_project(tmp_path, "")
    with pytest.raises(BidwrightError, match="context stage has nothing"):
        project.score_context(tmp_path / "log.parquet")
    with pytest.raises(InvalidInputError, match="no file"):
        project.score_context(tmp_path / "absent.csv")


@pytest.mark.slow
def test_dask_executor_matches_local_model(tmp_path):
    from distributed import Client

    dask_project = create_project(tmp_path, '[context]\nmodels = ["boosting"]\n')
    dask_project.ingest("impressions", write_parquet(tmp_path, simulate_impressions()))
    day, options = FRIDAY - timedelta(1), {"host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=1, threads_per_worker=1, **options) as client:
        dask_project.run(day, ["context"], client=client)
    local_project = train_project(tmp_path / "local", simulate_impressions(), '[context]\nmodels = ["boosting"]\n', day)
    assert dask_project.table("context_models", day) == local_project.table("context_models")


@needs_public_data
@pytest.mark.parametrize(("name", "day", "min_auc"), [("avazu", MONDAY, 0.68), ("open_bandit", "2019-11-30", None)])
def test_stage_gives_expected_result_on_public_logs(tmp_path, name, day, min_auc):
    project = create_project(tmp_path, '[columns.impressions]\nclicked = "click"\n')
    project.ingest("impressions", PUBLIC_DATA / "impressions" / f"{name}.csv.gz", day=day)
    project.run(day, ["context"])
    (chosen,) = (row for row in read_models(project).values() if row["chosen"])
    assert chosen["auc"] > min_auc if min_auc else chosen["model"] == "constant"
