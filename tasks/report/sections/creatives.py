"""The report's creatives section: ads to replace, a gallery of the clusters, the backtest and the accuracy."""

import io
from collections import Counter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, ImageDraw, ImageFont, ImageOps

from bidwright.analyses.creatives.images import decode_image
from bidwright.storage.ingest.creatives.images import locate_images
from bidwright.storage.store.manifests import Manifest, Store
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.creatives import CreativesMetadata
from bidwright.tasks.creatives.embedding import read_image
from bidwright.tasks.report.blocks import Block, HeadlineMetric, Picture, Section, Table
from bidwright.tasks.report.charts import BLUE, GRAY

MAX_ROWS, MAX_CATEGORIES, IMAGES_PER_CLUSTER = 25, 6, 6
LABEL_WIDTH, CELL_WIDTH, CELL_HEIGHT, GAP = 156, 118, 80, 6  # the gallery's layout, in pixels
METHOD_LABELS = {
    "neighbours": "Nearest neighbours",
    "kmeans": "K-Means",
    "category": "Category alone",
    "random": "Random blocking",
}


def build_creatives_section(context: StageContext, manifest: Manifest) -> Section:
    """Return the report section for the creatives stage's `manifest`."""
    store, metadata = context.store, CreativesMetadata.from_manifest(manifest)
    replacements, skipped, backtest, methods, clusters = (
        store.read_table(manifest, f"creative_{name}")
        for name in ("replacements", "skipped", "backtest", "methods", "clusters")
    )
    is_novel = store.read_table(manifest, "creative_scores", ["novel"])["novel"]
    creatives_detail = f"{metadata.family_count:,} families, {pc.sum(is_novel).as_py():,} novel"
    replacements_detail = "" if metadata.is_gain_proven else "no gain is proven"
    metrics = [
        HeadlineMetric("Creatives", f"{len(is_novel):,}", creatives_detail),
        HeadlineMetric("Ads to replace", f"{len(replacements):,}", replacements_detail),
    ]
    metrics += [
        HeadlineMetric("Backtest, conversions", f"{row['conversions_change']:+.1%}", _format_interval(row))
        for row in backtest.to_pylist()
        if row["strategy"] == metadata.method and metadata.is_gain_proven
    ]

    blocks: list[Block] = [metadata.summary, *metadata.notes]
    warnings = []
    if len(replacements):
        warnings.append(f"Ads that are likely to convert worse than their campaign's others: {len(replacements):,}.")
        blocks.append(_build_replacements_block(replacements))
    blocks += _build_gallery(store, clusters.to_pylist(), store.read_table(manifest, "designs"))
    if len(backtest):
        blocks.append(_build_backtest_block(backtest.to_pylist(), context.settings.creatives.replace_share))
    if len(methods):
        blocks.append(_build_methods_block(methods.to_pylist()))
    if len(skipped):
        warnings.append(f"Creatives with an image that cannot be used: {len(skipped):,}.")
        rows = skipped.slice(0, MAX_ROWS).rename_columns(["Creative", "Image", "The image"])
        blocks.append(Table(_format_title("Skipped", len(skipped), "creative_skipped"), rows))
    return Section("Creatives", blocks, metrics, warnings)


def _format_title(title: str, row_count: int, table_name: str) -> str:
    suffix = f": the first {MAX_ROWS} of {row_count:,} in {table_name}"
    return title + suffix if row_count > MAX_ROWS else title


def _format_interval(row: dict[str, Any], measure: str = "conversions") -> str:
    low, high = row[f"{measure}_low"], row[f"{measure}_high"]
    return "" if low is None else f"{low:+.1%} to {high:+.1%}"


def _build_replacements_block(replacements: pa.Table) -> Table:
    headings = {
        "creative_id": "Creative",
        "campaign_id": "Campaign",
        "clicks": "Clicks",
        "predicted_cr": "Predicted rate",
        "low": "Low",
        "high": "High",
        "rest_cr": "The rest's rate",
        "replace_with": "Best in campaign",
    }
    rows = replacements.slice(0, MAX_ROWS).select(list(headings)).rename_columns(list(headings.values()))
    formats = dict.fromkeys(("Predicted rate", "Low", "High", "The rest's rate"), ".2%") | {"Clicks": ",.0f"}
    return Table(_format_title("Ads to replace", len(replacements), "creative_replacements"), rows, formats)


