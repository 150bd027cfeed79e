import pyarrow.parquet as pq
import pytest

from bidwright.storage.ingest import commit
from bidwright.storage.store.content_store import ContentStore
from bidwright.tasks.creatives import scoring
from bidwright.tasks.demo.creatives import draw_ad
from tests.support.creatives import (
    ONLY_CREATIVES,
    TUESDAY,
    create_tiny_project,
    encode_image,
    make_small_ads,
    write_rows,
    write_tiny_encoder,
)
from tests.support.projects import MONDAY


@pytest.fixture
def project(tmp_path):
    """A project with a run on ads 0 to 3."""
    project = create_tiny_project(tmp_path)
    replace_ads(project, tmp_path, range(4))
    project.run(MONDAY, ONLY_CREATIVES)
    return project


@pytest.fixture
def project_with_garbage(project, tmp_path):
    """The same project after a second run, so that nothing refers to images 0 and 2."""
    replace_ads(project, tmp_path, [1, 3])
    project.run(MONDAY, ONLY_CREATIVES)
    return project


def replace_ads(project, directory, numbers):
    file = write_rows(directory / "rows.csv", make_small_ads(directory, numbers))
    project.ingest("creatives", file, replace=True, force=True)


def find_stored_images(project, directory):
    """Return the numbers of the images whose bytes occur in any data object."""
    bucket = project.store.bucket
    data = b"".join(bucket.get_object(info.key).to_pybytes() for info in bucket.list_objects("data"))
    return {int(path.stem) for path in directory.glob("images/*") if path.read_bytes() in data}


def count_embeddings(project):
    """Return the number of stored embeddings for each encoder that has any."""
    directories = project.store.bucket.local_directory.glob("data/creative-embeddings-*")
    return [len(pq.read_table(files)) for path in directories if (files := list(path.rglob("*.parquet")))]


def prune_before_call(monkeypatch, project, module, function_name):
    """Patch the function so that each call first prunes `project`."""
    function = getattr(module, function_name)

    def prune_and_call(*arguments):
        project.prune()
        return function(*arguments)

    monkeypatch.setattr(module, function_name, prune_and_call)


def test_prune_deletes_images_that_no_row_or_run_refers_to(project, tmp_path, embedded_images):
    replace_ads(project, tmp_path, [1, 3])
    project.prune()
    assert (find_stored_images(project, tmp_path), count_embeddings(project)) == ({0, 1, 2, 3}, [4])

    project.run(MONDAY, ONLY_CREATIVES)
    scores = project.table("creative_scores")
    project.prune()
    assert (find_stored_images(project, tmp_path), count_embeddings(project)) == ({1, 3}, [2])
    manifests = project.store.bucket.list_objects("manifests")
    assert project.prune().object_count == 0
    assert project.store.bucket.list_objects("manifests") == manifests

    project.run(TUESDAY, ["creatives", "report"])
    assert project.table("creative_scores").equals(scores)
    assert not embedded_images
    write_tiny_encoder(tmp_path / "tiny.onnx", seed=1)
    project.run(TUESDAY, ONLY_CREATIVES)
    assert embedded_images == [(tmp_path / f"images/{number}.png").read_bytes() for number in (1, 3)]


def test_prune_deletes_encoder_that_no_run_refers_to(project, tmp_path):
    write_tiny_encoder(tmp_path / "tiny.onnx", seed=1)
    project.run(TUESDAY, ONLY_CREATIVES)
    project.prune()
    assert count_embeddings(project) == [4, 4]
    project.run(MONDAY, ONLY_CREATIVES)
    project.prune()
    assert count_embeddings(project) == [4]
    assert len(list(project.store.bucket.local_directory.rglob("*.onnx"))) == 1

    write_tiny_encoder(tmp_path / "tiny.onnx")
    project.run(MONDAY, ONLY_CREATIVES)
    assert count_embeddings(project) == [4, 4]


def test_prune_keeps_images_of_uncommitted_ingest(project_with_garbage, tmp_path, monkeypatch):
    project = project_with_garbage
    prune_before_call(monkeypatch, project, commit, "_commit_day")
    replace_ads(project, tmp_path, [0, 1, 7])
    assert find_stored_images(project, tmp_path) >= {0, 1, 7}
    project.run(MONDAY, ONLY_CREATIVES)
    assert len(project.table("creative_scores")) == 3


@pytest.mark.parametrize("ingest_phase", ["before mark", "before safety check", "before commit"])
def test_prune_keeps_images_of_concurrent_ingest(project_with_garbage, tmp_path, monkeypatch, ingest_phase):
    project, retain_only, pending_phases = project_with_garbage, ContentStore.retain_only, {ingest_phase}

    def ingest_if_pending(phase):
        if phase in pending_phases:
            pending_phases.clear()
            replace_ads(project, tmp_path, [0, 1])

    def retain_with_ingest(content_store, tables, is_safe):
        def check_with_ingest():
            ingest_if_pending("before safety check")
            result = is_safe()
            ingest_if_pending("before commit")
            return result

        ingest_if_pending("before mark")
        retain_only(content_store, tables, check_with_ingest)

    with monkeypatch.context() as patch:
        patch.setattr(ContentStore, "retain_only", retain_with_ingest)
        project.prune()
    assert 0 in find_stored_images(project, tmp_path)
    project.run(MONDAY, ONLY_CREATIVES)
    project.prune()
    assert find_stored_images(project, tmp_path) == {0, 1}


@pytest.mark.parametrize("function_name", ["load_encoder", "read_embeddings"])
def test_prune_during_scoring_does_not_change_scores(project_with_garbage, tmp_path, monkeypatch, function_name):
    project, image_path = project_with_garbage, tmp_path / "images/2.png"
    expected = project.score_creatives(image_path)
    prune_before_call(monkeypatch, project, scoring, function_name)
    assert project.score_creatives(image_path).equals(expected)
    assert count_embeddings(project) == [2]


def test_prune_does_not_revert_address_to_its_older_image(project, tmp_path):
    image_path, rows = tmp_path / "images/0.png", make_small_ads(tmp_path, [0], day_offset=1)
    image_path.write_bytes(encode_image(draw_ad("rays", 99), "PNG"))
    for file_rows in (rows, make_small_ads(tmp_path, [1], day_offset=1)):
        project.ingest("creatives", write_rows(tmp_path / "next.csv", file_rows), replace=True, force=True)
    project.prune()
    image_path.unlink()
    [outcome] = project.ingest("creatives", write_rows(tmp_path / "next.csv", rows))
    assert "0.png is missing" in outcome.notes[0]
