"""For each kind of model, the causes of a change in its metrics and what each remedy would give."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.checks.decomposition import (
    CALIBRATION,
    THRESHOLD,
    UNEXPLAINED,
    BinaryChange,
    Errors,
    Recalibration,
    Scores,
    compute_auc,
    compute_sigmoid,
    fit_line,
    fit_recalibration,
    merge_scores,
    split_regression,
)
from binned_monitor.checks.periods import Periods, summarize_errors, summarize_scores, to_linear_scale
from binned_monitor.checks.records import Alert
from binned_monitor.config.job_config import JobConfig, SeriesSpec
from binned_monitor.core.arrays import Array, divide
from binned_monitor.metrics.classification import Composite
from binned_monitor.metrics.confusion import Confusion, get_classes, make_binary_classes
from binned_monitor.subgroups.search import Subgroup

RECALIBRATE, REVIEW_THRESHOLD = "recalibrate", "review_threshold"
# The loss that stands in for a multiclass metric must have risen by this proportion.
MIN_PROXY_CHANGE = 0.02
# Scores that ranked the reference's outcomes no better than this had no meaning to compare with.
MIN_REFERENCE_AUC = 0.52
# A moved cut-off explains a change in the predictions if it leaves at most this proportion of it unexplained.
MAX_CUTOFF_RESIDUAL = 0.25
# A recalibration whose slope is this close to 1 is described as a change of level.
MAX_SLOPE_DEVIATION = 0.15


class Remedy(NamedTuple):
    """A row of the table `remedies`, without its segment."""

    action: str
    series: str
    reference: float | None
    current: float
    expected: float
    intercept: float | None = None
    slope: float | None = None
    threshold: float | None = None

    def compute_recovery(self, alert: Alert) -> float:
        """Return the proportion of the metric's loss that the remedy would recover. alert may give a limit instead."""
        baseline = alert.reference if self.series == alert.series else self.reference
        loss = 0 if baseline is None else baseline - self.current
        return (self.expected - self.current) / loss if loss else 0.0


@dataclass
class Analysis:
    """What two periods show about a model. A pair holds the expected or earlier value, and then the present one."""

    effects: list[dict[str, float]] = field(default_factory=list)  # for each metric that can be split, by cause
    remedies: list[Remedy] = field(default_factory=list)
    cutoff: tuple[float, float] | None = None
    outcome_rate: tuple[float, float] | None = None  # None unless an intercept does most of the recalibration


def analyze_periods(periods: Periods, series: Sequence[SeriesSpec], config: JobConfig) -> Analysis:
    """Return the Analysis of the change in the metrics series between periods, for the task of config."""
    if config.task.is_multiclass:
        return _analyze_multiclass(periods, config)
    analysis = (_analyze_binary if config.task.is_binary else _analyze_regression)(periods, series, config)
    # Recalibration restores a metric with a target, whatever moved it. So those count only if no other has degraded.
    if periods.reference and not any(spec.direction for spec in series):
        analysis.effects = [{CALIBRATION: 1.0}]
    return analysis


def _make_remedy(action: str, series: SeriesSpec, periods: Periods, expected: float, **settings: float) -> Remedy:
    before, now = periods.compute_values(series)
    return Remedy(action, series.name, before if np.isfinite(before) else None, now, float(expected), **settings)


def _compute_mean_loss(loss: Callable[[Array], Array], scores: Scores) -> float:
    """Return the mean over scores of loss, which is a function of the logit of the outcome that did not occur."""
    total = scores.positives @ loss(-scores.values) + scores.negatives @ loss(scores.values)
    return float(total / scores.weights.sum())


def _compute_average_precision(scores: Scores) -> float:
    precision = divide(np.cumsum(scores.positives[::-1]), np.cumsum(scores.weights[::-1]))
    return float(np.nansum(precision * scores.positives[::-1]) / scores.positives.sum())


SCORE_MEASURES: dict[str | None, Callable[[Scores], float]] = {
    # A ranking metric has no remedy, so any measure that moves with it gives its split.
    **dict.fromkeys(("AUC", "GINI", "KS"), compute_auc),
    "AUC_PR": _compute_average_precision,
    "BRIER": partial(_compute_mean_loss, lambda logits: compute_sigmoid(logits) ** 2),
    "LOG_LOSS": partial(_compute_mean_loss, lambda logits: np.logaddexp(0, logits)),
    "OE": lambda scores: float(scores.positives.sum() / (scores.weights @ compute_sigmoid(scores.values))),
    "CAL_SLOPE": lambda scores: fit_line(scores).slope,
}


