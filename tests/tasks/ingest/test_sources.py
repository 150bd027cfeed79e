import pytest

from bidwright import BidwrightError
from bidwright.storage.ingest.goal_history import read_goals
from bidwright.tasks.ingest.sources import ingest_sources
from bidwright.tasks.pipeline.graph import get_input_kinds
from tests.support.ingest import get_auctions_metadata
from tests.support.projects import AUCTION_TOML, MONDAY, create_project
from tests.support.stores import SOURCES, create_sourced_project, get_day

DAILY_DIRECTORY_SOURCES = '[sources]\nauctions = "logs/{day}/*.csv"\n'


def write_log(path, *auctions, header="auction_id,ad_id,bid,pctr,value"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *(f"{auction},ad,1,0.1,0.5" for auction in auctions)]))


def run_sources(project, *days):
    return [(item.day, item.state) for item in ingest_sources(project.settings, days, lambda _: None)]


def test_changed_file_replaces_only_its_own_rows(tmp_path):
    project, directory = (create_project(tmp_path, AUCTION_TOML + DAILY_DIRECTORY_SOURCES), tmp_path / f"logs/{MONDAY}")
    write_log(directory / "a.csv", 1, 2, 3)
    assert run_sources(project, MONDAY) == [(MONDAY, "done")]
    assert run_sources(project, MONDAY) == []
    write_log(directory / "b.csv", 4, 5)
    run_sources(project, get_day(1))
    assert get_auctions_metadata(project, MONDAY).row_count == 5
    write_log(directory / "a.csv", 1)
    run_sources(project, get_day(1))
    assert get_auctions_metadata(project, MONDAY).row_count == 3
    (directory / "b.csv").unlink()
    assert (run_sources(project, get_day(1)), get_auctions_metadata(project, MONDAY).row_count) == ([], 3)


def test_changed_column_mapping_reads_files_again(tmp_path):
    write_log(tmp_path / f"logs/{MONDAY}/a.csv", 1)
    run_sources(create_project(tmp_path, DAILY_DIRECTORY_SOURCES), MONDAY)
    mapped = create_project(tmp_path, DAILY_DIRECTORY_SOURCES + '[columns.auctions]\npcvr = "value"\n')
    assert "pcvr" not in get_auctions_metadata(mapped, MONDAY).columns
    run_sources(mapped, MONDAY)
    assert "pcvr" in get_auctions_metadata(mapped, MONDAY).columns


def test_logs_are_read_only_for_window(tmp_path):
    project = create_project(tmp_path, DAILY_DIRECTORY_SOURCES + "[bids]\nwindow_days = 20\n")
    for offset in (-20, -19, 0, 1):
        write_log(tmp_path / f"logs/{get_day(offset)}/a.csv", 1)
    assert run_sources(project, MONDAY) == [(get_day(-19), "done"), (MONDAY, "done")]


def test_in_memory_kind_is_read_from_whole_history(tmp_path):
    project = create_project(tmp_path, '[sources]\ngoals = "goals-{day}.csv"\n')
    for offset, campaign in ((-400, "old"), (0, "new"), (1, "later")):
        (tmp_path / f"goals-{get_day(offset)}.csv").write_text(f"campaign_id,beta\n{campaign},0.9\n")
    run_sources(project, MONDAY)
    assert read_goals(project.store, get_day(9))["campaign_id"].to_pylist() == ["new", "old"]


def test_invalid_goals_block_bids_but_not_curves(tmp_path):
    project = create_sourced_project(tmp_path, day_count=1, extra_settings='goals = "goals.csv"\n')
    with pytest.raises(BidwrightError, match=r"The run failed for 2026-03-02\.\n.*no file at .*goals\.csv"):
        project.run(MONDAY, ["bids"])
    assert (project.store.list_nonempty_days("curves"), project.store.list_nonempty_days("bids")) == ([MONDAY], [])
    assert "failed" in project.status()["state"].to_pylist()
    (tmp_path / "goals.csv").write_text("campaign_id,beta\ncampaign-00001,0.9\n")
    project.run(MONDAY, ["bids"])
    assert "failed" not in project.status()["state"].to_pylist()


def test_removing_invalid_file_clears_failure(tmp_path):
    project = create_project(tmp_path, AUCTION_TOML + SOURCES)
    write_log(invalid_path := tmp_path / f"logs/{MONDAY}.parquet", 1, header="junk")
    assert run_sources(project, MONDAY) == [(MONDAY, "failed")]
    invalid_path.unlink()
    run_sources(project, MONDAY)
    assert not len(project.status())


