"""Compares the monitored model with a challenger, on the rows that both have predicted.

A row's influence on a metric depends on all rows. So the scan measures each model, and a second pass gives the variance
of the differences between the two influences. For the AUC this is the paired variance of DeLong, DeLong and
Clarke-Pearson (1988).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup, pool_groups
from binned_monitor.aggregate.specs import Model
from binned_monitor.config.job_config import SeriesSpec
from binned_monitor.core.arrays import Array, divide
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.tables import BOTH_MODELS, build_comparison_record, select_compared_series
from binned_monitor.io.source import Source
from binned_monitor.parse.rows import Rows
from binned_monitor.scan.scan import ScanResult, sum_over_batches


def add_comparison(source: Source, scan: ScanResult, evaluation: Evaluation) -> Evaluation:
    """Return `evaluation` with the table "comparison" if the job has a challenger. `scan` is that of `source`."""
    config = evaluation.config
    if not config.challengers:
        return evaluation
    settled, all_rows = evaluation.pool_settled(), pool_groups(evaluation.aggregate, 1)
    rollups = {series: settled if series.needs_labels else all_rows for series in config.series if series.metric}
    compared = [
        series
        for series in select_compared_series(config, scan.parse_options.challenger_is_numeric)
        if series.formula.count_rows(rollups[series].for_model(Model.CHAMPION))[0]
    ]
    summers = [_make_summer(series, rollups[series]) for series in compared]
    pass_config = config.restrict_to("metrics_to_calc", "challenger_column_name")
    sums = sum_over_batches(source, scan, pass_config, lambda rows: np.array([summer(rows) for summer in summers]))
    errors = {series: _compute_paired_error(sums[index]) for index, series in enumerate(compared)}
    evaluation.tables["comparison"] = [
        build_comparison_record(series, rollup, errors.get(series), evaluation) for series, rollup in rollups.items()
    ]
    return evaluation


def _make_summer(series: SeriesSpec, overall: Rollup) -> Callable[[Rows], list[float]]:
    """Return a function that sums the arguments of _compute_paired_error over a batch's rows within `overall`."""
    champion, challenger = (series.formula.make_influence(overall.for_model(model)) for model in BOTH_MODELS)
    bucket_starts = np.unique(overall.aggregate.time_bucket)
    is_included = np.isin(bucket_starts, overall.aggregate.time_bucket[overall.regrouping.source])
    # These times alternately start and end a period whose rows are included.
    boundaries = bucket_starts[np.diff(is_included, prepend=False)]

    def sum_differences(rows: Rows) -> list[float]:
        differences = challenger(rows, Model.CHALLENGER) - champion(rows, Model.CHAMPION)
        mask = np.isfinite(differences) & (rows.paired | (not series.needs_labels))
        mask &= is_included.all() or boundaries.searchsorted(rows.times, "right") % 2 == 1
        weights = mask * (1.0 if rows.weights is None else rows.weights)
        terms = weights * np.where(mask, differences, 0)
        return [weights.sum(), terms.sum(), (weights**2).sum(), (weights * terms).sum(), (terms**2).sum()]

    return sum_differences


def _compute_paired_error(sums: Array) -> float:
    """Return the standard error from the `sums` of w, w d, w², w² d and w² d², for weights w and differences d."""
    weight, total, squared_weight, cross_total, squared_total = sums
    mean, size = divide(total, weight), divide(weight**2, squared_weight)
    variance = np.maximum(squared_total - 2 * mean * cross_total + mean**2 * squared_weight, 0)
    return float(np.sqrt(divide(variance * size, size - 1)))
