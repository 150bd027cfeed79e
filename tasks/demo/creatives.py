"""Synthetic ads for the demo. Each design has one of four patterns, which determines its conversion rate."""

import csv
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

PATTERN_EFFECTS = {"bubbles": 1.5, "stripes": 1.1, "tiles": 0.8, "rays": 0.5}  # multipliers of the rate
CATEGORY_RATES = {"cosmetics": 0.04, "supplements": 0.025}
SLOGANS = {"en": "Shop now", "de": "Jetzt kaufen", "fr": "Achetez vite"}
CAMPAIGN_COUNT, DESIGNS_PER_CAMPAIGN, LAUNCH_INTERVAL_DAYS, CAMPAIGN_DAYS = 20, 6, 3, 5
CSV_HEADER = "day,creative_id,image,campaign_id,category,clicks,conversions,cost,revenue"


def draw_ad(pattern: str, seed: int, slogan: str = "Shop now", size: tuple[int, int] = (480, 252)) -> "Image":
    """Return a banner with random shapes in `pattern`, a key of PATTERN_EFFECTS, above `slogan`."""
    from PIL import Image, ImageDraw, ImageFont

    rng, (width, height) = np.random.default_rng(seed), size

    def sample_color(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.integers(low, high, 3).tolist())

    canvas = ImageDraw.Draw(image := Image.new("RGB", size, sample_color(170, 256)))
    ray_origin = tuple(rng.uniform(0.2, 0.8, 2) * size)
    for _ in range(22):
        (x, y), radius, color = rng.random(2) * size, rng.uniform(0.05, 0.16) * height, sample_color(20, 220)
        if pattern == "bubbles":
            canvas.circle((x, y), radius, color)
        elif pattern == "stripes":
            canvas.line([x, 0, x, height], color, int(radius / 2))
        elif pattern == "tiles":
            canvas.rectangle([x - radius, y - radius, x + radius, y + radius], color, "white", 2)
        else:
            canvas.line([ray_origin, (4 * x - 1.5 * width, 4 * y - 1.5 * height)], color, int(radius / 4))
    canvas.rectangle([0, 0.8 * height, width, height], sample_color(0, 90))
    canvas.text((width / 2, 0.9 * height), slogan, "white", ImageFont.load_default(height / 8), "mm")
    return image


def write_creatives(input_directory: Path, last_day: date) -> dict[str, str]:
    """Write the demo's creatives. Returns the `[sources]` patterns by kind, relative to `input_directory`."""
    directory, rng = input_directory / "creatives", np.random.default_rng(6)
    (directory / "images").mkdir(parents=True, exist_ok=True)
    rows: list[tuple[object, ...]] = []
    for design_index in range(CAMPAIGN_COUNT * DESIGNS_PER_CAMPAIGN):
        campaign_index, pattern = design_index // DESIGNS_PER_CAMPAIGN, str(rng.choice(list(PATTERN_EFFECTS)))
        category = list(CATEGORY_RATES)[campaign_index % len(CATEGORY_RATES)]
        rate = CATEGORY_RATES[category] * PATTERN_EFFECTS[pattern] * rng.lognormal(0, 0.12)
        age_days = (CAMPAIGN_COUNT - 1 - campaign_index) * LAUNCH_INTERVAL_DAYS
        for language in list(SLOGANS)[: len(SLOGANS) if design_index % 5 == 0 else 1]:
            creative_id = f"{pattern}-{design_index:03d}-{language}"
            if not (path := directory / "images" / f"{creative_id}.jpg").exists():
                temp_path = path.with_suffix(".partial")
                draw_ad(pattern, design_index, SLOGANS[language]).save(temp_path, "JPEG")
                temp_path.rename(path)
            ad = (creative_id, f"images/{path.name}", f"launch-{campaign_index:02d}", category)
            for days_ago in range(age_days, max(age_days - CAMPAIGN_DAYS, -1), -1):
                day, clicks = last_day - timedelta(days_ago), int(rng.integers(60, 240))
                conversions = int(rng.binomial(clicks, rate))
                rows.append((day, *ad, clicks, conversions, clicks / 2, conversions * 30))
    with (directory / "figures.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([CSV_HEADER.split(","), *rows])
    return {"creatives": "creatives/figures.csv"}
