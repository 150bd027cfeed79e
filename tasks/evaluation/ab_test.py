"""The table `ab_test`: the real outcomes of each bucket on the evaluated day."""

from functools import partial

import numpy as np
import pyarrow as pa

from bidwright.analyses.evaluation.buckets import (
    BUCKET_MEASURE_COUNT,
    build_ab_test_columns,
    project_final_sales,
    sum_logged_outcomes,
)
from bidwright.analyses.evaluation.comparison import BLOCKS_PER_DAY
from bidwright.analyses.kernels import Floats
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.tasks.core.stage import StageContext, to_table
from bidwright.tasks.replay.batches import ReplayBatch, list_batches
from bidwright.tasks.replay.conversions import match_conversions
from bidwright.tasks.replay.partitions import get_logged_column
from bidwright.tasks.replay.window import Window

MAX_BUCKETS = 100
MATURITY_COLUMNS = {"maturity": "estimate", "maturity_low": "low", "maturity_high": "high"}
OUTCOME_COLUMNS = ("auction_id", "bucket", "slot", "clicked", "paid", "sale")


def build_ab_test(context: StageContext, window: Window) -> tuple[dict[str, pa.Table], list[str]]:
    """Return the table `ab_test` by name, if the one-day `window` has an A/B test, and notes.

    Sales are the day's conversions, projected to their final value. Without those, they are the log's `sale`.
    """
    if not window.has_column("bucket"):
        return {}, []
    (log,) = window.logs
    names = context.store.read_table(log, "bucket")["bucket"].to_pylist()
    if not window.has_column("clicked"):
        return {}, ["The log has bucket but not clicked, so there is no A/B table."]
    if len(names) > MAX_BUCKETS:
        return {}, [f"The log has {len(names):,} buckets. Group them into at most {MAX_BUCKETS} for an A/B table."]
    sum_batch = partial(
        _sum_batch, day_row_count=AuctionsMetadata.from_manifest(log).row_count, bucket_count=len(names)
    )
    results = list(context.map_items(f"A/B test on {log.day}", sum_batch, list_batches(context, window)))
    totals = np.sum([batch_totals for batch_totals, _ in results], axis=0)
    clicks = pa.concat_tables(batch_clicks for _, batch_clicks in results)
    clicks = clicks.append_column("ad_id", context.store.read_table(log, "ad_id")["ad_id"].take(clicks["ad_index"]))
    matched = match_conversions(context, clicks.append_column("day", pa.repeat(log.day, len(clicks))))
    has_sale, maturity, maturity_columns = window.has_column("sale"), 1.0, {}
    if matched and matched.maturity.any():
        has_sale, maturity = True, float(matched.maturity[0])  # it is the same for all clicks of a day
        totals = project_final_sales(totals, clicks["group_index"].to_numpy(), matched.sale, maturity)
        same_day_share = {row["quantity"]: row for row in matched.lag_rows}["same_day_share"]
        maturity_columns = {name: [same_day_share[key]] * len(names) for name, key in MATURITY_COLUMNS.items()}
    columns = build_ab_test_columns(
        names, totals[:-BLOCKS_PER_DAY], has_paid=window.has_column("paid"), has_sale=has_sale, maturity=maturity
    )
    return {"ab_test": to_table(columns | maturity_columns)}, matched.notes if matched else []


def _sum_batch(batch: ReplayBatch, day_row_count: int, bucket_count: int) -> tuple[Floats, pa.Table]:
    """Return totals by bucket and block, and the clicks. Rows without a bucket are in an extra, last one."""
    group_count, first_row = (bucket_count + 1) * BLOCKS_PER_DAY, batch.first_row
    totals, clicks = np.zeros((group_count, BUCKET_MEASURE_COUNT)), []
    for auctions, table in batch.iter_auctions(OUTCOME_COLUMNS):
        auction_blocks = (first_row + auctions.starts[:-1]) * BLOCKS_PER_DAY // day_row_count
        bucket_index = table["bucket"].fill_null(bucket_count).to_numpy().astype(np.int64)
        group_index = bucket_index * BLOCKS_PER_DAY + np.repeat(auction_blocks, np.diff(auctions.starts))
        is_clicked, slot = table["clicked"].fill_null(False).to_numpy(), get_logged_column(table, "slot", 0)
        if slot is None:
            is_shown = is_clicked.copy()
            is_shown[batch.rank_candidates(auctions, auctions.bid).get_winners()[0]] = True
        else:
            is_shown = slot > 0
        paid, sale = get_logged_column(table, "paid", 0.0), get_logged_column(table, "sale", 0.0)
        totals += sum_logged_outcomes(auctions, group_index, group_count, is_shown, is_clicked, paid, sale)
        rows = np.flatnonzero(is_clicked & is_shown)
        auction_ids = table["auction_id"].take(rows).cast(pa.string())
        clicks.append(
            pa.table({"auction_id": auction_ids, "ad_index": auctions.ad_index[rows], "group_index": group_index[rows]})
        )
        first_row += len(table)
    return totals, pa.concat_tables(clicks)
