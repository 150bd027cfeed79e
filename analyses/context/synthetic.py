"""Synthetic impressions with known click rates, for the demo, tests and benchmarks."""

from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa

from bidwright.analyses.kernels import Floats, Ints

LIFT_BY_SUBJECTS = {
    "running shoes, trail boots, rain jackets, yoga mats, hiking tents, road bikes": 0.6,
    "pasta recipes, sourdough bread, winter soups, fruit cakes, green salads, roast chicken": 0.0,
    "tax returns, pension funds, interest rates, bank loans, bond markets, home insurance": -0.7,
}
TITLE_TEMPLATES = ("A guide to {}", "10 tips on {}", "The latest on {}", "Your questions about {}")
TITLES = [
    (template.format(subject), lift)
    for subjects, lift in LIFT_BY_SUBJECTS.items()
    for subject in subjects.split(", ")
    for template in TITLE_TEMPLATES
]


@dataclass(frozen=True)
class ImpressionSimulator:
    """A generator of `impression_count` impressions per day, whose values follow Zipf's law.

    The click logit sums main effects, two pairwise interactions, a three-way rule, and daily and hourly drift.
    """

    impression_count: int = 6000
    site_count: int = 60
    ad_count: int = 30
    has_titles: bool = True
    seed: int = 0

    def generate_log(self, day: date) -> tuple[pa.Table, Floats]:
        """Return the day's impressions and their true click rates."""
        effect_rng = np.random.default_rng(self.seed)  # the same effects on every day
        rng = np.random.default_rng([self.seed, day.toordinal()])
        sizes = {
            "site_id": self.site_count,
            "app_id": self.site_count // 4,
            "ad_id": self.ad_count,
            "device_model": self.site_count // 2,
        }
        sizes |= {"region": 50, "position": 4, "connection": 3}
        codes = {name: self._draw_zipf(rng, size) for name, size in sizes.items()}
        for name, parent, size in (
            ("site_category", "site_id", 20),
            ("app_category", "app_id", 15),
            ("ad_category", "ad_id", 12),
            ("ad_size", "ad_id", 5),
            ("device_type", "device_model", 3),
        ):
            codes[name], sizes[name] = effect_rng.integers(size, size=sizes[parent])[codes[parent]], size
        scales = {"site_id": 0.4, "app_id": 0.25, "ad_id": 0.3, "device_model": 0.15, "region": 0.05}
        effects = (effect_rng.normal(0, scales.get(name, 0.15), sizes[name])[codes[name]] for name in codes)
        logits = sum(effects) - 3.2
        for pair in (("site_id", "ad_category"), ("ad_id", "device_type")):
            factors = [effect_rng.normal(0, 0.4, (sizes[name], 2))[codes[name]] for name in pair]
            logits += (factors[0] * factors[1]).sum(axis=1)
        logits += 0.5 * ((codes["position"] == 0) & (codes["ad_size"] < 2) & (codes["device_type"] > 0))
        phase = effect_rng.uniform(0, 2 * np.pi, self.ad_count)
        logits += 0.2 * np.sin(phase + day.toordinal() / 4)[codes["ad_id"]]
        seconds = np.sort(rng.integers(86_400, size=self.impression_count))
        logits += 0.2 * np.sin(seconds * (2 * np.pi / 86_400) + codes["site_category"] % 3)
        labels = {name: [f"{name.removesuffix('_id')}-{code}" for code in range(size)] for name, size in sizes.items()}
        if self.has_titles:
            codes["page_title"] = rng.integers(len(TITLES), size=self.impression_count)
            labels["page_title"] = [title for title, _ in TITLES]
            logits += np.array([lift for _, lift in TITLES])[codes["page_title"]]
        rates = 1 / (1 + np.exp(-logits))
        columns = {"timestamp": pa.array(np.datetime64(day, "s") + seconds, pa.timestamp("s", "UTC"))}
        columns |= {name: pa.DictionaryArray.from_arrays(codes[name].astype(np.int32), labels[name]) for name in codes}
        return pa.table(columns | {"clicked": rng.random(self.impression_count) < rates}), rates

    def _draw_zipf(self, rng: np.random.Generator, size: int) -> Ints:
        weights = 1 / np.arange(2, size + 2)
        return rng.choice(size, self.impression_count, p=weights / weights.sum())
