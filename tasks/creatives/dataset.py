"""Aggregation of the stored rows up to a day into ads, each with its totals, image, family and design."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.creatives.families import find_families, merge_declared_families
from bidwright.analyses.creatives.history import AdTotals, CreativeHistory, DailyCounts, Designs
from bidwright.analyses.creatives.images import EncodedImages
from bidwright.analyses.kernels import Floats, Ints, Mask
from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.creatives.prepare import build_row_keys, find_first_occurrences, list_input_manifests
from bidwright.storage.parallel import MAX_THREADS, map_in_threads
from bidwright.storage.store.content_store import ContentStore
from bidwright.tasks.core.stage import NoInputError, StageContext
from bidwright.tasks.creatives.embedding import embed_missing_images, read_embeddings

AD_KEY = ("creative_id", "campaign_id", "content")
STORED_AGGREGATIONS = {
    **dict.fromkeys((*AD_KEY, "image", "problem", "category", "family"), "last"),
    **dict.fromkeys(("clicks", "conversions", "cost", "revenue"), "sum"),
}
AGGREGATIONS = STORED_AGGREGATIONS | {"first_day": "min", "last_day": "max"}
BATCH_ROWS = 500_000


@dataclass(frozen=True)
class CreativeDataset:
    """The ads that have a usable image, and in `skipped` the creatives that do not.

    Attributes:
        ads: One row for each of `history.ads`, oldest first, with `family` filled in.
        is_current: Whether each ad shows its creative's latest image.
        category_names: The name of each category code.
        last_day: The ordinal of the latest day with a row.
    """

    ads: pa.Table
    is_current: Mask
    category_names: list[str | None]
    history: CreativeHistory
    skipped: pa.Table
    last_day: int


def load_dataset(context: StageContext, embedding_store: ContentStore) -> CreativeDataset:
    """Read the input up to the context's day, embed the new images, and group the ads into families."""
    ads, ad_by_row, rows = _read_ads(context)
    digests = pc.unique(ads["content"].drop_null())
    embed_missing_images(context, embedding_store, digests)
    embeddings = read_embeddings(embedding_store, digests) if len(digests) else None
    image_index = pc.index_in(ads["content"], digests)
    decode_problems = pa.array(embeddings.problems if embeddings else [], pa.string()).take(image_index)
    ads = _replace_column(ads, "problem", pc.if_else(image_index.is_null(), ads["problem"], decode_problems))

    is_current, is_usable = _has_latest_image(ads), ads["problem"].is_null().to_numpy()
    last_day = pc.max(ads["last_day"]).as_py()
    skipped = ads.filter(is_current & ~is_usable).select(["creative_id", "image", "problem"])
    skipped = skipped.take(np.unique(find_first_occurrences(skipped, "creative_id", "image")))
    skipped = skipped.sort_by("creative_id")
    if not embeddings or not (is_current & is_usable).any():
        row = skipped.slice(0, 1).to_pylist()[0]
        raise InvalidInputError(
            f"No creative has a usable image. For {row['creative_id']!r}, {row['image']} {row['problem']}. "
            "Image paths are relative to the input file's directory. Fix them, and ingest the file again."
        )
    ads, image_index = ads.filter(is_usable), image_index.filter(is_usable).to_numpy().astype(np.int64)
    if not pc.sum(ads["clicks"]).as_py():
        raise NoInputError(f"No creative with an image has had a click up to {context.day}.")

    declared_names = pc.unique(ads["family"].drop_null())
    declared_codes = pc.index_in(ads["family"], declared_names).fill_null(-1).to_numpy()
    family = merge_declared_families(find_families(embeddings)[image_index], declared_codes)
    generated_names = pa.array([f"design-{digest[:12]}" for digest in digests.to_pylist()])
    ads = _replace_column(ads, "family", pa.concat_arrays([declared_names, generated_names]).take(family))
    ad_by_row = np.where(is_usable, np.cumsum(is_usable, dtype=np.int32) - 1, -1)[ad_by_row]
    history = _build_history(ads, embeddings, image_index, family, rows, ad_by_row)
    category_names = pc.unique(ads["category"]).to_pylist()
    return CreativeDataset(ads, is_current[is_usable], category_names, history, skipped, last_day)


def to_codes(values: pa.Array | pa.ChunkedArray) -> Ints:
    """Return an integer code for each value, in order of first appearance. Null also gets a code."""
    return pc.index_in(values, pc.unique(values)).to_numpy().astype(np.int64)


