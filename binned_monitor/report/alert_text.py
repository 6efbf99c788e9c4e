"""The title and the message of each alert."""

from __future__ import annotations

from collections.abc import Iterable

from binned_monitor.checks.records import DATA_AGE, LABELLED, OUTCOME_RATE, ROWS, UNSCORED, Alert
from binned_monitor.config.job_config import RATIO_SUFFIX
from binned_monitor.core.formatting import format_count, format_number, join_words
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.observations import find_new_segments

PROPER_NAMES = ("Brier", "Cohen", "F1", "Gini", "Kolmogorov", "Kullback", "Matthews")
FIXED_TITLES = {
    ROWS: "The number of rows",
    UNSCORED: "The share of rows with no usable prediction or an unknown label",
    OUTCOME_RATE: "The share of outcomes that are true",
    DATA_AGE: "The age of the last row",
}


def lowercase_title(title: str) -> str:
    """Return title as it reads inside a sentence. A name or a code keeps its capital."""
    first_word = title.split(" ")[0]
    keeps_capital = first_word.startswith(PROPER_NAMES) or first_word[1:] != first_word[1:].lower()
    return title if keeps_capital else title[:1].lower() + title[1:]


def join_titles(names: Iterable[str], evaluation: Evaluation) -> str:
    """Return the series names of evaluation in words, as in "sensitivity and specificity"."""

    def get_title(name: str) -> str:
        if name in evaluation.series_info:
            return lowercase_title(evaluation.series_info[name].title)
        if name.endswith(RATIO_SUFFIX):
            return f"the ratio of {get_title(name[: -len(RATIO_SUFFIX)])} between segments"
        return lowercase_title(FIXED_TITLES[name]) if name in FIXED_TITLES else name

    return join_words([get_title(name) for name in names])


def write_title(alert: Alert, evaluation: Evaluation) -> str:
    """Return what alert is about: its series in evaluation, and its rows."""
    rows = "" if alert.is_overall else f" {'for' if alert.group else 'where'} {alert.segment}"
    if alert.ratio:
        largest = evaluation.aggregate.groups[alert.ratio.largest_group].name
        return f"{evaluation.series_info[alert.series[: -len(RATIO_SUFFIX)]].title}{rows}, over that for {largest}"
    if alert.series == LABELLED and evaluation.labelling.strata and alert.stratum is not None:
        return f"The share of {evaluation.labelling.strata.describe(alert.stratum)}{rows} that get a label"
    if alert.kind == "data" and alert.column:
        return f"The share of rows with no value in {alert.column}{rows}"
    if alert.kind == "data" or alert.series not in evaluation.series_info:
        return FIXED_TITLES[alert.series] + rows
    return evaluation.series_info[alert.series].title + rows


def write_message(alert: Alert, evaluation: Evaluation) -> str:
    """Return what alert found in evaluation, and when."""
    if alert.series == DATA_AGE and alert.kind == "data":
        age = format_count(alert.value or 0, "day")
        return f"The last row is {age} old, against a limit of {format_number(alert.reference)}."
    calendar, dates = evaluation.primary.calendar, alert.dates
    since, last = map(calendar.frequency.describe_bin, calendar.format_labels([dates.since, dates.last]))
    if alert.until is None:
        return f"{_describe_change(alert, evaluation)} starting {since}."
    duration = since if last == since else f"starting {since} and lasting through {last.split(' ', 1)[1]}"
    closing = calendar.frequency.describe_bin(alert.until)
    return f"{_describe_change(alert, evaluation)} {duration}. The alert closed {closing}."


def _describe_change(alert: Alert, evaluation: Evaluation) -> str:
    title, info = write_title(alert, evaluation), evaluation.series_info.get(alert.series)
    before, after = format_number(alert.reference, alert.value), format_number(alert.value, alert.reference)
    is_total = alert.series == ROWS if alert.kind == "data" else bool(info and info.is_total)
    if is_total:
        after += f" per {evaluation.config.primary.period}"
    elif alert.kind == "data" or alert.series == OUTCOME_RATE:
        before, after = (f"{value or 0:.1%}" for value in (alert.reference, alert.value))
    side = "above" if alert.episode.sign > 0 else "below"

    if alert.ratio:
        terms = f"{format_number(alert.ratio.value)} against {format_number(alert.ratio.largest_value)}"
        return f"{title}, was {'infinite' if alert.value is None else after} ({terms}), {side} its limit of {before},"
    if alert.kind == "limit":
        return f"{title} was {after}, {side} its limit of {before},"
    if alert.kind == "drift":
        rows = "" if alert.is_overall else f" for {alert.segment}"
        distance = f"{alert.series.rpartition('_')[2]} {after}, against a bound of {before}"
        return f"Column {alert.column} drifted from the reference{rows} ({distance})"
    if evaluation.config.alert_method == "holt_winters" and alert.kind != "data":
        return f"{title} was {side} its forecast" + ("" if alert.value is None else f", at {after},")
    if alert.value is None or alert.reference is None:
        return f"{title} {'got worse' if alert.kind == 'performance' else 'changed'}"
    if alert.episode.sign * (alert.value - alert.reference) < 0:
        return f"{title} was {after}, which is {side} its level for the season,"
    verb = "rose" if alert.value > alert.reference else "fell"
    if alert.episode.is_further:
        return f"{title} {verb} further, to {after},"
    if alert.group and alert.kind == "performance" and find_new_segments(evaluation)[alert.group]:
        return f"{title} was {after}, against {before} for all rows of the reference,"
    return f"{title} {verb} from {before} to {after}"
