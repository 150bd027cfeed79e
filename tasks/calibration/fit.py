"""The fit of a calibration to the clicks and sales of recent days."""

from dataclasses import dataclass, field
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.calibration.features import PARTS
from bidwright.analyses.calibration.regression import CountData, CountFit, fit_counts
from bidwright.analyses.calibration.screening import MAX_VALUE_RATIO, find_anomalous_counts, fit_order_values
from bidwright.analyses.kernels import Floats
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.calibration import CalibrationMetadata
from bidwright.tasks.calibration.history import DaySales, History, has_column
from bidwright.tasks.calibration.model import AD_COLUMN_DEFAULTS, FACTOR_COLUMNS, Calibration
from bidwright.tasks.calibration.table import build_count_rows, build_rows, build_slope_rows, concat_rows
from bidwright.tasks.core.formatting import format_names
from bidwright.tasks.core.stage import to_table

MAX_MARKET_RATIO = 4  # between observed and predicted counts, beyond which the logging is suspect
SLOPES = slice(1, 1 + len(PARTS))  # the coefficients are the intercept, PARTS, and the day's level


@dataclass
class CalibrationFit:
    """A calibration for the ads of a plan, or None if nothing can be corrected; its table; and warnings."""

    calibration: Calibration | None = None
    table: pa.Table | None = None
    notes: list[str] = field(default_factory=list)


def fit_calibration(history: History) -> CalibrationFit:
    """Correct `pctr` against the clicks of the plan's window, and GMV against the sales of the whole history."""
    fitter = _Fitter(history)
    logs = fitter.fit_clicks()
    if history.plan_window.gmv_unit != "expected clicks" and history.plan_window.has_column("pcvr"):
        fitter.fit_sales([log for log in logs if has_column(log, "pcvr")])
    if not fitter.rows:
        return CalibrationFit(notes=fitter.notes)
    plan_ads = pc.index_in(history.plan_window.ad_ids, history.window.ad_ids)
    ads = to_table({"ad_id": history.window.ad_ids} | fitter.columns).take(plan_ads)
    default_factors = tuple(fitter.default_factors.values())
    metadata = fitter.metadata.model_copy(update={"default_factors": default_factors})
    return CalibrationFit(Calibration(metadata, ads), concat_rows(fitter.rows), fitter.notes)


