"""The `results` stage and its report section, from an export to the published tables."""

import pyarrow.compute as pc
import pytest

from bidwright.storage.errors import InvalidInputError
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.demo.results import write_results
from bidwright.tasks.report.blocks import Picture
from bidwright.tasks.report.sections.results import build_results_section
from bidwright.tasks.results import TABLES
from tests.support.projects import MONDAY, PUBLIC_DATA, create_project, needs_public_data, read_records, run_command

EXPORT_DIRECTORY = PUBLIC_DATA / "results"
KAGGLE_MAPPING = '[columns.results]\nresults = "Approved_Conversion"\n'


def run_results_stage(directory, export, settings="", day=MONDAY):
    project = create_project(directory, settings)
    project.ingest("results", export)
    project.run(day, ["results"])
    return project


def build_section(project):
    return build_results_section(
        StageContext(project.settings, project.store, MONDAY), project.store.find_manifest("results", MONDAY)
    )


def sum_column(table, name):
    return round(pc.sum(table[name]).as_py(), 2)


@pytest.fixture
def demo_export(tmp_path):
    return tmp_path / write_results(tmp_path, MONDAY)["results"]


@pytest.mark.parametrize("method", ["pooled", "linear", "log_linear", "one_step", "two_step"])
def test_results_stage_fills_tables_with_every_method(tmp_path, demo_export, method):
    project = run_results_stage(tmp_path, demo_export, f'[results]\nmethod = "{method}"\n')
    segments, levels = project.table("cost_per_result"), project.table("cost_per_level")
    assert segments.column_names[:4] == ["campaign", "age", "gender", "result_type"]
    assert (len(segments), len(levels)) == (30, 10)
    assert (sum_column(segments, "p_best"), sum_column(levels, "p_best")) == (1, 3)
    assert sum_column(levels, "spend") == pytest.approx(3 * sum_column(segments, "spend"))
    assert all(0 < row["low"] <= row["cost_per_result"] <= row["high"] for row in segments.to_pylist())
    tolerance = 0.5 if method == "log_linear" else 0.2  # its added half result lowers high costs
    for row in levels.to_pylist():
        assert row["cost_per_result"] == pytest.approx(row["raw_cost_per_result"], rel=tolerance)
    method_rows = project.table("result_methods").to_pylist()
    assert [row["method"] for row in method_rows if row["chosen"]] == [method]
    assert len([row for row in method_rows if row["deviance"]]) == 6


def test_show_command_matches_python_table_from_separate_run(tmp_path, demo_export):
    table = run_results_stage(tmp_path / "first", demo_export).table("cost_per_result")
    project = create_project(tmp_path / "second", "")
    assert "900 rows" in run_command(tmp_path / "second", "ingest", "results", demo_export).stderr
    project.run(MONDAY, ["results"])
    assert read_records(tmp_path / "second", "show", "cost_per_result") == table.to_pylist()
    assert sum(isinstance(block, Picture) for block in build_section(project).blocks) == 2


def test_results_tables_are_independent_of_row_order(tmp_path, demo_export):
    header, *lines = demo_export.read_text().splitlines(keepends=True)
    (reversed_export := tmp_path / "reversed.csv").write_text(header + "".join(lines[::-1]))
    original = run_results_stage(tmp_path / "original", demo_export)
    reordered = run_results_stage(tmp_path / "reordered", reversed_export)
    for name in TABLES:
        assert original.table(name) == reordered.table(name)


def test_results_section_reports_superseded_spend(tmp_path):
    for spend in (5, 6):
        (export := tmp_path / f"{spend}.csv").write_text(f"Ad,Spend,Results\nA,{spend},1\n")
        project = run_results_stage(tmp_path, export)
    assert "(spend 5.00), since their periods overlap" in build_section(project).blocks[1]


def test_results_section_warns_of_inapplicable_method(tmp_path):
    (export := tmp_path / "a.csv").write_text("Ad,Spend,Results,Clicks,Impressions\n$a$,5,3,2,90\n<b>,5,1,4,90\n")
    (warning,) = build_section(run_results_stage(tmp_path, export, '[results]\nmethod = "two_step"\n')).warnings
    assert "results exceed clicks in 1 of 2 rows" in warning


@pytest.mark.parametrize("rows", ["5,0\n", "0,0\n", "0,2\n", "5,1\n9,0\n"])
def test_results_stage_handles_minimal_exports(tmp_path, rows):
    (export := tmp_path / "a.csv").write_text("Spend,Results\n" + rows)
    project = run_results_stage(tmp_path, export)
    assert len(project.table("cost_per_result")) == 1
    assert build_section(project).title == "Cost per result"


@needs_public_data
@pytest.mark.parametrize(
    ("name", "spend", "results"),
    [
        ("gwwc_text_age_gender.csv", 15978.28, 1581),
        ("gwwc_adsets.csv", 15978.28, 1581),
        ("kaggle_conversion.csv", 58705.23, 1079),
        ("meta_usd_daily.csv", 103255.29, 5996),
        ("meta_inr.xlsx", 1271.18, 949 + 26),
        ("meta_pt_daily.csv", 1828.57, 53),
        ("google_en.csv", 2565.93, 15),
        ("google_pt.csv", 118.99, 14),
    ],
)
def test_results_totals_match_real_exports(tmp_path, name, spend, results):
    project = run_results_stage(
        tmp_path, EXPORT_DIRECTORY / name, KAGGLE_MAPPING if "kaggle" in name else "", "2027-01-01"
    )
    table = project.table("cost_per_result")
    assert (sum_column(table, "spend"), sum_column(table, "results")) == (spend, results)


@needs_public_data
def test_results_stage_counts_overlapping_real_exports_once(tmp_path):
    project = create_project(tmp_path, '[results]\nby = ["campaign", "age", "gender"]\n')
    project.ingest("results", EXPORT_DIRECTORY / "gwwc_text_age_gender.csv")
    project.ingest("results", EXPORT_DIRECTORY / "gwwc_adsets.csv")
    project.run(MONDAY, ["results"])
    assert sum_column(project.table("cost_per_result"), "spend") == 15978.28
    assert project.table("result_methods")["slope"][0].as_py() == pytest.approx(1.05, abs=0.03)


@needs_public_data
def test_pooled_deviance_on_kaggle_export_meets_target(tmp_path):
    settings = KAGGLE_MAPPING + '[results]\nby = ["campaign", "age", "gender"]\n'
    pooled = (
        run_results_stage(tmp_path, EXPORT_DIRECTORY / "kaggle_conversion.csv", settings)
        .table("result_methods")
        .to_pylist()[0]
    )
    assert pooled["splits"] == 10
    assert pooled["deviance"] <= 1.30
    assert pooled["slope"] == pytest.approx(0.5, abs=0.06)


@needs_public_data
@pytest.mark.parametrize(
    ("name", "message"), [("kaggle_shifted.csv", "row 763"), ("meta_pt_header_only.csv", "no rows")]
)
def test_ingest_rejects_invalid_real_exports(tmp_path, name, message):
    with pytest.raises(InvalidInputError, match=message):
        create_project(tmp_path, "").ingest("results", EXPORT_DIRECTORY / name)
