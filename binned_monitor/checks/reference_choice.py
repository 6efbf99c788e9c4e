"""Chooses the default reference, and excludes the outlying bins of any reference."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from binned_monitor.checks.coverage import get_min_bins
from binned_monitor.checks.data_quality import list_missing_rates, observe_rate
from binned_monitor.checks.drift import compute_excess_distance, observe_drift
from binned_monitor.checks.performance import ACCEPT_AFTER, MAX_REPLAYED_PERIODS, ONSET_TOLERANCE
from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.arrays import Array
from binned_monitor.core.calendar import DAY, YEAR, format_day
from binned_monitor.core.errors import MonitorError
from binned_monitor.evaluate.binned import BinnedData
from binned_monitor.evaluate.drift import ColumnDrift
from binned_monitor.evaluate.monitor import Monitor
from binned_monitor.evaluate.observations import find_first_bin, is_performance, observe_series
from binned_monitor.reference.reference import Origin, Reference, build_reference_from_period, exclude_bins
from binned_monitor.scan.scan import ScanResult
from binned_monitor.stats.episodes import Episode, find_episodes
from binned_monitor.stats.observations import Observations, stack_observations
from binned_monitor.stats.residuals import compute_median, standardize_residuals

# A reference bin is excluded if a metric is worse there by so many standard errors, for up to this proportion of bins.
EXCLUSION_Z, MAX_EXCLUDED_PROPORTION = 4.5, 1 / 3
# An incident that has ended cuts the default reference short only if that leaves so many bins.
MIN_BINS_BEFORE_INCIDENT = 8


def resolve_reference(
    scan: ScanResult, separate: Reference | None, config: JobConfig
) -> tuple[Reference | None, BinnedData]:
    """Return the reference of the job config, and the rows of scan binned beside it.

    separate is a second table's or a saved reference.
    """
    reference, binned = separate, BinnedData(scan.aggregate, separate, config)
    if binned.span is not None and separate is None:
        _validate_reference_dates(binned)
        if config.reference_end is None:
            reference, binned = _choose_default_reference(scan, binned)
        else:
            reference, binned = _bin_with_period(
                scan, binned, config.reference_start, config.reference_end, Origin.PERIOD
            )
    is_timed = reference and reference.aggregate.first is not None and binned.span is not None
    if reference and is_timed and not reference.is_saved and config.alert_method != "none":
        monitor = Monitor(binned)
        if len(outliers := _find_outlying_bins(monitor)):
            reference = exclude_bins(reference, monitor.timeline.sources[0].calendar, outliers)
            binned = BinnedData(scan.aggregate, reference, config)
    return reference, binned


def _bin_with_period(
    scan: ScanResult, binned: BinnedData, start: int | None, end: int, origin: Origin
) -> tuple[Reference, BinnedData]:
    """Return the rows of scan from start up to end as a reference of origin, and binned made again beside it."""
    assert binned.span is not None
    first, last = max(binned.span.first, start or binned.span.first), min(binned.span.last, end - 1)
    reference = build_reference_from_period(scan, binned.config, first, last, end, origin)
    return reference, BinnedData(scan.aggregate, reference, binned.config)


def _bin_with_default(scan: ScanResult, binned: BinnedData, bins: Array) -> tuple[Reference, BinnedData]:
    """Return what _bin_with_period does for the monitoring bins from the first of bins through the last."""
    start, end = binned.monitoring.calendar.edges[[bins[0], bins[-1] + 1]].tolist()
    return _bin_with_period(scan, binned, start, end, Origin.DEFAULT)


def _validate_reference_dates(binned: BinnedData) -> None:
    start, end, span = binned.config.reference_start, binned.config.reference_end, binned.span
    assert span is not None
    if end is not None and end <= span.first:
        raise MonitorError(
            f"REFERENCE_END is {format_day(end - 1)}, before the first row on {format_day(span.first)},"
            " so the reference is empty. Set a later date."
        )
    if start is not None and start > span.last:
        raise MonitorError(
            f"REFERENCE_START is {format_day(start)}, after the last row on {format_day(span.last)},"
            " so the reference is empty. Set an earlier date."
        )


def _observe_performance(monitor: Monitor) -> list[Observations]:
    """Return each metric of monitor's job that can get worse, for all rows."""
    metrics = filter(is_performance, monitor.binned.series)
    return [
        observe_series(series, monitor.binned, monitor.timeline).observations.select(slice(1)) for series in metrics
    ]


def _find_outlying_bins(monitor: Monitor) -> Array:
    """Return the bins of monitor's reference in which a metric is far worse than in the others."""
    parts, is_reference = _observe_performance(monitor), monitor.timeline.is_reference
    if not parts:
        return np.zeros(0, np.intp)
    observations = stack_observations(parts)
    residuals = standardize_residuals(observations, is_reference)
    is_worse = observations.compute_harm(residuals.deviation) > observations.min_effect[:, None]
    bins = np.flatnonzero((is_worse & (np.abs(residuals.z_score) > EXCLUSION_Z)).any(axis=0) & is_reference)
    return bins if len(bins) <= MAX_EXCLUDED_PROPORTION * is_reference.sum() else bins[:0]