class _Fitter:
    """Collects the per-ad `columns`, the table's `rows` and the `notes` of the fits of clicks and of sales."""

    def __init__(self, history: History) -> None:
        self.history, self.ad_count, self.metadata = history, len(history.window.ad_ids), CalibrationMetadata()
        self.category_index = history.categories.indices.to_numpy()
        self.columns = {name: np.full(self.ad_count, value) for name, value in AD_COLUMN_DEFAULTS.items()}
        self.default_factors = dict.fromkeys(FACTOR_COLUMNS, 1.0)
        self.rows: list[pa.Table] = []
        self.notes: list[str] = []

    def fit_clicks(self) -> list[Manifest]:
        """Fit the factors on `pctr`, and return the logs whose clicks are not anomalous."""
        history, plan_days = self.history, {log.day for log in self.history.plan_window.logs}
        tables = (history.read_ads(log)[1] for log in history.click_logs)
        daily_totals = [[pc.sum(ads[name]).as_py() for name in ("clicks", "expected_clicks")] for ads in tables]
        is_anomalous = find_anomalous_counts(*np.array(daily_totals).T)
        self._note_anomalies("clicks", [log.day for log in history.click_logs], is_anomalous)
        logs = [log for log, is_dropped in zip(history.click_logs, is_anomalous, strict=True) if not is_dropped]
        clicks, expected = np.zeros((2, self.ad_count))
        for ad_indices, ads in (history.read_ads(log) for log in logs if log.day in plan_days):
            clicks[ad_indices] += ads["clicks"].to_numpy()
            expected[ad_indices] += ads["expected_clicks"].to_numpy()
        clicks *= expected > 0
        if not clicks.any():
            return logs
        if not 1 / MAX_MARKET_RATIO <= (ratio := clicks.sum() / expected.sum()) <= MAX_MARKET_RATIO:
            self.notes.append(f"Clicks are {ratio:.3g} times what pctr predicts, so pctr is not corrected by them.")
            return logs
        ones, all_ads = np.ones((self.ad_count, 1)), np.arange(self.ad_count)
        data = CountData(ones, expected, all_ads, clicks.sum(keepdims=True), clicks, self.category_index)
        self._record_factors("click", data, fit_counts(data))
        return logs

    def fit_sales(self, logs: list[Manifest]) -> None:
        """Fit the slopes, and the factors on `pcvr` and `item_price`, unless `logs` have no sales."""
        days = self._screen_sales([day for day in self.history.iter_sales(logs) if len(day.predicted)])
        self.notes += dict.fromkeys(note for matched in self.history.matches for note in matched.notes)
        if not (sale_count := sum(len(day.sale_ads) for day in days)):
            return
        is_sparse = 2 * sum(len(day.sale_ads) > 0 for day in days) < len(days)
        if is_sparse and sale_count * MAX_MARKET_RATIO < (expected_count := sum(day.predicted.sum() for day in days)):
            self.notes.append(
                f"Only {sale_count:,} of {expected_count:,.0f} predicted sales are logged, and none on most days, so "
                "pcvr is not corrected by them. Check the tracking of sales."
            )
            return
        level = np.exp(np.average(np.log([day.level for day in days]), weights=[day.predicted.sum() for day in days]))

        def build_design(features: Floats, day: DaySales) -> Floats:
            ones = np.ones(len(features))
            return np.column_stack([ones, features, ones * np.log(day.level / level)])

        data = CountData(
            np.concatenate([build_design(day.features, day) for day in days]),
            np.concatenate([day.predicted for day in days]),
            np.concatenate([day.ad_index for day in days]),
            np.sum([build_design(day.sale_features, day).sum(axis=0) for day in days], axis=0),
            np.bincount(np.concatenate([day.sale_ads for day in days]), minlength=self.ad_count).astype(float),
            self.category_index,
        )
        fit = fit_counts(data)
        lag_error = max((matched.maturity_log_error for matched in self.history.matches), default=0.0)
        self._record_factors("conversion", data, fit, lag_error)
        slopes, part_variances = fit.coefficients[SLOPES], data.features[:, SLOPES].var(axis=0)
        self.metadata = CalibrationMetadata(
            sale_count=sale_count,
            slopes=slopes.tolist(),
            slope_covariance=fit.covariance[SLOPES, SLOPES].tolist(),
            level_slope=fit.coefficients[-1],
            reference_level=level,
            curve_exponent=slopes[1:] @ part_variances[1:] / (part_variances[1:].sum() or 1.0),
        )
        self.rows.append(build_slope_rows(fit, (*PARTS, "day")))
        if self.history.matches:
            self.rows += [build_rows(scope="lag", **row) for row in self.history.matches[-1].lag_rows]
        if not 1 / MAX_MARKET_RATIO <= (ratio := fit.fitted.sum() / data.predicted.sum()) <= MAX_MARKET_RATIO:
            self.notes.append(f"Sales are {ratio:.3g} times what pcvr predicts. Check that all sales are logged, once.")
        if self.history.plan_window.gmv_unit == "money":
            self._fit_order_values(days)

    def _screen_sales(self, days: list[DaySales]) -> list[DaySales]:
        """A model release moves only the sales per predicted sale, and a promotion only those per click."""
        counts = np.array([len(day.sale_ads) for day in days], float)
        is_anomalous = find_anomalous_counts(counts, np.array([day.predicted.sum() for day in days]))
        is_anomalous &= find_anomalous_counts(counts, np.array([day.mature_click_count for day in days]))
        self._note_anomalies("sales", [day.day for day in days], is_anomalous)
        return [day for day, is_dropped in zip(days, is_anomalous, strict=True) if not is_dropped]

    def _fit_order_values(self, days: list[DaySales]) -> None:
        result = fit_order_values([day.value_ratios for day in days], [day.sale_ads for day in days], self.ad_count)
        if result:
            self.default_factors["value_factor"], self.columns["value_factor"] = result
            self.rows.append(build_rows(quantity="order_value", scope="market", estimate=result[0]))
        else:
            self.notes.append(
                f"On most days, sale differs from item_price by a factor of over {MAX_VALUE_RATIO}, so each sale "
                "counts at its item_price. Give both in the same unit."
            )

    def _record_factors(self, name: str, data: CountData, fit: CountFit, shared_error: float = 0.0) -> None:
        factors, market_variance = fit.factors, 1 / (data.counts.sum() + 1) + shared_error**2
        self.default_factors[f"{name}_factor"] = market_factor = float(np.exp(fit.coefficients[0]))
        self.columns[f"{name}_factor"] = market_factor * factors.category * factors.ad
        self.columns[f"{name}_variance"] = factors.ad_variance
        self.columns[f"{name}_shared_variance"] = factors.category_variance + market_variance
        ad_ids, categories = self.history.window.ad_ids, self.history.categories
        self.rows.append(build_count_rows(f"{name}s", data, fit, market_variance, ad_ids, categories))

    def _note_anomalies(self, noun: str, days: list[date], is_anomalous: np.ndarray) -> None:
        if is_anomalous.any():
            names = format_names([str(days[index]) for index in np.flatnonzero(is_anomalous)])
            self.notes.append(f"Calibration leaves out {names}: the rate of {noun} is far from that of the other days.")
