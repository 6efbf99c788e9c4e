"""Checks the data around the model: the number of rows, missing values, labelling, and the age of the last row."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Callable, NamedTuple, Tuple

import numpy as np
import pandas as pd

from binned_monitor.aggregate.aggregate import MISSING_SEGMENT, Rollup
from binned_monitor.aggregate.specs import STATES, UNRECOGNISED
from binned_monitor.checks.performance import count_bins_per_primary
from binned_monitor.checks.records import (
    DATA_AGE,
    LABELLED,
    MISSING_SUFFIX,
    ROWS,
    UNSCORED,
    Alert,
    Cause,
    CheckResult,
    Limitation,
    make_alert,
)
from binned_monitor.core.arrays import Array, divide
from binned_monitor.core.calendar import DAY
from binned_monitor.evaluate.binned import BinnedData
from binned_monitor.evaluate.bins import Bins, is_below_min_rows
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.monitor import Monitor
from binned_monitor.evaluate.observations import MIN_REFERENCE_ROWS
from binned_monitor.metrics.drift import make_drift_spec
from binned_monitor.stats.episodes import TREND_HORIZON, Episode
from binned_monitor.stats.observations import (
    WEEKS_PER_YEAR,
    LogScale,
    Observations,
    Scale,
    estimate_proportion,
    observe,
)
from binned_monitor.stats.residuals import compute_median

# The smallest material changes: a factor in the rows, a rise in the missing rate, a proportion of the labelled rate.
MIN_VOLUME_FACTOR, MIN_MISSING_RISE, MIN_LABELLED_CHANGE = 1.4, 0.02, 0.05
# A period counts as having at least this proportion of the reference's rows, so that an outage has a logarithm.
MIN_VOLUME_PROPORTION = 0.03
# The periods after which a rise in the rows is the new level.
ACCEPT_VOLUME_AFTER = 13
# A change in the rows is a season if they moved this proportion as far a year before, give or take so many weeks.
SEASON_PROPORTION, SEASON_TOLERANCE = 0.7, 3

# From bins to the counted rows and all rows, each with a line for every group or for all rows alone.
CountRows = Callable[[Bins], Tuple[Array, Array]]


class Rate(NamedTuple):
    """A proportion of the real rows, whatever their weights."""

    name: str
    count_rows: CountRows
    column: str | None = None
    stratum: int | None = None


def check_volume(monitor: Monitor, evaluation: Evaluation) -> CheckResult:
    """Return an alert for each sudden change in the rows of evaluation, or in a segment's proportion of them."""
    if any(series.code == "N" for series in evaluation.series):
        return CheckResult()
    row_counts = _count_weekly_rows(monitor)
    # A segment is followed from the week after its first rows.
    row_counts[1:][np.nan_to_num(row_counts[1:]).cumsum(axis=1) <= row_counts[1:]] = np.nan
    is_start = np.cumsum(np.isfinite(row_counts), axis=1) <= TREND_HORIZON
    level = np.maximum(compute_median(np.where(is_start, row_counts, np.nan))[:, None], 1)
    # A segment is scaled to a constant total, so that a change in all rows is reported once.
    exposure = np.vstack([np.ones(row_counts.shape[1]), *[row_counts[0] / level[0]] * (len(level) - 1)])
    values = np.maximum(divide(row_counts, exposure), MIN_VOLUME_PROPORTION * level)
    observations = observe(values, level / exposure, LogScale(level, 1), level * np.log(MIN_VOLUME_FACTOR))

    alerts, offset = [], monitor.timeline.offset
    (episodes,) = monitor.find_alerts([observations], "rows", monitor.get_options(ACCEPT_VOLUME_AFTER, has_trend=True))
    for group, episode in episodes:
        since, last = episode.since + offset, episode.last + offset
        before = compute_median(row_counts[group, :since][np.isfinite(row_counts[group, :since])][-TREND_HORIZON:])
        during = pd.Series(row_counts[group, since : last + 1]).mean()
        has_moved = episode.sign * np.log(during / before) > np.log(MIN_VOLUME_FACTOR)
        is_seasonal = _is_seasonal(observations.value[group], episode.shift(offset), monitor.timeline.periods.per_year)
        if has_moved and episode.since >= 0 and not is_seasonal and not _is_replaced(group, episode, evaluation):
            factor = count_bins_per_primary(evaluation.monitoring, evaluation) / _count_periods_per_week(monitor)
            counts = before, during, evaluation.primary.row_counts[group]
            before, during, by_bin = (_withhold(count, count, group, evaluation) for count in counts)
            levels = float(before * factor), float(during * factor)
            alerts.append(make_alert("data", ROWS, group, episode, levels, evaluation, by_bin=by_bin))
    return CheckResult(alerts)


