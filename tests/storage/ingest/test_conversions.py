import pytest

from bidwright import BidwrightError
from bidwright.tasks.ingest.sources import ingest_sources
from tests.support.ingest import read_store_files
from tests.support.projects import MONDAY, create_project
from tests.support.stores import get_day

HEADER = "auction_id,ad_id,click_day,sale,timestamp\n"
FIRST_SALE, SECOND_SALE = "1,a,2026-03-02,10,2026-03-02T10:00\n", "2,a,2026-03-02,20,2026-03-03T10:00\n"


@pytest.fixture
def project(tmp_path):
    return create_project(tmp_path, '[sources]\nconversions = "sales-{day}*.csv"\n')


@pytest.fixture
def ingest(project, tmp_path):
    def ingest_text(text, name="input.csv", **options):
        (tmp_path / name).write_text(text)
        return project.ingest("conversions", tmp_path / name, **options)

    return ingest_text


def read_sales(project):
    store = project.store
    return {
        day: store.read_table(store.find_manifest("conversions", day), "conversions")["sale"].to_pylist()
        for day in store.list_nonempty_days("conversions")
    }


def test_ingest_stores_sales_and_refunds_under_their_own_days(project, ingest):
    ingest(HEADER + FIRST_SALE + SECOND_SALE + "1,a,2026-03-02,-4,2026-03-03T11:00\n")
    assert read_sales(project) == {MONDAY: [10], get_day(1): [-4, 20]}


def test_ingest_counts_repeated_rows_once_in_any_order(project, ingest):
    later_sale = "1,a,2026-03-02,10,2026-03-02T11:00\n"
    ingest(HEADER + FIRST_SALE + later_sale + FIRST_SALE)
    (outcome,) = ingest(HEADER + later_sale + FIRST_SALE, "copy.csv")
    assert read_sales(project) == {MONDAY: [10, 10]}
    assert outcome.state == "unchanged"
    assert "count once" in outcome.notes[0]


def test_ingest_with_replace_drops_stored_rows(project, ingest):
    ingest(HEADER + FIRST_SALE)
    ingest(HEADER + FIRST_SALE.replace(",10,", ",12,"), replace=True)
    assert read_sales(project) == {MONDAY: [12]}


@pytest.mark.parametrize("text", [HEADER, ""])
def test_empty_file_records_no_sales_for_its_day(project, ingest, text):
    ingest(text)
    assert read_sales(project) == {}
    ingest(HEADER + FIRST_SALE)
    ingest(text, day=MONDAY)
    ingest(text, day=get_day(1))
    assert read_sales(project) == {MONDAY: [10], get_day(1): []}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2,a,2026-03-03,5,2026-03-02T10:00", "row 3, column 'click_day': 2026-03-03 is after the day of the sale"),
        ("2,a,,5,2026-03-02T10:00", "row 3, column 'click_day': the cell is empty"),
        ("2,a,2026-03-02,,2026-03-02T10:00", "row 3, column 'sale'.* is empty"),
        ("2,a,2026-03-02,-inf,2026-03-02T10:00", "row 3, column 'sale'.* is not a finite number"),
    ],
)
def test_ingest_rejects_invalid_row_and_stores_nothing(project, ingest, row, message):
    with pytest.raises(BidwrightError, match=message):
        ingest(HEADER + FIRST_SALE + row)
    assert read_store_files(project) == {}


def test_changed_source_file_replaces_only_its_own_rows(project, tmp_path):
    outcomes = []

    def write_and_ingest(name, text):
        (tmp_path / f"sales-{name}.csv").write_text(HEADER + text)
        ingest_sources(project.settings, [get_day(30)], outcomes.append)
        return read_sales(project)

    assert write_and_ingest(get_day(1), FIRST_SALE + SECOND_SALE) == {MONDAY: [10], get_day(1): [20]}
    assert write_and_ingest(MONDAY, FIRST_SALE) == {MONDAY: [10], get_day(1): [20]}
    assert write_and_ingest(get_day(1), SECOND_SALE) == {MONDAY: [10], get_day(1): [20]}
    assert write_and_ingest(get_day(1), "") == {MONDAY: [10], get_day(1): [20]}
    assert "--force" in str(outcomes[-1])
