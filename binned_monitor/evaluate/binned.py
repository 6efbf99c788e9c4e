"""The monitored rows in the bins that checks read, beside their reference."""

from __future__ import annotations

import numpy as np

from binned_monitor.aggregate.aggregate import Aggregate, Rollup, pool_groups, pool_overall, roll_up
from binned_monitor.aggregate.specs import STATES
from binned_monitor.config.job_config import JobConfig, SeriesSpec
from binned_monitor.core.calendar import DAY, WEEK, Calendar, Frequency, build_calendar, parse_frequency
from binned_monitor.evaluate.bins import (
    Bins,
    build_bins,
    build_reference_bins,
    build_single_bin,
)
from binned_monitor.evaluate.entities import separate_entities
from binned_monitor.evaluate.labelling import (
    build_strata,
    impute_unlabelled_predictions,
    mark_label_changes,
)
from binned_monitor.evaluate.sampling import Labelling, correct_series, infer_sampling
from binned_monitor.metrics.aggregations import DistinctCount
from binned_monitor.reference.reference import Reference
from binned_monitor.reference.time_span import WEEKLY, TimeSpan, find_time_span

# Indices into Evaluation.bins and Evaluation.grids. The other chart frequencies lie between them.
PRIMARY, OVERALL = 0, -1
# A log is monitored in weeks or days only if it spans so many of them.
MIN_PERIOD_COUNT = 8
# Rows that arrive so far apart are monitored in a chart frequency whose length is within this proportion of that gap.
MIN_BATCH_GAP, MAX_MISFIT = 4 * WEEK, 0.2
DAILY = parse_frequency("D")


class BinnedData:
    """The input of every series and check.

    Attributes:
        span: None if no row has a timestamp.
        monitoring: the bins that checks read, regardless of the chart frequencies.
        overall: all rows in one bin. `settled` is the same without the trailing pending bins.
        reference_bins: at the monitoring frequency, or at the frequency that a file was stored in.
        pooled_reference: an entry for each group. `settled_reference` is the same without its pending bins.
        monitoring_start: the first instant after a reference that is part of the table, or else the minimum time.
        is_monitored: whether any bin, from the index `first_monitored_bin` on, is evaluated against the reference.
        series: those of the config, with corrected formulas where labels are selective.
    """

    def __init__(self, aggregate: Aggregate, reference: Reference | None, config: JobConfig) -> None:
        """Put `aggregate` and `reference` in the monitoring bins of `config`, and allow for missing labels."""
        aggregate, reference, self.entities = separate_entities(aggregate, reference)
        reference = reference and impute_unlabelled_predictions(reference, aggregate)
        self.config, self.aggregate, self.reference, self.span = config, aggregate, reference, find_time_span(aggregate)
        frequency = _choose_monitoring_frequency(aggregate, self.span, reference, config)
        monitoring = self._build_bins(frequency)
        reference_bins = build_reference_bins(reference, frequency, self.span, config) if reference else None
        strata = build_strata(monitoring, reference_bins, config)
        if strata:
            monitoring, reference_bins, strata = mark_label_changes(monitoring, reference_bins, strata)

        self.overall, self.reference_bins = build_single_bin(aggregate, frequency), reference_bins
        self.settled = _remove_trailing_pending(self.overall, monitoring)
        self.pooled_reference = self.settled_reference = pool_groups(reference.aggregate) if reference else None
        if reference_bins and reference_bins.is_pending.any():
            self.settled_reference = reference_bins.pool(~reference_bins.is_pending)

        self.labelling = Labelling()
        if strata:
            # A lasting change in who gets labels may have brought another sampling scheme.
            is_changed = monitoring.is_relabelled & monitoring.is_relabelled[:, monitoring.end - 1, None]
            periods = [self.settled.rollup, monitoring.pool(is_changed), *filter(None, [self.settled_reference])]
            self.labelling = infer_sampling(strata, periods, config)
        self.series, self.labelling, unbiased_series = correct_series(config.series, self.labelling)
        self.monitoring = monitoring._replace(unbiased_series=unbiased_series)

        self.monitoring_start = reference.end if reference and reference.end is not None else np.iinfo(np.int64).min
        self.first_monitored_bin = self.find_first_monitored_bin(monitoring.calendar)
        self.is_monitored = config.alert_method != "none" and self.first_monitored_bin < monitoring.calendar.size

    def _build_bins(self, frequency: Frequency) -> Bins:
        """Return the monitored rows at `frequency`. Unless that is charted, one bin holds each range of outliers."""
        aggregate, span, calendar = self.aggregate, self.span, Calendar(frequency, np.zeros(1, np.int64))
        if aggregate.first is not None and aggregate.last is not None:
            calendar = build_calendar(frequency, aggregate.first, aggregate.last)
        if span and span.outlier_row_count and frequency not in self.config.bins_to_calc:
            inlier_edges = build_calendar(frequency, span.first, span.last).edges
            calendar = calendar._replace(edges=np.union1d(inlier_edges, calendar.edges[[0, -1]]))
        return build_bins(aggregate, calendar, span, self.config)

    def find_first_monitored_bin(self, calendar: Calendar) -> int:
        """Return the index of the first bin of `calendar` that lies entirely after the reference."""
        return min(int(np.searchsorted(calendar.edges, self.monitoring_start)), calendar.size)

    def select_monitored(self, bins: Bins) -> Rollup:
        """Return the rows of group 0 after the reference, with one entry for each of `bins` from the first such bin."""
        if bins is self.overall:
            return pool_overall(bins.rollup, self.monitoring_start)
        return bins.select_overall(self.find_first_monitored_bin(bins.calendar))

    def pool_settled(self, since: int | None = None) -> Rollup:
        """Return the settled rows of group 0 as one entry: all of them, or those from the instant `since`."""
        return pool_overall(self.settled.rollup, since)

    def pool_overall_reference(self) -> Rollup:
        """Return group 0 of the reference as one entry, which has no rows if there is no reference."""
        if self.reference is None:
            return roll_up(self.aggregate, np.full(len(self.aggregate.time_bucket), -1), 1, 1)
        return pool_groups(self.reference.aggregate, 1)

    def get_pooled_reference(self, series: SeriesSpec) -> Rollup | None:
        """Return the reference rows that `series` is compared with, with one entry for each group."""
        return self.settled_reference if series.needs_labels else self.pooled_reference


