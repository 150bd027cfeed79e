import gzip
import random
from datetime import timedelta

import pyarrow as pa
import pytest

from bidwright import BidwrightError
from bidwright.storage.ingest.goal_history import GOALS_TABLE_SCHEMA, read_goals
from bidwright.storage.ingest.metadata import InputMetadata
from bidwright.storage.store.manifests import compute_fingerprint, encode_parquet
from bidwright.tasks.bids.goals import get_effective_goals
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.ingest.sources import ingest_sources
from tests.support.projects import MONDAY, create_project, write_logs


@pytest.fixture
def project(tmp_path):
    return create_project(tmp_path)


@pytest.fixture
def ingest(project, tmp_path):
    def ingest_text(text, **options):
        (tmp_path / "goals.csv").write_text(text)
        return project.ingest("goals", tmp_path / "goals.csv", **options)

    return ingest_text


def get_values(project, column, offset=0):
    rows = read_goals(project.store, MONDAY + timedelta(offset)).to_pylist()
    return {row["ad_id"] or row["campaign_id"]: row[column] for row in reversed(rows)}


def get_betas(project, offset):
    return get_values(project, "beta", offset)


def get_lift_notes(project, offset):
    context, ids = StageContext(project.settings, project.store, MONDAY + timedelta(offset)), pa.array(["a"])
    return [note for note in get_effective_goals(context, ids, ids).notes if "lifted" in note]


def ingest_source(project, path, text):
    path.write_text(text)
    return ingest_sources(project.settings, [MONDAY], lambda outcome: None)


def test_goal_applies_from_its_day_until_next_goal(project, ingest):
    ingest("campaign_id,beta\na,0.5\nb,0.6\n")
    ingest("day,campaign_id,beta\n2026-03-03,a,0.7\n2026-03-05,a,\n")
    ids = pa.array(["a", "b"])
    contexts = [StageContext(project.settings, project.store, MONDAY + timedelta(offset)) for offset in range(4)]
    actual = [get_effective_goals(context, ids, ids).campaigns.beta.tolist() for context in contexts]
    assert actual == [[0.5, 0.6], [0.7, 0.6], [0.7, 0.6], [1.0, 0.6]]


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("days", [(None, None), (None, MONDAY), (MONDAY, MONDAY), (MONDAY - timedelta(1), MONDAY)])
def test_absent_column_or_row_keeps_earlier_value(project, ingest, days, replace):
    ingest("campaign_id,ad_id,goal,frozen,daily_budget\na,,off,,5\nb,,,yes,6\nb,x,,yes,\n", day=days[0])
    (outcome,) = ingest("campaign_id,daily_budget\na,7\n", day=days[1], replace=replace)
    assert get_values(project, "goal") == {"a": "off", "b": None, "x": None}
    assert get_values(project, "frozen") == {"a": None, "b": True, "x": True}
    assert get_values(project, "daily_budget") == {"a": 7, "b": 6, "x": None}
    assert any("campaign 'b' (6), which is kept" in note for note in outcome.notes) == (replace and days[0] == days[1])


@pytest.mark.parametrize("day_cell", ["", "2026-03-01"])
def test_source_truncated_at_any_byte_keeps_every_limit(tmp_path, day_cell):
    project, path = create_project(tmp_path, '[sources]\ngoals = "goals.csv"\n'), tmp_path / "goals.csv"
    text = f"day,campaign_id,goal,daily_budget\n{day_cell},a,off,20.5\n{day_cell},b,,300\n"
    for length in [*range(len(text), text.index("\n") - 3, -1), 0]:
        outcomes = ingest_source(project, path, text[:length])
        assert get_values(project, "daily_budget") == {"a": 20.5, "b": 300}
        assert get_values(project, "goal") == {"a": "off", "b": None}
        if text[:length].endswith("\n"):
            assert all(outcome.state != "failed" for outcome in outcomes)


@pytest.mark.parametrize(
    ("column", "value", "truncated"),
    [("min_roi", "4.5", "4"), ("min_roi", "0.5", "0"), ("beta", "50%", "5"), ("goal", "off", ""), ("frozen", "1", "")],
)
def test_unterminated_last_line_cannot_loosen_limit(ingest, column, value, truncated):
    ingest(f"campaign_id,{column}\na,{value}")
    with pytest.raises(BidwrightError, match=f"row 2, column '{column}': the file may be truncated"):
        ingest(f"campaign_id,{column}\na,{truncated}", day=MONDAY)
    assert ingest(f"campaign_id,{column}\na,{truncated}\n", day=MONDAY)[0].state == "done"


