"""The tables over all rows: confusion, classes, calibration, thresholds, residuals and the challenger's comparison."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from binned_monitor.aggregate.aggregate import Aggregate, Rollup, pool_groups, pool_overall, roll_up
from binned_monitor.aggregate.ordered import Ordered
from binned_monitor.aggregate.specs import FN, FP, STATES, TN, TP, AccumulatorSpec, Kind, Model
from binned_monitor.config.job_config import JobConfig, SeriesSpec
from binned_monitor.core.arrays import Array, Records, divide, sum_partitions, to_optional_float
from binned_monitor.evaluate.binned import BinnedData
from binned_monitor.metrics.catalog import FormulaContext
from binned_monitor.metrics.classification import Composite
from binned_monitor.metrics.confusion import CLASS_PAIRS, Classes, get_classes, make_binary_classes
from binned_monitor.metrics.estimators import get_student_critical_value
from binned_monitor.metrics.formula import Formula
from binned_monitor.metrics.losses import (
    RowLoss,
    make_loss_spec,
    make_outcome_spec,
    make_prediction_spec,
    serves_naive_only,
)
from binned_monitor.metrics.scores import get_sorted_scores, make_score_specs
from binned_monitor.reference.reference import ProbabilityBands
from binned_monitor.reference.specs import get_calibration_specs

MAX_CONFUSION_CELLS = 2500
# The table of classes has these metrics beside those of the job.
ALWAYS_BY_CLASS = ("SEN", "PPV", "F1")
BAND_COUNT = 10
# The quantiles of the table of thresholds. Alerting models often flag only the top few percent.
THRESHOLD_QUANTILES = np.append(np.arange(1, 20) / 20, [0.98, 0.99])
MIN_THRESHOLD_COUNT = 18
RESIDUALS = AccumulatorSpec(Kind.UNBINNED_VALUES, RowLoss("error", "all"))
RESIDUAL_BAR_COUNT = 30

BOTH_MODELS = (Model.CHAMPION, Model.CHALLENGER)
COMPARISON_COLUMNS = ("value", "challenger", "difference", "low", "high")


class SortedScores:
    """The scores of the rows whose outcome is true, and of those whose outcome is false."""

    def __init__(self, by_outcome: Sequence[Ordered], unit_weight: float) -> None:
        """`by_outcome` has one group bin for each outcome, or is empty. `unit_weight` is the weight of one row."""
        self.by_outcome, self._unit_weight = by_outcome, unit_weight
        self.weight = sum(float(scores.total_weight[0]) for scores in by_outcome)

    @classmethod
    def from_rollup(cls, pooled: Rollup) -> SortedScores:
        """Return the scores of group 0 in `pooled`, which a saved reference may lack."""
        # Without segments, the metrics have already sorted the scores of `pooled` itself.
        overall = pooled if pooled.size == 1 else pooled.memoize(cls, lambda: pool_overall(pooled))
        has_scores = all(map(overall.has_accumulator, make_score_specs()))
        return cls(get_sorted_scores(overall) if has_scores else (), overall.aggregate.unit_weight)

    def sum_below(self, cuts: Array, side: Literal["left", "right"] = "left") -> Array:
        """Return each outcome's weight below each of `cuts`, or up to it if `side` is "right"."""
        return np.array([each.cumulative_weight[each.values.searchsorted(cuts, side)] for each in self.by_outcome])

    def find_quantiles(self, proportions: Array) -> Array:
        """Return the distinct lower quantiles at `proportions`, by bisection, as merging the outcomes is slower."""
        targets = (self.weight - self._unit_weight) * proportions + 1e-6 * self._unit_weight
        quantiles = np.full(len(targets), np.inf)
        for values in (scores.values for scores in self.by_outcome):
            low, high = np.zeros(len(targets), np.intp), np.full(len(targets), len(values) - 1)
            for _ in range(len(values).bit_length()):
                middle = (low + high) // 2
                candidates = values.take(middle, mode="clip")
                is_above = self.sum_below(candidates, "right").sum(axis=0) > targets
                quantiles = np.where(is_above, np.minimum(quantiles, candidates), quantiles)
                low, high = np.where(is_above, low, middle + 1), np.where(is_above, middle - 1, high)
        return np.unique(quantiles)

    def find_edges(self, band_count: int) -> Array:
        """Return the inner edges of up to `band_count` bands of equal weight, which keep ties together."""
        return self.find_quantiles(np.arange(1, band_count + 1) / band_count)[:-1]

    def thin_cuts(self, cuts: Array, side: Literal["left", "right"], min_rows: int) -> Array:
        """Return the `cuts` that leave `min_rows` rows in each interval. `side` is as in np.searchsorted."""
        counts_below = sum(each.cumulative_counts[each.values.searchsorted(cuts, side)] for each in self.by_outcome)
        remaining, upper_count = [], sum(scores.n[0] for scores in self.by_outcome)
        for cut, count in zip(np.flip(cuts), np.flip(counts_below)):
            if upper_count - count >= min_rows and not 0 < count < min_rows:
                remaining.append(cut)
                upper_count = count
        return np.array(remaining[::-1], np.float64)

    def sum_bands(self, edges: Array, calibrate: Callable[[Array], Array] = np.asarray) -> ProbabilityBands:
        """Return the sums between `edges`. The probabilities that are summed pass through `calibrate`."""
        sums = []
        for scores in self.by_outcome:
            starts = np.concatenate([[0], scores.values.searchsorted(edges, "right"), [len(scores.values)]])
            amounts = (scores.weight, scores.squared_weight, scores.weight * calibrate(scores.values))
            sums.append([np.diff(scores.cumulative_counts[starts]), *(sum_partitions(a, starts) for a in amounts)])
        return ProbabilityBands(edges, *np.stack(sums, axis=1))