def _count_periods_per_week(monitor: Monitor) -> int:
    """Return how many periods of monitor make a week, or 1 if they are longer."""
    return max(round(monitor.timeline.periods.per_year / WEEKS_PER_YEAR), 1)


def _count_weekly_rows(monitor: Monitor) -> Array:
    """Return each group's rows a week, in every period that ends a complete week, and NaN in the others."""
    timeline, periods = monitor.timeline, monitor.timeline.periods
    is_complete = timeline.concatenate(lambda bins: ~bins.is_partial) & timeline.is_included
    # Training data says nothing about the number of rows in production, unless production directly follows it.
    offset = timeline.offset
    if offset and abs(periods.start[offset] - periods.start[offset - 1] - periods.length[offset - 1]) > 1:
        is_complete[:offset] = False
    row_counts = np.where(is_complete, timeline.concatenate(lambda bins: bins.row_counts) / periods.length, np.nan)
    step = _count_periods_per_week(monitor)
    weekly, week_count = np.full(row_counts.shape, np.nan), row_counts.shape[1] // step
    weekly[:, step - 1 :: step] = row_counts[:, : week_count * step].reshape(len(weekly), week_count, step).sum(axis=2)
    return weekly


def _is_seasonal(values: Array, episode: Episode, periods_per_year: float) -> bool:
    """Return whether values moved nearly as far as in episode at the same time a year before."""
    lag, tolerance = round(periods_per_year), round(SEASON_TOLERANCE * periods_per_year / WEEKS_PER_YEAR)
    if episode.since < lag or episode.last - episode.since >= lag:
        return False
    signed = pd.Series(episode.sign * values)
    extremes = signed.rolling(2 * tolerance + 1, min_periods=1, center=True).max()
    horizon = math.ceil(TREND_HORIZON * periods_per_year / WEEKS_PER_YEAR)

    def measure_move(levels: pd.Series, start: int, margin: int) -> float:
        before = signed.iloc[max(start - horizon - margin, 0) : max(start, 1)].median()
        return levels.iloc[start : start + episode.last - episode.since + 1].mean() - before

    earlier_move = measure_move(extremes, episode.since - lag, 2 * tolerance)
    return bool(earlier_move >= SEASON_PROPORTION * measure_move(signed, episode.since, 0))


def _is_replaced(group: int, episode: Episode, evaluation: Evaluation) -> bool:
    """Return whether group lost its rows during episode to a new segment of its column, such as a new version."""
    groups, row_counts = evaluation.aggregate.groups, evaluation.monitoring.row_counts
    is_sibling = np.array([other.column == groups[group].column and other.value != MISSING_SEGMENT for other in groups])
    is_new = is_sibling & (row_counts[:, : max(episode.since - TREND_HORIZON, 1)].sum(axis=1) < MIN_REFERENCE_ROWS)
    gain = row_counts[is_new, episode.since : episode.last + 1].sum(axis=0).mean()
    before = row_counts[group, max(episode.since - TREND_HORIZON, 0) : episode.since + 1].max()
    return bool(group and episode.sign < 0 and gain > before * (1 - 1 / MIN_VOLUME_FACTOR) / 2)


def _withhold(values: Array, row_counts: Array, group: int, evaluation: Evaluation) -> Array:
    return np.where(is_below_min_rows(row_counts, np.array(group), evaluation.config), np.nan, values)


