"""Recovery from a damaged store: by a run, by `rollback` and by `repair`. An undamaged run gives the answers."""

import logging
import random
import shutil
from collections import Counter
from dataclasses import dataclass

import pytest

from bidwright import BidwrightError, Project
from bidwright.tasks import repair
from bidwright.tasks.handover import stage
from bidwright.tasks.handover.history import HISTORY_DAY, LIVE_BIDS_KEY
from bidwright.tasks.repair import repair_store
from tests.support.damage import DAMAGE_FUNCTIONS, flip_middle_byte, get_object_path, get_store_path
from tests.support.projects import create_project, run_command, write_logs
from tests.support.stores import get_day, list_differences, read_tables

SAMPLE_SIZE = 3


@dataclass
class Nights:
    """A project that has run two nights, and the live file after each of three."""

    project: Project
    live_files: list[bytes]
    second_night_keys: list[str]
    final_tables: dict

    def restore_store(self):
        shutil.rmtree(directory := get_store_path(self.project))
        shutil.copytree(directory.with_name("saved"), directory)

    def read_live_file(self):
        return get_store_path(self.project, LIVE_BIDS_KEY).read_bytes()


def list_nonempty_keys(project):
    return {item.key for item in project.store.bucket.list_objects("") if item.size}


def run_night(project, offset, only=()):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage, "get_today", lambda settings: get_day(offset + 1))
        return project.run(get_day(offset), only)


@pytest.fixture(scope="module")
def saved_nights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nights")
    project, live_files, keys = create_project(directory), [], []
    for offset, path in enumerate(write_logs(directory / "logs", day_count=3)):
        project.ingest("auctions", path)
        (directory / "goals.csv").write_text(f"campaign_id,daily_budget\n{'c1'},{5 - offset}\n")
        project.ingest("goals", directory / "goals.csv", day=get_day(offset))
        if offset == 2:
            shutil.copytree(get_store_path(project), get_store_path(project).with_name("saved"))
        run_night(project, offset)
        live_files.append(get_store_path(project, LIVE_BIDS_KEY).read_bytes())
        keys.append(list_nonempty_keys(project))
    assert len(set(live_files)) == 3
    return Nights(project, live_files, sorted(keys[1] - keys[0] | {LIVE_BIDS_KEY}), read_tables(project.settings.store))


@pytest.fixture
def nights(saved_nights, monkeypatch):
    for module in (stage, repair):
        monkeypatch.setattr(module, "get_today", lambda settings: get_day(2))
    saved_nights.restore_store()
    return saved_nights


def check_damage_case(nights, key, damage_name):
    """Damage one file, then roll back; damage it again, then run the next night and roll back."""
    project, name = nights.project, key.split("/")[1]
    nights.restore_store()
    DAMAGE_FUNCTIONS[damage_name](get_store_path(project, key))
    project.rollback()
    assert nights.read_live_file() == nights.live_files[0]

    nights.restore_store()
    DAMAGE_FUNCTIONS[damage_name](get_store_path(project, key))
    project.status()
    project.prune()
    try:
        run_night(project, 2)
    except BidwrightError as error:
        message = str(error)
    else:
        message = None
    if message:
        assert name in ("auctions", "goals"), message
        assert f"The stored {name} of {get_day(1)} are damaged" in message
    is_published = not message or nights.read_live_file() == nights.live_files[2]
    assert nights.read_live_file() == nights.live_files[1 + is_published]
    project.rollback()
    assert nights.read_live_file() == nights.live_files[is_published]
    return "right plan" if is_published else "earlier plan and a message"


