"""The table `actuals`: what each campaign really spent and sold on a day, beside its plan's forecast."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.kernels import Floats
from bidwright.tasks.calibration.daily import DAY_OUTCOMES_STAGE
from bidwright.tasks.core.stage import StageContext, to_table
from bidwright.tasks.replay.conversions import match_conversions
from bidwright.tasks.replay.window import Window


def build_actuals(
    context: StageContext, window: Window, forecasts: pa.Table, ad_campaign_ids: pa.Array
) -> dict[str, pa.Table]:
    """Return the table `actuals` by name, if the log of the one-day `window` has clicks with prices or sales.

    Args:
        forecasts: The plan's `forecast` table. A campaign that is not in it is left out.
        ad_campaign_ids: The campaign of each ad of `window`.
    """
    if not window.has_column("clicked"):
        return {}
    clicks = context.store.read_table(DAY_OUTCOMES_STAGE.load_manifest(context), "clicks")
    campaign_ids, click_count = forecasts["campaign_id"].combine_chunks(), len(clicks)
    ad_campaigns = pc.index_in(ad_campaign_ids, campaign_ids).fill_null(len(campaign_ids)).to_numpy()
    campaign_index = ad_campaigns[clicks["ad_index"].to_numpy()]
    amounts = {name: clicks[name].fill_null(0).to_numpy() for name in ("paid", "sale") if name in clicks.column_names}
    keys = {
        "day": pa.repeat(context.day, click_count),
        "auction_id": clicks["auction_id"].cast(pa.string()),
        "ad_id": window.ad_ids.take(clicks["ad_index"]),
    }
    maturity = 1.0
    if click_count and (matched := match_conversions(context, pa.table(keys))) and matched.maturity.any():
        amounts["sale"], maturity = matched.sale, float(matched.maturity[0])  # the same for all clicks of a day
    if not amounts:
        return {}

    def sum_by_campaign(values: Floats) -> Floats:
        return np.bincount(campaign_index, values, len(campaign_ids) + 1)[:-1].astype(float)

    columns = {"campaign_id": campaign_ids}
    for name, source in (("cost", "paid"), ("gmv", "sale")):
        values, unknown = amounts.get(source), np.full(len(campaign_ids), np.nan)
        columns |= {
            f"{name}_forecast": forecasts[name],
            name: unknown if values is None else sum_by_campaign(values),
            # A sum of independent rare events has the sum of their squares as its variance.
            f"{name}_error": unknown if values is None else np.sqrt(sum_by_campaign(values**2)),
        }
    return {"actuals": to_table(columns | {"maturity": np.full(len(campaign_ids), maturity)})}
