"""The report's first section: the day's real spend and sales against the plan that was made for it."""

import numpy as np
import pyarrow as pa

from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.formatting import format_change
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.evaluation import EvaluationMetadata
from bidwright.tasks.report.blocks import Block, HeadlineMetric, Section, Table, format_amount, get_amount_format

TOLERANCE, SIGNIFICANCE = 0.1, 2.5  # a warning needs a relative difference above this, plus this many standard errors
MAX_LISTED_CAMPAIGNS = 5


def build_actuals_section(context: StageContext, manifest: Manifest) -> Section:
    """Return the section for an `evaluation` manifest that has the table `actuals`."""
    table, metadata = context.store.read_table(manifest, "actuals"), EvaluationMetadata.from_manifest(manifest)
    columns = {name: table[name].to_numpy() for name in table.column_names}
    maturity, metrics, warnings = float(columns["maturity"][0]), [], []
    measures = [("cost", "spend", 1.0), *[("gmv", "sales", maturity)] * (metadata.gmv_unit == "money")]
    for name, label, share in measures:
        real, planned = columns[name].sum(), columns[f"{name}_forecast"].sum() * share
        if np.isnan(real):
            continue
        error, so_far = float(np.linalg.norm(columns[f"{name}_error"])), " so far" if share < 1 else ""
        comparison = f"{format_change(real, planned)} against the plan's {format_amount(planned)}{so_far}"
        metrics.append(HeadlineMetric(f"Real {label} on {context.day}", format_amount(real), comparison))
        # Few events understate their own error, so it is scaled to the planned amount if that is larger.
        margin = SIGNIFICANCE * error * np.sqrt(max(planned / real, 1) if real else 1)
        if abs(real - planned) > TOLERANCE * planned + margin:
            warnings.append(f"Real {label} came to {format_amount(real)}: {comparison}.")
    blocks: list[Block] = [
        f"This compares the log's clicks, prices and sales with the forecast of the plan from {metadata.plan_day}. "
        "A difference is expected if that plan was held, or if the ad server did not apply it."
    ]
    if maturity < 1:
        blocks.append(
            f"About {maturity:.0%} of the day's sales have had time to arrive, and the plan's are scaled to that."
        )
    differences = np.abs(columns["cost"] - columns["cost_forecast"])
    if not np.isnan(differences).any():
        rows = np.argsort(-differences, kind="stable")[:MAX_LISTED_CAMPAIGNS]
        spend = {"Planned spend": columns["cost_forecast"][rows], "Real spend": columns["cost"][rows]}
        formats = dict.fromkeys(spend, get_amount_format(float(np.median(spend["Planned spend"]))))
        campaigns = pa.table({"Campaign": table["campaign_id"].take(rows), **spend})
        blocks.append(Table("The largest differences in spend", campaigns, formats))
    return Section("What really happened", blocks, metrics, warnings, is_lead=True)
