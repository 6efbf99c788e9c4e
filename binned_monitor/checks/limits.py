"""Checks series against their fixed LIMITS. This needs no statistics and no reference."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from binned_monitor.checks.performance import compute_pooled_value
from binned_monitor.checks.records import (
    Alert,
    Cause,
    CheckResult,
    Limitation,
    RatioTerms,
    convert_episode,
    make_alert,
)
from binned_monitor.config.job_config import RATIO_SUFFIX, Limit, SeriesSpec, resolve_limits
from binned_monitor.core.arrays import Array, divide, fill_non_finite
from binned_monitor.core.calendar import WEEK
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_values
from binned_monitor.evaluate.binned import PRIMARY
from binned_monitor.evaluate.bins import Bins, is_below_min_rows
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.observations import find_first_bin
from binned_monitor.stats.episodes import RECENT_PERIOD_COUNT, Episode


def check_limits(evaluation: Evaluation) -> CheckResult:
    """Return an alert for each breach of a limit in evaluation."""
    series_by_name = {series.name: series for series in evaluation.series}
    result = CheckResult()
    for limit in resolve_limits(evaluation.config):
        if limit.name not in evaluation.grids[PRIMARY]:
            # Only the rows show a column's kind, and so which distances it has.
            names = format_values(evaluation.grids[PRIMARY], 20)
            raise MonitorError(f"LIMITS: {limit.name!r} is not a series of this job. Choose from {names}.")
        if limit.on_ratio:
            result += _check_ratios(limit, series_by_name[limit.name], evaluation)
        else:
            result += _check_bins(limit, series_by_name.get(limit.name), evaluation)
        name = limit.name + RATIO_SUFFIX * limit.on_ratio
        if name not in result.tested:
            result.blockers.append(Limitation(Cause.NO_LIMIT_VALUE, (name,)))
    return result


def _check_bins(limit: Limit, series: SeriesSpec | None, evaluation: Evaluation) -> CheckResult:
    """Test limit in each primary bin. series is None for one that no parameter names, such as a distance."""
    bins = evaluation.primary
    is_evaluated = ~bins.is_outlier & (bins.calendar.edges[:-1] >= (evaluation.config.reference_start or -np.inf))
    values = evaluation.grids[PRIMARY][limit.name].value[0]
    if series:
        values = np.nan_to_num(values) if series.formula.empty_is_zero else values
        is_evaluated &= bins.get_evaluable_mask(series)[0]
    elif evaluation.series_info[limit.name].role == "drift" and bins.calendar.size:
        # A distance grows as the rows get fewer, so the rows of a few days would pass any limit.
        row_counts = bins.row_counts[0]
        is_evaluated &= ~bins.is_partial | (row_counts >= np.median(row_counts[row_counts > 0]) / 2)
    values = np.where(is_evaluated, values, np.nan)
    # The first few rows of a bin are no sign of recovery.
    is_inside = (values >= limit.low) & (values <= limit.high)
    alerts = []
    for dates in _find_breaches(np.where(bins.is_partial & is_inside, np.nan, values), limit):
        index = np.arange(bins.calendar.size)
        mask = (index >= dates.since) & (index <= dates.last) & ~np.isnan(values)
        value = compute_pooled_value(series, 0, mask, evaluation, bins) if series else float(values[mask].mean())
        levels = limit.high if dates.sign > 0 else limit.low, value
        episode = convert_episode(dates, evaluation, to_primary=False)
        alerts.append(make_alert("limit", limit.name, 0, episode, levels, evaluation, dates))
    return CheckResult(alerts, tested=[] if np.isnan(values).all() else [limit.name])


def _find_breaches(values: Array, limit: Limit) -> Iterator[Episode]:
    """Yield the runs of values on one side of limit. A NaN neither opens nor closes one."""
    index = np.flatnonzero(~np.isnan(values)).tolist()
    side = (values[index] > limit.high).astype(int) - (values[index] < limit.low)
    starts = np.append(np.flatnonzero(np.diff(side, prepend=0)), len(side)).tolist()
    for start, end in zip(starts, starts[1:]):
        if side[start]:
            until = index[end] if end < len(side) else None
            yield Episode(index[start], index[start], index[end - 1], until, int(side[start]))


def _check_ratios(limit: Limit, series: SeriesSpec, evaluation: Evaluation) -> CheckResult:
    """Test each segment's value over that of its column's largest, in all monitored bins and in the recent ones."""
    bins, groups, name = evaluation.monitoring, evaluation.aggregate.groups, series.name + RATIO_SUFFIX
    bin_index = np.arange(bins.calendar.size)
    is_judged = bins.get_evaluable_mask(series) & (bin_index >= find_first_bin(bins, evaluation.config.reference_start))
    monitored = np.flatnonzero(is_judged[0] & (bin_index >= evaluation.first_monitored_bin)).tolist()
    largest_by_column: dict[str, int] = {}
    for group in np.argsort(-bins.row_counts.sum(axis=1), kind="stable").tolist():
        largest_by_column.setdefault(groups[group].column, group)
    largest = np.array([largest_by_column[group.column] for group in groups])

    @lru_cache(maxsize=None)
    def compute_ratios(start: int) -> tuple[Array, Array]:
        pooled = bins.pool(is_judged & (bin_index >= start))
        is_withheld = is_below_min_rows(series.formula.count_rows(pooled), pooled.group, evaluation.config)
        values = np.where(is_withheld, np.nan, series.formula.compute_values(pooled))
        return values, np.where(largest == np.arange(len(groups)), np.nan, divide(values, values[largest]))

    alerts: dict[int, Alert] = {}
    recent_count = max(round(RECENT_PERIOD_COUNT * WEEK / bins.get_mean_length()), 1) if monitored else 0
    starts = monitored[:1] + monitored[-recent_count:][:1]
    for start in starts:
        ratios = compute_ratios(start)[1]
        for group in set(np.flatnonzero((ratios < limit.low) | (ratios > limit.high)).tolist()) - alerts.keys():
            sign, bound = (1, limit.high) if ratios[group] > limit.high else (-1, limit.low)
            since = _find_onset(series, bins, is_judged[group], [group, largest[group]], bound, sign)
            # The rows since the onset describe the breach best, unless they are so few that they are withheld.
            is_breached_since = sign * (compute_ratios(max(since, start))[1][group] - bound) > 0
            values, shown = compute_ratios(max(since, start) if is_breached_since else start)
            episode = Episode(since, monitored[-1], monitored[-1], None, sign)
            grid = evaluation.grids[PRIMARY][series.name].value
            by_bin, levels = divide(grid[group], grid[largest[group]]), (bound, shown[group])
            terms = RatioTerms(values[group], int(largest[group]), values[largest[group]])
            alerts[group] = make_alert("limit", name, group, episode, levels, evaluation, by_bin=by_bin, ratio=terms)
    is_tested = any(not np.isnan(compute_ratios(start)[1]).all() for start in starts)
    return CheckResult([alerts[group] for group in sorted(alerts)], tested=[name] if is_tested else [])


def _find_onset(series: SeriesSpec, bins: Bins, mask: Array, groups: list[int], bound: float, sign: int) -> int:
    """Return the index in mask from which a ratio's excess over bound has the largest sum (Page, 1954).

    The ratio is that of series in the two groups of bins. sign is 1 for an upper bound and -1 for a lower one.
    """
    # A grid would withhold most bins of a small segment. Only the date is reported, so these values can be used.
    value, largest_value = series.formula.compute_values(bins.rollup).reshape(bins.row_counts.shape)[groups]
    excess = sign * (value - bound * largest_value) * np.sign(largest_value) * bins.row_counts[groups[0]]
    sums_to_end = np.cumsum(fill_non_finite(excess[mask], 0)[::-1])[::-1]
    return int(np.flatnonzero(mask)[sums_to_end.argmax()])