def _choose_default_reference(scan: ScanResult, binned: BinnedData) -> tuple[Reference | None, BinnedData]:
    """Choose the first half of the rows, up to a year: after any accepted improvement, and before the first fault."""
    usable = _find_usable_bins(binned)
    if len(usable) < 2:
        return None, binned
    initial = _select_first_half(usable, binned)
    reference, binned = _bin_with_default(scan, binned, initial)
    is_too_fine = binned.config.alert_method != "changepoint" and len(usable) > MAX_REPLAYED_PERIODS
    if binned.config.alert_method == "none" or is_too_fine:
        return reference, binned
    episodes, baseline_start = _find_faults(Monitor(binned), scan)
    # The reference moves to a better level, unless another metric has been worse since then.
    is_traded = any(episode.until is None and episode.since <= baseline_start + ONSET_TOLERANCE for episode in episodes)
    if not is_traded and (usable >= baseline_start).sum() > 1:
        usable = usable[usable >= baseline_start]
    selected, onsets = _select_first_half(usable, binned), list(_find_drift_onsets(scan, binned, initial))
    for episode in episodes:
        is_incident = episode.last > episode.since and (selected < episode.since).sum() >= MIN_BINS_BEFORE_INCIDENT
        onsets += [episode.since] if episode.until is None or is_incident else []
    selected = selected[selected < min((onset for onset in onsets if onset > selected[0]), default=np.inf)]
    return (reference, binned) if np.array_equal(selected, initial) else _bin_with_default(scan, binned, selected)


def _find_usable_bins(binned: BinnedData) -> Array:
    """Return the indices of the monitoring bins that could be in a reference: those with settled labels, if any."""
    bins = binned.monitoring
    is_usable = (bins.row_counts[0] > 0) & ~bins.is_outlier
    is_usable[: find_first_bin(bins, binned.config.reference_start)] = False
    is_settled = (bins.rollup.used[: bins.calendar.size] > 0) & ~bins.find_trailing_pending()[0] & ~bins.is_delayed
    # Without labels a reference still serves for drift.
    has_labels = binned.config.labels and (is_usable & is_settled).sum() >= 2
    return np.flatnonzero(is_usable & is_settled if has_labels else is_usable)


def _select_first_half(usable: Array, binned: BinnedData) -> Array:
    """Return the first half of the bins usable, within a year, but as many as a reference needs if there are more."""
    edges, min_count = binned.monitoring.calendar.edges, get_min_bins(binned.config)
    count_in_year = np.count_nonzero(edges[usable + 1] <= edges[usable[0]] + YEAR + DAY)
    count = min(max(count_in_year, 2 * min_count), len(usable) // 2)
    return usable[: max(count, min_count if len(usable) > min_count else 1)]


def _find_faults(monitor: Monitor, scan: ScanResult) -> tuple[list[Episode], int]:
    """Return the overall episodes of the metrics and of missing values, and the start of the last baseline."""
    rates = list_missing_rates(monitor.binned, scan.parse_options.kinds)
    missing = [observe_rate(rate, monitor).select(slice(1)) for rate in rates]
    episodes = [episode for part in monitor.find_alerts(missing, "missing") for _, episode in part]
    parts = _observe_performance(monitor)
    if not parts:
        return episodes, 0
    observations, false_alert_rates, _ = monitor.split_budget(parts, None)
    tracks = find_episodes(observations, monitor.timeline.periods, false_alert_rates, monitor.get_options(ACCEPT_AFTER))
    return episodes + [episode for track in tracks for episode in track.episodes], max(t.baseline_start for t in tracks)


def _find_drift_onsets(scan: ScanResult, binned: BinnedData, bins: Array) -> Iterator[int]:
    """Yield the onset of each lasting drift in scan within the reference of binned, which covers bins.

    A reference that holds such a change lies far from its own bins. Only then is it set against its first bins.
    """
    probe = None
    for column, kind in scan.parse_options.kinds.items() if len(bins) > MIN_BINS_BEFORE_INCIDENT else ():
        drift = ColumnDrift(column, kind, binned)
        excess = compute_excess_distance(drift, drift.reference, True)[0][0] if drift.reference else np.zeros(1)
        if compute_median(excess) > binned.config.drift_warn_above / 3:
            probe = probe or Monitor(_bin_with_default(scan, binned, bins[:MIN_BINS_BEFORE_INCIDENT])[1])
            observations = observe_drift(ColumnDrift(column, kind, probe.binned), probe).select(slice(1))
            (episodes,) = probe.find_alerts([observations], "drift")
            yield from (episode.since for _, episode in episodes if episode.until is None)