def _choose_monitoring_frequency(
    aggregate: Aggregate, span: TimeSpan | None, reference: Reference | None, config: JobConfig
) -> Frequency:
    """Return weeks from Monday to Sunday, unless the rows of `aggregate` in `span` or the job `config` need other bins.

    Rows that arrive in monthly or longer batches take the chart frequency that fits those. The classic detectors take
    the primary frequency if it is at most a week, and Holt-Winters always. So does a log that, with a separate
    `reference`, has too few weeks, although it takes days if there are enough of them.
    """
    weekly = next((frequency for frequency in config.bins_to_calc if frequency.offset == WEEKLY.offset), WEEKLY)
    # Distinct counts are not additive, so they are compared only in the bins that a saved reference has.
    needs_stored_bins = any(isinstance(series.formula, DistinctCount) for series in config.series)
    has_stored_bins = reference is not None and reference.stored_frequency is not None
    if span is None or config.alert_method == "holt_winters" or (needs_stored_bins and has_stored_bins):
        return config.primary

    def get_length(frequency: Frequency) -> int:
        start, end = build_calendar(frequency, span.first, span.first).edges
        return end - start

    # 1970-01-01 was a Thursday, three days after a Monday.
    has_rows = (aggregate.group == 0) & aggregate.accumulators[STATES].table.any(axis=0)
    gaps = np.diff(np.unique((aggregate.time_bucket[has_rows] + 3 * DAY) // WEEK)) * WEEK
    if len(gaps) > 1 and (gap := np.median(gaps)) >= MIN_BATCH_GAP:
        return next((item for item in config.bins_to_calc if abs(get_length(item) / gap - 1) < MAX_MISFIT), weekly)
    duration = span.last - span.first + DAY
    if reference and reference.end is None and reference.aggregate.first is not None:
        duration += (reference.aggregate.last or 0) - reference.aggregate.first + DAY
    is_classic = config.alert_method not in ("changepoint", "none")
    if (duration >= MIN_PERIOD_COUNT * WEEK and not is_classic) or get_length(config.primary) > WEEK:
        return weekly
    has_days = duration >= MIN_PERIOD_COUNT * DAY and get_length(config.primary) < DAY and not is_classic
    return DAILY if has_days and not (reference and reference.end is None) else config.primary


def _remove_trailing_pending(overall: Bins, monitoring: Bins) -> Bins:
    """Return `overall` without the trailing pending bins of `monitoring`. A group with no other bins keeps them."""
    if not monitoring.is_pending.any():
        return overall
    is_removed = monitoring.find_trailing_pending()
    is_removed &= ((monitoring.row_counts > 0) & ~is_removed & ~monitoring.is_outlier).any(axis=1, keepdims=True)
    return overall._replace(rollup=monitoring.pool(~is_removed)) if is_removed.any() else overall
