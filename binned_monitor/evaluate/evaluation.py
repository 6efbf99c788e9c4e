"""The Evaluation: every series and table of a job, computed from its aggregate and its reference."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.specs import AccumulatorSpecs
from binned_monitor.config.job_config import JobConfig, SeriesSpec
from binned_monitor.core.arrays import Array, divide
from binned_monitor.core.calendar import Frequency, format_day
from binned_monitor.core.formatting import format_count, join_words
from binned_monitor.evaluate.binned import PRIMARY, BinnedData
from binned_monitor.evaluate.bins import (
    Bins,
    DerivedSeries,
    SeriesGrid,
    SeriesInfo,
    build_derived_grid,
    build_reference_bins,
    compute_grid,
    inherit_pending,
    is_below_min_rows,
)
from binned_monitor.evaluate.drift import ColumnDrift
from binned_monitor.evaluate.entities import widen_intervals
from binned_monitor.evaluate.estimates import (
    ESTIMATE_SPECS,
    build_estimator,
    derive_estimates,
    generate_estimate_notes,
)
from binned_monitor.evaluate.sampling import describe_sampling
from binned_monitor.evaluate.tables import build_tables, get_comparison_specs, get_table_specs
from binned_monitor.metrics.losses import make_loss_spec, make_outcome_spec
from binned_monitor.parse.options import ParseOptions, get_class_display_names
from binned_monitor.reference.specs import get_reference_specs
from binned_monitor.scan.correlations import get_correlation_specs
from binned_monitor.scan.scan import ScanResult


class Evaluation(BinnedData):
    """BinnedData with the chart bins, and every series and table.

    Attributes:
        bins: for each chart frequency, and last `overall`. The first is `primary`.
        grids: every series by name, for each entry of `bins`.
        reference_values: each series by group; for a total, its mean in a complete primary bin.
    """

    def __init__(self, scan: ScanResult, binned: BinnedData) -> None:
        """Evaluate the rows of `scan`, which `binned` holds beside their reference."""
        vars(self).update(vars(binned))
        self.bins = [*map(self._build_chart_bins, self.config.bins_to_calc), self.overall]
        self.primary = self.bins[PRIMARY]
        self.drifts = [ColumnDrift(column, kind, binned) for column, kind in scan.parse_options.kinds.items()]
        self.estimator = build_estimator(binned)
        self.series_info = {series.name: SeriesInfo.from_spec(series) for series in self.series}
        self.grids = [{series.name: self._compute_grid(series, bins) for series in self.series} for bins in self.bins]
        for bins, grids in zip(self.bins, self.grids):
            for name, info, values, row_counts in self._derive_series(bins):
                self.series_info[name], grids[name] = info, build_derived_grid(values, row_counts, bins)
        self.reference_values = {series.name: self._compute_reference_values(series) for series in self.series}
        self.tables = build_tables(binned, get_class_display_names(self.config, scan.format_counts))
        self.notes = list(self._generate_notes())

    def compute_monitoring_grid(self, series: SeriesSpec) -> SeriesGrid:
        """Return `series` in the monitoring bins. A chart's grid is reused if it has those bins."""
        for bins, grids in zip(self.bins, self.grids):
            if bins is self.monitoring:
                return grids[series.name]
        return self._compute_grid(series, self.monitoring)

    def _build_chart_bins(self, frequency: Frequency) -> Bins:
        is_monitoring = frequency is self.monitoring.calendar.frequency
        return self.monitoring if is_monitoring else inherit_pending(self._build_bins(frequency), self.monitoring)

    def _compute_grid(self, series: SeriesSpec, bins: Bins) -> SeriesGrid:
        """Return `series` in `bins`. Overall values that need labels cover only the settled rows."""
        bins = self.settled if series.needs_labels and bins is self.overall else bins
        grid = compute_grid(series, bins, self.config, self.get_pooled_reference(series))
        return widen_intervals(grid, series.formula, bins, self.entities, self.config.confidence)

    def _derive_series(self, bins: Bins) -> Iterator[DerivedSeries]:
        """Yield the series of all rows in `bins` that no formula computes."""
        if bins is self.primary and self.config.task.is_regression and self.config.labels:
            yield from _derive_fit_series(bins.select_overall())
        for drift in self.drifts if bins is self.primary or bins is self.overall else ():
            yield from drift.derive_series(bins)
        if self.config.estimate_without_labels:
            yield from derive_estimates(self.estimator, self.select_monitored(bins), self.config)

    def _compute_reference_values(self, series: SeriesSpec) -> Array:
        """Return each group's value of `series` in the reference; for a total, its mean in a primary bin."""
        formula, config = series.formula, self.config
        pooled, bins = self.get_pooled_reference(series), self.reference_bins
        if self.reference is None or bins is None or pooled is None:
            return np.full(len(self.aggregate.groups), np.nan)
        if formula.is_total:
            if bins.calendar.frequency.offset != config.primary.offset:
                bins = inherit_pending(build_reference_bins(self.reference, config.primary, self.span, config), bins)
            totals = formula.compute_values(bins.rollup).reshape(bins.is_pending.shape)
            is_counted = bins.get_evaluable_mask(series) & (np.isfinite(totals) | formula.empty_is_zero)
            values = divide(np.nansum(totals * is_counted, axis=1), is_counted.sum(axis=1))
        else:
            values = formula.compute_values(pooled)
        return np.where(is_below_min_rows(formula.count_rows(pooled), pooled.group, config), np.nan, values)

    def _generate_notes(self) -> Iterator[str]:
        for defect in self.reference.defects if self.reference else ():
            yield f"{defect.description}. {defect.remedy}"
        yield from _describe_pending_bins(self)
        yield from describe_sampling(self.labelling, self.settled.rollup, self.config)
        for drift in self.drifts:
            yield from drift.generate_notes()
        yield from generate_estimate_notes(self.estimator, self.config)


