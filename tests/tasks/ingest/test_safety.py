"""Input that would lose data or is dated ahead is rejected, and the original files heal a damaged store."""

import os
from datetime import date

import pytest
from PIL import Image

from bidwright import BidwrightError
from bidwright.storage.ingest.creatives.images import IMAGE_STORE_NAME
from bidwright.storage.ingest.metadata import FILE_NAMES_KEY, InputMetadata
from bidwright.storage.ingest.request import get_manifest_name
from bidwright.storage.store.manifests import Store
from bidwright.tasks.core.outcomes import record_failure
from bidwright.tasks.ingest.sources import heal_sources, ingest_sources
from tests.support.clock import set_modified_day, set_today
from tests.support.ingest import read_store_files
from tests.support.projects import AUCTION_TOML, MONDAY, create_project
from tests.support.stores import get_day

LAYOUTS = {
    "auctions": ("day,auction_id,ad_id,bid,pctr", "{day},{index},ad,1,0.1"),
    "impressions": ("day,site,clicked", "{day},site{index},0"),
    "results": ("day,campaign,spend,results", "{day},campaign{index},10,1"),
    "creatives": ("day,creative_id,image,clicks,conversions", "{day},creative{index},image.png,10,1"),
    "goals": ("day,campaign_id,beta", "{day},campaign{index},0.9"),
}
CHECKED_KINDS = [kind for kind in LAYOUTS if kind != "goals"]
DAMAGES = {
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:20]),
    "deleted": lambda path: path.unlink(),
}


def write_input(path, kind, indices_by_day):
    header, row = LAYOUTS[kind]
    rows = [row.format(day=day, index=index) for day, indices in indices_by_day.items() for index in indices]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *rows, ""]))
    if kind == "creatives" and not (path.parent / "image.png").exists():
        Image.new("RGB", (64, 64), "red").save(path.parent / "image.png")
    return path


def create_source(directory, kind, pattern="in/*.csv"):
    return create_project(directory, f'{AUCTION_TOML}[sources]\n{kind} = "{pattern}"\n')


def run_sources(project, day=MONDAY):
    return ingest_sources(project.settings, [day], lambda _: None)


def count_rows(project, kind, day=MONDAY):
    """Return the day's stored row count, after verifying all of its objects."""
    store = project.store
    head = store.get_head(get_manifest_name(kind), day)
    assert all(map(store.is_intact, head.objects))
    return InputMetadata.from_manifest(head).row_count


def list_stored_paths(project, name, day=MONDAY):
    head = project.store.get_head(name, day)
    return [project.store.bucket.local_directory / item.key for item in (*head.objects, head)]


@pytest.mark.parametrize("kind", CHECKED_KINDS)
def test_replace_with_stray_rows_needs_force(tmp_path, kind):
    project = create_project(tmp_path)
    project.ingest(kind, write_input(tmp_path / "monday.csv", kind, {MONDAY: range(40)}))
    path = write_input(tmp_path / "tuesday.csv", kind, {MONDAY: range(50, 53), get_day(1): range(40)})
    before = read_store_files(project)
    with pytest.raises(BidwrightError, match=f"{MONDAY} from 40 rows to 3.*--force"):
        project.ingest(kind, path, replace=True)
    assert read_store_files(project) == before
    assert project.ingest(kind, path, replace=True, force=True)[-1].state == "done"


@pytest.mark.parametrize("kind", CHECKED_KINDS)
def test_source_cut_to_header_needs_force(tmp_path, kind):
    project, path = create_source(tmp_path, kind), write_input(tmp_path / "in/a.csv", kind, {MONDAY: range(9)})
    run_sources(project)
    write_input(path, kind, {})
    (failure,) = run_sources(project)
    assert f"`bidwright ingest {kind} {path} --force`" in failure.message
    assert count_rows(project, kind) == 9
    project.ingest(kind, path, force=True)
    assert (count_rows(project, kind), run_sources(project)) == (0, [])


def test_rolling_export_keeps_expired_day(tmp_path):
    project = create_source(tmp_path, "auctions")
    for offset in (0, 1):
        write_input(tmp_path / "in/a.csv", "auctions", {get_day(offset): range(5), get_day(offset + 1): range(5)})
        run_sources(project, get_day(2))
    assert [count_rows(project, "auctions", get_day(offset)) for offset in range(3)] == [5, 5, 5]


@pytest.mark.parametrize("kind", ["auctions", "impressions"])
def test_renamed_parts_replace_removed_ones(tmp_path, kind):
    project, directory = create_source(tmp_path, kind, "in/{day}/*.csv"), tmp_path / f"in/{MONDAY}"

    def rewrite_directory(**indices_by_name):
        for path in directory.glob("*"):
            path.unlink()
        for name, indices in indices_by_name.items():
            write_input(directory / f"{name}.csv", kind, {MONDAY: indices})
        assert all(outcome.state != "failed" for outcome in run_sources(project))
        return count_rows(project, kind)

    assert rewrite_directory(part_0_a1=range(6), part_1_a1=range(6, 12)) == 12
    assert rewrite_directory() == 12
    assert rewrite_directory(part_0_b2=range(20, 30)) == 10
    assert rewrite_directory(hour_01=range(30, 40)) == 20
    assert rewrite_directory(hour_02=range(40, 50)) == 30