def list_missing_rates(binned: BinnedData, drift_kinds: dict[str, str]) -> list[Rate]:
    """Return the rates of rows without a prediction, or without a value in a column that the job of binned watches."""
    config, group_count = binned.config, len(binned.aggregate.groups)

    def count(count_missing: Callable[[Rollup], Array], bins: Bins) -> tuple[Array, Array]:
        return count_missing(bins.rollup).reshape(group_count, -1), bins.row_counts

    def count_segment(group: int, bins: Bins) -> tuple[Array, Array]:
        return bins.row_counts[group : group + 1], bins.row_counts[:1]

    def count_drift_column(column: str, rollup: Rollup) -> Array:
        spec = make_drift_spec(column, drift_kinds[column])
        if rollup.has_accumulator(spec, by_group_bin=True):
            return rollup.rows - rollup[spec].n
        # A saved reference that holds the column pooled still gives its overall rate.
        return rollup.rows * (1 - rollup[spec].n.sum() / rollup.rows[rollup.group == 0].sum())

    by_column: dict[str, CountRows] = {}
    for index, group in enumerate(binned.aggregate.groups):
        if len(group.conditions) == 1 and group.value == MISSING_SEGMENT:
            by_column[group.column] = partial(count_segment, index)
    aggregations = [series.formula for series in binned.series if not series.metric]
    for (column, _), formula in zip(config.numeric_aggs_to_calc, aggregations):
        # A count of distinct or present values rests on all rows, and so shows no missing ones.
        if column not in by_column or (formula.count_rows(binned.overall.rollup) < binned.overall.rollup.rows).any():
            by_column[column] = partial(count, partial(lambda f, rollup: rollup.rows - f.count_rows(rollup), formula))
    by_column.update({column: partial(count, partial(count_drift_column, column)) for column in drift_kinds})
    rates = [Rate(column + MISSING_SUFFIX, function, column) for column, function in by_column.items()]
    if config.metrics:
        rates.insert(0, Rate(UNSCORED, partial(count, lambda rollup: rollup[STATES].table[UNRECOGNISED])))
    return [rate for rate in rates if rate.count_rows(binned.monitoring)[0].any()]


def _count_by_period(rate: Rate, monitor: Monitor) -> Array:
    """Return the counted rows and all rows of rate, stacked, in the periods of monitor."""
    return monitor.timeline.concatenate(lambda bins: np.array(rate.count_rows(bins))) * monitor.timeline.is_included


def observe_rate(rate: Rate, monitor: Monitor) -> Observations:
    """Return rate in the periods of monitor, on a linear scale, which suits a rate that is usually 0 or 1."""
    timeline = monitor.timeline
    counts, totals = _count_by_period(rate, monitor)
    is_start = np.arange(counts.shape[1]) < timeline.periods.reference_count
    # A segment that the reference lacks continues the reference periods of all rows.
    is_borrowed = ((totals * is_start).sum(axis=1, keepdims=True) < MIN_REFERENCE_ROWS) & is_start
    counts, totals = np.where(is_borrowed, counts[0], counts), np.where(is_borrowed, totals[0], totals)
    level = estimate_proportion(counts, totals, is_start)
    bounded = np.clip(level, MIN_MISSING_RISE, 1 - MIN_MISSING_RISE)
    variance = bounded * (1 - bounded)
    if rate.stratum is None:
        unit, min_change, worse = np.full_like(level, 0.5), np.full_like(level, MIN_MISSING_RISE), 1
    else:
        unit, min_change, worse = np.maximum(level, 0.1), MIN_LABELLED_CHANGE * bounded, 0
    scale = Scale(level, unit, (1 - 2 * bounded) / variance)
    return observe(divide(counts, totals), divide(variance, totals), scale, min_change, worse)


def check_missing_values(monitor: Monitor, evaluation: Evaluation) -> CheckResult:
    """Return an alert for each rise in the rows of evaluation that lack a prediction or a watched value."""
    kinds = {drift.distribution.column: drift.distribution.kind for drift in evaluation.drifts}
    rates = list_missing_rates(evaluation, kinds)
    return CheckResult(list(_check_rates(rates, "missing", monitor, evaluation)))


