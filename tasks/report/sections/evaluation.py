"""The report's section on the evaluation: the previous plan out of sample, and any A/B test."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.evaluation.comparison import CONFIDENCE_LEVEL
from bidwright.analyses.evaluation.forecast import FORECAST_LEVEL
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.formatting import format_gmv_name
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.evaluation import EvaluationMetadata
from bidwright.tasks.report.blocks import (
    Block,
    HeadlineMetric,
    Picture,
    Section,
    Table,
    format_amount,
    get_amount_format,
)
from bidwright.tasks.report.charts import BLUE, GRAY, ORANGE, create_figure, render_picture

Row = dict[str, Any]

MAX_CHART_CAMPAIGNS = 40
MAX_LISTED_ERRORS = 5
MAX_LISTED_BUCKETS = 4
MIN_EXPECTED_SALES = 4  # with this Poisson mean, the probability of no sale is under 2%
MAX_SPEND_FORECAST_ERROR = 0.25  # relative; warn above it if most campaigns are also outside their interval
INTERVAL_LABEL = f"{CONFIDENCE_LEVEL:.0%} interval"


def build_evaluation_section(context: StageContext, manifest: Manifest) -> Section:
    """Return the section for an `evaluation` manifest, with a warning for each significant loss."""
    store, metadata = context.store, EvaluationMetadata.from_manifest(manifest)
    gmv_name, warnings = format_gmv_name(metadata.gmv_unit), list(metadata.notes)
    keyword, plan = store.read_table(manifest, "evaluation").to_pylist()
    metrics = [
        HeadlineMetric(
            f"{label} against keyword bids",
            _format_change(plan, metric),
            _format_interval(plan, metric, prefix=f"{INTERVAL_LABEL} "),
        )
        for label, metric in ((gmv_name, "gmv"), ("Spend", "cost"))
    ]
    rows = {"Keyword bids": keyword, "The plan": plan}
    blocks: list[Block] = [
        f"The plan made from the logs up to {metadata.plan_day} is replayed on the auctions of {context.day}, which "
        "it had not seen, within the daily budgets. These are predicted results, whether or not the plan was live.",
        _build_comparison_table("The plan against keyword bids", gmv_name, rows),
    ]
    if _is_significant_loss(plan):
        warnings.append(
            f"Replayed on {context.day}, the previous plan did worse than keyword bids: {gmv_name} "
            f"{_format_change(plan, 'gmv')} for spend {_format_change(plan, 'cost')}."
        )
    if (coverage := metadata.coverage["cost"]) is not None:
        outcomes = store.read_table(manifest, "forecast_outcomes")
        detail = f"of campaigns; about {FORECAST_LEVEL:.0%} over many days is right"
        metrics.append(HeadlineMetric("Spend inside its forecast range", f"{coverage:.0%}", detail))
        blocks.append(_draw_forecast_chart(outcomes, gmv_name))
        if len(outliers := outcomes.filter(pc.invert(outcomes["cost_inside"]))):
            blocks.append(_build_largest_errors_table(outliers))
        cost, expected_cost = (pc.sum(outcomes[column]).as_py() for column in ("cost", "cost_forecast"))
        if coverage < 0.5 and abs(cost - expected_cost) > MAX_SPEND_FORECAST_ERROR * expected_cost:
            warnings.append(
                f"Spend on {context.day} replays to {format_amount(cost)} against a forecast of "
                f"{format_amount(expected_cost)}. If the day was a one-off, add it to bids.exclude_days."
            )
    if "ab_test" in manifest.tables:
        control, *treatments = store.read_table(manifest, "ab_test").to_pylist()
        blocks.append(
            "The A/B test counts real clicks, payments and sales. Its changes are per auction, so buckets of "
            "different sizes compare fairly. A change whose interval spans zero may be chance."
        )
        if maturity := control.get("maturity"):
            blocks.append(
                f"About {maturity:.0%} of the day's sales have arrived ({control['maturity_low']:.0%} to "
                f"{control['maturity_high']:.0%}). GMV, ROI and CVR include those that are still to come."
            )
        for treatment in treatments[:MAX_LISTED_BUCKETS]:
            rows = {f"{row['bucket']} ({row['auctions']:,.0f} auctions)": row for row in (control, treatment)}
            title = f"A/B test: {treatment['bucket']} against {control['bucket']}"
            blocks.append(_build_comparison_table(title, "GMV", rows))
            if _is_significant_loss(treatment) or _is_missing_sales(treatment, control):
                warnings.append(f"In the A/B test, {treatment['bucket']} did worse than {control['bucket']}.")
    return Section("How the previous plan did", blocks, metrics, warnings)


def _is_significant_loss(row: Row) -> bool:
    """Both GMV and ROI must be significantly lower, since an intended cut in spend lowers GMV alone."""
    return all((row[f"{metric}_high"] or 0) < 0 for metric in ("gmv", "roi"))


def _is_missing_sales(treatment: Row, control: Row) -> bool:
    """A bucket without sales has no interval, so compare it with the sales that the control's rate predicts."""
    if treatment["conversions"] != 0:
        return False
    return bool(control["conversions"] * treatment["auctions"] > MIN_EXPECTED_SALES * control["auctions"])