def get_table_specs(config: JobConfig) -> list[AccumulatorSpec]:
    """Return the accumulators that the tables of `config` need."""
    if config.task.is_classification:
        return [CLASS_PAIRS] if config.task.is_multiclass and config.predicts_classes else get_calibration_specs(config)
    if config.task.is_distribution:
        return [make(band) for band in range(len(config.labels)) for make in (make_outcome_spec, make_prediction_spec)]
    # The histogram of residuals keeps a value for every row, and only the report shows it.
    residual_specs = [RESIDUALS] if config.needs_report_tables else []
    return [make_outcome_spec(0), make_loss_spec("error"), *residual_specs] if config.labels else []


def build_tables(binned: BinnedData, display_names: Mapping[str, str]) -> dict[str, Records]:
    """Return the tables of `binned` by name. `display_names` gives each class as the data spells it."""
    config, task, settled, tables = binned.config, binned.config.task, binned.pool_settled(), {}
    if not config.labels:
        return {}
    if config.predicts_classes:
        tables["confusion_table"] = _build_confusion_table(get_classes(settled, task.is_binary), display_names)
    if config.predicts_classes and task.is_multiclass:
        tables["per_class"] = _build_class_table(get_classes(settled, False), config, display_names)
    if get_calibration_specs(config):
        tables["reliability"] = _build_reliability_table(SortedScores.from_rollup(binned.settled.rollup), config)
        tables["calibration"] = _build_calibration_table(binned)
    if task.is_binary and any(metric.ranks for metric in config.metrics):
        tables["thresholds"] = _build_threshold_table(SortedScores.from_rollup(binned.settled.rollup), config)
    if task.is_regression and config.needs_report_tables:
        tables["residuals"] = _build_residual_table(pool_groups(binned.aggregate, 1))
    if task.is_distribution:
        bands, makers = range(len(config.labels)), (make_outcome_spec, make_prediction_spec)
        outcomes, predictions = ([settled[make_spec(band)].mean[0] for band in bands] for make_spec in makers)
        tables["band_means"] = _to_records({"band": config.labels, "outcome": outcomes, "prediction": predictions})
    return tables


def compute_reference_calibration(binned: BinnedData) -> ProbabilityBands | None:
    """Return the settled reference rows of `binned` by decile of probability, or None if they have none."""
    reference, rollup = binned.reference, binned.settled_reference
    if reference is None or rollup is None or not get_calibration_specs(binned.config):
        return None
    return reference.calibration or rollup.memoize(ProbabilityBands, lambda: _sum_deciles(rollup))


def _sum_deciles(pooled: Rollup) -> ProbabilityBands | None:
    """Return group 0 of `pooled` in up to ten bands of equal weight, or None if it has no scores."""
    scores = SortedScores.from_rollup(pooled)
    return scores.sum_bands(scores.find_edges(BAND_COUNT)) if scores.weight else None


def _to_counts(weights: Array) -> list[int | float]:
    return [int(weight) if weight % 1 == 0 else weight for weight in weights.tolist()]


