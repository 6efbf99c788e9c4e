"""Selects the rows behind an alert, and summarises them for the decomposition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.specs import AccumulatorSpec
from binned_monitor.aggregate.values import concatenate_values
from binned_monitor.checks.decomposition import Errors, Scores, merge_scores
from binned_monitor.checks.records import Alert
from binned_monitor.config.job_config import JobConfig, SeriesSpec
from binned_monitor.core.arrays import Array, compute_kish_size
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.observations import find_first_bin, find_new_segments
from binned_monitor.metrics.losses import ERROR_GROWTH_SPECS, make_error_specs
from binned_monitor.metrics.scores import make_score_specs
from binned_monitor.reference.specs import LABELLED_PROBABILITY_SPECS

# The scores of each outcome are reduced to the quantiles between these levels, which are closest in the tails.
QUANTILE_EDGES = (1 - np.cos(np.linspace(0, np.pi, 1001))) / 2
MIN_PROBABILITY = 1e-6
# Of each outcome, or of a regression.
MIN_ROW_COUNT = 5
# As a proportion of an alert's change.
MAX_BASELINE_GAP = 1 / 3


class Periods(NamedTuple):
    """The rows to compare. Each Rollup has one entry."""

    reference: Rollup | None  # None if there is none, or if a metric with a limit has not changed since
    current: Rollup
    folds: Sequence[Rollup]  # the rows of current, in alternate weeks
    latest: Rollup  # the later half of current, which an uncertain onset does not affect

    def compute_values(self, series: SeriesSpec) -> list[float]:
        """Return series in the reference, or NaN without one, and in the current period."""
        periods = self.reference, self.current
        return [float(series.formula.compute_values(rows)[0]) if rows else np.nan for rows in periods]


def get_alert_masks(alert: Alert, series: SeriesSpec, evaluation: Evaluation) -> tuple[Array, Array]:
    """Return masks of the monitoring bins of evaluation that hold the baseline of alert on series, and its value."""
    bins, episode = evaluation.monitoring, alert.episode
    index = np.arange(bins.calendar.size)
    is_included = (index >= find_first_bin(bins, evaluation.config.reference_start)) & (index <= episode.last)
    is_included &= bins.get_evaluable_mask(series)[alert.group or 0]
    is_during = index >= episode.since
    return is_included & (index >= episode.baseline_start) & ~is_during, is_included & is_during


def is_baseline_moved(alert: Alert, evaluation: Evaluation) -> bool:
    """Return whether alert is measured from its baseline bins, and not from the reference of evaluation."""
    levels = evaluation.reference_values[alert.series][[0, alert.group or 0]]
    return alert.reference is not None and not np.isclose(levels, alert.reference, rtol=1e-9, atol=0).any()


def select_periods(alert: Alert, series: SeriesSpec, evaluation: Evaluation) -> Periods:
    """Return the rows of evaluation before and during alert, which is on series. A subgroup's are all rows."""
    group, (baseline_mask, mask) = alert.group or 0, get_alert_masks(alert, series, evaluation)
    rank = np.cumsum(mask)
    parts = (mask, 2 * rank > mask.sum(), rank % 2 == 0, rank % 2 == 1)
    current, latest, *folds = (evaluation.monitoring.pool_group(mask & part, group) for part in parts)
    pooled = evaluation.get_pooled_reference(series)
    if pooled is None:
        return Periods(None, current, folds, latest)
    # A segment that the reference lacks, such as a new version of the model, is compared with all its rows.
    reference_group = 0 if find_new_segments(evaluation)[group] else group
    reference = pooled.merge(pooled.group == reference_group, reference_group)
    if alert.kind == "limit":
        estimate, baseline = series.formula.estimate(current, 0.99), series.formula.compute_values(reference)[0]
        has_changed = baseline < estimate.low[0] if alert.episode.sign > 0 else baseline > estimate.high[0]
        return Periods(reference if has_changed else None, current, folds, latest)

    if is_baseline_moved(alert, evaluation) or not has_outputs(reference, evaluation.config):
        preceding = evaluation.monitoring.pool_group(baseline_mask, group)
        # Those rows stand in for the reference only if they are still at the level that the alert starts from.
        gap = abs(series.formula.compute_values(preceding)[0] - (alert.reference or 0))
        if gap <= MAX_BASELINE_GAP * abs((alert.value or 0) - (alert.reference or 0)):
            reference = preceding
    return Periods(reference, current, folds, latest)


