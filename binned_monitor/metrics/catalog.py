"""The table of metrics. To add one, add a row here and in docs/metrics.md."""

from __future__ import annotations

from operator import attrgetter
from typing import Callable, NamedTuple, Tuple

import numpy as np

from binned_monitor.core.arrays import Array, divide
from binned_monitor.core.tasks import BINARY, DISTRIBUTION, MULTICLASS, REGRESSION, Task
from binned_monitor.metrics.calibration import CalibrationSlope, ObservedOverExpected
from binned_monitor.metrics.classification import Composite, Count, FlagRate, Rate, RowCount
from binned_monitor.metrics.confusion import Confusion, Pooling, make_macro_average
from binned_monitor.metrics.formula import HIGHER, LOWER, NEITHER, Formula
from binned_monitor.metrics.losses import MeanLoss, ProbabilityLoss, RootMeanSquare, RSquared, WeightedAbsoluteError
from binned_monitor.metrics.ranking import Auc, AveragePrecision, Gini, KolmogorovSmirnov, Ranking

CLASS_TASKS = (BINARY, MULTICLASS)
AMOUNT_TASKS = (REGRESSION, DISTRIBUTION)

# A function that returns a numerator and a denominator.
Fraction = Callable[[Confusion], Tuple[Array, Array]]


class FormulaContext(NamedTuple):
    """The properties of a job on which its formulas depend."""

    binary: bool
    classes: list[str]  # those with a probability column; the one class of a binary task is ''
    band_count: int  # the number of label columns


class Metric(NamedTuple):
    code: str
    title: str
    direction: int  # HIGHER, LOWER or NEITHER is better
    tasks: tuple[Task, ...]
    formula: Callable[[FormulaContext], Formula]
    meaning: str  # one plain sentence for the reader of a report
    needs_probability: bool = False  # or, if it ranks, a numeric score
    ranks: bool = False  # whether it depends only on the order of the scores
    needs_labels: bool = True
    needs_both_predictions: bool = False  # whether it has no rows once a class is never predicted
    target: float | None = None  # the ideal value, if deviations to either side are harmful


def make_composite(
    code: str,
    title: str,
    direction: int,
    function: Callable[[Confusion], Array] | Pooling,
    bounds: tuple[float, float],
    undefined_reason: str,
    meaning: str,
    kind: type[Composite] = Composite,
) -> Metric:
    """Return the Metric of this kind for a function of the confusion counts, by default averaged over the classes."""
    pooling = function if isinstance(function, Pooling) else make_macro_average(function)
    return Metric(
        code, title, direction, CLASS_TASKS, lambda job: kind(pooling, job.binary, bounds, undefined_reason), meaning
    )


def _make_count(code: str, title: str, meaning: str) -> Metric:
    return make_composite(code, title, NEITHER, attrgetter(code.lower()), _POSITIVE, _NO_ROWS, meaning, Count)


def _make_rate(
    code: str, title: str, direction: int, fraction: Fraction, undefined_reason: str, meaning: str
) -> Metric:
    """Return the Metric of fraction. With several classes it is their average, unless _POOLED_FRACTIONS has code."""

    def make_formula(job: FormulaContext) -> Formula:
        if pooled := fraction if job.binary else _POOLED_FRACTIONS.get(code):
            return Rate(Pooling(pooled, divide), job.binary, _UNIT, undefined_reason)
        return Composite(make_macro_average(lambda c: divide(*fraction(c))), False, _UNIT, undefined_reason)

    is_by_prediction = undefined_reason in (_NO_FLAGGED, _NO_UNFLAGGED)
    return Metric(code, title, direction, CLASS_TASKS, make_formula, meaning, needs_both_predictions=is_by_prediction)


def _make_ranking(code: str, title: str, kind: type[Ranking], meaning: str) -> Metric:
    return Metric(
        code, title, HIGHER, CLASS_TASKS, lambda job: kind(job.classes), meaning, needs_probability=True, ranks=True
    )


def _compute_sensitivity(c: Confusion) -> Array:
    return divide(c.tp, c.tp + c.fn)


def _compute_precision(c: Confusion) -> Array:
    return divide(c.tp, c.tp + c.fp)


def _compute_false_positive_rate(c: Confusion) -> Array:
    return divide(c.fp, c.fp + c.tn)


def _compute_determinant(c: Confusion) -> Array:
    return c.tp * c.tn - c.fp * c.fn


