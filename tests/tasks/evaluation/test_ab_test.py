import numpy as np
import pytest

from bidwright.analyses.simulator.market import Market
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.evaluation.ab_test import build_ab_test
from bidwright.tasks.replay.conversions import get_conversions_inputs
from bidwright.tasks.replay.window import Window
from tests.support.closed_loop import ingest_columns
from tests.support.projects import create_project
from tests.support.stores import get_day

DAY = get_day(20)
LOG = Market(campaign_count=8, auction_count=20_000, depth=4).log(DAY, control_share=0.5)


def ingest_feed(project, last_day_index):
    """On each of 21 days every click has a sale of 5, with a mean lag of 3 days."""
    generator, rows = np.random.default_rng(1), np.tile(np.flatnonzero(LOG["clicked"]), 21)
    click_day = np.datetime64(get_day(0)) + np.arange(len(rows)) * 21 // len(rows)
    day = click_day + (generator.random(len(rows)) + generator.exponential(3, len(rows))).astype(int)
    columns = {name: LOG[name][rows] for name in ("auction_id", "ad_id")}
    columns |= {"click_day": click_day, "day": day, "sale": np.full(len(rows), 5.0)}
    is_due = day <= np.datetime64(get_day(last_day_index))
    ingest_columns(project, DAY, {name: values[is_due] for name, values in columns.items()}, "conversions")


def compute_ab_test(project):
    context = StageContext(project.settings, project.store, DAY)
    window = Window.from_days(context.store, [DAY])
    tables, notes = build_ab_test(context, window)
    return tables["ab_test"].to_pylist(), notes, get_conversions_inputs(context, [context.day])


def test_ab_test_projects_same_day_conversions_to_final_value(tmp_path):
    project = create_project(tmp_path)
    ingest_columns(project, DAY, LOG)
    *_, inputs_without_conversions = compute_ab_test(project)
    ingest_feed(project, 30)
    rows, notes, inputs = compute_ab_test(project)
    assert inputs != inputs_without_conversions
    assert notes == []
    same_day_share = 1 - 3 * (1 - np.exp(-1 / 3))
    for row in rows:
        assert (row["gmv"], row["cvr"]) == pytest.approx((5 * row["clicks"], 1), rel=0.2)
        assert row["roi"] == pytest.approx(row["gmv"] / row["cost"])
        assert row["gmv"] * row["maturity"] == pytest.approx(5 * row["conversions"])
        assert row["maturity_low"] < same_day_share < row["maturity_high"] < 0.17


@pytest.mark.parametrize("has_sale", [True, False])
def test_ab_test_does_not_read_stopped_feed_as_no_sales(tmp_path, has_sale):
    project = create_project(tmp_path)
    ingest_columns(project, DAY, {name: values for name, values in LOG.items() if has_sale or name != "sale"})
    ingest_feed(project, 18)
    (control, _), notes, _ = compute_ab_test(project)
    assert control["gmv"] == (pytest.approx(LOG["sale"][LOG["bucket"] == "control"].sum()) if has_sale else None)
    assert "No conversions are stored" in notes[0]