def has_accumulators(rows: Rollup, specs: Sequence[AccumulatorSpec]) -> bool:
    """Return whether rows holds all specs for its group. A saved reference may not."""
    return all(rows.has_accumulator(spec, bool(rows.group[0])) for spec in specs)


def _find_score_specs(rows: Rollup, class_name: str) -> list[Sequence[AccumulatorSpec]]:
    """Return the specs under which rows holds the scores of class_name's positives and negatives, if it does."""
    if has_accumulators(rows, make_score_specs(class_name)):
        return [[spec] for spec in make_score_specs(class_name)]
    # A reference that was saved for estimates holds the probabilities by confusion cell.
    by_cell = LABELLED_PROBABILITY_SPECS
    return [by_cell[1::2], by_cell[::2]] if has_accumulators(rows, by_cell) else []


def has_outputs(rows: Rollup, config: JobConfig) -> bool:
    """Return whether rows holds more than predicted classes, for the task of config."""
    if config.task.is_classification:
        return bool(_find_score_specs(rows, next(iter(config.probabilities), "")))
    return all(has_accumulators(rows, specs) for specs in make_error_specs(len(config.labels)))


def to_linear_scale(values: Array | float, config: JobConfig) -> Array:
    """Return the logits of values if config has probabilities. Numeric scores are returned as they are."""
    probability = np.clip(values, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    return np.asarray(values) if config.numeric_score else np.log(probability / (1 - probability))


def summarize_scores(rows: Rollup | None, config: JobConfig, class_name: str = "") -> Scores | None:
    """Return the Scores of class_name in rows, or None if the job of config lacks them or has too few."""
    if rows is None or not (specs_by_side := _find_score_specs(rows, class_name)):
        return None
    values, weights, squared_weight = [], [], 0.0
    for specs in specs_by_side:
        side = concatenate_values([rows[spec] for spec in specs]).to_ordered()
        total, is_exact = side.total_weight[0], len(side.values) < len(QUANTILE_EDGES)
        if side.n[0] < MIN_ROW_COUNT or not total:
            return None
        edges = total * QUANTILE_EDGES
        values.append(side.values if is_exact else side.get_values_at_weight((edges[:-1] + edges[1:]) / 2))
        weights.append(side.weight if is_exact else np.diff(edges))
        squared_weight += side.total_squared_weight[0]
    weight, linear_values = np.concatenate(weights), to_linear_scale(np.concatenate(values), config)
    is_positive = np.arange(len(weight)) < len(weights[0])
    size = float(compute_kish_size(weight.sum(), np.asarray(squared_weight)))
    return merge_scores(linear_values, weight * is_positive, weight * ~is_positive, size)


def summarize_errors(rows: Rollup | None, config: JobConfig) -> Errors | None:
    """Return the Errors of the outputs of config in rows; None without the accumulators, rows or varying outcomes."""
    if rows is None or rows.used[0] < MIN_ROW_COUNT or not has_outputs(rows, config):
        return None
    outcomes, predictions, errors = ([rows[spec] for spec in line] for line in make_error_specs(len(config.labels)))
    means = [np.concatenate([moments.mean for moments in line]) for line in (outcomes, predictions, errors)]
    variances = [np.concatenate([moments.compute_central(2) for moments in line]) for line in (outcomes, predictions)]
    if (variances[0] <= 1e-20 * means[0] ** 2).all():
        return None
    has_growth = has_accumulators(rows, ERROR_GROWTH_SPECS)
    return Errors(*means, *variances, *(rows[spec].mean if has_growth else np.zeros(1) for spec in ERROR_GROWTH_SPECS))