def _format_change(row: Row, metric: str) -> str:
    return "n/a" if row[f"{metric}_change"] is None else f"{row[f'{metric}_change']:+.1%}"


def _format_interval(row: Row, metric: str, prefix: str = "") -> str:
    low, high = row[f"{metric}_low"], row[f"{metric}_high"]
    return "" if low is None else f"{prefix}{low:+.1%} to {high:+.1%}"


def _build_comparison_table(title: str, gmv_name: str, row_by_heading: dict[str, Row]) -> Table:
    """`row_by_heading` has the baseline's row and then the strategy's."""
    labels = {
        "gmv": gmv_name,
        "cost": "Spend",
        "roi": f"{gmv_name} for each unit spent (ROI)",
        "cvr": "Conversions a click (CVR)",
        "ppc": "Price of a click (PPC)",
    }
    _, strategy = row_by_heading.values()

    def format_value(metric: str, value: float | None) -> str:
        return "" if value is None else format_amount(value) if metric in ("gmv", "cost") else f"{value:#.4g}"

    rows = [
        {"Figure": label}
        | {heading: format_value(metric, row[metric]) for heading, row in row_by_heading.items()}
        | {"Change": _format_change(strategy, metric), INTERVAL_LABEL: _format_interval(strategy, metric)}
        for metric, label in labels.items()
    ]
    return Table(title, pa.Table.from_pylist(rows))


def _draw_forecast_chart(outcomes: pa.Table, gmv_name: str) -> Picture:
    rows = outcomes.take(np.argsort(-outcomes["cost_forecast"].to_numpy(), kind="stable")[:MAX_CHART_CAMPAIGNS])
    figure, rank = create_figure(3), np.arange(len(rows)) + 1
    for axes, metric, title in zip(figure.subplots(1, 2), ("cost", "gmv"), ("Spend", gmv_name), strict=True):
        outcome, low, high = (rows[metric + suffix].to_numpy() for suffix in ("", "_low", "_high"))
        is_inside = rows[f"{metric}_inside"].fill_null(True).to_numpy()
        axes.vlines(rank, low, high, color=GRAY, alpha=0.45, linewidth=5, label=f"{FORECAST_LEVEL:.0%} range")
        for mask, marker, color, side in ((is_inside, "o", BLUE, "inside"), (~is_inside, "D", ORANGE, "outside")):
            axes.plot(rank[mask], outcome[mask], marker, color=color, markersize=3.5, label=f"Outcome, {side}")
        axes.set_title(title, loc="left", fontsize=9)
        axes.set_xlabel("Campaigns, from the largest spend", fontsize=9)
        axes.set(xticks=[], ylim=(0, None))
        axes.tick_params(labelsize=8)
    figure.axes[0].legend(frameon=False, fontsize=9)
    caption = f"Forecast against outcome for the {len(rows)} largest of {len(outcomes):,} campaigns."
    return render_picture(figure, caption)


def _build_largest_errors_table(outliers: pa.Table) -> Table:
    error = np.abs(outliers["cost"].to_numpy() - outliers["cost_forecast"].to_numpy())
    amounts = {"cost_forecast": "Spend forecast", "cost_low": "From", "cost_high": "To", "cost": "Outcome"}
    headings = {"campaign_id": "Campaign", **amounts}
    rows = outliers.take(np.argsort(-error, kind="stable")[:MAX_LISTED_ERRORS]).select(list(headings))
    formats = dict.fromkeys(amounts.values(), get_amount_format(pc.max(rows["cost_high"]).as_py()))
    return Table("The largest misses", rows.rename_columns(headings), formats)
