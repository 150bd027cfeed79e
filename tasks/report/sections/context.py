"""The report's section on the click model."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.context import ContextMetadata
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.report.blocks import Block, HeadlineMetric, Picture, Section, Table, format_cell
from bidwright.tasks.report.charts import BLUE, GRAY, ORANGE, create_figure, render_picture

Row = dict[str, Any]

MAX_DISPLAYED_PLACEMENTS = 8
MAX_NAME_LENGTH = 70


def build_context_section(context: StageContext, manifest: Manifest) -> Section:
    """Return the section with the model comparison, calibration, placements and one-class projection."""
    store, metadata = context.store, ContextMetadata.from_manifest(manifest)
    models = {row["model"]: row for row in store.read_table(manifest, "context_models").to_pylist()}
    chosen_name, chosen = metadata.chosen_model, models[metadata.chosen_model]
    blocks: list[Block] = [metadata.summary, *metadata.notes, _build_comparison_table(list(models.values()))]
    calibration = store.read_table(manifest, "context_calibration")
    if len(bins := calibration.filter(pc.equal(calibration["model"], chosen_name))) > 1:
        blocks.append(_plot_calibration(bins, chosen_name))
    blocks += _build_placement_tables(store.read_table(manifest, "context_placements"))
    if metadata.one_class_model and len(points := store.read_table(manifest, "context_projection")):
        blocks.append(_plot_one_class(points, models[metadata.one_class_model]))
    columns = store.read_table(manifest, "context_columns")
    if used_columns := columns.filter(columns["used"]).to_pylist():
        names = (row["column"] + f" ({row['type']})" * (row["type"] != "categorical") for row in used_columns)
        blocks.append(f"Context offered to the models: {', '.join(names).replace('@', '')}.")
    metrics = [HeadlineMetric("Click model", chosen_name, f"from {metadata.impression_count:,} impressions")]
    if chosen_name != "constant" and metadata.has_rates:
        metrics += [
            HeadlineMetric(label, format_cell(chosen[name], spec), _format_interval(chosen, name, spec))
            for label, name, spec in (("AUC", "auc", ".3f"), ("Log loss saved", "gain", ".1%"))
        ]
    warnings = [metadata.summary] if chosen_name == "constant" else []
    return Section("Contextual click model", blocks, metrics, warnings)


def _format_interval(row: Row, name: str, spec: str) -> str:
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    return "" if low == high else f"{low:z{spec}} to {high:z{spec}}"


def _build_comparison_table(models: list[Row]) -> Table:
    def format_metric(name: str, spec: str) -> list[str]:
        return [
            f"{format_cell(row[name], 'z' + spec)} ({_format_interval(row, name, spec)})".removesuffix(" ()")
            for row in models
        ]

    columns = {
        "Model": [row["model"] + " (chosen)" * row["chosen"] for row in models],
        "AUC": format_metric("auc", ".3f"),
        "Log loss": [format_cell(row["log_loss"], ".4f") for row in models],
        "Saved on the constant": format_metric("gain", ".1%"),
        "Clicks / predicted": format_metric("calibration", ".2f"),
        "Balanced accuracy": format_metric("balanced_accuracy", ".1%"),
    }
    if models[0]["log_loss"] is None:
        columns["Clicks accepted"] = [format_cell(row["click_recall"], ".1%") for row in models]
    nonempty_columns = {name: column for name, column in columns.items() if any(column)}
    return Table("Models on the test rows, with 95% intervals", pa.table(nonempty_columns))


def _plot_calibration(bins: pa.Table, model_name: str) -> Picture:
    from matplotlib.ticker import PercentFormatter

    predicted, observed, low, high = (
        bins[name].to_numpy() for name in ("predicted", "observed", "observed_low", "observed_high")
    )
    figure = create_figure(3.2)
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color=GRAY, linestyle="--", linewidth=1, label="Perfect calibration")
    margins = [observed - low, high - observed]
    axes.errorbar(predicted, observed, margins, fmt="o", color=BLUE, label=model_name)
    axes.set(xlabel="Predicted click rate", ylabel="Observed click rate", xlim=(0, None), ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, loc="upper left")
    return render_picture(figure, "Calibration on the test rows, by tenths of the traffic, with 95% intervals")


def _build_placement_tables(placements: pa.Table) -> list[Table]:
    row_count = min(MAX_DISPLAYED_PLACEMENTS, len(placements) // 2)
    extremes = {"Best": placements[:row_count], "Worst": placements[row_count:].sort_by("high")[:row_count]}
    return [
        Table(
            f"{label} placements: click rates over the window, shrunk toward the mean, with 95% intervals",
            pa.table(
                {
                    rows["column"][0].as_py(): pc.utf8_slice_codeunits(rows["placement"], 0, MAX_NAME_LENGTH),
                    "Impressions": rows["impressions"],
                    "Clicks": rows["clicks"],
                    "Click rate": rows["ctr"],
                    "Low": rows["low"],
                    "High": rows["high"],
                }
            ),
            {"Impressions": ",", "Clicks": ","} | dict.fromkeys(("Click rate", "Low", "High"), ".2%"),
        )
        for label, rows in extremes.items()
        if row_count
    ]


def _plot_one_class(points: pa.Table, model: Row) -> Picture:
    figure = create_figure(3.4)
    actual_axes, predicted_axes, confusion_axes = figure.subplots(1, 3, width_ratios=(3, 3, 2))
    order = np.random.default_rng(0).permutation(len(points))  # so that neither class covers the other
    x, y = points["x"].to_numpy()[order], points["y"].to_numpy()[order]
    for axes, column, title in (
        (actual_axes, "clicked", "What happened"),
        (predicted_axes, "predicted_click", "What it predicts"),
    ):
        colors = np.where(points[column].to_numpy()[order], ORANGE, BLUE)
        axes.scatter(x, y, s=7, c=colors, alpha=0.6, linewidths=0)
        axes.set(title=title, xlabel="Component 1", ylabel="Component 2", xticks=[], yticks=[])
    legend_handles = [actual_axes.scatter([], [], color=color) for color in (ORANGE, BLUE)]
    figure.legend(legend_handles, ["Click", "No click"], loc="outside lower left", ncols=2, frameon=False)
    positive_rates = np.array([model["click_recall"], model["false_alarms"]], float)
    shares = np.column_stack([positive_rates, 1 - positive_rates])
    confusion_axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(shares):
        color = "white" if share > 0.6 else "black"
        confusion_axes.text(column, row, format_cell(share, ".0%"), ha="center", va="center", color=color)
    confusion_axes.set_xticks([0, 1], ["Click", "No click"])
    confusion_axes.set_yticks([0, 1], ["Click", "No click"], rotation=90, va="center")
    confusion_axes.set(title="Confusion", xlabel="Predicted", ylabel="Happened")
    caption = f"{model['model']}, fitted on clicks alone: test rows on two principal axes, and its confusion matrix"
    return render_picture(figure, caption)
