from datetime import date

import pytest

from bidwright import BidwrightError
from bidwright.storage.ingest.creatives.images import IMAGE_STORE_NAME
from bidwright.tasks.creatives import EMBEDDING_STORE_PREFIX
from bidwright.tasks.repair import repair_store
from tests.support.creatives import ONLY_CREATIVES, TUESDAY, create_tiny_project, make_small_ads, write_rows
from tests.support.damage import flip_middle_byte, get_object_path
from tests.support.projects import MONDAY


def create_two_day_project(directory):
    """Return a project that has run Monday, and has ingested new images for Tuesday."""
    project = create_tiny_project(directory)
    project.ingest("creatives", write_rows(directory / "monday.csv", make_small_ads(directory, range(4))))
    project.run(MONDAY, ONLY_CREATIVES)
    rows = make_small_ads(directory, range(6), day_offset=1)
    project.ingest("creatives", write_rows(directory / "tuesday.csv", rows))
    return project


def read_scores(project):
    project.run(TUESDAY, ONLY_CREATIVES)
    return repr(project.table("creative_scores", TUESDAY).drop_columns("image").to_pydict())


def get_last_pack_path(project):
    return (
        project.store.bucket.local_directory
        / project.store.get_head(IMAGE_STORE_NAME, date.min).tables["packs"][-1].key
    )


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return read_scores(create_two_day_project(tmp_path_factory.mktemp("intact")))


@pytest.mark.parametrize(
    ("prefix", "table"),
    [
        *((EMBEDDING_STORE_PREFIX, table) for table in ("model", "embeddings", None)),
        *((IMAGE_STORE_NAME, table) for table in ("packs", "catalogue", None)),
    ],
)
def test_run_recovers_damaged_content_store(tmp_path, expected, prefix, table):
    project = create_two_day_project(tmp_path)
    name = next(name for name in project.store.list_names() if name.startswith(prefix))
    flip_middle_byte(
        get_last_pack_path(project) if table == "packs" else get_object_path(project, name, date.min, table)
    )
    project.prune()
    assert read_scores(project) == expected
    result = repair_store(project.settings)
    assert (result.damaged_keys, result.required_inputs) == ([], [])


def test_lost_image_is_named_until_it_is_ingested_again(tmp_path, expected):
    project, image_path = create_two_day_project(tmp_path), tmp_path / "images/5.png"
    image_path.rename(tmp_path / "moved.png")
    get_last_pack_path(project).unlink()
    with pytest.raises(BidwrightError, match=rf"creatives of {TUESDAY} are damaged.*5\.png"):
        read_scores(project)
    assert [lost.file_names for lost in repair_store(project.settings).required_inputs] == [[str(image_path)]]
    (tmp_path / "moved.png").rename(image_path)
    project.ingest("creatives", tmp_path / "tuesday.csv")
    assert read_scores(project) == expected
