"""Suggests parameters in the error of a job whose main columns are absent. They are never applied unasked.

A candidate's rating is the weight of the words in its name plus what its rows show. The highest rating wins.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.arrays import divide
from binned_monitor.core.errors import ColumnsNotFound, MonitorError
from binned_monitor.core.formatting import format_values
from binned_monitor.core.names import BINARY_NAMES, make_binary_key, normalize_name
from binned_monitor.core.tasks import MULTICLASS, REGRESSION, TASKS
from binned_monitor.inference.inputs import get_exclusion_reason
from binned_monitor.inference.profiles import YEAR_RANGE, profile_column
from binned_monitor.io.headers import describe_missing_columns, find_column_index
from binned_monitor.io.source import Request, Source
from binned_monitor.parse.columns import factorize_column
from binned_monitor.parse.numbers import parse_numbers
from binned_monitor.parse.rows import Batch, count_rows, prepare_batch

# In these lists, a word of four letters or more also stands for any word that begins with it.
_ACTUAL_WORDS = "actual true truth observed gt ground confirmed realised realized human"
_LABEL_WORDS = "label outcome target result y class respon event status final default fraud churn bad died death readmi"
_PREDICTION_WORDS = "pred forecast fcst yhat hat estimate expected eta model ai ml output suggest"
_SCORE_WORDS = "scor prob p pd risk chance propensity likelihood points decile alert flagged decision recommend"
# These name a model's inputs, other models' predictions, and what was derived from a prediction.
_AUXILIARY_WORDS = "prior prev lag last has gender sex bureau baseline challenger lower upper threshold error correct"
_OTHER_TIME_WORDS = "birth dob born updated modified outcome label closed disch end due maturity expir signup load id"
_TIME_WEIGHTS = {"scor pred inference snapshot report run": 2, "date time ts dt created": 1, _OTHER_TIME_WORDS: -3}
_LABEL_WEIGHTS = {_ACTUAL_WORDS: 6, _LABEL_WORDS: 3, _SCORE_WORDS: -3, _PREDICTION_WORDS: -6, _AUXILIARY_WORDS: -4}
_SCORE_WEIGHTS = {_PREDICTION_WORDS: 2.5, _SCORE_WORDS: 2, _AUXILIARY_WORDS: -1.5, _ACTUAL_WORDS: -3}
# The class that a model is meant to find, when it has a name.
_TRUE_CLASSES = "true positive pos bad fraud default defaulted charged_off churn churned won high alert died spam"
# Only this many columns, the most likely by name, are tried in each role.
MAX_CANDIDATES = 20
MAX_DISCRETE_CLASSES = 10
# The skill that a pair of columns must exceed if none, one or both of their names suit their roles.
MIN_SKILLS = (0.5, 0.1, -1)
# A Gini coefficient above the first is as often leakage as a model. Above the second, the class was cut from the score.
MAX_CREDITED_GINI, MAX_PLAUSIBLE_GINI = 0.5, 0.99

# A suggestion reads at most this much of the table.
MAX_COLUMNS, MAX_ROWS = 500, 20_000
COLUMN_PARAMETERS = ("TIMESTAMP_COLUMN", "LABEL_COLUMN_NAME", "SCORE_COLUMN_NAME", "PROBABILITY_COLUMN_NAME")
# A job that sets none of these has not described its model.
MODEL_PARAMETERS = {*COLUMN_PARAMETERS[1:], "TASK", "THRESHOLD", "LABEL_TRUE_VALUE", "SCORE_TRUE_VALUE"}


class Candidate:
    """Some rows of the `column` called `name`, with its rating in each role."""

    def __init__(self, name: str, column: pd.Series) -> None:
        self.name = name
        self.profile = profile = profile_column(name, column)
        self.classes = [key for key, _ in profile.class_counts.most_common()]
        self.spellings = {make_binary_key(value): value for value in profile.values or ()}
        self.numbers = pd.Series(parse_numbers(column, None)[0].values if profile.is_numeric else np.nan, column.index)
        codes, values = factorize_column(column) if self.classes else (np.full(len(column), -1), [])
        keys = pd.Series(np.array([*map(make_binary_key, values), None], object)[codes], column.index, object)
        self.keys = keys.where(keys.isin(self.classes))  # each row's class

        self.is_boolean = profile.values is not None and set(self.classes[:2]) <= set(BINARY_NAMES)
        self.is_discrete = 0 < len(self.classes) <= MAX_DISCRETE_CLASSES
        # A fraction that is never below 0.5 in many rows is likely the model's confidence in whichever class it chose.
        is_confidence = profile.lies_in([(0.5, 1)]) and len(column) > 20
        has_two_codes = profile.is_integer and 0 < len(self.classes) <= 2
        self.is_scale = profile.is_numeric and not has_two_codes and not is_confidence
        self.is_probability = self.is_scale and profile.is_in_unit_interval and not profile.is_integer
        self.true_classes = [key for key in self.classes if normalize_name(key) in _TRUE_CLASSES.split()]
        self.label_rating = self.rate_name(_LABEL_WEIGHTS) + 0.5 * profile.is_two_valued
        self.score_rating = self.rate_name(_SCORE_WEIGHTS) + 1.5 * self.is_probability
        # Every prediction has a time, and they do not all have the same.
        self.time_rating = self.rate_name(_TIME_WEIGHTS) + 10 * profile.present_count / len(column)
        self.time_rating -= 6 * (len(self.classes) == 1)

    def rate_name(self, weights: Mapping[str, float]) -> float:
        """Return the sum of the `weights` of the word lists that have a word of the name."""
        stems = {word[:length] for word in self.profile.words for length in (len(word), *range(4, len(word)))}
        return sum(weight for words, weight in weights.items() if stems.intersection(words.split()))


def select_candidates(candidates: Sequence[Candidate], names: Sequence[str]) -> list[Candidate]:
    """Return the `candidates` that have any spelling of one of `names`."""
    return [candidate for candidate in candidates if normalize_name(candidate.name) in map(normalize_name, names)]


def suggest_time(candidates: Sequence[Candidate], config: JobConfig, warnings: list[str]) -> str | None:
    """Return the timestamp column of `config`, or else the most likely of `candidates`. Doubts go to `warnings`."""
    times = select_candidates(candidates, [config.timestamp_column])
    # A time for a name shows that the table has no header, so that a suggestion would quote its first row.
    if not any(profile_column("", pd.Series([other.name])).is_time for other in candidates if other.profile.is_time):
        times = times or [candidate for candidate in candidates if candidate.profile.is_time]
    if not times:
        warnings.append("No column seems to hold times. Set TIMESTAMP_COLUMN and TIMESTAMP_FORMAT.")
        return None
    best, *others = sorted(times, key=lambda candidate: -candidate.time_rating)
    parts = [other.name for other in candidates if other is not best and other.rate_name({"month week quarter": 1})]
    if parts and best.profile.lies_in([YEAR_RANGE]):
        warnings.append(f"Join {best.name!r} and {parts[0]!r} into one column, written like 2024-01 or 2024-W05.")
        return None
    warnings += _describe_alternatives("time of the prediction", best, others)
    return best.name


def _describe_alternatives(role: str, best: Candidate, others: Sequence[Candidate]) -> list[str]:
    names = [other.name for other in others]
    return [f"Check that {best.name!r} is the {role}. It could also be {format_values(names)}."] if names else []


def suggest_model(candidates: Sequence[Candidate], config: JobConfig, warnings: list[str]) -> dict[str, Any]:
    """Return parameters for the most likely outcome and prediction among `candidates`. Doubts go to `warnings`.

    Columns that `config` names keep their roles. One that only happens to be called label or score is rated.
    """
    labels = select_candidates(candidates, config.labels if "LABEL_COLUMN_NAME" in config.given else [])
    score_names = config.scores if "SCORE_COLUMN_NAME" in config.given else []
    scores = select_candidates(candidates, [*score_names, *config.probabilities.values()])
    for candidate in labels + scores:
        candidate.label_rating = candidate.score_rating = max(_LABEL_WEIGHTS.values())
    # Among equals the last column wins, as tables tend to end with the outcome and its prediction.
    others = [other for other in candidates[::-1] if not get_exclusion_reason(other.profile, config.private_columns)]
    others = [other for other in others if other not in labels + scores]
    labels = labels or sorted(others, key=lambda other: -other.label_rating)[:MAX_CANDIDATES]
    scores = scores or sorted(others, key=lambda other: -other.score_rating)[:MAX_CANDIDATES]
    ratings = {pair: rating for pair in product(labels, scores) if (rating := _rate_pair(*pair)) is not None}
    if not ratings:
        warnings.append(
            "No two columns look like an outcome and its prediction, so at most one column's mean can be monitored."
            " Name them in LABEL_COLUMN_NAME, and in SCORE_COLUMN_NAME or PROBABILITY_COLUMN_NAME."
        )
        amounts = [score.name for score in scores if score.is_scale and not score.is_discrete]
        return {"METRICS_TO_CALC": [], "NUMERIC_AGGS_TO_CALC": {amounts[0]: "mean"}} if amounts else {}
    (label, score), *other_pairs = sorted(ratings, key=lambda pair: -ratings[pair])
    other_labels = [pair[0] for pair in other_pairs if pair[1] is score or pair == (score, label)]
    warnings += _describe_alternatives("outcome", label, other_labels)
    if not (config.task.is_binary and _is_binary_pair(label, score)):
        are_codes = score.profile.is_integer and (label.is_discrete or _compute_accuracy(label, score) > 0.5)
        task = REGRESSION if label.profile.is_numeric and not are_codes else MULTICLASS
        return {"LABEL_COLUMN_NAME": label.name, "TASK": task.name, "SCORE_COLUMN_NAME": score.name}
    if len(label.classes) not in (0, 2):
        warnings.append(
            f"{label.name!r} does not hold two values. List each in LABEL_TRUE_VALUE or LABEL_FALSE_VALUE, or in"
            " SPECIAL_VALUES if the outcome is pending, as a missing one is. Fill in any that mean no."
        )
    other_scores = [pair[1] for pair in other_pairs if pair[0] is label and pair[1].score_rating > 0]
    return _suggest_binary_model(label, score, other_scores)


def _is_binary_pair(label: Candidate, score: Candidate) -> bool:
    """Further values of `label` are ties or open cases, unless `score` has them too."""
    has_open_cases = label.is_discrete and not label.profile.is_numeric and bool(label.true_classes)
    is_binary = label.profile.is_two_valued or has_open_cases or not label.profile.present_count
    return is_binary and len(label.profile.classes & score.profile.classes) <= 2


def _rate_pair(label: Candidate, score: Candidate) -> float | None:
    """Return a rating of `score` as the prediction of `label`, or None if it is implausible."""
    if label is score or label.label_rating < 0:
        return None
    if _is_binary_pair(label, score) and (score.is_scale or score.is_discrete):
        gini = _compute_gini(label, _choose_true_class(label, score), score)
        # Of a probability and its complement, the rising one wins.
        skill = 0 if abs(gini) > MAX_PLAUSIBLE_GINI else min(abs(gini), MAX_CREDITED_GINI) * (1 if gini > 0 else 0.9)
    elif (label.profile.is_numeric and score.is_scale) or len(label.profile.classes & score.profile.classes) > 2:
        r_squared = 1 - divide(((label.numbers - score.numbers) ** 2).mean(), label.numbers.var())
        skill = float(np.fmax(r_squared, _compute_accuracy(label, score)))
    else:
        return None
    if skill <= MIN_SKILLS[int(label.label_rating > 1) + int(score.score_rating > 0)]:
        return None
    shares_word = not set(label.profile.words).isdisjoint(score.profile.words)
    # A name such as "status" counts for little if the score does not predict the column.
    return label.label_rating + score.score_rating + shares_word + (4 * skill if skill else -3)


def _compute_accuracy(label: Candidate, score: Candidate) -> float:
    return float((label.keys == score.keys).sum() / max(label.keys.count(), 1))


def _compute_gini(label: Candidate, true_key: str, score: Candidate) -> float:
    """Return 2 AUC - 1 of `score` for the class `true_key` of `label`, or 0 if within three standard errors of 0.

    Predicted classes are ranked by how often they are true. The standard error is that of Mann and Whitney (1947).
    """
    is_true = label.keys == true_key
    numbers = score.numbers if score.is_scale else score.keys.map(is_true.groupby(score.keys).mean()).astype(float)
    ranks = numbers.where(label.keys.notna()).rank(pct=True)
    gini = 2 * (ranks[is_true].mean() - ranks[~is_true].mean())
    variance = (divide(1, ranks[is_true].count()) + divide(1, ranks[~is_true].count())) / 3
    return float(gini) if abs(gini) > 3 * np.sqrt(variance) else 0.0


def _choose_true_class(label: Candidate, score: Candidate) -> str:
    """Return the class of `label` that is named as true, else that whose probability is `score`, else the rarer."""
    classes = label.classes[:2]
    if set(classes) <= {"false"}:
        return "true"
    # Of the codes 1 and 2, 1 does not mean true.
    if label.true_classes and "2" not in classes:
        return label.true_classes[0]
    return classes[0] if score.is_probability and _compute_gini(label, classes[0], score) > 0 else classes[-1]


def _suggest_binary_model(label: Candidate, score: Candidate, other_scores: Sequence[Candidate]) -> dict[str, Any]:
    true_key = _choose_true_class(label, score)
    is_true, is_reversed = label.keys == true_key, _compute_gini(label, true_key, score) < 0
    is_probability = score.is_probability and not is_reversed
    false_keys = [key for key in label.classes if key != true_key]
    parameters = {
        "LABEL_COLUMN_NAME": label.name,
        **_suggest_class_values("LABEL", label, [true_key], false_keys[:1]),
        "PROBABILITY_COLUMN_NAME" if is_probability else "SCORE_COLUMN_NAME": score.name,
    }
    # The classes that the model predicted are preferred to a threshold.
    decision = next((other for other in (score, *other_scores) if not other.is_scale), None)
    if decision and (is_probability or decision is score):
        frequent_keys = [key for key in decision.classes if is_true[decision.keys == key].mean() > is_true.mean()]
        named_keys = [key for key in (true_key, *decision.true_classes) if key in decision.classes]
        true_keys = frequent_keys if len(decision.classes) > 2 or not named_keys else named_keys[:1]
        false_keys = [key for key in decision.classes if key not in true_keys]
        parameters["SCORE_COLUMN_NAME"] = decision.name
        return {**parameters, **_suggest_class_values("SCORE", decision, true_keys or ["true"], false_keys)}
    if is_probability and (score.numbers >= 0.5).sum() > 0.1 * is_true.sum():
        return {**parameters, "THRESHOLD": 0.5}
    # This includes the probability of a rare outcome, which seldom reaches 0.5.
    return {**parameters, "METRICS_TO_CALC": ["AUC"], **({"SCORE_DIRECTION": "lower"} if is_reversed else {})}


def _suggest_class_values(role: str, column: Candidate, true_keys: list[str], false_keys: list[str]) -> dict[str, Any]:
    """Return those parameters for the classes of `column` as LABEL or SCORE that the job would not infer."""
    if column.is_boolean and true_keys == ["true"]:
        return {}
    sides = {"TRUE": true_keys, "FALSE": false_keys} if len(column.classes) > 2 else {"TRUE": true_keys}
    values = {side: [column.spellings.get(key, key) for key in keys] for side, keys in sides.items()}
    # Alone, a class such as [spam] would be decoded as JSON.
    return {
        f"{role}_{side}_VALUE": names[0] if len(names) == 1 and names[0][0].isalnum() else names
        for side, names in values.items()
    }


class Suggestion(NamedTuple):
    parameters: dict[str, Any]
    warnings: list[str]  # sentences on what the user should check
    time_column: str | None = None  # the likely one, even if there are no parameters

    def make_error(self, problem: str) -> MonitorError:
        """Return an error that states `problem` and then this suggestion."""
        message = "\n".join([problem, *self.warnings])
        offer = f"From the first rows, these parameters may fit: {json.dumps(self.parameters, ensure_ascii=False)}"
        return ColumnsNotFound(message, self.parameters, offer) if self.parameters else MonitorError(message)


def validate_columns_exist(config: JobConfig, source: Source) -> None:
    """Raise MonitorError if `source` lacks a main column of `config`, with suggested parameters if there are any."""
    main_columns = [config.timestamp_column, *config.labels, *config.scores, *config.probabilities.values()]
    is_complete = all(find_column_index(name, source.columns) is not None for name in main_columns)
    if is_complete or config.task.is_distribution or not source.columns:
        return
    suggestion = _suggest_parameters(config, source)
    required = {name: origin for name, origin in config.list_columns().items() if origin != "NUMERIC_AGGS_TO_CALC"}
    # This keeps scored_at from being offered as the correct spelling of score.
    required.setdefault(suggestion.time_column or config.timestamp_column, "TIMESTAMP_COLUMN")
    raise suggestion.make_error(describe_missing_columns(required, source.columns, "the table"))


@contextmanager
def suggest_parameters_on_error(config: JobConfig, source: Source) -> Iterator[None]:
    """Add suggested parameters to an error if the default columns of `config` hold something else in `source`."""
    try:
        yield
    except MonitorError as error:
        if config.given.keys() & MODEL_PARAMETERS or config.numeric_score or not config.labels:
            raise
        suggestion = _suggest_parameters(config, source, only_if_not_boolean=True)
        raise (suggestion.make_error(str(error)) if any(suggestion) else error) from None


def _suggest_parameters(config: JobConfig, source: Source, only_if_not_boolean: bool = False) -> Suggestion:
    """Return the changes to `config` that would give a result on `source`.

    With `only_if_not_boolean` there are none if the label and the score of `config` hold true and false.
    """
    indices = {str(name): index for index, name in enumerate(source.columns[:MAX_COLUMNS])}
    suggest = partial(_suggest_from_rows, config, source.columns, only_if_not_boolean)
    # An unreadable row must hide neither the suggestion nor the error that it belongs to.
    with suppress(MonitorError):
        if source.is_local:
            # The sample may have only one outcome, or none yet, so the whole first batch is read.
            return suggest(source.fold(Request.for_verbatim(indices), lambda batch: batch, _get_first_batch))
    with suppress(MonitorError):
        return source.map_sample(indices, suggest)
    return Suggestion({}, [])


def _get_first_batch(batches: Iterable[Batch]) -> Batch:
    return next(filter(count_rows, batches), {})


def _suggest_from_rows(
    config: JobConfig, columns: Sequence[Any], only_if_not_boolean: bool, batch: Batch
) -> Suggestion:
    rows = np.sort(np.random.default_rng(0).permutation(count_rows(batch))[:MAX_ROWS])
    batch = prepare_batch(batch, config.special_values) if len(rows) else {}
    candidates = [Candidate(name, column.iloc[rows].reset_index(drop=True)) for name, column in batch.items()]
    defaults = select_candidates(candidates, config.labels + config.scores)
    if not candidates or (only_if_not_boolean and all(default.is_boolean for default in defaults)):
        return Suggestion({}, [])
    warnings: list[str] = []
    time_column = suggest_time(candidates, config, warnings)
    others = [candidate for candidate in candidates if candidate.name != time_column]
    model = suggest_model(others, config, warnings) if time_column and config.labels else {}
    if not time_column or (config.labels and not model):
        return Suggestion({}, warnings, time_column)
    suggested = {"TIMESTAMP_COLUMN": time_column, **model}
    conflicts = _find_conflicts(suggested, config, columns, {other.name: other.profile.classes for other in others})
    # A parameter that the user gave stays, unless it is among the conflicts.
    given = config.given.keys() - set(config.from_schema)
    current = {name: getattr(config, name.lower()) for name in COLUMN_PARAMETERS if name not in config.from_schema}
    changes = {
        name: value
        for name, value in {**{name: conflicts[name] for name in conflicts if name in given}, **suggested}.items()
        if name not in given - {*COLUMN_PARAMETERS, *conflicts}
        and normalize_name(value) != normalize_name(current.get(name))
    }
    if replaced := ", ".join(name for name in changes if name in given and name not in COLUMN_PARAMETERS):
        warnings.append(f"These do not fit the table, and are replaced or left empty below: {replaced}.")
    if "THRESHOLD" in changes:
        warnings.append("THRESHOLD is the probability at which the model acts. Change it if that is not 0.5.")
    return Suggestion(changes, warnings, time_column)


def _find_conflicts(
    suggested: dict[str, Any], config: JobConfig, columns: Sequence[Any], classes: dict[str, set[str]]
) -> dict[str, Any]:
    """Return the parameters that would stop the `suggested` job, each with a value that would not. "" unsets one."""
    keys = set(map(normalize_name, columns))
    names = [name for column, name in config.list_columns().items() if normalize_name(column) not in keys]
    names += ["SCORE_COLUMN_NAME"] if "LABEL_COLUMN_NAME" in suggested else []
    for role, side in product(("LABEL", "SCORE"), ("TRUE", "FALSE")):
        name, present = f"{role}_{side}_VALUE", classes.get(suggested.get(f"{role}_COLUMN_NAME", ""), set())
        if len(present) > 1 and present.isdisjoint(getattr(config, name.lower())):
            names.append(name)
    conflicts: dict[str, Any] = dict.fromkeys(names, "")
    task = config.task if "TASK" in config.given else TASKS[suggested.get("TASK", config.task.name)]
    has_classes = "METRICS_TO_CALC" not in suggested or config.threshold is not None
    metrics = config.requested_metrics.values()
    metrics_fit = all(task in metric.tasks and (has_classes or metric.needs_probability) for metric in metrics)
    if config.labels and not ("LABEL_COLUMN_NAME" in suggested and metrics_fit):
        conflicts["METRICS_TO_CALC"] = list(task.default_metrics)
    return conflicts