def _has_latest_image(ads: pa.Table) -> Mask:
    creative, last_day = to_codes(ads["creative_id"]), ads["last_day"].to_numpy()
    last_day_by_creative = np.zeros(creative.max() + 1, last_day.dtype)
    np.maximum.at(last_day_by_creative, creative, last_day)
    version = find_first_occurrences(ads, "creative_id", "content")
    return np.isin(version, version[last_day == last_day_by_creative[creative]])


def _build_history(
    ads: pa.Table, images: EncodedImages, image_index: Ints, family: Ints, rows: pa.Table, ad_by_row: Ints
) -> CreativeHistory:
    """`image_index` and `family` have one entry per ad. Rows whose `ad_by_row` is -1 are excluded."""
    category, design = to_codes(ads["category"]), to_codes(build_row_keys(ads, "family", "category"))
    first_ad, is_included = np.unique(design, return_index=True)[1], ad_by_row >= 0
    # Ads with no campaign are compared within their category.
    campaign_ids = ads["campaign_id"]
    campaign = pc.if_else(campaign_ids.is_null(), category, to_codes(campaign_ids) + category.max() + 1)
    design_arrays = (array[first_ad] for array in (image_index, family, category))
    return CreativeHistory(
        Designs(images.features, images.descriptors, *design_arrays),
        AdTotals(
            design,
            to_codes(campaign),
            ads["first_day"].to_numpy(),
            ads["clicks"].to_numpy(),
            ads["conversions"].to_numpy(),
            _get_amounts(ads, "revenue", "conversions"),
            _get_amounts(ads, "cost", "clicks"),
        ),
        DailyCounts(
            rows["first_day"].to_numpy()[is_included],
            design.astype(np.int32)[ad_by_row[is_included]],
            *(rows[name].to_numpy()[is_included] for name in ("clicks", "conversions")),
        ),
    )


def _read_ads(context: StageContext) -> tuple[pa.Table, Ints, pa.Table]:
    """Return the ads, each row's ad index, and the rows' days and counts. Row strings do not stay in memory."""
    ads, ad_indices, counts = None, [], []
    for rows in _iter_batches(context):
        previous_ad_count = len(ads) if ads else 0
        ads, ad_index = _aggregate_ads(pa.concat_tables([ads, rows]) if ads else rows)
        ad_indices.append(ad_index[previous_ad_count:].astype(np.int32))
        counts.append(rows.select(["first_day", "clicks", "conversions"]))
    assert ads is not None
    # Rows ingested before their image existed take the digest of other rows with the same creative and path.
    with_image = ads.filter(ads["content"].is_valid())
    matches = pc.index_in(*(build_row_keys(table, "creative_id", "image") for table in (ads, with_image)))
    digests = pc.coalesce(ads["content"], with_image["content"].take(matches))
    ads, merged_index = _aggregate_ads(_replace_column(ads, "content", digests))
    return ads, merged_index[np.concatenate(ad_indices)], pa.concat_tables(counts)


def _iter_batches(context: StageContext) -> Iterator[pa.Table]:
    manifests, columns, buffer = list_input_manifests(context.store, context.day), [*STORED_AGGREGATIONS], []
    tables = map_in_threads(
        lambda manifest: context.store.read_table(manifest, "creatives", columns),
        manifests,
        thread_count=MAX_THREADS,  # each day is one small object, so the reads are bound by latency
    )
    for manifest, table in zip(manifests, tables, strict=True):
        day = pa.repeat(pa.scalar(manifest.day.toordinal(), pa.int32()), len(table))
        buffer.append(table.select(columns).append_column("first_day", day).append_column("last_day", day))
        if manifest is manifests[-1] or sum(map(len, buffer)) >= BATCH_ROWS:
            yield pa.concat_tables(buffer)
            buffer = []


def _aggregate_ads(rows: pa.Table) -> tuple[pa.Table, Ints]:
    """Return one row per AD_KEY, in order of first appearance, and the ad index of each of `rows`."""
    ad_index = to_codes(build_row_keys(rows, *AD_KEY))
    grouped = rows.append_column("ad", pa.array(ad_index)).group_by("ad", use_threads=False)
    ads = grouped.aggregate(list(AGGREGATIONS.items())).sort_by("ad")
    return pa.table({name: ads[f"{name}_{function}"] for name, function in AGGREGATIONS.items()}), ad_index


def _get_amounts(ads: pa.Table, amount_column: str, count_column: str) -> Floats:
    """Return `amount_column`, with null as 0 where `count_column` is 0, because exports leave those empty."""
    amounts = ads[amount_column].to_numpy()
    return np.where(np.isnan(amounts) & (ads[count_column].to_numpy() == 0), 0, amounts)


def _replace_column(table: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, values)