def _to_records(columns: Mapping[str, Array | Sequence[Any]]) -> Records:
    """Return a record for each index of `columns`, with None for a number that is not finite."""
    return [
        {name: to_optional_float(value) if isinstance(value, float) else value for name, value in zip(columns, row)}
        for row in zip(*columns.values())
    ]


def _build_confusion_table(classes: Classes, display_names: Mapping[str, str]) -> Records:
    pairs, weights = classes.pairs, classes.pairs.totals.weight
    largest = np.sort(np.argsort(-weights, kind="stable")[:MAX_CONFUSION_CELLS])
    names = [name if classes.binary else display_names.get(name, name) for name in pairs.names]
    cells = np.array([TP, FP, FN, TN]) if classes.binary else largest
    actual, predicted = np.array(names, object)[pairs.codes[:, cells]]
    return _to_records({"actual": actual, "predicted": predicted, "rows": _to_counts(weights[cells])})


def _build_class_table(classes: Classes, config: JobConfig, display_names: Mapping[str, str]) -> Records:
    names = [display_names.get(classes.names[code], classes.names[code]) for code in classes.code]
    columns: dict[str, Any] = {"class": names, "rows": _to_counts(classes.row_counts.tp + classes.row_counts.fn)}
    for name in (*ALWAYS_BY_CLASS, *config.metrics_to_calc):
        formula = config.get_metric(name).formula(FormulaContext(binary=True, classes=[""], band_count=1))
        if isinstance(formula, Composite):
            columns[name] = formula.compute_from_classes(make_binary_classes(classes.counts))
    return _to_records(columns)


def _build_residual_table(overall: Rollup) -> Records:
    """Return a histogram of `overall` over three standard deviations each way. The outer bars include the tails."""
    moments = overall[make_loss_spec("error")]
    if not moments.weight[0]:
        return []
    half_width = 3 * np.sqrt(moments.compute_central(2)[0]) or 0.5
    edges = moments.mean[0] + np.linspace(-half_width, half_width, RESIDUAL_BAR_COUNT + 1)
    bars = zip(edges.tolist(), edges[1:].tolist(), _to_counts(overall[RESIDUALS].compute_histogram(edges)))
    return [{"from": low, "to": high, "rows": rows} for low, high, rows in bars]


def _describe_bands(bands: ProbabilityBands, config: JobConfig) -> Records:
    row_counts = bands.rows.sum(axis=0)
    interval = bands.observed.compute_interval(np.zeros(len(row_counts), np.intp), config.confidence)
    values = np.where(row_counts < config.min_segment_rows, np.nan, [bands.predicted, bands.observed.value, *interval])
    return _to_records({"rows": _to_counts(row_counts), **dict(zip(("predicted", "observed", "low", "high"), values))})


def _build_reliability_table(scores: SortedScores, config: JobConfig) -> Records:
    if not scores.weight:
        return []
    edges = scores.thin_cuts(scores.find_edges(BAND_COUNT), "right", config.min_segment_rows)
    records = _describe_bands(scores.sum_bands(edges), config)
    return [{"probability": record.pop("predicted"), **record} for record in records if record["observed"] is not None]


def _build_calibration_table(binned: BinnedData) -> Records:
    """Return both periods of `binned` in the reference's bands; without those, the monitored rows by decile."""
    reference, rows = compute_reference_calibration(binned), binned.pool_settled(since=binned.monitoring_start)
    monitored = SortedScores.from_rollup(rows).sum_bands(reference.edges) if reference else _sum_deciles(rows)
    return [
        {"period": period, "band": band, **record}
        for period, bands in (("reference", reference), ("watched", monitored))
        if bands and bands.weight.any()
        for band, record in enumerate(_describe_bands(bands, binned.config), 1)
    ]


