"""The sections that only the UI shows: the summary of a run, and a what-if."""

from collections import Counter
from collections.abc import Mapping
from datetime import date

import numpy as np
import pyarrow as pa

from bidwright.storage.store.manifests import Manifest, Store
from bidwright.tasks.bids.what_if import WhatIf
from bidwright.tasks.core.formatting import format_change
from bidwright.tasks.core.outcomes import Outcome, Run
from bidwright.tasks.handover.stage import LIVE_BIDS_KEY, PublicationHistory
from bidwright.tasks.ingest.files import summarize_outcomes
from bidwright.tasks.pipeline.tables import STAGE_BY_TABLE
from bidwright.tasks.report import ReportMetadata, charts
from bidwright.tasks.report.blocks import (
    Block,
    HeadlineMetric,
    Picture,
    Section,
    Table,
    format_amount,
    get_amount_format,
)
from bidwright.tasks.report.page import MAX_TABLE_ROWS

MAX_LISTED_ROWS = 15
MEASURE_LABELS = {"cost": "Cost", "gmv": "GMV", "clicks": "Expected clicks"}


def build_run_section(store: Store, run: Run, manifests: Mapping[str, Manifest]) -> Section:
    """Return the summary of `run`. `manifests` has each stage's manifest for its last successful day."""
    counts = Counter(outcome.state for outcome in run.outcomes)
    metrics = [HeadlineMetric(f"Steps {state}", f"{count:,}") for state, count in counts.items()]
    blocks: list[Block] = []
    if len(run.days) > 1:
        blocks.append(Table("The latest days", _build_days_table(run)))
    last_outcomes = list(
        summarize_outcomes([outcome for outcome in run.outcomes if len(run.days) < 2 or outcome.day == run.days[-1]])
    )
    blocks.append(Table("Steps" if len(run.days) < 2 else "The last day's steps", _build_steps_table(last_outcomes)))
    blocks += dict.fromkeys(f"Note: {note}" for outcome in last_outcomes[-MAX_TABLE_ROWS:] for note in outcome.notes)
    blocks.append(Table("Where the outputs are", _build_outputs_table(store, manifests)))
    title = " to ".join(map(str, sorted({*run.days[:1], *run.days[-1:]})))
    return Section(f"Run for {title}" if title else "Run", blocks, metrics, (run.error_summary or "").splitlines())


def _build_outputs_table(store: Store, manifests: Mapping[str, Manifest]) -> pa.Table:
    locations = {"store": store.bucket.location}
    if "report" in manifests:
        locations["report"] = ReportMetadata.from_manifest(manifests["report"]).address
    if live_plan := PublicationHistory.from_store(store).live_plan:
        locations[f"live bids, valid on {live_plan.valid_on}"] = store.bucket.get_address(LIVE_BIDS_KEY)
    for table, stage in STAGE_BY_TABLE.items():
        if stage in manifests and table in manifests[stage].tables:
            locations[table] = f"bidwright show {table} --day {manifests[stage].day}"
    return pa.table({"output": list(locations), "where": list(locations.values())})


def _build_days_table(run: Run) -> pa.Table:
    states = {(outcome.day, outcome.step): outcome.state for outcome in run.stages}
    days, stages = run.days[-MAX_TABLE_ROWS:], dict.fromkeys(outcome.step for outcome in run.stages)
    return pa.table({"day": days} | {name: [states.get((day, name), "") for day in days] for name in stages})


def _build_steps_table(outcomes: list[Outcome]) -> pa.Table:
    return pa.Table.from_pylist(
        [
            {
                "day": None if outcome.day == date.min else outcome.day,
                "step": outcome.step,
                "state": outcome.state,
                "result": outcome.message,
            }
            for outcome in outcomes[-MAX_TABLE_ROWS:]
        ]
    )


def build_what_if_section(day: date, what_if: WhatIf, logged: WhatIf, command: str) -> Section:
    """Compare `what_if` with `logged`, the same day with no bid changed. `command` reproduces it."""
    new, old = ({name: result.ads[name].to_numpy() for name in MEASURE_LABELS} for result in (what_if, logged))
    metrics = [
        HeadlineMetric(
            label, format_amount(new[name].sum()), f"{format_change(new[name].sum(), old[name].sum())} on logged bids"
        )
        for name, label in MEASURE_LABELS.items()
    ]
    ad_indices = np.lexsort((-new["cost"], -abs(new["cost"] - old["cost"])))[:MAX_LISTED_ROWS]
    largest = pa.table(
        {
            "ad": what_if.ads["ad_id"].take(ad_indices),
            "logged cost": old["cost"][ad_indices],
            "cost": new["cost"][ad_indices],
            "logged GMV": old["gmv"][ad_indices],
            "GMV": new["gmv"][ad_indices],
        }
    )
    formats = dict.fromkeys(largest.column_names[1:], get_amount_format(np.median(new["cost"][ad_indices])))
    blocks: list[Block] = [_draw_cost_chart(largest), Table("Largest changes in cost", largest, formats)]
    if len(exhausted_budgets := what_if.budgets.filter(what_if.budgets["ran_out_auction"].is_valid())):
        worst = exhausted_budgets.sort_by([("lost_gmv", "descending")])[:MAX_LISTED_ROWS]
        columns = ["campaign_id", "daily_budget", "ran_out_share", "lost_gmv"]
        blocks.append(Table("Budgets that ran out", worst.select(columns), {"ran_out_share": ".0%"}))
    blocks.append(f"A what-if stores nothing. For every ad: {command}")
    return Section(f"What-if on {day}", blocks, metrics, what_if.notes)


def _draw_cost_chart(ads: pa.Table) -> Picture:
    figure = charts.create_figure(1.2 + 0.25 * len(ads))
    axes, rows = figure.subplots(), np.arange(len(ads))
    axes.barh(rows - 0.2, ads["logged cost"].to_numpy(), 0.4, color=charts.GRAY, label="logged bids")
    axes.barh(rows + 0.2, ads["cost"].to_numpy(), 0.4, color=charts.BLUE, label="what-if")
    axes.set_yticks(rows, [name[:40] for name in ads["ad"].to_pylist()])
    axes.invert_yaxis()
    axes.set_xlabel("Expected cost")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return charts.render_picture(figure, "The ads whose cost changes most.")