def check_labelling(monitor: Monitor, evaluation: Evaluation) -> CheckResult:
    """Return an alert for each change in which rows of evaluation get labels, apart from labels that are late."""
    labelling, monitoring = evaluation.labelling, evaluation.monitoring
    if labelling.strata is None:
        return CheckResult()

    def count(stratum: int, bins: Bins) -> tuple[Array, Array]:
        is_late = bins.is_delayed | bins.find_trailing_pending()
        labelled, total = (counts[stratum] * ~is_late for counts in labelling.count_labels(bins))
        return labelled, total

    strata = range(len(labelling.count_labels(monitoring).total))
    rates = [Rate(LABELLED, partial(count, stratum), stratum=stratum) for stratum in strata]
    has_late_labels = (monitoring.find_trailing_pending() & ~monitoring.is_delayed).any(axis=1)
    alerts: list[Alert] = []
    for alert in sorted(_check_rates(rates, "labelled", monitor, evaluation), key=lambda alert: alert.group or 0):
        # A shortfall that runs into the pending bins is their beginning. One change shows in several strata and groups.
        is_late = alert.is_open and alert.episode.sign < 0 and has_late_labels[alert.group or 0]
        is_repeated = any(
            other.group in (0, alert.group)
            and other.episode.sign == alert.episode.sign
            and other.episode.since <= alert.episode.last
            and alert.episode.since <= other.episode.last
            for other in alerts
        )
        if not is_late and not is_repeated:
            alerts.append(alert)
    return CheckResult(alerts)


def _check_rates(rates: list[Rate], check: str, monitor: Monitor, evaluation: Evaluation) -> Iterator[Alert]:
    """Yield the alerts on rates under the budget of check."""
    timeline = monitor.timeline
    for rate, episodes in zip(rates, monitor.find_alerts([observe_rate(rate, monitor) for rate in rates], check)):
        if not episodes:
            continue
        counts, totals = _count_by_period(rate, monitor)
        chart_counts, chart_totals = rate.count_rows(evaluation.primary)
        for group, episode in episodes:
            index = np.arange(counts.shape[1]) - timeline.offset
            is_before = (index < episode.since) & (index + timeline.offset < timeline.periods.reference_count)
            is_during = (index >= episode.since) & (index <= episode.last)
            baseline_group = group if totals[group, is_before].sum() >= MIN_REFERENCE_ROWS else 0
            before = float(divide(counts[baseline_group, is_before].sum(), totals[baseline_group, is_before].sum()))
            row_count = totals[group, is_during].sum()
            during = float(_withhold(divide(counts[group, is_during].sum(), row_count), row_count, group, evaluation))
            if episode.detected >= 0 or episode.until is None:
                episode = episode._replace(since=max(episode.since, 0), detected=max(episode.detected, 0))
                by_bin = _withhold(divide(chart_counts, chart_totals)[group], chart_totals[group], group, evaluation)
                alert = make_alert("data", rate.name, group, episode, (before, during), evaluation, by_bin=by_bin)
                yield replace(alert, column=rate.column, stratum=rate.stratum)


def check_data_age(evaluation: Evaluation) -> CheckResult:
    """Return an alert and a blocker if the last row of evaluation is older today than MAX_DATA_AGE."""
    max_age, span = evaluation.config.max_data_age, evaluation.span
    if max_age is None or span is None:
        return CheckResult()
    now = pd.Timestamp.now(evaluation.config.timezone).tz_localize(None).value // 1000
    # A date without a time of day stands for its entire day.
    last = span.last + DAY * (span.last % DAY == 0)
    if last >= max_age.subtract_from(now):
        return CheckResult()
    index = evaluation.monitoring.end - 1
    days = (now - max_age.subtract_from(now)) / DAY, (now - span.last) / DAY
    by_bin = np.full(evaluation.primary.calendar.size, np.nan)
    alert = make_alert("data", DATA_AGE, 0, Episode(index, index, index, None, 1), days, evaluation, by_bin=by_bin)
    return CheckResult([alert], blockers=[Limitation(Cause.STALE)])
