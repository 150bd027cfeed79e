"""The optional ways in which a synthetic market departs from a complete, calibrated and stationary log."""

from dataclasses import dataclass
from datetime import date

import numpy as np

from bidwright.analyses.kernels import Floats

FIRST_HOUR_SHARE = 0.5  # of lagged sales


@dataclass(frozen=True)
class MarketEffects:
    """The effects in a `Market`. By default there are none.

    Attributes:
        pcvr_bias: The factor by which every `pcvr` exceeds the true rate.
        pcvr_ad_bias_sigma: The log standard deviation of a further such factor for each ad.
        pcvr_noise_sigma: The same for each row.
        mean_lag_days: If above 0, sales are in `conversions` instead of the log, with this mean lag.
        budget_share: If set, every fourth campaign has this share of its usual spend as its daily budget. It
            leaves the auctions and the log once its expected spend reaches that.
        pcvr_shift: A day, and a factor on `pcvr` from then on. True rates do not change.
        promotion: A day, and a factor on its predicted and true conversion rates.
        trend: A day, and the daily growth of both rates from then on.
        logged_candidate_count: If set, only this many of each auction's top candidates are logged.
    """

    pcvr_bias: float = 1.0
    pcvr_ad_bias_sigma: float = 0.0
    pcvr_noise_sigma: float = 0.0
    mean_lag_days: float = 0.0
    budget_share: float | None = None
    pcvr_shift: tuple[date, float] | None = None
    promotion: tuple[date, float] | None = None
    trend: tuple[date, float] | None = None
    logged_candidate_count: int | None = None

    def get_true_level(self, day: date) -> float:
        """Return the factor on the true and predicted conversion rates of `day`."""
        level = self.promotion[1] if self.promotion and self.promotion[0] == day else 1.0
        return level * (1 + self.trend[1]) ** max((day - self.trend[0]).days, 0) if self.trend else level

    def get_pcvr_bias(self, day: date) -> float:
        """Return the factor on the predicted conversion rates of `day` alone."""
        return self.pcvr_bias * (self.pcvr_shift[1] if self.pcvr_shift and day >= self.pcvr_shift[0] else 1.0)

    def draw_lag_days(self, rng: np.random.Generator, sale_count: int) -> Floats:
        """Draw lags that are within the hour, or else from a Weibull distribution with a long tail."""
        mean_of_weibull = 1.2658  # gamma(1 + 1 / 0.7)
        tail = rng.weibull(0.7, sale_count) * self.mean_lag_days / (1 - FIRST_HOUR_SHARE) / mean_of_weibull
        return np.where(rng.random(sale_count) < FIRST_HOUR_SHARE, rng.random(sale_count) / 24, tail)


NO_EFFECTS = MarketEffects()
