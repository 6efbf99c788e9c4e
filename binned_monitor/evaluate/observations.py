"""Turns a job's series into the Observations that the series model reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.config.job_config import SeriesSpec
from binned_monitor.core.arrays import Array, divide, fill_non_finite
from binned_monitor.core.calendar import YEAR
from binned_monitor.evaluate.binned import BinnedData
from binned_monitor.evaluate.bins import Bins
from binned_monitor.evaluate.entities import estimate_design_effect
from binned_monitor.metrics.classification import Composite
from binned_monitor.metrics.formula import Formula, Signal
from binned_monitor.metrics.losses import MeanLoss
from binned_monitor.stats.episodes import RECENT_PERIOD_COUNT
from binned_monitor.stats.observations import (
    LogScale,
    Observations,
    Periods,
    ProportionScale,
    Scale,
    invert_observed,
    observe,
)
from binned_monitor.stats.residuals import compute_median

# A group with fewer reference rows in a series' denominator is not evaluated against its own reference.
MIN_REFERENCE_ROWS = 10
# A few wild rows can dominate the reference's moments. These two bounds keep them from setting the scale of a loss.
MAX_RELATIVE_VARIANCE = 10.0
MAX_MEAN_OVER_MEDIAN = 2.0
# A proportion is given at least the variance of so many events a period, or one event would pass for a change.
MIN_EVENT_COUNT = 0.3
# A period that lacks a predicted class, where so many such predictions were expected, counts as the worst value.
MIN_EXPECTED_PREDICTIONS = 15
# The first bins are test rows while together they have fewer rows than this, and than this proportion of a median bin.
TEST_ROW_COUNT, TEST_ROW_PROPORTION = 30, 0.05


class Timeline(NamedTuple):
    """The periods that the model reads: the bins of a separate reference, if there is one, then the monitoring bins."""

    sources: list[Bins]
    periods: Periods
    offset: int  # the number of periods before the first monitoring bin
    is_included: Array  # False for outlier timestamps, test rows, and rows before REFERENCE_START
    is_reference: Array
    is_excluded: Array  # the outlying periods that were removed from the reference

    def concatenate(self, compute: Callable[[Bins], Array]) -> Array:
        """Return compute(bins) for all sources, joined along the last axis."""
        return np.concatenate([compute(bins) for bins in self.sources], axis=-1)


def find_first_bin(bins: Bins, reference_start: int | None) -> int:
    """Return the index of the first of bins that is evaluated: after any test rows, and not before reference_start."""
    row_counts = np.where(bins.is_outlier, 0, bins.row_counts[0])
    if reference_start is not None:
        # The bin in which the reference starts would mix accepted rows with earlier ones.
        row_counts[bins.calendar.edges[:-1] < reference_start] = 0
    median = compute_median(np.where(row_counts > 0, row_counts, np.nan))
    return int(np.argmax(np.append(row_counts.cumsum() >= min(TEST_ROW_COUNT, TEST_ROW_PROPORTION * median), True)))


def build_timeline(binned: BinnedData) -> Timeline:
    """Return the Timeline of binned, which must have a reference and at least one monitoring bin."""
    reference, reference_bins, bins = binned.reference, binned.reference_bins, binned.monitoring
    assert reference is not None and reference_bins is not None
    edges, index = bins.calendar.edges, np.arange(bins.calendar.size)
    period_length = bins.get_mean_length()
    starts, ends = edges[:-1], edges[1:]
    is_included = (index >= find_first_bin(bins, binned.config.reference_start)) & ~bins.is_outlier
    if reference.end is not None:
        sources, offset, reference_count = [bins], 0, binned.first_monitored_bin
        is_excluded = np.isin(index, bins.calendar.find_bins(np.array(reference.excluded_bin_starts, np.int64)))
        is_reference = (index < reference_count) & (ends > (reference.aggregate.first or 0)) & ~is_excluded
    else:
        # A reference without timestamps is taken to cover the preceding year, so that it has no season.
        first = starts[bins.start]
        past = np.array([first - YEAR, first]) if reference.aggregate.first is None else reference_bins.calendar.edges
        sources, offset, reference_count = [reference_bins, bins], len(past) - 1, len(past) - 1
        starts, ends = np.append(past[:-1], starts), np.append(past[1:], ends)
        is_included, is_reference = np.append(np.ones(offset, bool), is_included), np.arange(len(starts)) < offset
        is_excluded = np.zeros(len(starts), bool)
    periods = Periods(starts / period_length, (ends - starts) / period_length, reference_count, YEAR / period_length)
    return Timeline(sources, periods, offset, is_included, is_reference & is_included, is_excluded)


class ObservedSeries(NamedTuple):
    """One series in every group. origin and unit are columns that lead back to the units of the series."""

    observations: Observations
    scale: Scale
    origin: Array
    unit: Array
    power: float = 1.0

    def restore_units(self, values: Array) -> Array:
        """Return values of the model's scale, for all rows, in the units of the series."""
        variance = self.observations.variance[0]
        inverse = invert_observed(
            values, float(compute_median(variance[~np.isnan(variance)][-RECENT_PERIOD_COUNT:])), self.scale
        )
        return self.origin[0] + (self.unit[0, 0] or np.nan) * inverse**self.power