def _build_threshold_table(scores: SortedScores, config: JobConfig) -> Records:
    """Return the operating points of `scores` by rising threshold, on the scale that `config` was given."""
    if not scores.weight:
        return []
    cuts = scores.find_quantiles(THRESHOLD_QUANTILES)
    if len(cuts) < MIN_THRESHOLD_COUNT:
        # Ties have merged many quantiles, so other distinct scores replace them.
        others = np.setdiff1d(np.concatenate([each.values[each.weight > 0] for each in scores.by_outcome]), cuts)
        count = min(len(THRESHOLD_QUANTILES) - len(cuts), len(others))
        cuts = np.union1d(cuts, others[np.linspace(0, len(others), count, endpoint=False).astype(np.intp)])
    # The aggregate holds negated scores if lower scores mean true.
    sign = -1 if config.score_direction == "lower" else 1
    cuts = scores.thin_cuts(cuts, "left", config.min_segment_rows)[::sign]
    (fn, tn), (tp, fp) = scores.sum_below(cuts), scores.sum_below(np.array([np.inf])) - scores.sum_below(cuts)
    fractions = {"FLAG_RATE": (tp + fp, fn + tn), "SEN": (tp, fn), "SP": (tn, fp), "PPV": (tp, fp), "NPV": (tn, fn)}
    rates = {name: divide(hits, hits + misses) for name, (hits, misses) in fractions.items()}
    return _to_records({"threshold": sign * cuts + 0.0, **rates})


def select_compared_series(config: JobConfig, challenger_is_numeric: bool) -> list[SeriesSpec]:
    """Return the metrics of `config` that the challenger defines: by its scores, or by its classes or THRESHOLD."""
    has_classes = not challenger_is_numeric or config.threshold is not None
    return [
        series
        for series in config.series
        if series.metric and (challenger_is_numeric if series.metric.needs_probability else has_classes)
    ]


def get_comparison_specs(config: JobConfig, challenger_is_numeric: bool) -> list[AccumulatorSpec]:
    """Return the accumulators of both models, or none if `config` has no challenger."""
    formulas = [series.formula for series in select_compared_series(config, challenger_is_numeric)]
    specs = [STATES, *(spec for formula in formulas for spec in formula.specs if not serves_naive_only(spec))]
    return [spec.for_model(model) for spec in specs for model in BOTH_MODELS if config.challengers]


def build_comparison_record(
    series: SeriesSpec, overall: Rollup, error: float | None, binned: BinnedData
) -> dict[str, Any]:
    """Return the comparison of `series` in the one bin of `overall`, which is part of `binned`.

    `error` is the standard error of the rows' differences in influence, or None if the models cannot be compared.
    """
    formula, confidence = series.formula, binned.config.confidence
    models, values = [overall.for_model(model) for model in BOTH_MODELS], [np.nan] * len(COMPARISON_COLUMNS)
    row_count = (models[0].used if error is None else formula.count_rows(models[0]))[0]
    if error is not None:
        champion, challenger = (formula.compute_values(model)[0] for model in models)
        errors = [error, *(formula.estimate_unsampled_error(model) for model in models)]
        margin = get_student_critical_value(confidence, row_count - 1) * np.linalg.norm(errors)
        if binned.entities:
            margin = np.maximum(
                margin, _estimate_entity_margin(formula, binned.entities.monitored, overall, confidence)
            )
        difference, limit = challenger - champion, formula.bounds[1] - formula.bounds[0]
        values = [champion, challenger, difference, *np.clip([difference - margin, difference + margin], -limit, limit)]
    figures = dict(zip(COMPARISON_COLUMNS, map(to_optional_float, values)))
    return {"series": series.name, **figures, "rows": int(row_count)}


def _estimate_entity_margin(formula: Formula, entities: Aggregate, rollup: Rollup, confidence: float) -> float:
    """Return the margin at `confidence` of the difference in `formula` over `rollup`, or 0 if unknown.

    It follows from the variance among the random groups in `entities` (Wolter, 2007, chapter 2).
    """
    is_included = np.isin(entities.time_bucket, rollup.aggregate.time_bucket[rollup.regrouping.source]) & (
        entities.group > 0
    )
    groups = roll_up(entities, np.where(is_included, 0, -1), 1)
    champion, challenger = (formula.compute_values(groups.for_model(model)) for model in BOTH_MODELS)
    sizes, differences = formula.count_rows(groups.for_model(Model.CHAMPION)), challenger - champion
    is_defined = np.isfinite(differences) & (sizes > 0)
    count = int(is_defined.sum())
    if count < 2:
        return 0.0
    proportions = sizes[is_defined] / sizes[is_defined].sum()
    contributions = differences[is_defined] * (1 if formula.is_total else proportions)
    variance = ((contributions - proportions * contributions.sum()) ** 2).sum() * count / (count - 1)
    return float(get_student_critical_value(confidence, np.array(count - 1)) * np.sqrt(variance))