def get_monitored_specs(config: JobConfig, parse_options: ParseOptions) -> AccumulatorSpecs:
    """Return the accumulators that an Evaluation needs from a scan of the monitored table under `config`."""
    comparison_specs = get_comparison_specs(config, parse_options.challenger_is_numeric)
    overall_specs = [*get_table_specs(config), *get_correlation_specs(config.correlation_columns), *comparison_specs]
    if config.estimate_without_labels and config.labels:
        overall_specs += ESTIMATE_SPECS
    segment_specs = [spec for series in config.series for spec in series.formula.specs]
    if config.entity_column_name:
        # The random groups of entities are aggregated as segments.
        segment_specs += comparison_specs
    return {
        **dict.fromkeys(overall_specs, False),
        **get_reference_specs(config, parse_options.kinds),
        **dict.fromkeys(segment_specs, True),
    }


def _describe_pending_bins(binned: BinnedData) -> Iterator[str]:
    """Yield notes on the rows of `binned` that the overall figures and the reference omit for lack of labels."""
    bins, omitted_counts = binned.monitoring, binned.overall.rollup.rows - binned.settled.rollup.rows
    first_bins = bins.find_trailing_pending().argmax(axis=1) if omitted_counts.any() else omitted_counts
    if omitted_counts[0]:
        rows, day = format_count(omitted_counts[0], "row"), format_day(bins.calendar.edges[first_bins[0]])
        yield f"The overall figures of metrics that need labels leave out the {rows} from {day} on, which are pending."
    is_earlier = (omitted_counts > 0) & ((first_bins < first_bins[0]) | (omitted_counts[0] == 0))
    if is_earlier.any():
        names = join_words([group.name for group in compress(binned.aggregate.groups, is_earlier)], 4)
        yield f"The overall figures for {names} leave out the last bins in which their own labels are pending."
    reference = binned.reference_bins
    if reference and (count := np.count_nonzero(reference.row_counts[0][reference.is_pending[0]])):
        pending = format_count(int(count), f"pending {reference.calendar.frequency.period}")
        yield f"For metrics that need labels, the reference leaves out its own {pending}."


def _derive_fit_series(rollup: Rollup) -> Iterator[DerivedSeries]:
    """Yield the mean outcome, prediction and residual in the `rollup` of a regression."""
    outcome, residual = rollup[make_outcome_spec(0)], rollup[make_loss_spec("error")]
    values_by_name = {
        "mean outcome": outcome.mean,
        "mean prediction": outcome.mean + residual.mean,
        "mean residual": residual.mean,
        "residual deviation": np.sqrt(residual.compute_sample_variance(rollup.aggregate.unit_weight)),
    }
    for name, values in values_by_name.items():
        info = SeriesInfo(name.capitalize(), "fit", undefined_reason="too few rows have an outcome")
        yield DerivedSeries(name, info, values, rollup.used)