def find_new_segments(binned: BinnedData) -> Array:
    """Return a mask of the groups that the reference of binned lacks."""
    assert binned.pooled_reference is not None
    row_counts = binned.pooled_reference.rows
    return (row_counts < MIN_REFERENCE_ROWS) & (np.arange(len(row_counts)) > 0)


def is_performance(series: SeriesSpec) -> bool:
    """Return whether series can get worse, because it has a good direction or a target."""
    return bool(series.direction) or (series.metric is not None and series.metric.target is not None)


def observe_series(series: SeriesSpec, binned: BinnedData, timeline: Timeline) -> ObservedSeries:
    """Return series in every group of binned and every period of timeline.

    The performance of a segment that the reference lacks continues the reference periods of all rows.
    """
    pooled = binned.get_pooled_reference(series)
    assert pooled is not None
    return pooled.memoize((ObservedSeries, series.name), lambda: _observe_series(series, binned, timeline, pooled))


def _observe_series(series: SeriesSpec, binned: BinnedData, timeline: Timeline, pooled: Rollup) -> ObservedSeries:
    formula = series.formula
    groups = np.arange(pooled.size)
    baseline_group = np.where(find_new_segments(binned) & is_performance(series), 0, groups)
    rollups = [bins.rollup for bins in timeline.sources]
    if (baseline_group != groups).any():
        rollups = [Rollup(rollup.aggregate, rollup.regrouping, baseline_group[rollup.group]) for rollup in rollups]
    signal = compute_signal(formula, rollups, pooled, baseline_group)
    level = formula.compute_values(pooled)[baseline_group, None]

    is_observed = timeline.concatenate(lambda bins: bins.get_evaluable_mask(series)) & timeline.is_included
    is_observed &= (signal.reference_size >= MIN_REFERENCE_ROWS) & ~(timeline.is_excluded & is_performance(series))
    row_counts = timeline.concatenate(lambda bins: formula.count_rows(bins.rollup).reshape(len(groups), -1))
    if formula.requires_similar_sizes:
        # An extreme grows with the number of rows, so only periods of a similar size are comparable.
        sizes = np.where(timeline.is_reference & (row_counts > 0), row_counts, np.nan)
        is_observed &= row_counts >= np.fmin.reduce(sizes, axis=1, keepdims=True) / 2
        is_observed &= row_counts <= np.fmax.reduce(sizes, axis=1, keepdims=True) * 1.5
    elif binned.entities and not formula.is_total:
        signal = signal._replace(size=signal.size / estimate_design_effect(formula, binned.entities, timeline.sources))
    if series.metric and series.metric.needs_both_predictions and series.direction:
        expected_size = signal.reference_size * divide(row_counts, pooled.used[baseline_group, None])
        is_absent = (signal.size == 0) & (expected_size >= MIN_EXPECTED_PREDICTIONS)
        worst = formula.bounds[:: series.direction][0]
        signal = signal._replace(
            deviation=np.where(is_absent, worst - level, signal.deviation),
            size=np.where(is_absent, expected_size, signal.size),
        )

    deviation = np.where(is_observed, signal.deviation, np.nan)
    is_borrowed = (baseline_group != groups)[:, None] & (
        np.arange(deviation.shape[1]) < timeline.periods.reference_count
    )
    signal = signal._replace(
        deviation=np.where(is_borrowed, deviation[0], deviation),
        size=np.where(is_borrowed, signal.size[0], signal.size),
    )
    length = timeline.periods.length
    if formula.is_total:
        return _observe_total(signal, length, timeline.is_reference, series, binned.config.min_change)
    reference_length = np.where(timeline.is_reference, length, np.nan)
    return observe_signal(signal, level, reference_length, series, binned.config.min_change)


def compute_signal(formula: Formula, rollups: Sequence[Rollup], reference: Rollup, groups: Array) -> Signal:
    """Return the signal of formula in consecutive rollups against reference, with a line for each of groups."""
    signals = [formula.compute_signal(rollup, reference) for rollup in rollups]
    first = signals[0]

    def select_groups(values: Array | float) -> Array:
        return (values + np.zeros(reference.size))[groups, None]

    return Signal(
        deviation=np.hstack([signal.deviation.reshape(len(groups), -1) for signal in signals]),
        size=np.hstack([signal.size.reshape(len(groups), -1) for signal in signals]),
        row_variance=select_groups(first.row_variance),
        reference_size=select_groups(first.reference_size),
        slope=select_groups(first.slope),
        scale=select_groups(first.scale),
    )


