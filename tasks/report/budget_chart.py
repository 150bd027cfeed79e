"""The chart that `bidwright curve --draw` saves."""

from pathlib import Path

import pyarrow as pa

from bidwright.tasks.core.formatting import format_gmv_label
from bidwright.tasks.report import charts


def draw_budget_curve(curve: pa.Table, campaign_id: str, path: Path) -> None:
    """Plot a table from `compute_budget_curve`, and save the figure to `path`."""
    schema_metadata = {key.decode(): value.decode() for key, value in curve.schema.metadata.items()}
    figure = charts.create_figure(3.8)
    figure.suptitle(f"Campaign {campaign_id}: daily results against budget, with competitors' bids fixed")
    amount_axes, roi_axes = figure.subplots(1, 2, sharex=True)
    for axes, column, label, color in (
        (amount_axes, "gmv", format_gmv_label(schema_metadata["gmv_unit"]), charts.BLUE),
        (amount_axes, "cost", "Cost", charts.GRAY),
        (roi_axes, "roi", "ROI", charts.BLUE),
        (roi_axes, "marginal_roi", "Marginal ROI", charts.GREEN),
    ):
        axes.plot(curve["budget"].to_numpy(), curve[column].to_numpy(), ".-", color=color, label=label)
    base_cost, base_gmv = float(schema_metadata["base_cost"]), float(schema_metadata["base_gmv"])
    amount_axes.plot(base_cost, base_gmv, "o", color=charts.ORANGE, label="Keyword bids")
    for axes in (amount_axes, roi_axes):
        axes.axvline(base_cost, color=charts.ORANGE, linewidth=0.6, linestyle=":")
        axes.set(xlabel="Daily budget", xlim=(0, None), ylim=(0, None))
        axes.legend(frameon=False)
    charts.save_figure(figure, path)
