from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from bidwright.analyses.simulator.market import Market
from bidwright.tasks.report import ReportMetadata
from tests.support.closed_loop import ingest_columns, read_take_rates
from tests.support.projects import MONDAY, create_project

MARKET = Market(campaign_count=8, ads_per_campaign=4, auction_count=6000)
TUESDAY = MONDAY + timedelta(1)


@pytest.mark.parametrize(("rate_factor", "has_warning"), [(1, False), (2, True)])
def test_real_spend_and_sales_lead_report(tmp_path, rate_factor, has_warning):
    ingest_columns(project := create_project(tmp_path), MONDAY, MARKET.log(MONDAY))
    project.run(MONDAY, ["gate"])
    log = MARKET.log(TUESDAY, rate_factor * np.nan_to_num(read_take_rates(project, MONDAY, MARKET), nan=0.2))
    ingest_columns(project, TUESDAY, log)
    project.run(TUESDAY, ["evaluation", "report"])

    for row in project.table("actuals").to_pylist():
        is_click = log["clicked"] & (log["campaign_id"] == row["campaign_id"])
        assert (row["cost"], row["gmv"]) == pytest.approx((log["paid"][is_click].sum(), log["sale"][is_click].sum()))
    assert project.table("actuals")["cost_forecast"] == project.table("forecast", MONDAY)["cost"]
    page = Path(ReportMetadata.from_manifest(project.store.get_head("report", TUESDAY)).address).read_text()
    assert page.index(f"Real spend on {TUESDAY}") < page.index("Expected gain") < page.index('id="attention"')
    assert ("Real spend came to" in page) == has_warning
