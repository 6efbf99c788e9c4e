"""Performance without labels: each row counts as true with its probability, calibrated on the reference."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Callable

import numpy as np

from binned_monitor.aggregate.aggregate import Aggregate, Rollup
from binned_monitor.aggregate.ordered import Ordered
from binned_monitor.aggregate.values import Values, apply_to_sorted, concatenate_values
from binned_monitor.config.job_config import JobConfig, SeriesSpec
from binned_monitor.core.arrays import (
    Array,
    compute_prefix_sums,
    divide,
    sum_partitions,
)
from binned_monitor.evaluate.binned import BinnedData
from binned_monitor.evaluate.bins import DerivedSeries, SeriesInfo
from binned_monitor.evaluate.tables import SortedScores
from binned_monitor.metrics.classification import Composite
from binned_monitor.metrics.confusion import Confusion, get_classes, make_binary_classes
from binned_monitor.metrics.ranking import Auc, Gini
from binned_monitor.reference.specs import PROBABILITY_SPECS_BY_PREDICTION

Calibration = Callable[[Array], Array]

ESTIMATE_SPECS = [spec for specs in PROBABILITY_SPECS_BY_PREDICTION for spec in specs]
MIN_ROWS_PER_OUTCOME = 10
# Keeps the misfit of a band finite where its probabilities are all 0 or 1.
MIN_BAND_VARIANCE = 1e-3
TOO_FEW_OUTCOMES = f"the reference has fewer than {MIN_ROWS_PER_OUTCOME} rows of one outcome"


class Estimator:
    """Estimates metrics from the probabilities and predictions of the monitored rows."""

    def __init__(self, series: Sequence[SeriesSpec], reference: Rollup, monitored: Aggregate) -> None:
        """Calibrate on the pooled `reference`, to estimate `series` in any rollup of `monitored`."""
        labelled = [[reference[true], reference[false]] for false, true, _ in PROBABILITY_SPECS_BY_PREDICTION]
        self._series, self._calibrate = series, _fit_calibration(map(concatenate_values, zip(*labelled)), np.asarray)
        # For each prediction: the row count, the weight and the expected true weight, in each time bucket.
        self._sums: list[Array] = []
        for specs, by_outcome in zip(PROBABILITY_SPECS_BY_PREDICTION, labelled):
            # The prediction may carry information that the probability lacks, so each class is calibrated again.
            calibrate = _fit_calibration(by_outcome, self._calibrate)
            probabilities = concatenate_values([monitored.accumulators[spec] for spec in specs])
            self._sums += [
                probabilities.n,
                probabilities.compute_sum(np.ones_like),
                probabilities.compute_sum(calibrate),
            ]

    def estimate(self, rollup: Rollup) -> tuple[dict[str, Array], Array]:
        """Return the expected values of each series in the entries of `rollup`, and their row counts."""
        unflagged_count, unflagged, fn, flagged_count, flagged, tp = map(rollup.regrouping.add, self._sums)
        classes = make_binary_classes(Confusion(tp, flagged - tp, fn, unflagged - fn))
        estimates = {}
        for series in self._series:
            if isinstance(series.formula, Composite):
                estimates[series.name] = series.formula.compute_from_classes(classes)
            else:
                auc = rollup.memoize(Estimator, partial(self._estimate_auc, rollup))
                estimates[series.name] = Gini.from_auc(auc) if isinstance(series.formula, Gini) else auc
        return estimates, unflagged_count + flagged_count

    def _estimate_auc(self, rollup: Rollup) -> Array:
        """Return the expected number of concordant pairs over that of all pairs, in each entry of `rollup`."""

        def estimate_sorted(scores: Ordered) -> list[Array]:
            probability = self._calibrate(scores.values)
            positive, negative = probability * scores.weight, (1 - probability) * scores.weight
            cumulative = compute_prefix_sums(negative)
            negatives_below = cumulative[:-1] - scores.repeat_for_entries(cumulative[scores.starts[:-1]]) + negative / 2
            sum_entries = partial(sum_partitions, starts=scores.starts)
            self_pairs = sum_entries(probability * scores.squared_weight * (1 - probability))
            concordant_pairs = sum_entries(positive * negatives_below) - self_pairs / 2
            all_pairs = sum_entries(positive) * sum_entries(negative) - self_pairs
            return [np.where(scores.n > 1, divide(concordant_pairs, all_pairs), np.nan)]

        return apply_to_sorted(estimate_sorted, concatenate_values([rollup[spec] for spec in ESTIMATE_SPECS]))[0]


def get_estimate_name(series_name: str) -> str:
    """Return the name of the estimate of the series `series_name`."""
    return f"{series_name}_estimated"


def select_estimated_series(config: JobConfig) -> list[SeriesSpec]:
    """Return the series of `config` that get an estimate. An estimate covers all rows, so none is label-corrected."""
    if not config.estimate_without_labels or not config.labels:
        return []
    return [series for series in config.series if isinstance(series.formula, (Composite, Auc, Gini))]


def build_estimator(binned: BinnedData) -> Estimator | None:
    """Return the estimator for `binned`, or None if no series is estimated or the reference has too few outcomes."""
    series = select_estimated_series(binned.config)
    if not series:
        return None
    reference = binned.pool_overall_reference()
    counts = get_classes(reference, True).row_counts
    if min(counts.tp + counts.fn, counts.fp + counts.tn)[0] < MIN_ROWS_PER_OUTCOME:
        return None
    return Estimator(series, reference, binned.aggregate)


def derive_estimates(estimator: Estimator | None, rollup: Rollup, config: JobConfig) -> Iterator[DerivedSeries]:
    """Yield the estimates of `config` in `rollup`. Without an `estimator` they are NaN, so that their keys exist."""
    estimates, row_counts = estimator.estimate(rollup) if estimator else ({}, rollup.used + rollup.unlabelled)
    for series in select_estimated_series(config):
        info = SeriesInfo.from_spec(series)._replace(title=f"{series.title}, estimated", role="estimate")
        info = info if estimator else info._replace(undefined_reason=TOO_FEW_OUTCOMES)
        values = estimates.get(series.name, np.full(rollup.size, np.nan))
        yield DerivedSeries(get_estimate_name(series.name), info, values, row_counts)


def generate_estimate_notes(estimator: Estimator | None, config: JobConfig) -> Iterator[str]:
    """Yield notes on the metrics of `config` that have no estimate, or on the lack of an `estimator`."""
    estimated = [series.name for series in select_estimated_series(config)]
    if estimated and estimator is None:
        yield f"Nothing was estimated, as {TOO_FEW_OUTCOMES}."
    others = [name for name in config.metrics_to_calc if name not in estimated]
    if config.estimate_without_labels and others:
        yield f"There is no estimate of {', '.join(others)}."


def _fit_calibration(by_outcome: Iterable[Values], initial: Calibration) -> Calibration:
    """Return `initial`, shrunk towards the isotonic fit to the probabilities `by_outcome`, true and then false.

    A fit is noisy, so its weight is the proportion of the chi-square misfit that sampling error does not explain.
    """
    ordered = [values.to_ordered() for values in by_outcome]
    weight, squared_weight = np.sum([[each.total_weight[0], each.total_squared_weight[0]] for each in ordered], axis=0)
    if not weight:
        return initial
    scores, size = SortedScores(ordered, squared_weight / weight), round(weight**2 / squared_weight)
    # Wide bands detect a misfit best, and narrow bands follow a steep curve best.
    wide, narrow = (scores.sum_bands(scores.find_edges(int(size**power)), initial) for power in (1 / 3, 1 / 2))
    expected = wide.predicted
    sizes = wide.observed.compute_size(np.zeros(len(expected), np.intp), expected)
    variances = sizes * expected * (1 - expected) + MIN_BAND_VARIANCE
    chi_square = ((sizes * (wide.observed.value - expected)) ** 2 / variances).sum()
    fit_weight = max(0.0, 1 - len(expected) / max(chi_square, 1e-9))
    correction = fit_weight * (_fit_isotonic(narrow.observed.value, narrow.weight.sum(axis=0)) - narrow.predicted)
    centres = scores.sum_bands(narrow.edges).predicted
    return lambda probabilities: np.clip(initial(probabilities) + np.interp(probabilities, centres, correction), 0, 1)


def _fit_isotonic(rates: Array, weights: Array) -> Array:
    """Return the non-decreasing fit to `rates` under `weights`, by pooling adjacent violators (Ayer et al., 1955)."""
    blocks: list[tuple[float, float, int]] = []  # the weighted sum, the weight and the length of each
    for rate, weight in zip(rates.tolist(), weights.tolist()):
        total, length = rate * weight, 1
        while blocks and blocks[-1][0] * weight >= total * blocks[-1][1]:
            previous_total, previous_weight, previous_length = blocks.pop()
            total, weight, length = total + previous_total, weight + previous_weight, length + previous_length
        blocks.append((total, weight, length))
    return np.repeat([total / weight for total, weight, _ in blocks], [length for _, _, length in blocks])
