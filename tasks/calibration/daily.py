"""The `day_outcomes` stage: what calibration needs from one day's log. It does not depend on any fit.

Its tables are `features`, with an object of raw int8 rows for each partition of the log; `clicks`, with the
clicked rows; and `ads`, with each ad's category, and its clicks and expected clicks in the logged slots.
"""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.calibration.features import PARTS, compute_features, compute_log_ratios
from bidwright.analyses.kernels import Floats, Ints
from bidwright.storage.ingest.auctions.profile import load_levels
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.storage.store.manifests import Manifest, ObjectRef, Store, encode_parquet
from bidwright.tasks.core.stage import Stage, StageContext, StageMetadata, StageOutput
from bidwright.tasks.replay.batches import ReplayBatch, list_batches
from bidwright.tasks.replay.partitions import get_logged_column
from bidwright.tasks.replay.window import Window

DAY_OUTCOMES = "day_outcomes"
BATCH_ROWS = 4_000_000  # the parts of log pcvr are means within a batch, whose rows are all in memory
EXTRA_COLUMNS = ("auction_id", "keyword", "category", "slot", "clicked", "paid", "sale")


def get_pcvr_level(store: Store, log: Manifest) -> float:
    """Return the day's robust mean `pcvr`, or 1 if it has none."""
    return load_levels(store, log).get("pcvr") or 1.0


def extract_batch(batch: ReplayBatch, level: float) -> tuple[list[ObjectRef], list[ObjectRef], Floats, Ints]:
    """Write the features and the clicked rows of `batch`, whose day has the mean pcvr `level`.

    Returns:
        The objects of `features` and of `clicks`; each ad's clicks and expected clicks, shape (2, ad_count);
        and each ad's highest category index, or -1.
    """
    row_count = sum(partition.row_count for partition in batch.partitions)
    log_ratios, pair_keys = np.empty(row_count, np.float32), np.empty(row_count, np.int64)
    ad_index, auction_index = np.empty((2, row_count), np.int32)
    click_sums, category_index = np.zeros((2, batch.ad_count)), np.full(batch.ad_count, -1, np.int32)
    shares, click_tables, clicked_rows = np.array(batch.auction_settings.slots), [], []
    first_row = first_auction = 0
    for auctions, table in batch.iter_auctions(EXTRA_COLUMNS):
        rows, ads, row_counts = slice(first_row, first_row + len(table)), auctions.ad_index, np.diff(auctions.starts)
        keyword, is_clicked = get_logged_column(table, "keyword", -1), get_logged_column(table, "clicked", False)
        log_ratios[rows], ad_index[rows] = compute_log_ratios(auctions.pcvr, level), ads
        pair_keys[rows] = ads if keyword is None else keyword * np.int64(batch.ad_count) + ads
        auction_index[rows] = np.repeat(np.arange(len(row_counts), dtype=np.int32) + first_auction, row_counts)
        if (categories := get_logged_column(table, "category", -1)) is not None:
            np.maximum.at(category_index, ads, categories)
        if is_clicked is not None:
            clicks = np.flatnonzero(is_clicked)
            outcomes = table.select([name for name in ("auction_id", "paid", "sale") if name in table.column_names])
            outcomes = outcomes.take(clicks)
            for name in ("ad_index", "pcvr", "item_price"):
                outcomes = outcomes.append_column(name, pa.array(getattr(auctions, name)[clicks]))
            click_tables.append(outcomes)
            clicked_rows.append(clicks + first_row)
            # Replayed winners are no substitute for `slot`: they include campaigns with exhausted budgets.
            if (slot := get_logged_column(table, "slot", 0)) is not None:
                shown = np.flatnonzero((slot > 0) & (slot <= len(shares)))
                expected_clicks = auctions.pctr[shown] * shares[slot[shown].astype(int) - 1]
                click_sums += [
                    np.bincount(ads[shown], values, batch.ad_count) for values in (is_clicked[shown], expected_clicks)
                ]
        first_row, first_auction = rows.stop, first_auction + len(row_counts)

    pair_index = pc.dictionary_encode(pa.array(pair_keys)).indices.to_numpy()
    features = compute_features(log_ratios, ad_index, pair_index, auction_index)
    put_object = partial(batch.store.put_object, DAY_OUTCOMES, batch.day)
    boundaries = np.cumsum([partition.row_count for partition in batch.partitions])[:-1]
    feature_objects = [
        put_object(pa.py_buffer(part), len(part), suffix="i8") for part in np.split(features, boundaries)
    ]
    click_objects = []
    if click_tables:
        outcomes = pa.concat_tables(click_tables, promote_options="default")
        for name, values in zip(PARTS, features[np.concatenate(clicked_rows)].T, strict=True):
            outcomes = outcomes.append_column(name, pa.array(values))
        click_objects.append(put_object(encode_parquet(outcomes, use_dictionary=False), len(outcomes)))
    return feature_objects, click_objects, click_sums, category_index


def get_day_outcomes_inputs(context: StageContext) -> object:
    """Return the fingerprint inputs: the day's log, and the auction settings."""
    (log,) = Window.from_days(context.store, [context.day]).logs
    return [log.fingerprint, context.settings.get_auction_settings()]


def compute_day_outcomes(context: StageContext) -> StageOutput:
    """Scan the day's log, with one task for each batch."""
    store, window = context.store, Window.from_days(context.store, [context.day])
    (log,), batches = window.logs, list_batches(context, window, 1, BATCH_ROWS)
    ad_count = AuctionsMetadata.from_manifest(log).ad_count
    features: list[ObjectRef] = []
    clicks: list[ObjectRef] = []
    click_sums, category_index = np.zeros((2, ad_count)), np.full(ad_count, -1, np.int32)
    extract = partial(extract_batch, level=get_pcvr_level(store, log))
    for batch_features, batch_clicks, sums, indices in context.map_items(f"Reading {log.day}", extract, batches):
        features += batch_features
        clicks += batch_clicks
        click_sums += sums
        category_index = np.maximum(category_index, indices)
    categories = pa.nulls(ad_count, pa.string())
    if "category" in log.tables:
        categories = store.read_table(log, "category")["category"].take(
            pa.array(category_index, mask=category_index < 0)
        )
    ads = pa.table({"category": categories, "clicks": click_sums[0], "expected_clicks": click_sums[1]})
    metadata = StageMetadata(summary=f"Extracted {sum(item.row_count for item in clicks):,} clicks.")
    return StageOutput({"features": features, "clicks": clicks, "ads": ads}, metadata)


DAY_OUTCOMES_STAGE = Stage(DAY_OUTCOMES, 1, get_day_outcomes_inputs, compute_day_outcomes)
