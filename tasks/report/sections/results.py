"""The report's section on cost per result."""

import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.stage import StageContext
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
from bidwright.tasks.results import TABLES, ResultsMetadata

MAX_UNITS, MAX_SEGMENTS, MAX_FACTORS, MAX_LEVELS = 3, 15, 6, 7
MIN_ACTIONABLE_RESULTS = 5

Row = dict[str, Any]


def build_results_section(context: StageContext, manifest: Manifest) -> Section:
    """Build charts and tables for the units (result type and currency) with the most spend."""
    metadata = ResultsMetadata.from_manifest(manifest)
    tables = [context.store.read_table(manifest, name) for name in TABLES]
    factors = tables[0].column_names[: tables[0].column_names.index("result_type")]
    groups = tables[0].group_by(["result_type", "currency"], use_threads=False)
    units = [unit for unit in groups.aggregate([("results", "sum")]).to_pylist() if unit["results_sum"]]
    blocks: list[Block] = [metadata.summary, *metadata.notes]
    if not units:
        blocks.append("There are no results yet, so no segment is known to be cheaper.")
    metrics = []
    for unit in units[:MAX_UNITS]:
        segments, levels, methods = (_filter_unit(table, unit) for table in tables)
        if not len(segments := segments.filter(pc.field("spend") > 0)):
            continue
        result_name = _format_result_type(unit["result_type"])
        currency = f" {unit['currency']}" if unit["currency"] else ""
        spend = pc.sum(segments["spend"]).as_py()
        if paid_count := pc.sum(pc.subtract(segments["results"], segments["results_without_spend"])).as_py():
            detail = f"{paid_count:,.10g} {result_name} for {format_amount(spend)}{currency}"
            cost = format_amount(spend / paid_count) + currency
            metrics.append(HeadlineMetric("Cost per result", cost, detail))
        blocks += _build_unit_blocks(segments, levels, methods, factors, result_name, currency)
    if len(units) > MAX_UNITS:
        blocks.append(f"{len(units) - MAX_UNITS} more result types are in the table cost_per_result.")
    return Section("Cost per result", blocks, metrics, metadata.fallback_warnings)


def _filter_unit(table: pa.Table, unit: Row) -> pa.Table:
    currency = pc.field("currency")
    is_same_currency = currency == unit["currency"] if unit["currency"] else currency.is_null()
    return table.filter(is_same_currency & (pc.field("result_type") == unit["result_type"]))


def _select_top_rows(table: pa.Table, row_count: int) -> list[Row]:
    """Return the row with the highest `p_best` and those with the most spend, in order of cost."""
    ranked = table.filter(pc.field("spend") > 0).sort_by([("p_best", "descending")])
    largest = ranked.slice(1).sort_by([("spend", "descending")]).slice(0, row_count - 1)
    return pa.concat_tables([ranked.slice(0, 1), largest]).sort_by("cost_per_result").to_pylist()


def _format_result_type(result_type: str) -> str:
    """Format Meta's `actions:offsite_conversion.fb_pixel_purchase` as `fb pixel purchase`."""
    match = re.fullmatch(r"actions:(?:\w+\.)?(\w+)", result_type)
    return match[1].replace("_", " ") if match else result_type


def _format_probability(value: float) -> str:
    return ">99%" if value > 0.99 else "<1%" if value < 0.01 else f"{value:.0%}"


def _truncate_label(text: str | None, width: int) -> str:
    """Truncate in the middle, since names in a series differ at the end."""
    text = " ".join((text or "(empty)").split())
    return text if len(text) <= width else f"{text[: width // 2]}…{text[-(width // 2 - 1) :]}"


