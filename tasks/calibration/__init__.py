"""The `day_outcomes` stage, and the calibration that the `bids` stage fits on it and stores with its plan."""

from datetime import date

from pydantic import Field

from bidwright.storage.store.manifests import Metadata

REPORT_TABLE, AD_TABLE = "conversion_calibration", "ad_calibration"


class CalibrationMetadata(Metadata):
    """The market-wide parameters of a calibration. The defaults leave the predictions unchanged.

    Attributes:
        sale_count: The number of sales in the fit. With none, GMV is unverified.
        slopes, slope_covariance: For each part of log `pcvr`, its fitted slope less 1.
        level_slope: A day's sales per predicted sale are proportional to its mean `pcvr` over
            `reference_level`, to this power. It is -1 if that mean moves only through model releases.
        default_factors: The factors on `pctr`, `pcvr` and `item_price` of an ad that the plan does not have.
        curve_exponent: The mean of `slopes` within an ad, weighted by the parts' variances.
        gain_error: The calibration's standard error of the log of the plan's GMV over the baseline's.
        base_gmv_factors: The baseline's calibrated over its predicted GMV, on each day of the window.
    """

    sale_count: int = 0
    slopes: list[float] = [0.0] * 4
    slope_covariance: list[list[float]] = [[0.0] * 4] * 4
    level_slope: float = 0.0
    reference_level: float = 1.0
    default_factors: tuple[float, float, float] = (1.0, 1.0, 1.0)
    curve_exponent: float = 0.0
    gain_error: float = 0.0
    base_gmv_factors: dict[date, float] = Field(default_factory=dict)