def _compute_prevalence_threshold(c: Confusion) -> Array:
    """Return the threshold of Balayla (2020)."""
    root = np.sqrt(_compute_false_positive_rate(c))
    return divide(root, np.sqrt(_compute_sensitivity(c)) + root)


def _make_balanced_accuracy(job: FormulaContext) -> Formula:
    """Return the mean recall over the classes (Brodersen and others, 2010)."""
    pooling = make_macro_average(_compute_sensitivity)
    if job.binary:
        pooling = make_macro_average(lambda c: (_compute_sensitivity(c) + divide(c.tn, c.tn + c.fp)) / 2)
    return Composite(pooling, job.binary, _UNIT, _ONE_CLASS)


# The correlation of Matthews (1975). Summed over the classes, it is the multiclass form of Gorodkin (2004).
_MATTHEWS = Pooling(
    lambda c: (_compute_determinant(c), (c.tp + c.fp) * (c.tn + c.fn), (c.tp + c.fn) * (c.tn + c.fp)),
    lambda covariance, predicted, actual: divide(covariance, np.sqrt(predicted * actual)),
)
# The kappa of Cohen (1960), for any number of classes.
_KAPPA = Pooling(
    lambda c: (2 * _compute_determinant(c), (c.tp + c.fp) * (c.fp + c.tn) + (c.tp + c.fn) * (c.fn + c.tn)), divide
)
# One over the mean precision. A macro average would exclude a class without true positives, and so improve.
_NUMBER_NEEDED = make_macro_average(_compute_precision)._replace(combine=lambda total, count: divide(count, total))

# Summed over the classes, these fractions are the accuracy and the error rate.
_POOLED_FRACTIONS: dict[str, Fraction] = {"ACC": lambda c: (c.tp, c.tp + c.fn), "ERR": lambda c: (c.fn, c.tp + c.fn)}

# Reasons for an undefined value, and bounds.
_NO_TRUE, _NO_FALSE = "no outcome is true", "no outcome is false"
_NO_FLAGGED, _NO_UNFLAGGED = "no prediction is true", "no prediction is false"
_NOTHING_TRUE, _NO_ROWS = "no outcome or prediction is true", Formula.undefined_reason
_ONE_CLASS, _ONE_PREDICTION = "the outcomes are all of one class", "the predictions are all of one class"
_SIGNED, _UNIT, _POSITIVE = (-1.0, 1.0), (0.0, 1.0), (0.0, np.inf)

