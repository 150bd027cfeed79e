import csv
import io
import subprocess
import sys

import pytest

from bidwright.cli.terminal import show_progress
from bidwright.tasks.core.outcomes import Outcome, log_outcome
from tests.support.projects import MONDAY, create_project, read_records, run_command

SPECIAL_CHARACTER_IDS = ["=1+1", "<b>x", "a'b", "../x", "007", 'q"r,s', "日本", "\x1b[31m"]


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    project = create_project(directory, "[auction]\nslots = [1.0, 0.5]\n[bids]\nmin_auctions = 1")
    with (directory / "log.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [
            (auction_id, ad_id, 1 + (auction_id + ad_index) % 3, 0.1, (1 + auction_id * ad_index % 7) / 10)
            for auction_id in range(60)
            for ad_index, ad_id in enumerate(SPECIAL_CHARACTER_IDS)
        ]
        csv.writer(file).writerows([("auction_id", "ad_id", "bid", "pctr", "pcvr"), *rows])
    project.ingest("auctions", directory / "log.csv", day=MONDAY)
    project.run(MONDAY, ["bids", "report"])
    return directory


def test_init_ingest_and_replay_reproduce_worked_example(tmp_path):
    assert run_command(tmp_path, "init").stdout == ""
    assert "already exists" in run_command(tmp_path, "init", check=False).stderr
    (tmp_path / "log.csv").write_text(
        "auction_id,ad_id,bid,pctr,pcvr,item_price,clicked\n"
        "1,boots,3,0.04,0.05,60,1\n1,clogs,2,0.05,0.02,40,0\n1,socks,4,0.01,0.5,10,1\n"
    )
    assert "3 rows, 1 auctions" in run_command(tmp_path, "ingest", "auctions", "log.csv", "--day", MONDAY).stderr
    assert "slots = " in run_command(tmp_path, "replay", "--day", MONDAY, check=False).stderr

    settings = tmp_path / "bidwright.toml"
    settings.write_text(settings.read_text().replace("# slots = [1.0, 0.7, 0.5]", "slots = [1.0, 0.5]"))
    (tmp_path / "bids.csv").write_text("ad_id,take_rate\nsocks,4\n")
    logged, what_if = (
        read_records(tmp_path, "replay", "--day", MONDAY, *options) for options in ([], ["--bids", "bids.csv"])
    )
    assert [row["cost"] for row in logged] == pytest.approx([0.10, 0.02, 0])
    assert [row["cost"] for row in what_if] == pytest.approx([0.05, 0, 0.12])
    assert [row["logged_clicks"] for row in what_if] == [1, 0, 1]


def test_show_escapes_ids_in_every_format(project_directory):
    assert [row["ad_id"] for row in read_records(project_directory, "show", "bids")] == sorted(SPECIAL_CHARACTER_IDS)
    csv_rows = list(
        csv.DictReader(io.StringIO(run_command(project_directory, "show", "bids", "--format", "csv").stdout))
    )
    assert {row["ad_id"] for row in csv_rows} == {*SPECIAL_CHARACTER_IDS[1:], "'=1+1"}
    assert "\x1b" not in run_command(project_directory, "show", "bids").stdout


def test_replay_of_shown_bids_matches_planned_totals(project_directory):
    (project_directory / "plan.csv").write_text(
        run_command(project_directory, "show", "bids", "--format", "csv").stdout
    )
    plan, replayed = (
        read_records(project_directory, "show", "bids"),
        read_records(project_directory, "replay", "--day", MONDAY, "--bids", "plan.csv"),
    )
    assert any(row["take_rate"] for row in plan)
    assert [row["cost"] for row in replayed] == pytest.approx([row["cost"] for row in plan], rel=1e-9)


def test_status_prints_latest_report_path(project_directory):
    (page,) = (project_directory / "bidwright-store" / "data" / "report").rglob("*.html")
    assert f"The report is at {page}" in run_command(project_directory, "status").stderr


def test_maintenance_commands_create_no_store(tmp_path):
    assert "Deleted 0" in run_command(tmp_path, "prune").stderr
    assert "no plan" in run_command(tmp_path, "release", "--day", MONDAY, check=False).stderr
    assert not list(tmp_path.iterdir())


def test_help_does_not_truncate_descriptions(tmp_path):
    assert "..." not in run_command(tmp_path, "--help").stdout.partition("Commands:")[2]


def test_show_progress_distinguishes_failed_and_blocked_steps(capsys, monkeypatch):
    monkeypatch.setattr("bidwright.tasks.core.executors.logger.propagate", True)  # restored at teardown
    with show_progress():
        log_outcome(Outcome("curves", MONDAY, "failed", "The cause, which is printed when the run ends."))
        log_outcome(Outcome("bids", MONDAY, "failed", "It needs curves, which failed.", is_blocked=True))
    assert capsys.readouterr().err.splitlines() == [
        f"{MONDAY} curves FAILED",
        f"{MONDAY} bids blocked: It needs curves, which failed.",
    ]


def test_show_truncates_text_output_but_not_json(project_directory):
    result = run_command(project_directory, "show", "curves", "--limit", 3)
    assert len(result.stdout.splitlines()) == 4
    assert f"first 3 of {len(read_records(project_directory, 'show', 'curves'))} rows" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show bid", "not a table; use one of"),
        ("show bids --day 2026-01-01", "nothing for 2026-01-01"),
        ("show bids --config nowhere.toml", "nowhere.toml"),
        ("--config nowhere.toml show bids", "nowhere.toml"),
        ("replay --day 02/03/2026", "YYYY-MM-DD"),
        ("replay --day 2026-01-01", "no auctions for 2026-01-01"),
        ("replay --day 2026-03-02 --bids log.csv", "take_rate"),
        ("ingest auction log.csv", "not a kind of input"),
        ("ingest auctions nowhere.csv", "no file at nowhere.csv"),
        ("ingest auctions log.csv", "--day"),
        ("curve 007 --draw curve.pdf", ".png or .svg"),
        ("curve 007 --draw nowhere/curve.svg", "Error: nowhere/curve.svg: No such file or directory."),
    ],
)
def test_invalid_usage_prints_error_and_exits_nonzero(project_directory, arguments, message):
    result = run_command(project_directory, *arguments.split(), check=False)
    assert (result.returncode > 0, result.stdout) == (True, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "heavy_module"),
    [("--help", "pyarrow"), ("show bids", "numba"), ("status", "prefect"), ("replay --day 2026-03-02", "prefect")],
)
def test_light_commands_do_not_import_heavy_libraries(project_directory, arguments, heavy_module):
    program = "import sys, atexit, bidwright.cli.main as m; atexit.register(lambda: print(*sys.modules)); m.main()"
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments.split()], cwd=project_directory, capture_output=True, check=True
    )
    assert not {heavy_module, "prefect", "distributed"} & set(result.stdout.decode().splitlines()[-1].split())
