"""The `curves` stage: each ad's daily totals at every take rate, averaged over the window."""

from collections.abc import Iterator
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.bidding.problem import divide_or_default
from bidwright.analyses.kernels import Floats
from bidwright.analyses.replay import grid
from bidwright.analyses.replay.auction import MEASURES
from bidwright.analyses.replay.curves import Curves
from bidwright.analyses.replay.increments import compute_cumulative_totals
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.storage.store.manifests import Manifest, ObjectRef, Store, encode_uncompressed_parquet
from bidwright.tasks.core.stage import Stage, StageContext, StageOutput
from bidwright.tasks.curves import CurvesMetadata
from bidwright.tasks.curves.anchor import compute_anchored_baseline
from bidwright.tasks.curves.daily import AD_COLUMNS, DAY_CURVES_STAGE
from bidwright.tasks.curves.increments import Shard, read_aggregates, split_into_shards
from bidwright.tasks.replay.window import Window

# An ad whose own take rate varies more than this between days has a wrong price or bid on one of them.
MAX_DAILY_TK_RATIO, MIN_ROWS_FOR_DAILY_TK = 20, 10
VALUE_SUFFIXES = ("value", "pcvr", "conversions", "gmv")  # of the AD_COLUMNS that are proportional to pcvr


def write_curves(
    day: date, value_scales: list[float], shard: Shard, ad_ids: pa.Array, ad_day_counts: Floats
) -> ObjectRef:
    """Write the shard's rows of the `curves` table. `ad_ids` and `ad_day_counts` cover only the shard's ads."""
    increments = shard.sum_aggregates(value_scales)
    points, totals = compute_cumulative_totals(increments, ad_day_counts)
    ad_indices = np.repeat(np.arange(len(ad_ids), dtype=np.int32), increments.cell_counts)
    columns = {
        "ad_id": pa.DictionaryArray.from_arrays(ad_indices, ad_ids, safe=False),
        "take_rate": grid.to_take_rates(points),
        **dict(zip(MEASURES, totals, strict=True)),
    }
    data = encode_uncompressed_parquet(pa.table(columns), ["ad_id"], dictionary_pagesize_limit=1 << 30)
    ad_range = shard.first_ad, shard.end_ad - 1
    return shard.store.put_object("curves", day, data, len(points), ad_range=ad_range)


def count_cells(manifest: Manifest) -> int:
    """Return the number of rows in the `curves` table."""
    return sum(object_ref.row_count for object_ref in manifest.tables["curves"])


def iter_curves(store: Store, objects: list[ObjectRef], ad_ids: pa.Array) -> Iterator[tuple[slice, Curves]]:
    """Yield the curves in each of `objects`, with the slice of the window's `ad_ids` that they belong to."""
    for object_ref in objects:
        assert object_ref.ad_range
        ad_slice = slice(object_ref.ad_range[0], object_ref.ad_range[1] + 1)
        columns = ["ad_id", "take_rate", "cost", "gmv", "impressions"]
        table = store.open_parquet(object_ref).read(columns, use_threads=False)
        id_column = table["ad_id"].combine_chunks()
        ad_indices = pc.index_in(id_column.dictionary, ad_ids[ad_slice]).take(id_column.indices).to_numpy()
        take_rates, *measures = (table[name].to_numpy() for name in table.column_names[1:])
        ad_count = ad_slice.stop - ad_slice.start
        yield ad_slice, Curves.from_cells(ad_count, ad_indices, grid.to_grid_points(take_rates), *measures)


def get_curves_inputs(context: StageContext) -> object:
    """Return the fingerprint inputs: the window's days, and the fingerprint of each day's replay."""
    window = Window.from_context(context)
    anchor = window.anchor
    return [
        window.missing_days,
        window.excluded_days,
        window.anomalies,
        window.value_scales,
        anchor and [anchor.value_scales, [log.fingerprint for log in anchor.logs]],
        [(log.day, DAY_CURVES_STAGE.compute_fingerprint(context.with_day(log.day))) for log in window.logs],
    ]


def compute_curves(context: StageContext) -> StageOutput:
    """Average the `day_curves` results of the window into the tables `curves` and `ads`, and join their `activity`."""
    window = Window.from_context(context)
    window.validate_columns()
    manifests = [DAY_CURVES_STAGE.load_manifest(context.with_day(log.day)) for log in window.logs]

    ad_count, aggregates, aggregate_scales = len(window.ad_ids), [], []
    sums = {name: np.zeros(ad_count) for name in AD_COLUMNS}
    daily_tk = np.full((len(manifests), ad_count), np.nan)
    for manifest, ad_indices, day_tk in zip(manifests, window.ad_indices, daily_tk, strict=True):
        day_sums = context.store.read_table(manifest, "ads")
        keyword_score, value, row_count = (day_sums[name].to_numpy() for name in ("keyword_score", "value", "auctions"))
        day_tk[ad_indices] = divide_or_default(keyword_score, value * (row_count >= MIN_ROWS_FOR_DAILY_TK))
        scale = window.value_scales.get(manifest.day, 1.0)
        for name, total in sums.items():
            total[ad_indices] += day_sums[name].to_numpy() * (scale if name.endswith(VALUE_SUFFIXES) else 1)
        for aggregate in read_aggregates(context.store, manifest):
            aggregates.append(aggregate.expand_ads(ad_indices, ad_count))
            aggregate_scales.append(scale)

    shards = split_into_shards(context.store, aggregates)
    # `take` copies the ids, whereas a pickled Arrow slice would send all of them to every task.
    shard_ad_indices = [np.arange(shard.first_ad, shard.end_ad) for shard in shards]
    curve_objects = context.map_items(
        f"Averaging the window to {context.day}",
        partial(write_curves, context.day, aggregate_scales),
        shards,
        [window.ad_ids.take(indices) for indices in shard_ad_indices],
        [window.ad_day_counts[indices] for indices in shard_ad_indices],
    )
    ads = {
        "ad_id": window.ad_ids,
        "campaign_id": window.campaign_ids,
        "days": window.ad_day_counts,
        "auctions": sums["auctions"],
        "running": np.isin(np.arange(ad_count), window.ad_indices[-1]),
        "inconsistent": np.fmax.reduce(daily_tk) > MAX_DAILY_TK_RATIO * np.fmin.reduce(daily_tk),
        "tk": divide_or_default(sums["keyword_score"], sums["value"]),
        **{name: sums[name] / window.ad_day_counts for name in sums if name.startswith(("logged_", "base_"))},
    }
    if window.anchor:
        names, keyword_bid = (
            [f"base_{name}" for name in MEASURES],
            divide_or_default(sums["keyword_score"], sums["pctr"]),
        )
        replayed = np.column_stack([ads[name] for name in names])
        baseline = compute_anchored_baseline(context, window, window.anchor, replayed, keyword_bid, ads["running"])
        ads |= dict(zip(names, baseline.T, strict=True))
    row_count = sum(AuctionsMetadata.from_manifest(log).row_count for log in window.logs)
    activity = pa.concat_tables(context.store.read_table(manifest, "activity") for manifest in manifests)
    return StageOutput(
        {"curves": list(curve_objects), "ads": pa.table(ads), "activity": activity},
        CurvesMetadata(
            summary=f"Curves for {ad_count:,} ads, from {row_count:,} rows on {len(window.logs)} day(s).",
            notes=[*window.build_notes(), *window.build_warnings()],
            days=[log.day for log in window.logs],
            missing_days=window.missing_days,
            gmv_unit=window.gmv_unit,
        ),
    )


CURVES = Stage("curves", 3, get_curves_inputs, compute_curves)