def _build_backtest_block(rows: list[dict[str, Any]], share: float) -> Table:
    columns: dict[str, list[Any]] = {"Blocked by": [METHOD_LABELS[row["strategy"]] for row in rows]}
    for measure in ("conversions", "profit"):
        if rows[0][f"{measure}_change"] is not None:
            columns[measure.title()] = [row[f"{measure}_change"] for row in rows]
            columns[f"{measure.title()}, 99% interval"] = [_format_interval(row, measure) for row in rows]
    title = f"Backtest: blocking the worst {share:.0%} of each campaign, over {rows[0]['ads']:,} ads"
    return Table(title, pa.table(columns), {"Conversions": "+.1%", "Profit": "+.1%"})


def _build_methods_block(rows: list[dict[str, Any]]) -> Table:
    columns = {
        "Method": [METHOD_LABELS[row["method"]] + (" (used)" if row["chosen"] else "") for row in rows],
        "Rank correlation": [row["rank_correlation"] for row in rows],
        "Error, of the mean rate": [row["error"] for row in rows],
    }
    title = f"Accuracy on {rows[0]['designs']:,} designs that the model had not seen"
    return Table(title, pa.table(columns), {"Rank correlation": ".2f", "Error, of the mean rate": ".0%"})


def _build_gallery(store: Store, clusters: list[dict[str, Any]], designs: pa.Table) -> list[Block]:
    clicks_by_category = Counter[str | None]()
    for row in clusters:
        clicks_by_category[row["category"]] += row["clicks"]
    designs = designs.select(["cluster", "content", "clicks"]).sort_by([("clicks", "descending")])
    category_count = len(clicks_by_category)
    blocks: list[Block] = []
    for category, _ in clicks_by_category.most_common(MAX_CATEGORIES):
        name = category or ("All creatives" if category_count == 1 else "No category")
        jpeg = _render_grid(store, [row for row in clusters if row["category"] == category], designs)
        caption = f"{name}: each cluster's conversion rate, and its most clicked designs"
        blocks.append(Picture(caption, jpeg, "image/jpeg"))
    if category_count > MAX_CATEGORIES:
        blocks.append(f"These are the {MAX_CATEGORIES} most clicked of {category_count:,} categories.")
    return blocks


def _render_grid(store: Store, clusters: list[dict[str, Any]], designs: pa.Table) -> bytes:
    """Return a JPEG with one row per cluster: its statistics, then the images of its first `designs`."""
    column_width, row_height = CELL_WIDTH + GAP, CELL_HEIGHT + 2 * GAP
    size = (LABEL_WIDTH + IMAGES_PER_CLUSTER * column_width, len(clusters) * row_height)
    canvas = ImageDraw.Draw(grid := Image.new("RGB", size, "white"))
    large_font, small_font = ImageFont.load_default(22), ImageFont.load_default(13)
    digests_by_row = [
        designs.filter(pc.field("cluster") == row["cluster"])["content"][:IMAGES_PER_CLUSTER].to_pylist()
        for row in clusters
    ]
    digests = [digest for row in digests_by_row for digest in row]
    images = zip(digests, locate_images(store, pa.array(digests)), strict=True)
    for row_index, row in enumerate(clusters):
        top = row_index * row_height + GAP
        canvas.text((GAP, top), "no clicks" if row["cr"] is None else f"{row['cr']:.2%}", BLUE, large_font)
        label = f"cluster {row['cluster']}\ndesigns: {row['designs']:,}\nclicks: {row['clicks']:,.0f}"
        canvas.multiline_text((GAP, top + 29), label, "#444b57", small_font, spacing=3)
        for column_index in range(len(digests_by_row[row_index])):
            image = decode_image(read_image(store, *next(images)), CELL_WIDTH)
            scale = min((CELL_WIDTH - 2) / image.width, (CELL_HEIGHT - 2) / image.height)
            image = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
            image = ImageOps.expand(image, 1, GRAY)
            left = LABEL_WIDTH + column_index * column_width + (CELL_WIDTH - image.width) // 2
            grid.paste(image, (left, top + (CELL_HEIGHT - image.height) // 2))
    grid.save(buffer := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return buffer.getvalue()