def _compute_metric(series: SeriesSpec, cutoff: float, scores: Scores) -> float:
    """Return series for scores, of which those from cutoff up are predicted true; NaN if they do not determine it."""
    if not isinstance(series.formula, Composite):
        return SCORE_MEASURES[series.code](scores) if series.code in SCORE_MEASURES else np.nan
    is_flagged, sides = scores.values >= cutoff, (scores.positives, scores.negatives)
    counts = [weights[None] @ mask for mask in (is_flagged, ~is_flagged) for weights in sides]
    return float(series.formula.compute_from_classes(make_binary_classes(Confusion(*counts)))[0])


def _get_orientation(config: JobConfig) -> int:
    """Return the factor by which the scan multiplied the scores, so that a higher one means a true outcome."""
    return -1 if config.numeric_score and config.score_direction == "lower" else 1


def _find_implied_cutoff(rows: Rollup, scores: Scores, config: JobConfig) -> float:
    """Return the cut-off on scores that flags as many rows as the predictions in rows do."""
    if config.threshold is not None:
        return float(to_linear_scale(_get_orientation(config) * config.threshold, config))
    counts = get_classes(rows, True).counts
    return scores.find_cutoff(scores.weights, ((counts.tp + counts.fp) / counts.n)[0])


def _to_score_scale(cutoff: float, config: JobConfig) -> float:
    return _get_orientation(config) * cutoff if config.numeric_score else float(compute_sigmoid(np.asarray(cutoff)))


def _analyze_binary(periods: Periods, series: Sequence[SeriesSpec], config: JobConfig) -> Analysis:
    reference, current, latest = (
        summarize_scores(rows, config) for rows in (periods.reference, periods.current, periods.latest)
    )
    if current is None:
        return Analysis()
    reference = reference if reference and compute_auc(reference) >= MIN_REFERENCE_AUC else None
    analysis = Analysis(remedies=list(_list_binary_remedies(periods, reference, current, series, config)))
    if periods.reference is None or reference is None:
        return analysis
    change, cutoff = BinaryChange(reference, current), _find_implied_cutoff(periods.current, current, config)
    reference_cutoff = _find_implied_cutoff(periods.reference, reference, config)
    latest_cutoff = _find_implied_cutoff(periods.latest, latest, config) if latest else cutoff
    analysis.cutoff = _to_score_scale(reference_cutoff, config), _to_score_scale(latest_cutoff, config)
    if abs(change.recalibration.slope - 1) <= MAX_SLOPE_DEVIATION:
        analysis.outcome_rate = change.by_scores.outcome_rate, current.outcome_rate
    for spec in (spec for spec in series if spec.direction):
        effects = change.split(partial(_compute_metric, spec, reference_cutoff))
        if isinstance(spec.formula, Composite) and config.threshold is None:
            # What the scores do not explain is due to how they become classes.
            before, now = periods.compute_values(spec)
            effect = now - before - sum(effects.values())
            cutoff_effect = _compute_metric(spec, cutoff, current) - _compute_metric(spec, reference_cutoff, current)
            is_cutoff = abs(effect - cutoff_effect) <= MAX_CUTOFF_RESIDUAL * abs(effect)
            effects[THRESHOLD if is_cutoff else UNEXPLAINED] = effect
        analysis.effects.append(effects)
    return analysis


def is_local_change(subgroup: Subgroup) -> bool:
    """Return whether most of subgroup's change against the other rows remains after a global change of the scores.

    That change is the monotone map and the cut-off that turn all scores and classes of the reference into the present
    ones. It covers an offset, a slope and a moved threshold, each of which costs the rows near the cut-off most.
    """
    series, config = subgroup.series, subgroup.evaluation.config
    pooled = subgroup.evaluation.get_pooled_reference(series)
    if not config.task.is_binary or pooled is None or subgroup.rest_value is None or subgroup.rest_reference is None:
        return True
    selections = (subgroup.rows, 0), (pooled, 0), (pooled, subgroup.group), (pooled, subgroup.rest_group)
    rollups = [rows.merge(rows.group == group, group) for rows, group in selections]
    current, reference, inside, rest = (summarize_scores(rows, config) for rows in rollups)
    if not (current and reference and inside and rest):
        return True
    cutoff, reference_cutoff = (_find_implied_cutoff(*pair, config) for pair in zip(rollups, (current, reference)))
    inside_effect, rest_effect = (
        _compute_metric(series, cutoff, side.map_quantiles(reference, current))
        - _compute_metric(series, reference_cutoff, side)
        for side in (inside, rest)
    )
    contrast = subgroup.value - subgroup.reference - (subgroup.rest_value - subgroup.rest_reference)
    return not divide(inside_effect - rest_effect, contrast) > 0.5


def _cross_fit(folds: Sequence[Scores], fit: Callable[[Scores], Recalibration]) -> Scores:
    """Return the rows of both folds, each with the update that fit gives for the other."""
    values, positives, negatives, sizes = zip(*map(Scores.recalibrate, folds, map(fit, folds[::-1])))
    return merge_scores(np.concatenate(values), np.concatenate(positives), np.concatenate(negatives), sum(sizes))


