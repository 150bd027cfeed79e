"""A campaign's budget curve, through `Project` and the `curve` command."""

import itertools

import numpy as np
import pytest

from bidwright.storage.errors import BidwrightError
from tests.support.plans import create_project_from_rows, simulate_rows
from tests.support.projects import MONDAY, read_records, run_command

CAMPAIGN_ID = "$a$ <b>x"  # contains mathtext and HTML syntax


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("curve")


@pytest.fixture(scope="module")
def project(project_directory):
    rows = [
        row | {"campaign_id": CAMPAIGN_ID} if row["campaign_id"] == "campaign-00000" else row
        for row in simulate_rows(ads_per_campaign=2)
    ]
    goals = [{"campaign_id": CAMPAIGN_ID, "goal": "per_ad"}, {"campaign_id": "campaign-00001", "frozen": True}]
    project = create_project_from_rows(project_directory, rows, goals)
    project.run(MONDAY, only=["bids"])
    return project


def test_budget_curve_matches_exhaustive_search_of_curve_points(project):
    all_points, choices = project.table("curves").to_pylist(), []
    for ad in project.table("bids").to_pylist()[:2]:
        ad_points = [point for point in all_points if point["ad_id"] == ad["ad_id"]]
        points = [point for point in ad_points if point["take_rate"] <= 4 * ad["tk"]]
        first_index = sum(point["take_rate"] <= ad["tk"] / 4 for point in points)
        choices.append([(0, 0), *((point["cost"], point["gmv"]) for point in points)][first_index:])
    cost, gmv = np.array(list(itertools.product(*choices))).sum(axis=1).T
    curve = project.budget_curve(CAMPAIGN_ID).to_pylist()
    assert len(curve) > 10
    for row in curve:
        assert row["cost"] <= row["budget"] * (1 + 1e-9)
        assert row["gmv"] == pytest.approx(gmv[cost <= row["budget"] * (1 + 1e-9)].max(), rel=1e-3)


def test_marginal_roi_decreases_and_integrates_to_gmv(project):
    curve = project.budget_curve(CAMPAIGN_ID)
    budget, gmv, marginal_roi = (curve[name].to_numpy() for name in ("budget", "gmv", "marginal_roi"))
    assert (np.diff(marginal_roi) <= 1e-9).all()
    integral = (marginal_roi[2:] + marginal_roi[1:-1]) / 2 @ np.diff(budget[1:])
    assert integral == pytest.approx(gmv[-1] - gmv[1], rel=0.05)


def test_budget_curve_of_frozen_campaign_has_one_row(project):
    (row,) = project.budget_curve("campaign-00001").to_pylist()
    assert (row["beta"], row["marginal_roi"]) == (pytest.approx(1), None)


def test_budget_curve_rejects_unknown_or_numeric_campaign_id(project):
    with pytest.raises(BidwrightError, match=r"no campaign '\.\./x'.*campaign-00001"):
        project.budget_curve("../x")
    with pytest.raises(BidwrightError, match="Ids are text"):
        project.budget_curve(7)


def test_curve_command_prints_table_and_saves_chart(project, project_directory):
    records = read_records(project_directory, "curve", CAMPAIGN_ID, "--draw", "curve.png")
    assert records == project.budget_curve(CAMPAIGN_ID).to_pylist()
    assert (project_directory / "curve.png").read_bytes().startswith(b"\x89PNG")
    result = run_command(project_directory, "curve", CAMPAIGN_ID, "--draw", "bidwright.toml", check=False)
    assert "ends in .png" in result.stderr