def _observe_total(
    signal: Signal, length: Array, is_reference: Array, series: SeriesSpec, min_change: float
) -> ObservedSeries:
    """Observe a count or a sum as a rate for each period, with the variance of a Poisson count."""
    rate = signal.deviation / length
    is_counted = is_reference & np.isfinite(rate)
    level = divide(np.where(is_counted, rate, 0).sum(axis=1, keepdims=True), is_counted.sum(axis=1, keepdims=True))
    variance = signal.row_variance * np.maximum(np.abs(level), 1)
    scale = Scale(level, np.maximum(np.abs(level), np.sqrt(variance)), divide(1, np.maximum(level, 1)))
    observations = observe(rate, variance / signal.size / length, scale, min_change * np.abs(level), -series.direction)
    return ObservedSeries(observations, scale, np.zeros_like(level), np.asarray(signal.scale))


def observe_signal(
    signal: Signal, level: Array, reference_length: Array, series: SeriesSpec, min_change: float
) -> ObservedSeries:
    """Choose the scale that suits the range of series, and put signal on it.

    Args:
        signal: as compute_signal returns it.
        level: a column of each group's value in the reference.
        reference_length: the length of each reference period, and NaN for the others.
        series: the series that gave signal.
        min_change: the job's MIN_CHANGE.
    """
    formula, worse = series.formula, -series.direction
    lower, upper = formula.bounds
    if np.isfinite(lower) and np.isfinite(upper):
        period_size = compute_median(np.where(signal.size > 0, signal.size, np.nan) / reference_length)[:, None]
        observed = _observe_bounded(signal, level, period_size, formula, min_change, worse)
    elif (np.isfinite(lower) or np.isfinite(upper)) and not isinstance(formula, Composite):
        # A ratio of confusion counts is left out: its signal is linearised, and can be near 0 or below it.
        observed = _observe_positive(signal, level, np.isfinite(reference_length), formula, min_change, worse)
    else:
        row_deviation = np.sqrt(signal.row_variance)
        room = row_deviation if formula.is_location else fill_non_finite(np.abs(level / signal.scale), 0)
        scale = Scale(np.zeros_like(level), np.maximum(room, row_deviation / MAX_RELATIVE_VARIANCE), signal.slope)
        observations = observe(
            signal.deviation, divide(signal.row_variance, signal.size), scale, min_change * room, worse
        )
        observed = ObservedSeries(observations, scale, level, np.asarray(signal.scale))
    if series.metric is None or series.metric.target is None:
        return observed
    position = divide(series.metric.target - observed.origin, observed.unit)
    # The model takes the scale as symmetric about the target, so a signed series has it halfway to its mirror image.
    target = observed.scale.transform(2 * position) / 2 if formula.is_location else observed.scale.transform(position)
    return observed._replace(observations=observed.observations._replace(target=target[:, 0]))


def _observe_bounded(
    signal: Signal, level: Array, period_size: Array, formula: Formula, min_change: float, worse: int
) -> ObservedSeries:
    """Observe a series between two bounds as a proportion. period_size is the size of a typical period."""
    lower, upper = formula.bounds
    position, smoothing = (level - lower) / (upper - lower), 0.5 / (signal.reference_size + 1)
    margin = np.clip(MIN_EVENT_COUNT / period_size, smoothing, 0.25)
    smoothed, position = np.clip(position, smoothing, 1 - smoothing), np.clip(position, margin, 1 - margin)
    inflation = position * (1 - position) / (smoothed * (1 - smoothed))
    scale = ProportionScale(lower + (upper - lower) * position, lower, upper)
    values, variances = (
        level + signal.scale * signal.deviation,
        inflation * signal.scale**2 * divide(signal.row_variance, signal.size),
    )
    observations = observe(values, variances, scale, min_change * np.minimum(level - lower, upper - level), worse)
    return ObservedSeries(observations, scale, np.zeros_like(level), np.ones_like(level))


def _observe_positive(
    signal: Signal, level: Array, is_reference: Array, formula: Formula, min_change: float, worse: int
) -> ObservedSeries:
    """Observe the logarithm of a series' distance from its one bound, which is a power of the signal's mean."""
    lower, upper = formula.bounds
    bound, sign = (lower, 1) if np.isfinite(lower) else (upper, -1)
    mean = divide(formula.power * np.abs(level - bound), signal.scale)
    mean = np.where(mean > 0, mean, np.sqrt(signal.row_variance))
    relative, relative_variance = 1 + sign * signal.deviation / mean, signal.row_variance / mean**2
    anchor = np.ones_like(level)
    if isinstance(formula, MeanLoss):
        median = compute_median(np.where(is_reference, relative, np.nan))[:, None]
        anchor = np.where((median > 0) & (median * MAX_MEAN_OVER_MEDIAN < 1), median, 1)
        relative_variance = np.minimum(relative_variance, MAX_RELATIVE_VARIANCE)
    scale = LogScale(anchor, sign * 2 * formula.power)
    variances = divide(relative_variance * anchor**2, signal.size)
    observations = observe(relative, variances, scale, min_change * anchor / formula.power, worse)
    return ObservedSeries(observations, scale, np.full_like(level, bound), level - bound, formula.power)