def test_unterminated_last_line_can_change_limit(project, ingest):
    ingest("campaign_id,daily_budget\na,200")
    ingest("campaign_id,daily_budget\na,50")
    assert get_values(project, "daily_budget") == {"a": 50}


@pytest.mark.parametrize("name", ["goals.csv.gz", "utf16.csv", "goals.parquet"])
def test_complete_binary_file_can_lift_limit(project, ingest, tmp_path, name):
    ingest("campaign_id,daily_budget\na,200\n")
    text, table = "campaign_id,daily_budget\na,\n", pa.table({"campaign_id": ["a"], "daily_budget": [None]})
    contents = {"goals.csv.gz": gzip.compress(text.encode()), "utf16.csv": text.encode("utf-16")}
    (tmp_path / name).write_bytes(contents.get(name) or encode_parquet(table))
    project.ingest("goals", tmp_path / name)
    assert get_values(project, "daily_budget") == {"a": None}


def test_source_files_with_different_columns_are_merged(tmp_path):
    project = create_project(tmp_path, '[sources]\ngoals = "*.csv"\n')
    (tmp_path / "x.csv").write_text("campaign_id,beta\na,0.5\n")
    ingest_source(project, tmp_path / "y.csv", "campaign_id,daily_budget\na,5\n")
    assert (get_betas(project, 0), get_values(project, "daily_budget")) == ({"a": 0.5}, {"a": 5})


@pytest.mark.parametrize("seed", range(3))
def test_goals_do_not_depend_on_ingest_order(project, ingest, seed):
    generator, columns = random.Random(seed), ["beta", "daily_budget", "min_roi"]
    files = []
    for _ in range(6):
        names = generator.sample(columns, generator.randint(1, 2))
        keys = generator.sample("abc", 2)
        files.append({key: {name: generator.choice([None, 1, 2, 3]) for name in names} for key in keys})
    for offset in generator.sample(range(6), 6):
        rows = files[offset]
        lines = [["campaign_id", *next(iter(rows.values()))]]
        lines += [[key, *(str(value or "") for value in row.values())] for key, row in rows.items()]
        ingest("".join(",".join(line) + "\n" for line in lines), day=MONDAY + timedelta(offset))
    expected = {}
    for offset, rows in enumerate(files):
        for key, row in rows.items():
            expected.setdefault(key, {}).update(row)
        for column in columns:
            assert get_values(project, column, offset) == {key: row.get(column) for key, row in expected.items()}


def test_row_stored_without_presence_columns_replaces_whole_earlier_row(project, ingest):
    store = project.store
    table = pa.Table.from_pylist([{"campaign_id": "a", "beta": 0.5}], GOALS_TABLE_SCHEMA)
    tables = {"goals": [store.put_object("goals", MONDAY, encode_parquet(table), 1)]}
    store.commit_manifest("goals", MONDAY, compute_fingerprint(table.to_pydict()), tables, InputMetadata(row_count=1))
    ingest("campaign_id,daily_budget\na,5\n", day=MONDAY - timedelta(1))
    assert ingest("campaign_id,beta\na,0.5\n", day=MONDAY)[0].state == "unchanged"
    assert [get_values(project, "daily_budget", offset) for offset in (-1, 0)] == [{"a": 5}, {"a": None}]


@pytest.mark.parametrize("first_day", [None, MONDAY])
def test_each_lifted_limit_is_named(project, ingest, first_day):
    header = "campaign_id,ad_id,goal,daily_budget,min_roi,frozen\n"
    ingest(header + "a,,off,0,4,\nb,,style,5,0,no\nb,x,,,,yes\n", day=first_day)
    text = header + "a,,gmv,,0,\nb,,,6,,\nb,x,,,,no\n"
    expected = [
        "daily_budget limit of campaign 'a' (0).",
        "min_roi limit of campaign 'a' (4).",
        "goal limit of campaign 'a' (off).",
        "frozen limit of ad 'x' (yes).",
    ]
    assert [note.partition(" the ")[2] for note in ingest(text, day=MONDAY)[0].notes] == expected
    assert not ingest(text, day=MONDAY)[0].notes
    for offset, expected_notes in [(-1, []), (0, expected), (6, expected), (7, [])]:
        assert [note.partition(" the ")[2] for note in get_lift_notes(project, offset)] == expected_notes
    ingest("campaign_id,daily_budget\na,9\n", day=MONDAY + timedelta(1))
    assert [len(get_lift_notes(project, offset)) for offset in (0, 1)] == [4, 3]