def _list_binary_remedies(
    periods: Periods, reference: Scores | None, current: Scores, series: Sequence[SeriesSpec], config: JobConfig
) -> Iterator[Remedy]:
    """Yield what recalibrating, and then what moving the cut-off, would give for each of series that it affects."""
    folds = [scores for rows in periods.folds if (scores := summarize_scores(rows, config))]
    if len(folds) == 2 and (reference or not config.numeric_score):
        fit = partial(fit_recalibration, baseline=fit_line(reference) if reference else Recalibration())
        update, updated = fit(current), _cross_fit(folds, fit)
        intercept = _get_orientation(config) * update.intercept
        cutoff = _find_implied_cutoff(periods.current, current, config)
        for spec in (spec for spec in series if spec.metric and not spec.metric.ranks):
            expected = _compute_metric(spec, cutoff, updated)
            remedy = _make_remedy(RECALIBRATE, spec, periods, expected, intercept=intercept, slope=update.slope)
            # The effect on predicted classes is known only if they follow from the scores.
            is_reproduced = np.isclose(_compute_metric(spec, cutoff, current), remedy.current, rtol=0.01, atol=0.01)
            if is_reproduced or not isinstance(spec.formula, Composite):
                yield remedy
    if len(folds) == 2 and periods.reference and config.predicts_classes:
        counts = get_classes(periods.reference, True).counts
        sensitivity = divide(counts.tp, counts.tp + counts.fn)[0]
        threshold = _to_score_scale(current.find_cutoff(current.positives, sensitivity), config)
        centered = _cross_fit(folds, lambda scores: Recalibration(-scores.find_cutoff(scores.positives, sensitivity)))
        for spec in (spec for spec in series if isinstance(spec.formula, Composite)):
            yield _make_remedy(REVIEW_THRESHOLD, spec, periods, _compute_metric(spec, 0, centered), threshold=threshold)


def _analyze_multiclass(periods: Periods, config: JobConfig) -> Analysis:
    """Split the Brier score, which adds up over the classes, each against the rest."""
    effects: Any = Counter()
    baseline = 0.0
    for name in config.probabilities:
        reference, current = (summarize_scores(rows, config, name) for rows in (periods.reference, periods.current))
        if reference and current:
            baseline += SCORE_MEASURES["BRIER"](reference)
            effects.update(BinaryChange(reference, current).split(SCORE_MEASURES["BRIER"]))
    return Analysis([dict(effects)] if sum(effects.values()) > MIN_PROXY_CHANGE * baseline else [])


def _analyze_regression(periods: Periods, series: Sequence[SeriesSpec], config: JobConfig) -> Analysis:
    reference, current = (summarize_errors(rows, config) for rows in (periods.reference, periods.current))
    analysis = Analysis()
    if current and len(config.labels) == 1:
        analysis.remedies = list(_list_regression_remedies(periods, current, series, config))
    if reference and current:
        splits = (split_regression(reference, current, spec.code) for spec in series if spec.direction)
        analysis.effects = [effects for effects in splits if sum(effects.values()) > 0]
    return analysis


def _compute_normal_mae(bias: float, squared_error: float) -> float:
    """Return the mean absolute value of normal errors with the mean bias and the mean square squared_error."""
    width = math.sqrt(2 * max(squared_error - bias**2, 0)) or 1e-100
    return width / math.sqrt(math.pi) * math.exp(-((bias / width) ** 2)) + bias * math.erf(bias / width)


def _list_regression_remedies(
    periods: Periods, current: Errors, series: Sequence[SeriesSpec], config: JobConfig
) -> Iterator[Remedy]:
    """Yield what the least-squares line would give for each of series."""
    folds = [errors for rows in periods.folds if (errors := summarize_errors(rows, config))]
    if len(folds) < 2:
        return
    by_fold = [fold.compute_error_moments(*other.fit_line()) for fold, other in zip(folds, folds[::-1])]
    bias, error = np.average(by_fold, 0, [rows.used_weight[0] for rows in periods.folds])[:, 0]
    exact = {"BIAS": bias, "RMSE": np.sqrt(error), "R2": 1 - divide(error, current.outcome_variance[0])}
    # Moments do not determine a mean of absolute errors. It is taken to shrink as it would for normal errors.
    shrinkage = _compute_normal_mae(bias, error) / _compute_normal_mae(current.bias[0], current.squared_error[0])
    intercept, slope = (float(coefficients[0]) for coefficients in current.fit_line())
    for spec in series:
        expected = exact.get(spec.code or "", shrinkage * periods.compute_values(spec)[1])
        yield _make_remedy(RECALIBRATE, spec, periods, expected, intercept=intercept, slope=slope)