@pytest.mark.parametrize(
    "sample_size", [SAMPLE_SIZE, pytest.param(None, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def test_sweep_of_damaged_files_ends_with_right_or_earlier_plan(nights, sample_size):
    cases = [(key, damage_name) for key in nights.second_night_keys for damage_name in DAMAGE_FUNCTIONS]
    if sample_size:
        # Keys are random, so the sample is taken in the order of directories and sizes.
        cases.sort(
            key=lambda case: (case[0].rpartition("/")[0], get_store_path(nights.project, case[0]).stat().st_size)
        )
        cases = random.Random(14).sample(cases, sample_size)
    print(len(cases), Counter(check_damage_case(nights, *case) for case in cases))


def test_run_recomputes_several_damaged_results_of_earlier_days(nights, caplog):
    project = nights.project
    for name, offset, table in [
        ("day_curves", 0, "layer_0"),
        ("bids", 1, "bids"),
        ("curves", 1, "curves"),
        ("gate", 1, None),
    ]:
        flip_middle_byte(get_object_path(project, name, get_day(offset), table))
    with caplog.at_level(logging.INFO, "bidwright"):
        run_night(project, 2)
    assert "FAILED" not in caplog.text
    assert nights.read_live_file() == nights.live_files[2]
    assert not list_differences(project.settings.store, nights.final_tables)
    assert not repair_store(project.settings).damaged_keys


def test_run_names_day_and_file_of_damaged_input(nights):
    flip_middle_byte(get_object_path(nights.project, "auctions", get_day(1), "partitions"))
    with pytest.raises(BidwrightError, match=rf"auctions of {get_day(1)} are damaged. Ingest \S*{get_day(1)}.parquet"):
        run_night(nights.project, 2, ["handover"])
    assert nights.read_live_file() == nights.live_files[1]


def test_release_rejects_damaged_plan(nights):
    nights.project.rollback()
    flip_middle_byte(get_object_path(nights.project, "bids", get_day(1), "bids"))
    with pytest.raises(BidwrightError, match=r"data/bids/.* is damaged"):
        nights.project.release(get_day(1))
    assert nights.read_live_file() == nights.live_files[0]


def test_rollback_restores_damaged_file_from_bids_table(nights):
    get_object_path(nights.project, "handover", HISTORY_DAY, "files").write_bytes(b"")
    nights.project.rollback()
    assert nights.read_live_file() == nights.live_files[0]


def test_rollback_to_lost_file_changes_nothing(nights):
    project = nights.project
    get_object_path(project, "handover", HISTORY_DAY, "files").write_bytes(b"")
    get_object_path(project, "bids", get_day(0), "bids").unlink()
    head = project.store.get_head("handover", HISTORY_DAY)
    with pytest.raises(BidwrightError, match=f"the file of the plan for {get_day(1)}, is damaged"):
        project.rollback()
    assert (nights.read_live_file(), project.store.get_head("handover", HISTORY_DAY)) == (nights.live_files[1], head)
    assert f"plan for {get_day(1)} is lost" in str(repair_store(project.settings))
    assert not repair_store(project.settings).notes


@pytest.mark.parametrize("damage_name", DAMAGE_FUNCTIONS)
def test_rollback_persists_after_its_manifest_is_damaged(nights, damage_name):
    nights.project.rollback()
    DAMAGE_FUNCTIONS[damage_name](get_object_path(nights.project, "handover", HISTORY_DAY, None))
    run_night(nights.project, 1, ["handover"])
    assert nights.read_live_file() == nights.live_files[0]


def test_damaged_history_does_not_trust_damaged_live_file(nights):
    get_object_path(nights.project, "handover", HISTORY_DAY, None).write_bytes(b"")
    flip_middle_byte(get_store_path(nights.project, LIVE_BIDS_KEY))
    with pytest.raises(BidwrightError, match=r"manifests/handover/.* is damaged"):
        nights.project.rollback()
    run_night(nights.project, 1, ["handover"])
    assert nights.read_live_file() == nights.live_files[1]


def test_status_and_prune_work_beside_damaged_manifests(nights):
    project, damaged = nights.project, [("auctions", get_day(1)), ("bids", get_day(0)), ("handover", HISTORY_DAY)]
    for name, day in damaged:
        get_object_path(project, name, day, None).unlink()
    assert project.prune().object_count == 0
    states = {(row["stage"], row["day"]) for row in project.status().to_pylist() if row["state"] == "damaged"}
    assert states >= {*damaged[:2], ("handover", get_day(1))}


def test_repair_makes_unread_result_recomputable_and_restores_live_file(nights):
    project = nights.project
    expected = project.table("campaigns", get_day(1))
    flip_middle_byte(get_object_path(project, "bids", get_day(1), "campaigns"))
    flip_middle_byte(get_store_path(project, LIVE_BIDS_KEY))
    get_object_path(project, "attempts", get_day(1), None).write_bytes(b"")
    result = repair_store(project.settings)
    assert (len(result.damaged_keys), result.required_inputs) == (3, [])
    assert f"bidwright run --day {get_day(1)} --only bids" in str(result)
    assert nights.read_live_file() == nights.live_files[1]
    project.run(get_day(1), ["bids"])
    assert project.table("campaigns", get_day(1)).equals(expected)
    assert not repair_store(project.settings).damaged_keys


def test_repair_command_names_required_input(nights):
    get_object_path(nights.project, "auctions", get_day(0), "partitions").unlink()
    result = run_command(get_store_path(nights.project).parent, "repair", check=False)
    assert result.returncode == 1
    assert f"{get_day(0)}.parquet again" in " ".join(result.stderr.split())
