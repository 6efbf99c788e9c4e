"""The interface of a series: its estimates, its naive baseline and the signal that alerts monitor.

A formula reads a Rollup, and returns arrays with an entry for each of its bins. rollup.group is each bin's segment.
"""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.specs import AccumulatorSpec, Model, ParsedBatch
from binned_monitor.core.arrays import Array

# The direction in which a metric improves.
HIGHER, LOWER, NEITHER = 1, -1, 0

# For each row of a batch, the change in a model's metric for one more unit of that row's weight (Hampel, 1974).
Influence = Callable[[ParsedBatch, Model], Array]


class Estimates(NamedTuple):
    """The value, row count and confidence interval of each bin."""

    value: Array
    n: Array
    low: Array
    high: Array

    @classmethod
    def without_interval(cls, value: Array, n: Array) -> Estimates:
        """Return estimates of value over n rows whose interval is NaN."""
        return cls(value, n, np.full(len(n), np.nan), np.full(len(n), np.nan))


class Signal(NamedTuple):
    """A series as a mean over rows, which is unbiased in small bins and has a known sampling variance.

    deviation and size have an entry for each bin, and the other fields have one for each group.
    """

    deviation: Array  # from the group's reference; for a total, the total itself
    size: Array  # the effective sample size: the sampling variance is row_variance / size
    row_variance: Array  # the variance of one row; for a total, the variance relative to a Poisson count's
    reference_size: Array
    # At a deviation d the variance is about row_variance * (1 + slope * d). Only unbounded formulas need it.
    slope: Array | float = 0.0
    scale: Array | float = 1.0  # the change in the series' value for one unit of deviation


class Formula:
    """Computes one series from the accumulators that it declares in specs."""

    specs: tuple[AccumulatorSpec, ...] = ()
    undefined_reason = "there are no rows to measure"
    is_total = False  # whether the value grows with the row count
    empty_is_zero = False  # whether a bin without rows counts as 0 rather than missing
    requires_similar_sizes = False  # whether only bins with similar row counts are comparable
    is_location = False  # whether its zero is arbitrary, so that a change is relative to the rows' standard deviation
    bounds = (-np.inf, np.inf)  # of the value
    power = 1.0  # the value is proportional to this power of the signal's mean: 0.5 for a square root

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        """Return the estimates of each bin of rollup, with intervals at the level confidence."""
        raise NotImplementedError

    def compute_values(self, rollup: Rollup) -> Array:
        """Return the value of each bin of rollup. Subclasses override this where it is faster than estimate."""
        return self.estimate(rollup, confidence=0.95).value

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        """Return the signal of each bin of rollup against reference, which has one bin for each group."""
        raise NotImplementedError

    def compute_naive(self, rollup: Rollup, reference: Rollup) -> Array:
        """Return each bin's value in rollup for a constant prediction that is fitted to the first bin of reference."""
        return np.full(rollup.size, np.nan)

    def make_influence(self, overall: Rollup) -> Influence:
        """Return the influence function, up to a constant, for the one bin of overall. It gives paired intervals.

        Spark sends it to its workers, so it must not refer to overall. A row whose influence is NaN does not count.
        """
        return lambda rows, model: np.full(rows.size, np.nan)

    def estimate_unsampled_error(self, overall: Rollup) -> float:
        """Return the part of the standard error in overall that the influences of the sampled rows do not show."""
        return 0.0

    def count_rows(self, rollup: Rollup) -> Array:
        """Return the row count that decides whether each bin of rollup is withheld."""
        return rollup.used