def test_only_inputs_of_selected_stages_are_ingested(tmp_path):
    project = create_project(tmp_path, DAILY_DIRECTORY_SOURCES + 'results = "nowhere.csv"\n')
    for offset in (-14, -13, -6):
        write_log(tmp_path / f"logs/{get_day(offset)}/a.csv", 1)
    for stage, offset in (("curves", -6), ("study", -13)):
        (outcome,) = ingest_sources(project.settings, [MONDAY], lambda _: None, [stage], get_input_kinds([stage]))
        assert outcome.day == get_day(offset)


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("in/**/{day}.csv", "in/2026-03-02.csv"),
        ("in/*/{day}/*.csv", "in/shop/2026-03-02/2026-01-01.csv"),
        ("in/{day}/goals-{day}.csv", "in/2026-03-02/goals-2026-03-02.csv"),
        ("URL/a%20b/{day}.csv", "a b/2026-03-02.csv"),
    ],
)
def test_file_day_comes_from_pattern_placeholder(tmp_path, pattern, name):
    project = create_project(tmp_path, f'[sources]\ngoals = "{pattern.replace("URL", tmp_path.as_uri())}"\n')
    (path := tmp_path / name).parent.mkdir(parents=True)
    path.write_text("campaign_id,beta\nshoes,0.9\n")
    path.with_suffix(".bak").write_text("junk")
    assert run_sources(project, MONDAY) == [(MONDAY, "done")]


def test_report_names_failed_undated_source(tmp_path):
    project = create_project(tmp_path, AUCTION_TOML + '[sources]\ngoals = "goals.csv"\n')
    (tmp_path / "results.csv").write_text("age,spend,results\nyoung,10,2\nold,12,1\n")
    (tmp_path / "goals.csv").write_text("campaign_id,beta\na,lots\n")
    project.ingest("results", tmp_path / "results.csv", day=MONDAY)
    with pytest.raises(BidwrightError):
        project.run(MONDAY)
    page = project.store.bucket.get_object(project.store.get_head("report", MONDAY).objects[0].key)
    assert b"New goals could not be taken in" in page.to_pybytes()


def test_unmatched_pattern_is_logged_and_blocks_nothing(tmp_path, caplog):
    project = create_project(tmp_path, AUCTION_TOML + DAILY_DIRECTORY_SOURCES + 'results = "typo/{day}.csv"\n')
    write_log(tmp_path / "by-hand.csv", 1, 2)
    project.ingest("auctions", tmp_path / "by-hand.csv", day=MONDAY)
    with caplog.at_level("INFO", "bidwright"):
        run = project.run(MONDAY, ["curves", "results"])
    assert [(item.step, item.state) for item in run.outcomes] == [("curves", "done"), ("results", "skipped")]
    assert f"No file matches {tmp_path}/logs/{{day}}/*.csv from {get_day(-6)} up to {MONDAY}." in caplog.text
    assert f"No file matches {tmp_path}/typo/{{day}}.csv up to {MONDAY}." in caplog.text


def test_many_days_are_logged_once_and_returned_by_day(tmp_path):
    project, reported_outcomes = create_project(tmp_path, '[sources]\nimpressions = "export.csv"\n'), []
    for days in (30, 32):
        rows = (f"{get_day(offset)},news,u{offset},1" for offset in range(days))
        (tmp_path / "export.csv").write_text("\n".join(["day,site,user_id,clicked", *rows]))
        assert len(ingest_sources(project.settings, [get_day(40)], reported_outcomes.append)) == days
    assert [str(item) for item in reported_outcomes] == [
        f"ingest impressions: 30 days from {MONDAY} to {get_day(29)}, of which 30 are new or changed.",
        f"ingest impressions: 32 days from {MONDAY} to {get_day(31)}, of which 2 are new or changed.",
    ]
    assert ["user_id" in note for note in reported_outcomes[-1].notes] == [True]


def test_report_names_invalid_log_while_in_window(tmp_path):
    project = create_sourced_project(tmp_path, day_count=3, extra_settings="[bids]\nwindow_days = 2\n")
    project.run(MONDAY, ["curves"])
    (tmp_path / f"logs/{MONDAY}.parquet").write_text("cut short")
    with pytest.raises(BidwrightError):
        project.backfill(get_day(1), get_day(2), ["bids", "report"])
    inside, outside = (
        project.store.get_object(project.store.get_head("report", get_day(offset)).objects[0]) for offset in (1, 2)
    )
    assert f"New auctions for {MONDAY} could not be taken in".encode() in inside.to_pybytes()
    assert b"could not be taken in" not in outside.to_pybytes()