def test_backdated_lift_is_named_from_latest_plan(project, ingest):
    ingest("campaign_id,daily_budget\na,5\n")
    project.store.commit_manifest("bids", MONDAY + timedelta(20), "", {}, InputMetadata(row_count=0))
    ingest("campaign_id,daily_budget\na,\n", day=MONDAY)
    assert [len(get_lift_notes(project, offset)) for offset in (19, 20, 21)] == [0, 1, 1]


def test_report_names_limit_lifted_in_undated_source(tmp_path):
    project = create_project(tmp_path, '[auction]\nslots = [1.0]\n[sources]\ngoals = "goals.csv"\n')
    project.ingest("auctions", write_logs(tmp_path / "logs", day_count=2)[0].parent)
    for offset, budget in enumerate(["20", ""]):
        (tmp_path / "goals.csv").write_text(f"campaign_id,daily_budget\ncampaign-00000,{budget}\n")
        project.run(day := MONDAY + timedelta(offset), ["bids", "report"])
        page = project.store.bucket.get_object(project.store.get_head("report", day).objects[0].key).to_pybytes()
        assert (b"lifted the daily_budget limit of campaign" in page) == (not budget)


@pytest.mark.parametrize(
    ("stored_text", "text", "message"),
    [
        ("campaign_id,beta,daily_budget\na,90,5\n", "campaign_id,daily_budget\na,\n", "needs a daily_budget"),
        ("campaign_id,alpha_max\na,2\n", "campaign_id,alpha_min\na,3\n", "3 is above alpha_max, 2"),
        ("day,campaign_id,alpha_max\n2026-03-09,a,2\n", "campaign_id,alpha_min\na,3\n", "from 2026-03-09"),
    ],
)
def test_contradiction_with_inherited_value_is_rejected(ingest, stored_text, text, message):
    ingest(stored_text)
    with pytest.raises(BidwrightError, match=message):
        ingest(text, day=MONDAY)


def test_undated_goal_applies_to_dated_row_without_its_column(project, ingest):
    ingest("campaign_id,beta\na,0.5\n", day=MONDAY)
    ingest("campaign_id,daily_budget\na,5\n")
    assert get_values(project, "daily_budget") == {"a": 5}


@pytest.mark.parametrize("name", ["Tagesbudget", "monthly_budget", "Spend cap (USD)", "maxCPC", "Target ROAS", "limit"])
def test_unread_money_limit_is_rejected(project, ingest, name):
    with pytest.raises(BidwrightError, match="looks like a money limit"):
        ingest(f"campaign_id,daily_budget,{name}\na,5,30\n")
    assert not get_betas(project, 0)


def test_undated_goal_overridden_by_dated_goal_is_rejected(ingest):
    ingest("campaign_id,beta\na,0.5\n", day=MONDAY)
    with pytest.raises(BidwrightError, match="--day"):
        ingest("campaign_id,beta\na,0.9\n")


def test_undated_goal_without_override_is_accepted_again(project, ingest):
    text = "day,campaign_id,beta\n,a,0.5\n,b,0.6\n2026-03-03,a,0.7\n"
    ingest(text)
    assert {outcome.state for outcome in ingest(text)} == {"unchanged"}
    ingest(text.replace("0.6", "0.8"))
    assert get_betas(project, 1) == {"a": 0.7, "b": 0.8}


def test_unread_column_is_named(ingest):
    (outcome,) = ingest("campaign_id,beta,Budget owner,cost,frequency_cap\na,0.5,Ann,30,3\n")
    assert "'Budget owner', 'cost', 'frequency_cap'" in outcome.notes[0]
    assert not ingest("Campaign ID,Beta,\na,0.6,\n")[0].notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("campaign_id,goal\na,most\n", "row 2, column 'goal'"),
        ("campaign_id,beta\na,1\na,2\n", "row 3, column 'beta'.*row 2"),
        ("campaign_id,ad_id,daily_budget\na,x,5\n", "row 2, column 'daily_budget'.*whole campaign"),
        ("campaign_id,alpha_min,alpha_max\na,2,1\n", "row 2, column 'alpha_min'"),
        ("campaign_id,beta\n", "has no rows"),
    ],
)
def test_contradictory_goals_are_rejected(project, ingest, text, message):
    with pytest.raises(BidwrightError, match=message):
        ingest(text)
    assert not get_betas(project, 0)


def test_percentage_beta_is_rejected_without_budget(project, ingest):
    with pytest.raises(BidwrightError, match=r"row 2, column 'beta'.*write 0\.9 or 90%"):
        ingest("campaign_id,beta\na,90\n")
    ingest("campaign_id,beta,daily_budget\na,90%,\nb,90,500\n")
    assert get_betas(project, 0) == {"a": 0.9, "b": 90}
