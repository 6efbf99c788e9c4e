"""Checks the job's metrics and aggregations, the outcome rate, and the estimates without labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.checks.records import (
    OUTCOME_RATE,
    Alert,
    Cause,
    CheckResult,
    Limitation,
    SeriesChange,
    make_alert,
)
from binned_monitor.config.job_config import SeriesSpec
from binned_monitor.core.arrays import Array, divide
from binned_monitor.evaluate.bins import Bins, is_below_min_rows
from binned_monitor.evaluate.estimates import get_estimate_name, select_estimated_series
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.monitor import Monitor
from binned_monitor.evaluate.observations import (
    ObservedSeries,
    compute_signal,
    find_new_segments,
    is_performance,
    observe_series,
    observe_signal,
)
from binned_monitor.evaluate.sampling import correct_series
from binned_monitor.metrics.catalog import METRIC_BY_NAME, FormulaContext
from binned_monitor.metrics.estimators import get_normal_critical_value
from binned_monitor.stats.detectors import run_detector
from binned_monitor.stats.episodes import IMPROBABLE, Episode, State, Track, find_episodes
from binned_monitor.stats.observations import Observations, Scale
from binned_monitor.stats.residuals import standardize_residuals

# Half a year in weeks, less the error in dating an onset. A better level that lasts so long becomes the baseline.
ACCEPT_AFTER = 24
# A collapse moves a metric by this proportion of its range, but at most this proportion of the way to its worst value.
COLLAPSE_OF_RANGE, COLLAPSE_OF_DISTANCE = 1 / 3, 2 / 3
# Without a worst value it is so many units of the model's scale. It must exceed so many standard errors to be seen.
COLLAPSE_SIZE, COLLAPSE_Z = 2.0, 2.0
# The standard errors by which excluded rows are clearly worse.
CLEAR_Z = 3.0
# More isolated collapses than this among the recent periods may be a degradation.
MAX_RECENT_OUTLIERS = 2
# In units of the model's scale. A large change must be less probable than a small one to be dismissed.
MAX_EXPECTED_HARM = 0.2
MAX_REPLAYED_PERIODS = 2000
# Two changes whose onsets are at most so many periods apart count as simultaneous.
ONSET_TOLERANCE = 2
# The outcome rate is no measure of the model, so only a lasting change of so many logits is reported.
MIN_OUTCOME_RATE_CHANGE = 0.35
# It also gets only this proportion of a metric's rate of false alerts.
OUTCOME_RATE_WEIGHT = 0.25


def check_series(monitor: Monitor, evaluation: Evaluation) -> CheckResult:
    """Return the performance and shift alerts of evaluation, and where each of its overall series stands."""
    all_series = [*evaluation.series, *_list_outcome_rate(evaluation)]
    if not all_series:
        return CheckResult()
    observed = [observe_series(series, evaluation, monitor.timeline) for series in all_series]
    parts = [item.observations for item in observed]
    if len(all_series) > len(evaluation.series):
        parts[-1] = parts[-1].select(slice(1))._replace(min_effect=np.array([MIN_OUTCOME_RATE_CHANGE]))
    observations, rates, needs_state = monitor.split_budget(parts, None)
    groups = np.concatenate([np.arange(len(part.value)) for part in parts])
    needs_state[len(evaluation.series) * len(evaluation.aggregate.groups) :] = False
    rates[len(evaluation.series) * len(evaluation.aggregate.groups) :] *= OUTCOME_RATE_WEIGHT
    tracks = _find_tracks(monitor, observations, rates, needs_state, groups)

    result = CheckResult()
    for series, item, start in zip(all_series, observed, np.flatnonzero(groups == 0)):
        series_tracks = tracks[start : start + len(evaluation.aggregate.groups)]
        result += _collect_alerts(series, series_tracks, monitor, evaluation)
        if needs_state[start]:
            result += _assess_state(series, item, series_tracks[0], monitor, evaluation)
    return result


def _list_outcome_rate(evaluation: Evaluation) -> list[SeriesSpec]:
    """Return the series outcome_rate if evaluation is of a binary task with labels that does not ask for it."""
    config = evaluation.config
    if not config.task.is_binary or not config.labels or any(series.code == "PR" for series in evaluation.series):
        return []
    metric = METRIC_BY_NAME["PR"]
    series = SeriesSpec(OUTCOME_RATE, "Outcome rate", 0, metric.formula(FormulaContext(True, [], 1)), metric)
    return correct_series([series], evaluation.labelling)[0]


def _find_tracks(
    monitor: Monitor, observations: Observations, rates: Array, needs_state: Array, groups: Array
) -> list[Track]:
    """Return the model's Track of each line. Under another ALERT_METHOD the episodes are that detector's."""
    config, timeline = monitor.binned.config, monitor.timeline
    options = monitor.get_options(ACCEPT_AFTER)
    if config.alert_method == "changepoint":
        return find_episodes(observations, timeline.periods, rates, options, needs_state)
    lines = np.flatnonzero(needs_state).tolist()
    # Without a budget the model opens no episode, and so is not replayed through very many fine bins.
    budget = rates[lines] * (len(timeline.is_included) <= MAX_REPLAYED_PERIODS) + 1e-100
    tracks = dict(zip(lines, find_episodes(observations.select(lines), timeline.periods, budget, options, True)))
    detected = run_detector(
        config.alert_method, observations, timeline.periods, timeline.is_reference, rates, groups, config.season_length
    )
    return [tracks.get(line, Track())._replace(episodes=episodes) for line, episodes in enumerate(detected)]


def _collect_alerts(
    series: SeriesSpec, tracks: Sequence[Track], monitor: Monitor, evaluation: Evaluation
) -> CheckResult:
    """Return the alerts of series from its tracks, one for each group. An episode with another cause is a blocker."""
    kind = "performance" if is_performance(series) else "shift"
    bins, result = evaluation.monitoring, CheckResult()
    is_biased = series.needs_labels and series.name not in bins.unbiased_series
    for group, track in enumerate(tracks):
        for episode in monitor.select_episodes(track, group):
            nearby = bins.is_relabelled[group, max(episode.since - ONSET_TOLERANCE, 0) :]
            before = bins.is_relabelled[group, : max(episode.since - ONSET_TOLERANCE, 0)]
            cause = None
            if is_biased and nearby[: 2 * ONSET_TOLERANCE + 1].any() and not before[-1:].any():
                cause = Cause.RELABELLED
            elif monitor.is_reference_chosen and episode.detected < evaluation.first_monitored_bin:
                cause = Cause.REFERENCE_CHANGED
            if series.name == OUTCOME_RATE and episode.last == episode.since:
                continue
            if cause is None:
                result.alerts.append(_make_series_alert(kind, series, group, episode, monitor, evaluation))
            elif kind == "performance" and episode.until is None:
                since = episode.since if episode.since >= 0 else None
                result.blockers.append(Limitation(cause, (series.name,), since))
    return result


def _make_series_alert(
    kind: str, series: SeriesSpec, group: int, episode: Episode, monitor: Monitor, evaluation: Evaluation
) -> Alert:
    episode = episode._replace(since=max(episode.since, 0))
    value = compute_pooled_value(series, group, monitor.get_mask(episode.since, episode.last), evaluation)
    pooled = evaluation.get_pooled_reference(series)
    assert pooled is not None
    # The baseline is the reference, unless a better level has replaced it or the episode began before its end.
    reference_start = int(monitor.timeline.is_reference.argmax()) - monitor.timeline.offset
    is_moved = episode.baseline_start > reference_start + ONSET_TOLERANCE
    if find_new_segments(evaluation)[group]:
        reference = evaluation.reference_values[series.name][0]
    elif is_moved or episode.since < evaluation.first_monitored_bin - 1:
        mask = monitor.get_mask(episode.baseline_start, episode.since - 1)
        reference = compute_pooled_value(series, group, mask, evaluation)
    elif series.name in evaluation.reference_values:
        reference = evaluation.reference_values[series.name][group]
    else:
        reference = series.formula.compute_values(pooled)[group]
    is_charted = series.name in evaluation.series_info
    by_bin = None if is_charted else series.formula.compute_values(evaluation.primary.select_overall())
    return make_alert(kind, series.name, group, episode, (reference, value), evaluation, by_bin=by_bin)


def compute_pooled_value(
    series: SeriesSpec, group: int, mask: Array, evaluation: Evaluation, bins: Bins | None = None
) -> float:
    """Return series for group over the evaluable bins of mask, or NaN if it is withheld.

    bins are by default the monitoring bins of evaluation. The value of a total is its mean for one primary bin.
    """
    bins, formula = bins or evaluation.monitoring, series.formula
    is_evaluable = bins.get_evaluable_mask(series)[group]
    pooled = bins.pool_group(mask & is_evaluable, group)
    if is_below_min_rows(formula.count_rows(pooled), pooled.group, evaluation.config)[0]:
        return np.nan
    if not formula.is_total:
        return float(formula.compute_values(pooled)[0])
    # An empty week is part of its month's total.
    is_empty = (
        (bins.row_counts[group] == 0) & ~bins.is_partial & ~bins.is_pending[group] & (bins is not evaluation.primary)
    )
    totals = formula.compute_values(bins.rollup).reshape(-1, len(mask))[group]
    totals = np.where(is_empty | formula.empty_is_zero, np.nan_to_num(totals), totals)[mask & (is_evaluable | is_empty)]
    return float(divide(np.nansum(totals), np.isfinite(totals).sum())) * count_bins_per_primary(bins, evaluation)


def count_bins_per_primary(bins: Bins, evaluation: Evaluation) -> float:
    """Return how many of bins make one primary bin of evaluation."""
    return evaluation.primary.get_mean_length() / bins.get_mean_length()


def _assess_state(
    series: SeriesSpec, observed: ObservedSeries, track: Track, monitor: Monitor, evaluation: Evaluation
) -> CheckResult:
    """Return where series stands for all rows, with a blocker if its performance is not evidently unchanged."""
    state, timeline, names = track.state, monitor.timeline, (series.name,)
    is_observed = np.isfinite(observed.observations.value[0])
    if state is None or not is_observed[timeline.periods.reference_count :].any():
        return CheckResult(blockers=[Limitation(Cause.TOO_FEW_ROWS, names)] if is_performance(series) else [])
    mask = monitor.get_mask(state.recent_start - timeline.offset, evaluation.monitoring.calendar.size)
    is_open = any(episode.until is None for episode in track.episodes)
    if track.baseline_start > timeline.is_reference.argmax() + ONSET_TOLERANCE and not is_open:
        # A better level has become the baseline. The gain is still reported, against the reference at 0.
        state = state._replace(baseline=0.0, change=state.baseline + state.change)
    change = _convert_state(state, observed, get_normal_critical_value(evaluation.config.confidence))
    if series.formula.is_total:
        factor = count_bins_per_primary(evaluation.monitoring, evaluation)
        change = SeriesChange(np.nan, factor * change.change, factor * change.change_low, factor * change.change_high)
    change = change._replace(
        recent=compute_pooled_value(series, 0, mask, evaluation),
        recent_bin_count=int(is_observed[state.recent_start :].sum()),
    )
    result = CheckResult(tested=[series.name], changes=[(series.name, change)])
    if not is_performance(series) or is_open:
        return result
    worst = series.formula.bounds[:: series.direction or 1][0]
    if series.direction and evaluation.reference_values[series.name][0] == worst:
        result.blockers.append(Limitation(Cause.AT_WORST, names))
    elif _may_be_degraded(state):
        result.blockers.append(Limitation(Cause.POSSIBLY_DEGRADED, names))
    elif COLLAPSE_Z * state.recent_error > _get_collapse_size(series, observed.scale):
        result.blockers.append(Limitation(Cause.TOO_FEW_ROWS, names))
    return result


def _may_be_degraded(state: State) -> bool:
    """Return whether harm in state is too probable, too large if true, or too often repeated for the status ok."""
    return (
        state.harm_probability > IMPROBABLE
        or state.expected_harm > MAX_EXPECTED_HARM
        or state.outlier_count > MAX_RECENT_OUTLIERS
    )


def _get_collapse_size(series: SeriesSpec, scale: Scale) -> float:
    """Return the size of a collapse of series for all rows, on scale."""
    worst, best = series.formula.bounds[:: series.direction or 1]
    if not series.direction or np.isinf(worst - best):
        return COLLAPSE_SIZE
    size = np.minimum(COLLAPSE_OF_RANGE * abs(best - worst), COLLAPSE_OF_DISTANCE * np.abs(scale.level - worst))
    return abs(scale.transform(scale.level - series.direction * size)[0, 0])


def _convert_state(state: State, observed: ObservedSeries, critical_value: float) -> SeriesChange:
    """Return the change of state, its interval of critical_value standard errors and the detectable size, in units."""
    margin, worse = critical_value * state.change_error, observed.observations.worse[0] or 1
    changes = np.array([0, state.change, state.change - margin, state.change + margin, worse * state.detectable])
    baseline, *levels = observed.restore_units(state.baseline + changes)
    change, first, second, detectable = (float(level - baseline) for level in levels)
    return SeriesChange(np.nan, change, min(first, second), max(first, second), abs(detectable))


def check_excluded_rows(monitor: Monitor, evaluation: Evaluation, untimed: Rollup | None) -> CheckResult:
    """Test the rows without a usable time, and those with outlier timestamps, as one more period each."""
    bins, timeline = evaluation.monitoring, monitor.timeline
    excluded = [untimed] if untimed else []
    excluded += [bins.pool(bins.is_outlier, 1)] if bins.is_outlier.any() else []
    worse_names = []
    for series in filter(is_performance, evaluation.series) if excluded else ():
        pooled, padding = evaluation.get_pooled_reference(series), np.zeros(len(excluded), bool)
        assert pooled is not None
        if series.formula.is_total:
            continue
        rollups = [*(source.select_overall() for source in timeline.sources), *excluded]
        signal = compute_signal(series.formula, rollups, pooled, np.zeros(1, int))
        is_reference = np.append(timeline.is_reference, padding)
        reference_length = np.where(is_reference, np.append(timeline.periods.length, padding), np.nan)
        level = series.formula.compute_values(pooled)[:1, None]
        observations = observe_signal(
            signal, level, reference_length, series, evaluation.config.min_change
        ).observations
        residuals = standardize_residuals(observations, is_reference)
        harm = observations.compute_harm(residuals.deviation) - observations.min_effect[:, None]
        if ((harm > 0) & (np.abs(residuals.z_score) > CLEAR_Z))[0, -len(excluded) :].any():
            worse_names.append(series.name)
    return CheckResult(blockers=[Limitation(Cause.EXCLUDED_ROWS_WORSE, tuple(worse_names))] if worse_names else [])


def check_estimates(monitor: Monitor, evaluation: Evaluation) -> CheckResult:
    """Return a shift alert for each estimate of evaluation that has got worse."""
    estimator, bins = evaluation.estimator, evaluation.monitoring
    all_series = [series for series in select_estimated_series(evaluation.config) if series.direction]
    if estimator is None or not all_series:
        return CheckResult()
    parts = list(_observe_estimates(all_series, monitor, evaluation))
    result = CheckResult(tested=[get_estimate_name(series.name) for series in all_series])
    for series, episodes in zip(all_series, monitor.find_alerts(parts, "estimates")):
        for _, episode in episodes:
            episode = episode._replace(since=max(episode.since, evaluation.first_monitored_bin))
            value = estimator.estimate(bins.pool(monitor.get_mask(episode.since, episode.last), 1))[0][series.name][0]
            levels = evaluation.reference_values[series.name][0], value
            if episode.detected >= episode.since and series.direction * (levels[0] - value) > 0:
                result.alerts.append(
                    make_alert("shift", get_estimate_name(series.name), 0, episode, levels, evaluation)
                )
    return result


def _observe_estimates(
    all_series: Sequence[SeriesSpec], monitor: Monitor, evaluation: Evaluation
) -> Iterator[Observations]:
    """Yield each series of all rows with its realised values in the reference, and its estimates after it.

    An estimate is given the sampling variance of the metric itself, which exceeds its own.
    """
    assert evaluation.estimator is not None
    timeline, padding = monitor.timeline, np.zeros(monitor.timeline.offset)
    estimates, row_counts = evaluation.estimator.estimate(evaluation.monitoring.select_overall())
    is_estimated = (np.arange(len(timeline.is_included)) >= timeline.periods.reference_count) & timeline.is_included
    for series in all_series:
        pooled = evaluation.get_pooled_reference(series)
        assert pooled is not None
        rollups = [source.select_overall() for source in timeline.sources]
        signal = compute_signal(series.formula, rollups, pooled, np.zeros(1, int))
        level = evaluation.reference_values[series.name][:1, None]
        deviation = (np.append(padding, estimates[series.name]) - level) / signal.scale
        size = signal.reference_size * np.append(padding, row_counts) / pooled.used[0]
        signal = signal._replace(
            deviation=np.where(is_estimated, deviation, np.where(timeline.is_reference, signal.deviation, np.nan)),
            size=np.where(is_estimated, size, signal.size),
        )
        reference_length = np.where(timeline.is_reference, timeline.periods.length, np.nan)
        yield observe_signal(signal, level, reference_length, series, evaluation.config.min_change).observations
