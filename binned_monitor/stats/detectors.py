"""The classic control charts on the standardised residuals after the reference, and a CUSUM for use by hand."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from binned_monitor.core.arrays import Array, divide, fill_non_finite
from binned_monitor.core.errors import MonitorError
from binned_monitor.stats.episodes import Episode
from binned_monitor.stats.observations import Observations, Periods
from binned_monitor.stats.residuals import (
    Residuals,
    get_scan_limit,
    get_single_test_limit,
    get_window_lengths,
    locate_step,
    standardize_residuals,
)

EWMA_WEIGHT = 0.2
WINDOW_BIN_COUNT = 4
# The proportions of a forecast error that go to the level and to the season.
LEVEL_GAIN, SEASON_GAIN = 0.1, 0.1
# The forecast learns nothing from an error of so many standard deviations, or it would follow a collapse.
MAX_LEARNED_Z = 2.5
# A trend in the reference is extrapolated from so many standard errors.
TREND_Z = 3.0
MIN_VARIANCE_FACTOR = 1e-3
MIN_SHRINKAGE = 0.25
MAX_OUTLIER_RATE = 0.1
# An episode closes at this log-likelihood ratio of the reference's level to the episode's.
RECOVERY_EVIDENCE = 4.0


def pool_windows(terms: Array, lengths: Array) -> Array:
    """Return the sums of terms, along its last axis, over the windows of each of lengths that end at each period."""
    sums = np.concatenate([np.zeros((*terms.shape[:-1], 1)), np.cumsum(terms, axis=-1)], axis=-1)
    ends = np.arange(1, terms.shape[-1] + 1)
    return sums[..., None, 1:] - sums[..., np.maximum(ends - lengths[:, None], 0)]


def pool_cusum(terms: Array) -> Array:
    """Pool windows of every length: the CUSUM for a shift of unknown size (Siegmund and Venkatraman, 1995)."""
    return pool_windows(terms, get_window_lengths(terms.shape[-1]))


def pool_ewma(terms: Array) -> Array:
    """Pool with exponentially fading weights (Roberts, 1959), scaled so that the weight is again a precision."""

    def fade(values: Array, retention: float) -> Array:
        means = pd.Series(np.append(0, values)).ewm(alpha=1 - retention, adjust=False).mean()
        return means.to_numpy()[1:] / (1 - retention)

    total, weight = (fade(values, 1 - EWMA_WEIGHT) for values in terms)
    return np.array([total, weight])[:, None] * weight / fade(terms[1], (1 - EWMA_WEIGHT) ** 2)


# From the weighted deviations and the weights of one line to their pools, with the shape (2, pool, period).
POOLS: dict[str, Callable[[Array], Array]] = {
    "cusum": pool_cusum,
    "ewma": pool_ewma,
    "window": lambda terms: pool_windows(terms, np.array([WINDOW_BIN_COUNT])),
    "zscore": lambda terms: terms[:, None],
    "holt_winters": lambda terms: terms[:, None],
    "mahalanobis": lambda terms: terms[:, None],
}


@np.errstate(all="ignore")
def run_detector(
    method: str,
    observations: Observations,
    periods: Periods,
    is_reference: Array,
    false_alert_rates: Array,
    groups: Array,
    season_length: int | None,
) -> list[list[Episode]]:
    """Return the episodes of each line of observations.

    Args:
        method: a key of POOLS.
        observations, periods: the series and their time axis.
        is_reference: a mask of the periods that set the level and the variance.
        false_alert_rates: for each line, the expected number of false episodes a year.
        groups: for each line, a number that is equal among the lines that mahalanobis tests together.
        season_length: the periods in one season, for holt_winters.
    """
    if method == "holt_winters":
        observations = subtract_forecast(observations, periods, is_reference, season_length or 1)
    residuals, first = standardize_residuals(observations, is_reference, MAX_OUTLIER_RATE), periods.reference_count
    alphas = false_alert_rates / np.where(observations.worse == 0, 2, 1) / max(periods.per_year, 1)
    limits = [(get_scan_limit if method == "cusum" else get_single_test_limit)(alpha) for alpha in alphas.tolist()]
    is_joint_alarm = np.zeros(observations.value.shape, bool)
    for group in np.unique(groups) if method == "mahalanobis" else ():
        lines = groups == group
        is_joint_alarm[lines] = find_joint_alarms(residuals.z_score[lines], is_reference, alphas[lines].sum())

    episodes = []
    for line, limit in enumerate(limits):
        line_residuals = Residuals(*(field[line] for field in residuals))
        chart = ControlChart(observations.select([line]), line_residuals, is_reference)
        forced = is_joint_alarm[line] if method == "mahalanobis" else None
        episodes.append(list(chart.find_episodes(POOLS[method], limit, first, forced)))
    return episodes


class ControlChart:
    """The control chart of one series."""

    def __init__(self, line: Observations, residuals: Residuals, is_reference: Array) -> None:
        self.line, self.residuals = line, residuals
        # Autocorrelation in the reference widens the variance of a pool, as it does for a first-order process.
        z_score = residuals.z_score[is_reference & (residuals.weight > 0)].clip(-3, 3)
        correlation = divide(z_score[1:] @ z_score[:-1], z_score @ z_score) - divide(1, math.sqrt(len(z_score)))
        self.correlation = float(np.clip(np.nan_to_num(correlation), 0, 0.8))

    def find_episodes(
        self, pool: Callable[[Array], Array], limit: float, start: int, alarms: Array | None
    ) -> Iterator[Episode]:
        """Yield the episodes from the period start in which pool passes limit, or which are marked in alarms."""
        deviation, weight, level_variance = self.residuals
        while start < len(weight) and weight[start:].any():
            total, precision = pool(np.array([deviation * weight, weight])[:, start:])
            mean, period_count = total / precision, precision / weight[weight > 0].mean()
            inflation = 1 + 2 * self.correlation / (1 - self.correlation) * (1 - 1 / np.maximum(period_count, 1))
            variance = (inflation / precision + level_variance) * np.maximum(1 + self.line.skew * mean / 3, 1)
            is_material = (self.line.compute_harm(mean) > self.line.min_effect) & (weight[start:] > 0)
            z_score = np.where(is_material, np.abs(mean) / np.sqrt(variance), 0)
            is_alarm = z_score.max(axis=0) > limit if alarms is None else alarms[start:] & is_material[0]
            if not is_alarm.any():
                return
            offset = int(is_alarm.argmax())
            best = z_score[:, offset].argmax()
            episode = self._delimit(start, start + offset, mean[best, offset], round(period_count[best, offset]))
            yield episode
            start = len(weight) if episode.until is None else episode.until + 1

    def _delimit(self, start: int, detected: int, level: float, period_count: int) -> Episode:
        """Return the episode of an alarm at detected, raised by about period_count periods at level since start."""
        deviation, weight, _ = self.residuals
        since = max(detected + 1 - max(period_count, 1), start)
        if since < detected:
            since = min(locate_step(deviation, weight, since, start - 1, detected), detected)
        # The level at detection is biased outwards, so recovery is measured against the episode's running mean.
        inside = weight * (np.arange(len(weight)) >= since)
        running = fill_non_finite(divide(np.cumsum(deviation * inside), np.cumsum(inside)), 0)
        level_before = np.sign(level) * np.maximum(np.sign(level) * running[detected:-1], self.line.min_effect)
        terms = weight[detected + 1 :] * level_before * (level_before / 2 - deviation[detected + 1 :])
        evidence = np.append(0, np.cumsum(terms))
        recovered = np.flatnonzero(evidence - np.minimum.accumulate(evidence) > RECOVERY_EVIDENCE)
        if not len(recovered):
            return Episode(since, detected, int(np.flatnonzero(weight)[-1]), None, int(np.sign(level)))
        last = detected + int(evidence[: recovered[0]].argmin())
        return Episode(since, detected, last, detected + int(recovered[0]), int(np.sign(level)))


def subtract_forecast(
    observations: Observations, periods: Periods, is_reference: Array, season_length: int
) -> Observations:
    """Return observations less a forecast of level, trend and additive season (Winters, 1960).

    The forecast is fitted to the periods of is_reference. After them it adapts, except for a series that can get worse,
    or it would come to expect a degraded model.
    """
    position = np.round(periods.start - periods.start[periods.reference_count - 1]).astype(int)
    phase, errors = position % season_length, np.full(observations.value.shape, np.nan)
    variance = observations.variance.copy()
    adapts = (observations.worse == 0) & np.isnan(observations.target)
    for line, value in enumerate(observations.value):
        is_fitted = is_reference & np.isfinite(value)
        count = np.bincount(phase[is_fitted], minlength=season_length)
        if count.sum() < season_length + 2:
            errors[line] = value
            continue
        value_means, time_means = (
            fill_non_finite(divide(np.bincount(phase[is_fitted], terms[is_fitted], season_length), count), 0)
            for terms in (value, position)
        )
        centred_value, centred_time = (value - value_means[phase])[is_fitted], (position - time_means[phase])[is_fitted]
        trend = centred_value @ centred_time / (centred_time @ centred_time)
        deviation = np.sqrt(((centred_value - trend * centred_time) ** 2).sum() / (count.sum() - season_length - 1))
        trend *= adapts[line] and abs(trend) * np.sqrt(centred_time @ centred_time) > TREND_Z * deviation
        # The variance of a column's rows includes its season. Errors far below that variance show as much.
        variance[line] *= np.clip(2 * deviation**2 / variance[line, is_fitted].mean(), MIN_VARIANCE_FACTOR, 1)
        offsets = value_means - trend * time_means
        errors[line] = value - trend * position - offsets[phase]
        for period in range(periods.reference_count, len(value)) if adapts[line] else ():
            errors[line, period] = error = value[period] - trend * position[period] - offsets[phase[period]]
            if abs(error) < MAX_LEARNED_Z * deviation:
                offsets += LEVEL_GAIN * error
                offsets[phase[period]] += SEASON_GAIN * error
        # A forecast errs more in the periods that it has not seen.
        errors[line, periods.reference_count :] /= math.sqrt(1 + LEVEL_GAIN + 2 * (season_length + 1) / count.sum())
    return observations._replace(value=errors, variance=variance)


def find_joint_alarms(z_scores: Array, is_reference: Array, alpha: float) -> Array:
    """Return a mask of where the lines of z_scores together pass the limit for alpha, on the line that adds most.

    This is Hotelling's (1947) chart. The correlations in the periods of is_reference are shrunk towards 0, which keeps
    collinear series harmless. The limit is Wilson and Hilferty's (1931) quantile of chi-square.
    """
    reference, line_count = z_scores[:, is_reference], len(z_scores)
    norms = np.sqrt((reference**2).sum(axis=1))
    shrinkage = min(1.0, MIN_SHRINKAGE + line_count / max(reference.shape[1], 1))
    correlation = (1 - shrinkage) * fill_non_finite(divide(reference @ reference.T, np.outer(norms, norms)), 0)
    np.fill_diagonal(correlation, 1)
    contributions = z_scores * np.linalg.solve(correlation, z_scores)
    variance = 2 / (9 * line_count)
    limit = line_count * (1 - variance + get_single_test_limit(alpha) * math.sqrt(variance)) ** 3
    is_leading = np.arange(line_count)[:, None] == contributions.argmax(axis=0)
    # A line that passes the limit alone counts too, in case the leading one has improved.
    return (is_leading & (contributions.sum(axis=0) > limit)) | (z_scores**2 > limit)


class Cusum:
    """The running log-likelihood ratio of an alternate Gaussian to a baseline one, never below reset."""

    def __init__(self, baseline: tuple[float, float], alternate: tuple[float, float], reset: float = 0.0) -> None:
        """Each Gaussian is a mean and a standard deviation."""
        self.baseline, self.alternate, self.reset = baseline, alternate, float(reset)
        self.value = self.reset

    @classmethod
    def fit(cls, baseline_values: Iterable[float], alternate_values: Iterable[float], reset: float = 0.0) -> Cusum:
        """Return a Cusum between the Gaussians that fit baseline_values and alternate_values, never below reset."""
        return cls(
            _fit_gaussian(baseline_values, "baseline_values"),
            _fit_gaussian(alternate_values, "alternate_values"),
            reset,
        )

    def update(self, x: float | None) -> float:
        """Add the observation x and return the new sum (Page, 1954). A missing x changes nothing."""
        if x is not None and not pd.isna(x):
            if not math.isfinite(x):
                raise MonitorError(f"Cusum.update needs a finite number or a missing value, not {x}.")
            log_ratio = _compute_log_density(x, *self.alternate) - _compute_log_density(x, *self.baseline)
            self.value = max(self.reset, self.value + log_ratio)
        return self.value

    def to_pfa(self) -> dict[str, Any]:
        """Return a Portable Format for Analytics document, whose engine carries on from the present sum.

        It takes one number or null at a time, and answers as update does.
        """

        def build_log_density(mean: float, deviation: float) -> dict[str, Any]:
            return {"prob.dist.gaussianLL": ["x", float(mean), float(deviation)]}

        log_ratio = {"-": [build_log_density(*self.alternate), build_log_density(*self.baseline)]}
        updated = {"cell": "sum", "to": {"stat.change.updateCUSUM": [log_ratio, {"cell": "sum"}, self.reset]}}
        unless_nan = {"if": {"impute.isnan": ["x"]}, "then": {"cell": "sum"}, "else": updated}
        return {
            "name": "Cusum",
            "input": ["null", "double"],
            "output": "double",
            "cells": {"sum": {"type": "double", "init": self.value}},
            "action": [{"ifnotnull": {"x": "input"}, "then": unless_nan, "else": {"cell": "sum"}}],
        }


def _fit_gaussian(values: Iterable[float], name: str) -> tuple[float, float]:
    try:
        sample = np.array([value for value in values if not pd.isna(value)], np.float64)
    except (TypeError, ValueError) as error:
        raise MonitorError(f"Cusum.fit: {name} must be a sequence of numbers.") from error
    if len(np.unique(sample)) < 2 or not np.isfinite(sample).all():
        raise MonitorError(f"Cusum.fit: {name} needs at least two different values, all finite.")
    return float(sample.mean()), float(sample.std())


def _compute_log_density(x: float, mean: float, deviation: float) -> float:
    return -math.log(deviation) - ((float(x) - mean) / deviation) ** 2 / 2
