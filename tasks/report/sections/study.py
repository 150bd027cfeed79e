"""The report's section on the study: the paper's comparisons of bidding strategies."""

from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.report import charts
from bidwright.tasks.report.blocks import HeadlineMetric, Picture, Section, Table
from bidwright.tasks.study import StudyMetadata
from bidwright.tasks.study.stage import format_change_with_margin, format_day_range

Row = dict[str, Any]

METRIC_LABELS = {"cost": "Cost", "gmv": "GMV", "roi": "ROI", "cvr": "CVR", "ppc": "Price a click"}
DEVIATION_LABELS = {"impression_deviation": "Deviation of impressions", "cost_deviation": "Deviation of cost"}
ADOPTION_SERIES = {
    "adopters_roi": ("ROI of adopters", charts.BLUE),
    "others_roi": ("ROI of the rest", charts.ORANGE),
    "revenue": ("Platform revenue", charts.GRAY),
}
STRATEGY_LEGEND = (
    "KB is the keyword bids. CIA-AD, CIA-CAMP1 and CIA-CAMP2 are the goals per_ad, gmv and style. CoKB spends "
    "the same budgets through a bid fitted to each keyword, and KB-CAMP through one bid for all of a "
    "campaign's ads."
)


def build_study_section(context: StageContext, manifest: Manifest) -> Section:
    """Return the section for a `study` manifest: tables of the comparisons, and the adoption chart."""
    metadata = StudyMetadata.from_manifest(manifest)
    rows = context.store.read_table(manifest, "study").to_pylist()
    comparisons = {
        name: {row["measure"]: row for row in group}
        for name, group in groupby(
            (row for row in rows if row["level"] != "platform"),
            lambda row: f"{row['strategy']} against {row['baseline']}",
        )
    }
    change_rows = [
        {"Comparison": name}
        | {title: format_change_with_margin(by_measure[measure]) for measure, title in METRIC_LABELS.items()}
        for name, by_measure in comparisons.items()
    ]
    deviation_rows = [
        {"Comparison": name, "Measure": title, "Baseline": row["baseline_value"], "CIA": row["value"]}
        | {"Change": format_change_with_margin(row)}
        for name, by_measure in comparisons.items()
        for measure, title in DEVIATION_LABELS.items()
        if (row := by_measure.get(measure))
    ]
    tables = {
        "Changes, with 95% intervals": change_rows,
        "Standard deviation over mean within campaigns": deviation_rows,
    }
    return Section(
        "The paper's comparisons",
        [
            f"Planned on {format_day_range(metadata.training_days)}, and replayed on "
            f"{format_day_range(metadata.test_days)}, which the plans did not see. {STRATEGY_LEGEND}",
            *metadata.notes,
            *(Table(title, pa.Table.from_pylist(body)) for title, body in tables.items() if body),
            _draw_adoption_chart([row for row in rows if row["level"] == "platform"]),
        ],
        [
            HeadlineMetric(f"GMV, {name}", *format_change_with_margin(by_measure["gmv"]).split(" ", 1))
            for name, by_measure in comparisons.items()
            if name.startswith(("CIA-AD", "CIA-CAMP1"))
        ],
    )


def _draw_adoption_chart(rows: list[Row]) -> Picture:
    from matplotlib.ticker import PercentFormatter

    figure = charts.create_figure(3.4)
    axes = figure.subplots()
    for measure, (label, color) in ADOPTION_SERIES.items():
        columns = ("adoption", "change", "low", "high")
        share, change, low, high = np.array(
            [[row[name] for row in rows if row["measure"] == measure] for name in columns], float
        )
        axes.plot(share, change, "o-", color=color, label=label, markersize=4)
        axes.fill_between(share, low, high, color=color, alpha=0.15, linewidth=0)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set(xlabel="Ads that adopt CIA", ylabel="Change against keyword bids")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return charts.render_picture(figure, "Platform revenue and ROI as more ads adopt CIA, with 95% intervals")
