"""Applies the model to one series: which periods it pools or leaves out, and what counts as harm."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from binned_monitor.core.arrays import Array
from binned_monitor.stats.model import (
    CHANGE_RATE,
    CHANGE_VARIANCE,
    CHANGED,
    CHANGED_AGAIN,
    History,
    Posterior,
    Series,
    compute_posterior,
)
from binned_monitor.stats.observations import Observations, Periods
from binned_monitor.stats.residuals import FIRST_CHECKPOINT, Screen

# The periods of the current window stand alone. Those of the year before are pooled in short blocks, and the rest in
# a few long ones.
WINDOW_LENGTH, BLOCK_LENGTH, SHORT_BLOCK_COUNT, LONG_BLOCK_COUNT = 8, 4, 14, 10
# Fewer periods than this before the window are not pooled.
MIN_POOLED_COUNT = 20
# The prior weight of an onset within a reference that the user chose.
REFERENCE_ONSET_WEIGHT = 0.2
# The prior of the rate of isolated outliers is so many in so many periods. Their odds against a change have a cap.
PRIOR_OUTLIER_COUNT, PRIOR_PERIOD_COUNT, MAX_OUTLIER_ODDS = 0.02, 10, 1.5


class Options(NamedTuple):
    """How a kind of series is monitored."""

    is_reference_chosen: bool = False  # whether the user vouches for it, which makes a change within it unlikely
    is_reference_separate: bool = False  # whether it is another table, which makes a change at its end likely
    counts_outliers: bool = False  # whether one outlying period is an incident, as it is for an outage
    has_trend: bool = False  # whether steady growth is normal, so that only a sudden change counts
    accept_after: int | None = None  # the periods until a better level, or with has_trend a higher one, is the baseline


class Belief(NamedTuple):
    """The posterior after one period. Each array has an entry for each hypothesis."""

    kind: Array
    onset: Array
    probability: Array
    mean: Array  # of the present level less the baseline
    rise: Array  # the probability of the hypothesis together with a harmful rise
    fall: Array
    posterior: Posterior
    prefix: int  # the index of this period in posterior

    def get_harm(self, sign: int) -> Array:
        """Return rise if sign is 1, and fall if it is -1."""
        return self.rise if sign > 0 else self.fall

    def sum_by_kind(self, probability: Array) -> Array:
        """Return the total of probability in each class of hypothesis."""
        return np.bincount(self.kind, probability, CHANGED_AGAIN + 1)

    def estimate_change(self, since: int | None) -> tuple[float, float]:
        """Return the present level less the baseline, and its standard error.

        It is that of a step at the period since, or if since is None, the average over all hypotheses of a change.
        The prior of the size is divided out, so that a lack of data shows as a large error.
        """
        probability, mean, deviation = (field[:, self.prefix] for field in self.posterior[3:])
        weights = probability * ((self.kind == CHANGED) | (self.kind == CHANGED_AGAIN))
        if since is not None:
            is_step = (self.kind == CHANGED) & ~self.posterior.is_ramp
            nearest = np.where(is_step, np.abs(self.onset - since), np.inf).argmin()
            weights = probability.sum(axis=1, keepdims=True) * (np.arange(len(self.kind)) == nearest)
        variance = 1 / np.maximum(deviation**-2 - 1 / CHANGE_VARIANCE, 1e-6)
        estimate = mean * variance / deviation**2
        change = (estimate * weights).sum() / weights.sum()
        return float(change), float(np.sqrt(((variance + (estimate - change) ** 2) * weights).sum() / weights.sum()))


class SeriesModel:
    """The model of one series. Every index counts the periods in which the series is observed."""

    def __init__(
        self, line: Observations, periods: Periods, index: Array, screen: Screen, options: Options, has_ramps: bool
    ) -> None:
        """Prepare the one line of line, whose observed periods are index and whose window test is screen.

        options say how it is monitored, and has_ramps whether gradual changes are hypotheses too.
        """
        self.line, self.screen, self.options = line, screen, options
        self.reference_count = int(np.searchsorted(index, periods.reference_count))
        length, onset_weight = periods.length[index], np.ones(len(index))
        if options.is_reference_chosen:
            onset_weight[: self.reference_count] = REFERENCE_ONSET_WEIGHT
        time = periods.start[index] + length / 2
        self.series = Series(
            value=line.value[0, index],
            variance=line.variance[0, index],
            time=time,
            length=length,
            onset_weight=onset_weight,
            known_onset=self.reference_count if options.is_reference_separate else None,
            periods_per_year=periods.per_year,
            has_trend=options.has_trend,
            has_ramps=has_ramps,
        )
        # The season counts once the periods span a year. The reference is seen in hindsight.
        self.is_seasonal = np.maximum.accumulate(time) - np.minimum.accumulate(time) >= periods.per_year - 1
        self.is_seasonal[: self.reference_count] = self.is_seasonal[-1]
        # An outlier is known to be one when the next period returns.
        self.outliers = np.flatnonzero(screen.is_outlier)
        self.confirmations = np.maximum(self.outliers + 1, FIRST_CHECKPOINT)

    def get_batch_end(self, period: int) -> int:
        """Return the end of the periods from period on that share their blocks and their outliers."""
        window_end = (period // WINDOW_LENGTH + 1) * WINDOW_LENGTH
        return int(self.confirmations[self.confirmations > period].min(initial=window_end))

    def get_baseline_weight(self, history: History) -> Array:
        """Return each period's weight in the window test, with 0 for those of a past regime of history."""
        weight = self.screen.weight.copy()
        for start, end in history.regimes:
            weight[start:end] = 0
        return weight

    def estimate_baseline(self, history: History, end: int) -> float:
        """Return the mean of the periods at the baseline, before the present regime of history or else before end."""
        weight = self.get_baseline_weight(history)[: history.onset or end]
        return float(weight @ self.series.value[: len(weight)] / weight.sum()) if weight.any() else 0.0

    def infer(self, prefixes: Array, history: History) -> list[Belief]:
        """Return the belief under history after each of prefixes, which must lie before get_batch_end of the first."""
        first, end, series = int(prefixes[0]), int(prefixes[-1]) + 1, self.series
        window_start = first // WINDOW_LENGTH * WINDOW_LENGTH
        # Periods that differ by more than sampling count more evenly within a block.
        excess = (self.screen.dispersion[first] - 1) * series.variance[:FIRST_CHECKPOINT].min() * (window_start > 0)
        weight = 1 / (series.variance[:end] + excess)
        outliers = self.outliers[self.confirmations <= first]
        weight[outliers] = 0
        starts = self._get_block_starts(window_start, end, history)
        posterior = compute_posterior(series, weight, starts, history, prefixes, self.is_seasonal[prefixes])
        probability = posterior.probability.sum(axis=0)
        mean = (posterior.probability * posterior.mean).sum(axis=0) / probability

        # A level that rests on one period, the first or the last, may be an outlier instead.
        # Only the reference teaches how common outliers are, or repeated collapses would come to pass as normal.
        outlier_count, period_count = (outliers < self.reference_count).sum(), prefixes[:, None]
        outlier_rate = (outlier_count + PRIOR_OUTLIER_COUNT) / (period_count + PRIOR_PERIOD_COUNT)
        outlier_odds = np.minimum(outlier_rate / CHANGE_RATE, MAX_OUTLIER_ODDS) * (posterior.onset == prefixes[:, None])
        outlier_odds *= not self.options.counts_outliers
        if series.length[0] < 2 and series.known_onset != 1:
            outlier_odds[:, (posterior.onset == 1) & ~posterior.is_ramp] = MAX_OUTLIER_ODDS

        offset = np.nan_to_num(self.estimate_baseline(history, window_start or 1) - self.line.target[0])
        harm = np.zeros((2, *probability.shape))
        for index, sign in enumerate((1, -1)):
            if self.line.worse[0] != -sign:
                # A change towards the target is harmful only once it overshoots by as much.
                threshold = self.line.min_effect[0] + 2 * max(-sign * offset, 0)
                harm[index] = posterior.compute_exceedance(threshold, sign) / (1 + outlier_odds)
        return [
            Belief(posterior.kind, posterior.onset, probability[prefix], mean[prefix], rise, fall, posterior, prefix)
            for prefix, (rise, fall) in enumerate(zip(*harm))
        ]

    def _get_block_starts(self, window_start: int, end: int, history: History) -> Array:
        """Return the first period of each block before end. No block crosses the edge of a regime of history."""
        pooled_end = window_start - BLOCK_LENGTH if window_start > MIN_POOLED_COUNT else 0
        short_start = max(pooled_end - SHORT_BLOCK_COUNT * BLOCK_LENGTH, 0)
        long_length = BLOCK_LENGTH * (short_start // (BLOCK_LENGTH * LONG_BLOCK_COUNT) + 1)
        is_start = np.zeros(end + 1, bool)
        is_start[:short_start:long_length] = True
        is_start[short_start:pooled_end:BLOCK_LENGTH] = True
        is_start[pooled_end:] = True
        edges = [edge for regime in history.regimes for edge in regime]
        is_start[np.minimum([*edges, history.onset or 0, self.series.known_onset or 0], end)] = True
        return np.flatnonzero(is_start[:end])