@pytest.mark.parametrize("kind", LAYOUTS)
def test_future_input_is_rejected_except_goals(tmp_path, monkeypatch, kind):
    set_today(monkeypatch, MONDAY)
    project = create_source(tmp_path, kind)
    path = write_input(tmp_path / "in/a.csv", kind, {MONDAY: [1], get_day(1): [2]})
    if kind == "goals":
        assert len(project.ingest(kind, path)) == 2
        return
    with pytest.raises(BidwrightError, match=f"a.csv has rows dated {get_day(1)}, which is in the future"):
        project.ingest(kind, path, replace=True, force=True)
    assert "in the future" in run_sources(project)[0].message
    assert not project.store.list_days(get_manifest_name(kind))


def test_log_stored_before_its_day_is_discarded(tmp_path):
    project = create_project(tmp_path)
    project.ingest("auctions", write_input(tmp_path / "future.csv", "auctions", {MONDAY: range(50)}))
    store = project.store
    head = store.get_head("auctions", MONDAY)
    legacy_metadata = {key: value for key, value in head.metadata.items() if key != FILE_NAMES_KEY}
    store.commit_manifest("auctions", MONDAY, head.fingerprint, head.tables, legacy_metadata)
    set_modified_day(tmp_path, get_day(-1))
    for index in (0, 1):
        project.ingest("auctions", write_input(tmp_path / f"{index}.csv", "auctions", {MONDAY: [100 + index]}))
        assert count_rows(project, "auctions") == index + 1


@pytest.mark.parametrize("kind", CHECKED_KINDS)
def test_forced_replace_without_rows_empties_future_day(tmp_path, monkeypatch, kind):
    project = create_project(tmp_path)
    project.ingest(kind, write_input(tmp_path / "a.csv", kind, {MONDAY: range(5)}))
    set_today(monkeypatch, get_day(-5))
    project.ingest(kind, write_input(tmp_path / "empty.csv", kind, {}), day=MONDAY, replace=True, force=True)
    assert count_rows(project, kind) == 0


@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("is_source", [False, True])
def test_original_file_heals_each_stored_file(tmp_path, kind, damage, is_source):
    project, path = create_source(tmp_path, kind), write_input(tmp_path / "in/a.csv", kind, {MONDAY: range(5)})
    ingest = (lambda: run_sources(project)) if is_source else (lambda: project.ingest(kind, path))
    ingest()
    name = get_manifest_name(kind)
    fingerprint = project.store.get_head(name, MONDAY).fingerprint
    for index in range(len(list_stored_paths(project, name))):
        set_modified_day(project.store.bucket.local_directory, get_day(1))
        DAMAGES[damage](list_stored_paths(project, name)[index])
        assert [outcome.state for outcome in ingest()] == ["done"]
        assert (count_rows(project, kind), project.store.get_head(name, MONDAY).fingerprint) == (5, fingerprint)
    assert all(outcome.state == "unchanged" for outcome in ingest())


@pytest.mark.parametrize("index", range(3))
def test_original_file_heals_images(tmp_path, index):
    project, path = create_project(tmp_path), write_input(tmp_path / "a.csv", "creatives", {MONDAY: range(2)})
    project.ingest("creatives", path)
    DAMAGES["zeroed"](list_stored_paths(project, IMAGE_STORE_NAME, date.min)[index])
    assert project.ingest("creatives", path)[0].state == "done"
    head = project.store.get_head(IMAGE_STORE_NAME, date.min)
    assert all(map(project.store.is_intact, head.objects))
    assert project.store.get_object(*head.tables["packs"]).to_pybytes() == (tmp_path / "image.png").read_bytes()


@pytest.mark.parametrize("kind", LAYOUTS)
def test_damaged_day_names_files_that_it_needs(tmp_path, kind):
    project = create_project(tmp_path)
    paths = [write_input(tmp_path / f"{start}.csv", kind, {MONDAY: range(start, start + 5)}) for start in (0, 5)]
    for path in paths:
        project.ingest(kind, path)
    for path in list_stored_paths(project, get_manifest_name(kind))[:-1]:
        path.unlink()
    with pytest.raises(BidwrightError, match=r"5\.csv"):
        project.ingest(kind, paths[0])
    project.ingest(kind, *paths)
    assert count_rows(project, kind) == 10


def test_source_heals_day_from_files_named_for_two_days(tmp_path):
    project = create_source(tmp_path, "auctions", "in/{day}.csv")
    write_input(tmp_path / f"in/{MONDAY}.csv", "auctions", {MONDAY: range(5)})
    write_input(tmp_path / f"in/{get_day(1)}.csv", "auctions", {MONDAY: [9], get_day(1): range(5)})
    run_sources(project, get_day(1))
    list_stored_paths(project, "auctions")[1].unlink()
    assert {outcome.state for outcome in run_sources(project, get_day(1))} == {"done", "unchanged"}
    assert count_rows(project, "auctions") == 6


@pytest.mark.parametrize("trigger", ["failure", "repair"])
def test_source_reads_objects_only_on_evidence_of_damage(tmp_path, monkeypatch, trigger):
    project = create_source(tmp_path, "auctions")
    write_input(tmp_path / "in/a.csv", "auctions", {MONDAY: range(5)})
    run_sources(project)
    DAMAGES["zeroed"](path := list_stored_paths(project, "auctions")[1])
    os.utime(path, (0, 0))
    with monkeypatch.context() as patch:
        patch.delattr(Store, "get_object")
        assert run_sources(project) == []
    if trigger == "failure":
        record_failure(project.store, "day_curves", MONDAY, "", f"{path} is damaged or missing.")
    outcomes = run_sources(project) if trigger == "failure" else heal_sources(project.settings)
    assert ([outcome.state for outcome in outcomes], count_rows(project, "auctions")) == (["done"], 5)