def _build_unit_blocks(
    segments: pa.Table, levels: pa.Table, methods: pa.Table, factors: list[str], result_name: str, currency: str
) -> list[Block]:
    """`currency` has a leading space, or is empty if unknown."""
    factors = [factor for factor in factors if len(segments[factor].unique()) > 1] or factors

    def format_segment(row: Row, width: int = 70) -> str:
        labels = (_truncate_label(row[factor], max(12, width // len(factors))) for factor in factors)
        return " · ".join(labels) or "All spend"

    axis_label = f"Cost per result{currency and f' in{currency}'}: {_truncate_label(result_name, 50)}"
    blocks: list[Block] = []
    if len(segments) > 1:
        best = segments.sort_by([("p_best", "descending")]).slice(0, 1).to_pylist()[0]
        description = _describe_best_segment(best, len(segments), currency)
        blocks.append(f"For {result_name}, {format_segment(best, 160)} {description}")
    for slope in methods["slope"].drop_null().to_pylist():
        if abs(slope - 1) > 0.15:
            blocks.append(
                f"Rows with twice the spend have {2**slope:.2f} times the results (slope {slope:.2f}). Each cost "
                "holds at the spend that the segment had, and may not hold at another."
            )
    if len(factors) > 1:
        groups = []
        level_factors = [name for name in levels["factor"].unique().to_pylist() if name in factors]
        for factor in level_factors[:MAX_FACTORS]:
            rows = _select_top_rows(levels.filter(pc.field("factor") == factor), MAX_LEVELS)
            groups.append([(f"{factor}: {_truncate_label(row['level'], 44)}", row) for row in rows])
        caption = f"Cost per result of each factor's leader and largest levels: {result_name}"
        blocks.append(_plot_intervals(groups, axis_label, caption))
    rows = _select_top_rows(segments, MAX_SEGMENTS)
    caption = f"Cost per result of the leader and the largest segments: {result_name}"
    blocks.append(_plot_intervals([[(format_segment(row), row) for row in rows]], axis_label, caption))
    blocks.append(_build_segments_table(rows, [format_segment(row, 120) for row in rows], result_name))
    if methods["deviance"].null_count < len(methods):
        blocks.append(_build_methods_table(methods, result_name))
    return blocks


def _describe_best_segment(best: Row, segment_count: int, currency: str) -> str:
    verdict = "is probably the cheapest" if best["p_best"] > 0.5 else "leads, but not clearly"
    if best["results"] < MIN_ACTIONABLE_RESULTS:
        verdict = "leads, but on too few results to act on"
    cost, low, high, spend = (format_amount(best[key]) for key in ("cost_per_result", "low", "high", "spend"))
    return (
        f"{verdict}: {cost}{currency} a result (80% interval {low} to {high}) on a spend of {spend}, "
        f"with {_format_probability(best['p_best'])} chance of being the cheapest of {segment_count:,}."
    )


def _build_segments_table(rows: list[Row], labels: list[str], result_name: str) -> Table:
    headings = {"spend": "Spend", "results": "Results", "raw_cost_per_result": "Raw cost"}
    headings |= {"cost_per_result": "Cost", "low": "Low", "high": "High"}
    columns = {"Segment": labels} | {heading: [row[key] for row in rows] for key, heading in headings.items()}
    columns["Chance cheapest"] = [_format_probability(row["p_best"]) for row in rows]
    cost_format = get_amount_format(rows[0]["cost_per_result"])
    formats = dict.fromkeys(("Raw cost", "Cost", "Low", "High"), cost_format)
    formats |= {"Spend": get_amount_format(max(row["spend"] for row in rows)), "Results": ",.10g"}
    return Table(f"The leader and the largest segments: {result_name}", pa.table(columns), formats)


def _build_methods_table(methods: pa.Table, result_name: str) -> Table:
    notes = pc.if_else(methods["chosen"], "used", methods["note"])
    table = pa.table({"Method": methods["method"], "Deviance": methods["deviance"], "Note": notes})
    return Table(f"Methods on held-out rows, lower is better: {result_name}", table, {"Deviance": ".3f"})


def _plot_intervals(groups: Sequence[Sequence[tuple[str, Row]]], axis_label: str, caption: str) -> Picture:
    """Draw a forest plot with one line for each (label, row), and a gap between `groups`."""
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

    lines = [(group_index * 0.7, *line) for group_index, group in enumerate(groups) for line in group]
    y_values = [-(index + offset) for index, (offset, _, _) in enumerate(lines)]
    low, cost, high, raw_cost, p_best = (
        [row[name] for _, _, row in lines]
        for name in ("low", "cost_per_result", "high", "raw_cost_per_result", "p_best")
    )
    figure = create_figure(1.4 - 0.24 * y_values[-1])
    axes = figure.subplots()
    axes.hlines(y_values, low, high, color=BLUE, linewidth=2, label="80% interval")
    axes.plot(cost, y_values, "o", color=BLUE, markersize=5, label="Estimate")
    axes.plot([value or float("nan") for value in raw_cost], y_values, "x", color=ORANGE, label="Raw ratio")
    range_ratio = max(high) / min(low)
    axes.set_xscale("log" if range_ratio > 6 else "linear")
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if range_ratio < 500 else (1,)) if range_ratio > 6 else MaxNLocator(6)
    )
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.set_yticks(y_values, [label for _, label, _ in lines], fontsize=8)
    axes.set(xlabel=axis_label, ylim=(y_values[-1] - 0.8, 0.8))
    axes.grid(axis="x", color=GRAY, alpha=0.2)
    right_axes = axes.twinx()
    right_axes.set_yticks(y_values, [*map(_format_probability, p_best)], fontsize=8, color=GRAY)
    right_axes.set_ylim(axes.get_ylim())
    right_axes.set_ylabel("Chance cheapest", color=GRAY, fontsize=8)
    right_axes.tick_params(length=0)
    figure.legend(loc="outside upper right", ncols=3, frameon=False, fontsize=8)
    return render_picture(figure, caption)