# Rates, informedness and markedness are defined as in Powers (2011), and the odds and likelihood ratios as in Glas and
# others (2003). The other formulas cite their sources.
# fmt: off
METRICS = (
    _make_count("TP", "True positives", "The number of true cases that the model flagged."),
    _make_count("FP", "False positives", "The number of false cases that the model flagged."),
    _make_count("FN", "False negatives", "The number of true cases that the model missed."),
    _make_count("TN", "True negatives", "The number of false cases that the model rightly left alone."),
    Metric("N", "Rows used", NEITHER, CLASS_TASKS + AMOUNT_TASKS, lambda job: RowCount(),
           "The number of rows that have both an outcome and a prediction."),

    _make_rate("SEN", "Sensitivity", HIGHER, lambda c: (c.tp, c.tp + c.fn), _NO_TRUE,
               "Of the true cases, the share that the model flagged."),
    _make_rate("SP", "Specificity", HIGHER, lambda c: (c.tn, c.tn + c.fp), _NO_FALSE,
               "Of the false cases, the share that the model left alone."),
    _make_rate("PPV", "Positive predictive value", HIGHER, lambda c: (c.tp, c.tp + c.fp), _NO_FLAGGED,
               "Of the flagged cases, the share that were true."),
    _make_rate("NPV", "Negative predictive value", HIGHER, lambda c: (c.tn, c.tn + c.fn), _NO_UNFLAGGED,
               "Of the cases left alone, the share that were false."),
    _make_rate("FNR", "False negative rate", LOWER, lambda c: (c.fn, c.tp + c.fn), _NO_TRUE,
               "Of the true cases, the share that the model missed."),
    _make_rate("FPR", "False positive rate", LOWER, lambda c: (c.fp, c.tn + c.fp), _NO_FALSE,
               "Of the false cases, the share that the model flagged."),
    _make_rate("FDR", "False discovery rate", LOWER, lambda c: (c.fp, c.tp + c.fp), _NO_FLAGGED,
               "Of the flagged cases, the share that were false."),
    _make_rate("FOR", "False omission rate", LOWER, lambda c: (c.fn, c.tn + c.fn), _NO_UNFLAGGED,
               "Of the cases left alone, the share that were true."),
    _make_rate("ACC", "Accuracy", HIGHER, lambda c: (c.tp + c.tn, c.n), _NO_ROWS,
               "The share of predictions that were right."),
    _make_rate("ERR", "Error rate", LOWER, lambda c: (c.fp + c.fn, c.n), _NO_ROWS,
               "The share of predictions that were wrong."),
    _make_rate("PR", "Prevalence", NEITHER, lambda c: (c.tp + c.fn, c.n), _NO_ROWS,
               "The share of cases that were true, whatever the model said."),
    _make_rate("TS", "Threat score", HIGHER, lambda c: (c.tp, c.tp + c.fn + c.fp), _NOTHING_TRUE,
               "Of the cases that were true or flagged, the share that were both."),
    Metric("FLAG_RATE", "Flag rate", NEITHER, (BINARY,), lambda job: FlagRate(has_labels=job.band_count > 0),
           "The share of all cases that the model flagged, whether or not their outcomes are known.",
           needs_labels=False),

    make_composite("F1", "F1 score", HIGHER, lambda c: divide(2 * c.tp, 2 * c.tp + c.fp + c.fn), _UNIT, _NOTHING_TRUE,
                   "A blend of sensitivity and positive predictive value that is high only when both are."),
    make_composite("MCC", "Matthews correlation", HIGHER, _MATTHEWS,
                   _SIGNED, "the outcomes or the predictions are all of one class",
                   "The correlation between predictions and outcomes: 0 is chance and 1 is perfect."),
    make_composite("INF", "Informedness", HIGHER,
                   lambda c: divide(_compute_determinant(c), (c.tp + c.fn) * (c.tn + c.fp)), _SIGNED, _ONE_CLASS,
                   "Sensitivity plus specificity, less 1: 0 is chance and 1 is perfect."),
    make_composite("MK", "Markedness", HIGHER,
                   lambda c: divide(_compute_determinant(c), (c.tp + c.fp) * (c.tn + c.fn)), _SIGNED, _ONE_PREDICTION,
                   "The two predictive values added, less 1: 0 is chance and 1 is perfect."),
    make_composite("PT", "Prevalence threshold", NEITHER, _compute_prevalence_threshold,
                   _UNIT, f"{_ONE_CLASS} or {_NO_FLAGGED}",
                   "The prevalence below which the positive predictive value falls away steeply."),
    make_composite("DOR", "Diagnostic odds ratio", HIGHER, lambda c: divide(c.tp * c.tn, c.fp * c.fn),
                   _POSITIVE, "there is no false positive or no false negative",
                   "The odds of a flag for a true case over those for a false case: 1 is chance."),
    Metric("BACC", "Balanced accuracy", HIGHER, CLASS_TASKS, _make_balanced_accuracy,
           "The share of each class that was predicted rightly, averaged over the classes."),
    make_composite("KAPPA", "Cohen's kappa", HIGHER, _KAPPA,
                   _SIGNED, "outcomes and predictions are all of the same class",
                   "How far predictions agree with outcomes beyond chance: 0 is chance and 1 is perfect."),
    make_composite("LRP", "Positive likelihood ratio", HIGHER,
                   lambda c: divide(_compute_sensitivity(c), _compute_false_positive_rate(c)),
                   _POSITIVE, f"{_NO_TRUE} or there is no false positive",
                   "How many times likelier a true case is to be flagged than a false one."),
    make_composite("LRN", "Negative likelihood ratio", LOWER,
                   lambda c: divide(divide(c.fn, c.tp + c.fn), divide(c.tn, c.tn + c.fp)),
                   _POSITIVE, f"{_NO_TRUE} or there is no true negative",
                   "How likely a true case is to be left alone, as a multiple of how likely a false one is."),
    make_composite("NNE", "Number needed to evaluate", LOWER, _NUMBER_NEEDED, (1, np.inf), "there is no true positive",
                   "How many flagged cases must be looked into to find one that is true."),
    make_composite("LIFT", "Lift", HIGHER, lambda c: divide(_compute_precision(c), divide(c.tp + c.fn, c.n)),
                   _POSITIVE, f"{_NO_TRUE} or {_NO_FLAGGED}",
                   "How many times likelier a flagged case is to be true than a case picked at random."),

    _make_ranking("AUC", "Area under the ROC curve", Auc,
                  "The chance that a true case is ranked above a false one: 0.5 is chance and 1 is perfect."),
    _make_ranking("GINI", "Gini coefficient", Gini,
                  "How well the scores rank true cases above false ones: 0 is chance and 1 is perfect."),
    _make_ranking("KS", "Kolmogorov-Smirnov separation", KolmogorovSmirnov,
                  "The widest gap, at any cut-off, between the shares of true and of false cases that are flagged."),
    _make_ranking("AUC_PR", "Average precision", AveragePrecision,
                  "The positive predictive value, averaged over the cut-offs at which each true case is found."),
    Metric("BRIER", "Brier score", LOWER, CLASS_TASKS, lambda job: ProbabilityLoss("squared", job.classes),
           "The mean squared gap between the probability and the outcome: 0 is perfect.", needs_probability=True),
    Metric("LOG_LOSS", "Log loss", LOWER, CLASS_TASKS, lambda job: ProbabilityLoss("surprise", job.classes),
           "How surprising the outcomes were, given the probabilities. A confident mistake costs most.",
           needs_probability=True),
    Metric("OE", "Observed over expected", NEITHER, (BINARY,), lambda job: ObservedOverExpected(),
           "True outcomes over the number that the probabilities predict: above 1, true outcomes are more frequent"
           " than predicted.", needs_probability=True, target=1),
    Metric("CAL_SLOPE", "Calibration slope", NEITHER, (BINARY,), lambda job: CalibrationSlope(job.classes),
           "How fast the rate of true outcomes rises with the probability: below 1, the probabilities are too extreme.",
           needs_probability=True, target=1),

    Metric("RMSE", "Root mean squared error", LOWER, AMOUNT_TASKS, lambda job: RootMeanSquare(job.band_count),
           "The typical size of an error, with large errors counting most."),
    Metric("MAE", "Mean absolute error", LOWER, AMOUNT_TASKS,
           lambda job: MeanLoss("absolute", job.band_count, job.band_count),
           "The mean size of an error, whether too high or too low."),
    Metric("R2", "Share of variance explained", HIGHER, AMOUNT_TASKS, lambda job: RSquared(job.band_count),
           "The share of the outcomes' variation that the model explains: 0 is no better than their mean."),
    Metric("BIAS", "Mean error", NEITHER, (REGRESSION,), lambda job: MeanLoss("error", 1),
           "The mean of prediction minus outcome: above 0, the model predicts too much.", target=0),
    Metric("MAPE", "Mean absolute relative error", LOWER, (REGRESSION,),
           lambda job: MeanLoss("relative", 1, 1, "an outcome is 0, or there is none"),
           "The mean size of an error as a share of the outcome."),
    Metric("WAPE", "Weighted absolute percentage error", LOWER, (REGRESSION,), lambda job: WeightedAbsoluteError(),
           "The total size of the errors as a share of the total size of the outcomes."),
    Metric("SMAPE", "Symmetric mean absolute percentage error", LOWER, (REGRESSION,),
           lambda job: MeanLoss("symmetric", 1),
           "The mean size of an error as a share of the average size of outcome and prediction, from 0 to 2."),
    Metric("EMD", "Earth mover's distance", LOWER, (DISTRIBUTION,),
           lambda job: MeanLoss("running absolute", job.band_count),
           "How many bands the predicted shares must move, on average, to match the outcome."),
    Metric("RPS", "Ranked probability score", LOWER, (DISTRIBUTION,),
           lambda job: MeanLoss("running squared", job.band_count, job.band_count - 1),
           "The mean squared gap between the predicted and the actual running shares: 0 is perfect."),
    Metric("KL", "Kullback-Leibler divergence", LOWER, (DISTRIBUTION,),
           lambda job: MeanLoss("divergence", job.band_count, 1,
                                "a band that occurred was predicted at 0, or none occurred"),
           "The information lost by taking the predicted shares for the actual ones: 0 is perfect."),
)
SYNONYMS = {
    "SEN": ("RECALL", "TPR", "SENSITIVITY"), "SP": ("TNR", "SPECIFICITY"), "PPV": ("PRECISION",), "ACC": ("ACCURACY",),
    "TS": ("CSI",), "FLAG_RATE": ("ALERT_RATE", "SELECTION_RATE"), "INF": ("J", "BM"), "MK": ("ΔP", "DELTAP"),
    "AUC": ("AUC_ROC", "AUROC", "ROC_AUC"),
}
# fmt: on

METRIC_BY_NAME = {name: metric for metric in METRICS for name in (metric.code, *SYNONYMS.get(metric.code, ()))}
