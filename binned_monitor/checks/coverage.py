"""Finds what keeps a job from being evaluated at all: its reference, its labels, or a model below chance."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.specs import FP, STATES, TN
from binned_monitor.checks.records import Cause, CheckResult, Limitation
from binned_monitor.config.job_config import JobConfig, SeriesSpec
from binned_monitor.core.arrays import Array, divide
from binned_monitor.evaluate.binned import OVERALL
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.observations import is_performance
from binned_monitor.metrics.catalog import METRIC_BY_NAME, FormulaContext
from binned_monitor.metrics.estimators import get_normal_critical_value
from binned_monitor.metrics.formula import Formula
from binned_monitor.metrics.losses import make_loss_spec, make_outcome_spec
from binned_monitor.metrics.ranking import Auc, Ranking
from binned_monitor.stats.episodes import RECENT_PERIOD_COUNT

# A reference needs rows in so many monitoring bins to show how bins differ.
MIN_REFERENCE_BINS = 4
# So many rows are no accident: a bin in which none has a value, or a segment's rows that wait for labels.
MIN_ROW_COUNT = 30
# A metric may lack a value in as many last bins as chance gives with this probability.
NO_VALUE_PROBABILITY = 0.001
# A model is below chance if an interval of this level lies below chance by this proportion of the range.
CHANCE_LEVEL, CHANCE_MARGIN = 0.999, 0.02


def check_coverage(evaluation: Evaluation) -> CheckResult:
    """Return the blockers and caveats of evaluation that do not come from the series model."""
    bins, reference = evaluation.monitoring, evaluation.reference
    if not bins.calendar.size:
        return CheckResult(blockers=[Limitation(Cause.NO_ROWS)])
    result = CheckResult(blockers=[*_check_labels(evaluation), *_check_chance(evaluation)])
    if evaluation.config.alert_method == "none":
        return result
    if reference is None or evaluation.first_monitored_bin >= bins.end:
        return result + CheckResult(blockers=[Limitation(Cause.NO_MONITORED_BINS if reference else Cause.NO_REFERENCE)])
    result.blockers.extend(Limitation(Cause.REFERENCE_DEFECT, (defect.description,)) for defect in reference.defects)
    if reference.aggregate.first is not None and _count_reference_bins(evaluation) < get_min_bins(evaluation.config):
        result.blockers.append(Limitation(Cause.SHORT_REFERENCE))

    pending = list(_check_pending_labels(evaluation))
    result += CheckResult(blockers=pending, caveats=list(_check_pending_segments(evaluation)))
    for series in evaluation.series:
        since = None if pending and series.needs_labels else _find_first_valueless_bin(series, evaluation)
        if since is not None:
            is_blocking = series.metric is not None or not any(map(is_performance, evaluation.series))
            limitations = result.blockers if is_blocking else result.caveats
            limitations.append(Limitation(Cause.NO_VALUE, (series.name,), since))
    if evaluation.labelling.biased_series:
        result.caveats.append(Limitation(Cause.BIASED_LABELS, tuple(sorted(evaluation.labelling.biased_series))))
    return result


def get_min_bins(config: JobConfig) -> int:
    """Return the number of bins that the reference of config needs. Holt-Winters needs two seasons."""
    season_length = config.season_length if config.alert_method == "holt_winters" else None
    return max(MIN_REFERENCE_BINS, 2 * (season_length or 0) + 2)


def _count_reference_bins(evaluation: Evaluation) -> float:
    """Return the length of the reference's bins that have rows, in monitoring bins."""
    bins, monitoring = evaluation.reference_bins, evaluation.monitoring
    assert bins is not None
    length = np.diff(bins.calendar.edges)[bins.row_counts[0] > 0].sum()
    return length / np.diff(monitoring.calendar.edges)[monitoring.start]


def _check_labels(evaluation: Evaluation) -> Iterator[Limitation]:
    config, overall, labelling = evaluation.config, evaluation.overall.rollup, evaluation.labelling
    if not config.labels:
        return
    has_false_outcome = overall[STATES].table[[TN, FP], 0].any()
    if overall.unlabelled[0] and not overall.used[0]:
        yield Limitation(Cause.NO_LABELS)
    elif overall.unlabelled[0] and config.join_column_name and config.task.is_binary and not has_false_outcome:
        yield Limitation(Cause.EVENTS_ONLY)
    elif labelling.is_ambiguous:
        yield Limitation(Cause.AMBIGUOUS_LABELS)
    elif any(np.isnan(evaluation.grids[OVERALL][name].value[0, 0]) for name in labelling.corrected_series):
        yield Limitation(Cause.TOO_FEW_LABELS)


def _find_newest_bin(evaluation: Evaluation, needs_labels: bool) -> int:
    """Return the bin that the status is about: the last unless it is sparse, or the last one before LABEL_DELAY."""
    bins = evaluation.monitoring
    if needs_labels and bins.is_delayed.any():
        return int(np.flatnonzero((bins.row_counts[0] > 0) & ~bins.is_delayed).max(initial=-1))
    last = bins.end - 1
    return last - 1 if last > evaluation.first_monitored_bin and bins.is_sparse(last) else last


def _find_run_start_bin(is_in_run: Array, evaluation: Evaluation, newest: int) -> int:
    """Return the first monitored bin with rows from which is_in_run holds in every bin with rows through newest."""
    has_rows = evaluation.monitoring.row_counts[0, : newest + 1] > 0
    start = max(np.flatnonzero(has_rows & ~is_in_run[: newest + 1]).max(initial=-1) + 1, evaluation.first_monitored_bin)
    return int(min(start + np.argmax(np.append(has_rows[start:], True)), newest))


