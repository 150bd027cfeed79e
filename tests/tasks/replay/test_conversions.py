import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.conversions import get_conversions_inputs, match_conversions
from tests.support.projects import MONDAY, create_project
from tests.support.stores import get_day

DAY_COUNT, DAILY_CLICK_COUNT = 21, 2000
DAY_INDEX = np.repeat(np.arange(DAY_COUNT), DAILY_CLICK_COUNT)
CLICKS = pa.table(
    {
        "day": np.datetime64(MONDAY) + DAY_INDEX,
        "auction_id": np.tile(np.arange(DAILY_CLICK_COUNT), DAY_COUNT).astype(str),
        "ad_id": ["a"] * len(DAY_INDEX),
    }
)


def generate_sales():
    """Every second click has a sale of 2, so a click's final value is 1 on average."""
    generator, sales = np.random.default_rng(1), CLICKS.take(np.arange(0, len(CLICKS), 2))
    lags = (generator.random(len(sales)) + generator.weibull(0.6, len(sales)) * 1.5).astype(int)
    sales = sales.append_column("sale", pa.repeat(2.0, len(sales))).rename_columns({"day": "click_day"})
    return sales.append_column("day", pa.array(sales["click_day"].to_numpy() + lags))


@pytest.fixture
def create_context(tmp_path):
    def ingest_sales(sales, name="project"):
        project = create_project(tmp_path / name)
        pq.write_table(sales, tmp_path / "sales.parquet")
        project.ingest("conversions", tmp_path / "sales.parquet")
        return StageContext(project.settings, project.store, get_day(DAY_COUNT - 1))

    return ingest_sales


def test_match_conversions_returns_none_before_first_stored_day(create_context):
    context = create_context(generate_sales()).with_day(get_day(-1))
    assert match_conversions(context, CLICKS) is None
    assert get_conversions_inputs(context, [context.day]) is None


def test_match_conversions_ignores_sales_after_context_day(create_context):
    sales, days = generate_sales(), [MONDAY]
    complete, cut = create_context(sales), create_context(sales.filter(pc.field("day") < get_day(DAY_COUNT)), "cut")
    assert get_conversions_inputs(complete, days) == get_conversions_inputs(cut, days)
    actual, expected = match_conversions(complete, CLICKS), match_conversions(cut, CLICKS)
    assert np.array_equal([actual.sale, actual.maturity], [expected.sale, expected.maturity])
    assert actual.notes == []


@pytest.mark.parametrize(
    ("missing_days", "note"),
    [([], None), (range(6), "begin on 2026-03-08"), (range(16, 99), "No conversions"), ([9, 10], "No conversions")],
)
def test_maturity_gives_final_value_despite_missing_days(create_context, missing_days, note):
    is_missing = pc.field("day").isin(pa.array(map(get_day, missing_days), pa.date32()))
    matched = match_conversions(create_context(generate_sales().filter(~is_missing)), CLICKS)
    sale, maturity = (np.bincount(DAY_INDEX, values) for values in (matched.sale, matched.maturity))
    is_known = ~np.isin(range(DAY_COUNT), missing_days)
    assert sale[is_known] / maturity[is_known] == pytest.approx(1, abs=0.12)
    assert sale.sum() / maturity.sum() == pytest.approx(1, abs=0.04)
    assert not sale[~is_known].any()
    assert not maturity[~is_known].any()
    assert note in matched.notes[0] if note else not matched.notes


def test_match_conversions_nets_refunds_and_skips_repeated_and_unmatched_rows(create_context):
    rows = [
        ("0", "a", 10, 0),
        ("0", "a", 10, 1),  # repeated in the next file
        ("0", "a", 5, 1),
        ("1", "a", 10, 0),
        ("1", "a", -4, 1),
        ("2", "a", -7, 1),
        ("3", "other", 9, 0),
    ]
    sales = pa.Table.from_pylist(
        [
            {"auction_id": auction, "ad_id": ad, "click_day": MONDAY, "sale": sale, "day": get_day(lag)}
            for auction, ad, sale, lag in rows
        ]
    )
    matched = match_conversions(create_context(sales).with_day(get_day(1)), CLICKS[:4])
    assert matched.sale.tolist() == [15, 6, 0, 0]
    assert "1 of 6 conversions match no clicked row" in matched.notes[-1]


def test_ids_that_never_match_leave_sales_unknown(create_context):
    sales = generate_sales()
    matched = match_conversions(create_context(sales.set_column(2, "ad_id", pa.repeat("A", len(sales)))), CLICKS)
    assert not matched.maturity.any()
    assert "written as in the log" in matched.notes[-1]


def test_match_conversions_accepts_no_clicks_and_a_feed_that_stopped_long_ago(create_context):
    context = create_context(generate_sales().filter(pc.field("day") == MONDAY))
    assert match_conversions(context, CLICKS[:0]).sale.shape == (0,)
    late_clicks = CLICKS[:5].set_column(0, "day", pa.repeat(get_day(100), 5))
    assert not match_conversions(context.with_day(get_day(100)), late_clicks).maturity.any()