def _check_pending_labels(evaluation: Evaluation) -> Iterator[Limitation]:
    """Yield a blocker for pending bins at the end, other than those that LABEL_DELAY accounts for."""
    bins = evaluation.monitoring
    if not evaluation.config.labels or not bins.is_pending.any():
        return
    newest = _find_newest_bin(evaluation, needs_labels=True)
    if newest < evaluation.first_monitored_bin:
        yield Limitation(Cause.ALL_DELAYED)
    elif bins.is_pending[0, newest] or (not bins.is_delayed.any() and bins.find_trailing_pending()[0, newest]):
        yield Limitation(Cause.PENDING_LABELS, since=_find_run_start_bin(bins.is_pending[0], evaluation, newest))


def _check_pending_segments(evaluation: Evaluation) -> Iterator[Limitation]:
    bins = evaluation.monitoring
    if not bins.is_pending[1:].any():
        return
    is_waiting = bins.find_trailing_pending() & bins.is_pending & ~bins.is_delayed
    row_counts = (bins.row_counts * is_waiting).sum(axis=1)
    # Where all rows are pending, a segment is named only if it holds most of what is pending in its column.
    is_named = (row_counts >= MIN_ROW_COUNT) & (np.arange(len(row_counts)) > 0)
    if row_counts[0]:
        columns = np.array([group.column for group in evaluation.aggregate.groups])
        is_named &= np.array([row_counts[columns == column].sum() for column in columns]) < row_counts[0] / 2
    if is_named.any():
        names = tuple(evaluation.aggregate.groups[group].name for group in np.flatnonzero(is_named))
        yield Limitation(Cause.PENDING_SEGMENTS, names)


def _find_first_valueless_bin(series: SeriesSpec, evaluation: Evaluation) -> int | None:
    """Return the bin from which series has had no value for longer than chance explains, or None."""
    bins, newest = evaluation.monitoring, _find_newest_bin(evaluation, series.needs_labels)
    has_value = ~np.isnan(evaluation.compute_monitoring_grid(series).value[0, : newest + 1])
    if newest < evaluation.first_monitored_bin or has_value[newest]:
        return None
    since, row_counts = _find_run_start_bin(~has_value, evaluation, newest), bins.row_counts[0, : newest + 1]
    missing_rate = 1 - divide(has_value.sum(), np.count_nonzero(row_counts[:since]))
    by_chance = np.log(NO_VALUE_PROBABILITY) / np.log(missing_rate) if 0 < missing_rate < 1 else 1
    is_unusable = row_counts[newest] >= MIN_ROW_COUNT and not (series.needs_labels and bins.rollup.used[newest])
    is_long = np.count_nonzero(row_counts[since:]) > np.clip(by_chance, 1, RECENT_PERIOD_COUNT)
    return since if is_unusable or is_long or not has_value[evaluation.first_monitored_bin :].any() else None


def _check_chance(evaluation: Evaluation) -> Iterator[Limitation]:
    """Yield a blocker if the predictions are clearly worse than chance. Such a model can be perfectly steady."""
    bins, config = evaluation.monitoring, evaluation.config
    for name, formula in _list_skill_formulas(evaluation) if config.labels else ():
        if _measure_skill(formula, evaluation.settled.rollup)[1] < -CHANCE_MARGIN:
            is_settled = (bins.rollup.used[: bins.calendar.size] > 0) & ~bins.is_pending[0] & ~bins.is_outlier
            is_recent = is_settled & (np.cumsum(is_settled[::-1])[::-1] <= RECENT_PERIOD_COUNT)
            if not _measure_skill(formula, bins.pool(is_recent, 1))[0] >= 0:
                yield Limitation(Cause.WORSE_THAN_CHANCE, (name,))
                return


def _list_skill_formulas(evaluation: Evaluation) -> Iterator[tuple[str, Formula | None]]:
    """Yield each kind of prediction in evaluation, with a formula whose range has chance at its midpoint."""
    config, formulas = evaluation.config, {}
    if config.predicts_classes:
        formulas["classes"] = METRIC_BY_NAME["INF"].formula(
            FormulaContext(config.task.is_binary, [], len(config.labels))
        )
    if any(metric.needs_probability for metric in config.metrics):
        rankings = [series.formula.auc for series in evaluation.series if isinstance(series.formula, Ranking)]
        formulas["scores"] = rankings[0] if rankings else Auc(sorted(config.probabilities))
    for name, formula in formulas.items():
        if all(map(evaluation.settled.rollup.has_accumulator, formula.specs)):
            yield name, formula
    if config.task.is_regression:
        yield "amounts", None


def _measure_skill(formula: Formula | None, rollup: Rollup) -> tuple[float, float]:
    """Return the skill of the first entry of rollup and its upper bound. Both are 0 at chance, and 1 is perfect.

    A formula of None stands for a regression, where chance is the outcome of another row. That has errors with twice
    the variance of the outcomes.
    """
    if formula:
        (lower, upper), estimates = formula.bounds, formula.estimate(rollup, CHANCE_LEVEL)
        value, high = (2 * np.array([estimates.value[0], estimates.high[0]]) - lower - upper) / (upper - lower)
        return value, high
    errors, outcomes = rollup[make_loss_spec("error")], rollup[make_outcome_spec(0)]
    ratio = divide(errors.variance[0], 2 * outcomes.variance[0]) if outcomes.variance[0] > 0 else np.nan
    # The logarithm of a ratio of two sample variances has a variance of about 4 / n.
    margin = np.exp(get_normal_critical_value(CHANCE_LEVEL) * np.sqrt(divide(4, errors.n[0] - 1)))
    return float(1 - ratio), float(1 - ratio / margin)
