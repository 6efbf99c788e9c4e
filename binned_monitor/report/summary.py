"""The summary of a verdict, and its notes. A degraded one says how much, since when, for whom, why and what to do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from binned_monitor.checks.action import FIX_DATA, INVESTIGATE, RETRAIN, REVIEW_POPULATION, Diagnosis
from binned_monitor.checks.coverage import get_min_bins
from binned_monitor.checks.decomposition import CALIBRATION, DISCRIMINATION, POPULATION, THRESHOLD, UNEXPLAINED
from binned_monitor.checks.records import DEGRADING_KINDS, OUTCOME_RATE, Alert, Cause, Limitation
from binned_monitor.checks.remedies import RECALIBRATE, REVIEW_THRESHOLD, Analysis
from binned_monitor.checks.verdict import Verdict
from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.calendar import YEAR, format_day
from binned_monitor.core.formatting import format_count, format_number, join_words
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.observations import is_performance
from binned_monitor.report.alert_text import join_titles, write_message

MAX_WORD_COUNT = 90
MAX_NAMED_COUNT = 3
MAX_LISTED_BINS = 13
# A remedy restores a metric if it recovers this proportion of its loss.
FULL_RECOVERY = 0.75
ACTION_TITLES = {
    FIX_DATA: "Fix the data",
    REVIEW_THRESHOLD: "Review the threshold",
    REVIEW_POPULATION: "Review who is being scored",
    RECALIBRATE: "Recalibrate the model",
    RETRAIN: "Retrain the model",
    INVESTIGATE: "Investigate",
}
CAUSE_CLAUSES = {
    POPULATION: "the rows have become harder to predict",
    CALIBRATION: "the level or scale of the {outputs} no longer fits the outcomes",
    DISCRIMINATION: "the {outputs} tell the outcomes apart less well than they did",
    UNEXPLAINED: "the predicted classes no longer follow the {outputs} as they did",
}
DELAY_ADVICE = "set LABEL_DELAY to cover late labels, or REFERENCE_START if fewer rows get them now"
# Each can follow "as" or "because". The fields are filled by _describe_limitation.
CLAUSES = {
    Cause.NO_ROWS: "there are no rows with a time",
    Cause.NO_REFERENCE: "there is no reference",
    Cause.NO_MONITORED_BINS: "no {period} lies after the reference",
    Cause.NOTHING_TESTED: "no series could be tested under ALERT_METHOD {method!r}",
    Cause.SHORT_REFERENCE: "the reference has rows in fewer than {min_bins}",
    Cause.REFERENCE_DEFECT: "{names}",
    Cause.REFERENCE_CHANGED: "the reference holds a lasting change ({titles} got worse {when})",
    Cause.NO_LABELS: "no row has a label",
    Cause.EVENTS_ONLY: "the outcomes table holds only true outcomes (set MISSING_OUTCOME_VALUE to the false one)",
    Cause.TOO_FEW_LABELS: "too few rows of one predicted class have a label to correct for who gets them",
    Cause.AMBIGUOUS_LABELS: "the prediction or the outcome could decide which rows get a label (set LABEL_SAMPLING)",
    Cause.BIASED_LABELS: "labels are selective, and {titles} cannot be corrected for that",
    Cause.PENDING_LABELS: "labels are still pending from {day} ({delay_advice})",
    Cause.PENDING_SEGMENTS: "labels are still pending for {names}",
    Cause.ALL_DELAYED: "every {period} after the reference reaches into LABEL_DELAY",
    Cause.RELABELLED: "{titles} moved when more rows began to get labels, {when} (to accept it, set REFERENCE_START)",
    Cause.NO_VALUE: "{titles} could not be measured starting {when}",
    Cause.NO_LIMIT_VALUE: "{titles} could not be measured against its limit",
    Cause.TOO_FEW_ROWS: "the rows are too few or too unsteady to show even a collapse in {titles}",
    Cause.AT_WORST: "{titles} could be no worse than in the reference (check the true values and THRESHOLD)",
    Cause.POSSIBLY_DEGRADED: "{titles} may have got worse, although the evidence is not yet enough for an alert",
    Cause.WORSE_THAN_CHANCE: "its predictions are worse than chance (check {coding_parameters})",
    Cause.EXCLUDED_ROWS_WORSE: "the rows left out for their time are clearly worse in {titles} (see TIMESTAMP_FORMAT)",
    Cause.STALE: "the last row is older than MAX_DATA_AGE",
}
# A lack of labels leaves every metric without a value, which is not worth saying again.
CONSEQUENCES = (Cause.TOO_FEW_ROWS, Cause.NO_VALUE)
LABEL_CAUSES = (Cause.NO_LABELS, Cause.EVENTS_ONLY, Cause.TOO_FEW_LABELS, Cause.ALL_DELAYED, Cause.PENDING_LABELS)


def describe_degradation(diagnosis: Diagnosis, alerts: Sequence[Alert], evaluation: Evaluation) -> list[str]:
    """Return the sentences of a degraded summary, in at most MAX_WORD_COUNT words. diagnosis indexes alerts."""
    assert diagnosis.leading_alert is not None
    leading = alerts[diagnosis.leading_alert]
    open_alerts = [alert for alert in alerts if alert.is_open and alert.kind in DEGRADING_KINDS]
    subject = "The model has degraded" if leading.kind == "performance" else "A limit has been breached"
    named_segments = {"all", leading.segment, *(alert.segment for alert in diagnosis.local_causes)}
    other_rows = [alert for alert in open_alerts if alert.explained_by is None and alert.segment not in named_segments]
    # Each sentence has a priority. Those with the highest number are dropped first.
    sentences = [
        (0, f"{subject}{'' if leading.is_overall else ' in part of the population'}."),
        (2, write_message(leading, evaluation)),
        (3, _describe_local_causes(diagnosis.local_causes, leading, evaluation)),
        *((5, text) for text in _describe_other_metrics(leading, open_alerts, evaluation)),
        (6, f"Also affected: {_list_rows(other_rows)}." if other_rows else ""),
        (4, _describe_causes(diagnosis, evaluation.config) or _describe_population(diagnosis, alerts, evaluation)),
        (1, describe_action(diagnosis, evaluation)),
    ]
    while sum(len(text.split()) for _, text in sentences) > MAX_WORD_COUNT:
        sentences.remove(max(sentences))
    return [text for _, text in sentences if text]


def _list_rows(alerts: Sequence[Alert]) -> str:
    names = [f"the rows where {alert.segment}" if alert.group is None else alert.segment for alert in alerts]
    return join_words(list(dict.fromkeys(names)), MAX_NAMED_COUNT)


def _describe_other_metrics(leading: Alert, open_alerts: Sequence[Alert], evaluation: Evaluation) -> Iterator[str]:
    for kind, opening in (("performance", "Also worse"), ("limit", "Also outside a limit")):
        names = [alert.series for alert in open_alerts if alert.kind == kind and alert.group in (0, leading.group)]
        if names := [name for name in dict.fromkeys(names) if (kind, name) != (leading.kind, leading.series)]:
            yield f"{opening}: {join_words([join_titles([name], evaluation) for name in names], MAX_NAMED_COUNT)}."


def _describe_local_causes(causes: Sequence[Alert], leading: Alert, evaluation: Evaluation) -> str:
    if len(causes) != 1:
        return f"Most of the change is in {_list_rows(causes)}." if causes else ""
    (cause,) = causes
    # A subgroup is listed under one metric, which need not be the leading one.
    metric = "" if cause.series == leading.series else f" whose {join_titles([cause.series], evaluation)} went"
    before, after = format_number(cause.reference, cause.value), format_number(cause.value, cause.reference)
    return f"Most of the change is in {_list_rows(causes)},{metric} from {before} to {after}."


def _format_cutoff(cutoff: float, other: float | None = None) -> str:
    """Return cutoff with two digits if it is below 1, and otherwise three, or as many as tell it from other."""
    is_short = abs(cutoff) < 0.95 and (other is None or f"{cutoff:.2g}" != f"{other:.2g}")
    return f"{cutoff:.2g}" if is_short else format_number(cutoff, other)


def _describe_causes(diagnosis: Diagnosis, config: JobConfig) -> str:
    """Return the sentence on why the model of config has degraded, or "" if diagnosis does not show it."""
    if fault := diagnosis.data_fault:
        subject = "the model's output" if fault.column is None else f"the input {fault.column}"
        return f"At the same time, {subject} {'went missing' if fault.is_missing else 'became stuck at one value'}."
    if clauses := [_describe_cause(cause, diagnosis.analysis, config) for cause in diagnosis.named_causes]:
        opening = "The main cause is that" if len(clauses) == 1 else "There is more than one cause:"
        return f"{opening} {', and '.join(clauses)}."
    if not diagnosis.has_changed:
        return "It is not clearly worse than in the reference."
    return "No change that acts on all rows alike explains it." if diagnosis.recommended_action == RETRAIN else ""


def _describe_cause(cause: str, analysis: Analysis, config: JobConfig) -> str:
    outputs = "scores" if config.numeric_score else "probabilities" if config.task.is_classification else "predictions"
    if cause == THRESHOLD and analysis.cutoff:
        before, now = analysis.cutoff
        return f"the cut-off has moved from {_format_cutoff(before, now)} to {_format_cutoff(now, before)}"
    if cause == CALIBRATION and analysis.outcome_rate:
        expected, observed = (100 * rate for rate in analysis.outcome_rate)
        verb = "understate" if expected < observed else "overstate"
        figures = f"{format_number(expected, observed)}% expected, {format_number(observed, expected)}% observed"
        return f"the {outputs} now {verb} how often the outcome is true ({figures})"
    return CAUSE_CLAUSES[cause].format(outputs=outputs)


def _describe_population(diagnosis: Diagnosis, alerts: Sequence[Alert], evaluation: Evaluation) -> str:
    """Return what is known of a change without a split: a new mix of segments, or else a new outcome rate."""
    alert = diagnosis.analyzed_alert
    if alert is None or alert.kind == "limit" or diagnosis.recommended_action != INVESTIGATE:
        return ""
    # All of the change in a segment that one period lacks counts as mix, whatever caused it.
    causes = [cause for cause in diagnosis.causes if cause.series == alert.series and cause.within_effect]
    for column in dict.fromkeys(cause.column for cause in causes if cause.segment != "all" and alert.is_overall):
        mix_effect = sum(cause.mix_effect for cause in causes if cause.column == column)
        if 2 * alert.episode.sign * mix_effect > abs((alert.value or 0) - (alert.reference or 0)):
            return f"Most of the change comes with a different mix of {column}."
    rate_shifts = [other for other in alerts if other.is_open and other.series == OUTCOME_RATE]
    return write_message(rate_shifts[0], evaluation) if rate_shifts else "The monitored columns do not show why."


def describe_action(diagnosis: Diagnosis, evaluation: Evaluation) -> str:
    """Return one sentence on the action of diagnosis, and what it would recover in the metrics of evaluation."""
    action, alert = diagnosis.recommended_action, diagnosis.analyzed_alert
    if action is None or alert is None or action == FIX_DATA:
        return "Fix the data feed first, as every figure rests on it." if action else ""
    if action == INVESTIGATE:
        is_limit = alert.kind == "limit" and not diagnosis.named_causes
        return f"Investigate {'whether the model or the limit should change' if is_limit else 'what changed'}."
    opening = f"{ACTION_TITLES[action]} for {alert.segment}" if alert.group else ACTION_TITLES[action]
    remedies = [remedy for remedy in diagnosis.analysis.remedies if remedy.action == action]
    if not remedies:
        return f"{opening}."
    remedy = min(remedies, key=lambda remedy: remedy.series != alert.series)
    setting = f"an intercept of {format_number(remedy.intercept)} and a slope of {format_number(remedy.slope)}"
    setting = setting if remedy.threshold is None else f"a cut-off of {_format_cutoff(remedy.threshold)}"
    title, is_full = join_titles([remedy.series], evaluation), remedy.compute_recovery(alert) > FULL_RECOVERY
    effect = f"bring {title} to" if is_full else f"not restore {title}, which would be"
    return f"{opening}: {setting} would {effect} {format_number(remedy.expected)}."


def list_hints(diagnosis: Diagnosis, evaluation: Evaluation) -> Iterator[str]:
    """Yield notes on the parameters that would let the job of evaluation say more than diagnosis does."""
    config = evaluation.config
    if diagnosis.analyzed_alert is None or diagnosis.analyzed_alert.ratio or config.alert_method == "none":
        return
    if diagnosis.recommended_action == INVESTIGATE and not diagnosis.named_causes:
        if config.task.is_classification and not (config.probabilities or config.numeric_score):
            yield "To learn why the model has degraded, log its probabilities and set PROBABILITY_COLUMN_NAME."
        elif config.reference_file:
            advice = ", with AUC in METRICS_TO_CALC" if config.task.is_classification else ""
            yield f"REFERENCE_FILE may lack what a diagnosis needs. Save it again from its rows{advice}."
    if not ("SEARCH_COLUMNS" in config.given or config.search_columns or config.reference_file):
        yield 'To look for a subgroup in which the model has got worse, set SEARCH_COLUMNS to "*".'


def write_summary(verdict: Verdict, evaluation: Evaluation) -> list[str]:
    """Return the sentences that summarise verdict on evaluation. The first is the headline."""
    if verdict.status == "degraded":
        return describe_degradation(verdict.diagnosis, verdict.alerts, evaluation)
    sentences = [*_describe_status(verdict, evaluation), *_describe_other_alerts(verdict, evaluation)]
    if verdict.diagnosis.recommended_action:
        sentences.append(describe_action(verdict.diagnosis, evaluation))
    if verdict.caveats:
        sentences.append(f"Not everything could be judged, as {describe_limitations(verdict.caveats, evaluation)}.")
    return sentences


def _describe_status(verdict: Verdict, evaluation: Evaluation) -> Iterator[str]:
    metrics = [series.name for series in evaluation.series if is_performance(series) and series.name in verdict.changes]
    if verdict.status == "unknown":
        yield "The model cannot be judged now."
        yield f"That is because {describe_limitations(verdict.blockers, evaluation)}."
        names = [name for item in verdict.blockers if item.cause is Cause.POSSIBLY_DEGRADED for name in item.names]
        yield from _describe_levels(names, verdict, evaluation)
    elif verdict.status == "warning":
        yield "No performance alert is open, but something has changed." if metrics else "Something has changed."
    elif evaluation.config.alert_method == "none":
        yield f"No limit is breached for {join_titles(verdict.tested, evaluation)}."
        yield "Nothing else was tested, as ALERT_METHOD is 'none'."
    else:
        assert evaluation.span is not None
        last_day = format_day(verdict.last_evaluated_time or evaluation.span.last)
        subject = "the model is degraded" if metrics else f"{join_titles(verdict.tested, evaluation)} changed"
        yield f"There is no sign that {subject}, in the rows through {last_day}."
        yield from _describe_levels((metrics or list(verdict.changes))[: MAX_NAMED_COUNT + 1], verdict, evaluation)
    if verdict.status != "unknown" and evaluation.monitoring.is_delayed.any():
        yield f"The latest {evaluation.monitoring.calendar.frequency.period}s wait for their labels (LABEL_DELAY)."


def _describe_levels(names: Sequence[str], verdict: Verdict, evaluation: Evaluation) -> Iterator[str]:
    """Yield sentences on the recent and reference values of the series names, and if ok on their detectable changes."""
    levels, sizes = [], []
    for name in names:
        change, reference = verdict.changes[name], evaluation.reference_values[name][0]
        title = join_titles([name], evaluation)
        unit = f" per {evaluation.config.primary.period}" if evaluation.series_info[name].is_total else ""
        if np.isfinite([change.recent, reference]).all():
            levels.append(f"{title} was {format_number(change.recent)}{unit} (reference {format_number(reference)})")
        if np.isfinite(change.detectable) and verdict.status == "ok":
            sizes.append(f"{format_number(float(f'{change.detectable:.2g}'))} in {title}")
    if levels:
        bin_count = max(verdict.changes[name].recent_bin_count for name in names)
        bins = format_count(bin_count, f"judged {evaluation.monitoring.calendar.frequency.period}")
        yield f"Over the last {bins}, {join_words(levels)}."
    if sizes:
        yield f"A lasting change of {join_words(sizes)} would be found about four times in five."


def _describe_other_alerts(verdict: Verdict, evaluation: Evaluation) -> Iterator[str]:
    """Yield sentences on the open alerts of verdict that nothing explains, and on the closed ones."""
    warnings = [alert for alert in verdict.alerts if alert.is_open and alert.explained_by is None]
    yield from (write_message(alert, evaluation) for alert in warnings[:MAX_NAMED_COUNT])
    if len(warnings) > MAX_NAMED_COUNT:
        yield f"The alerts table lists {format_count(len(warnings) - MAX_NAMED_COUNT, 'more open warning')}."
    closed = [alert for alert in verdict.alerts if not alert.is_open]
    if closed:
        yield f"{format_count(len(closed), 'earlier alert')} {'has' if len(closed) == 1 else 'have'} closed."
        latest = max(closed, key=lambda alert: (alert.kind in DEGRADING_KINDS, alert.explained_by is None, alert.until))
        yield write_message(latest, evaluation)


def describe_limitations(limitations: Sequence[Limitation], evaluation: Evaluation) -> str:
    """Return limitations of evaluation as clauses that can follow "as". Those of one cause make one clause."""
    causes = list(dict.fromkeys(limitation.cause for limitation in limitations))
    if any(cause in LABEL_CAUSES for cause in causes):
        causes = [cause for cause in causes if cause not in CONSEQUENCES]
    return ", and ".join(_describe_limitation(cause, limitations, evaluation) for cause in causes)


def _describe_limitation(cause: Cause, limitations: Sequence[Limitation], evaluation: Evaluation) -> str:
    config, calendar = evaluation.config, evaluation.monitoring.calendar
    names = list(dict.fromkeys(name for item in limitations if item.cause is cause for name in item.names))
    since = min((item.since for item in limitations if item.cause is cause and item.since is not None), default=None)
    return CLAUSES[cause].format(
        names=names and join_words(names, MAX_NAMED_COUNT + 1),
        titles=names and join_titles(names, evaluation),
        when="within it" if since is None else calendar.frequency.describe_bin(calendar.format_labels([since])[0]),
        day="" if since is None else format_day(calendar.edges[since]),
        period=calendar.frequency.period,
        min_bins=format_count(get_min_bins(config), calendar.frequency.period),
        method=config.alert_method,
        delay_advice=DELAY_ADVICE,
        coding_parameters=_name_coding_parameters(config),
    )


def _name_coding_parameters(config: JobConfig) -> str:
    """Return the parameters of config that could have turned its predictions round."""
    if not config.task.is_binary:
        return "the coding of SCORE_COLUMN_NAME" + (" and PROBABILITY_COLUMN_NAME" if config.probabilities else "")
    score_parameter = "SCORE_DIRECTION" if config.numeric_score else "SCORE_TRUE_VALUE"
    return f"LABEL_TRUE_VALUE and {score_parameter if config.scores else 'PROBABILITY_COLUMN_NAME'}"


def list_verdict_notes(verdict: Verdict, evaluation: Evaluation) -> Iterator[str]:
    """Yield the notes on what verdict left out of evaluation, and on what a degraded summary has no room for."""
    reference, calendar = evaluation.reference, evaluation.monitoring.calendar
    if reference and reference.excluded_bin_starts:
        calendar = reference.build_calendar(calendar.frequency) or calendar
        labels = calendar.format_labels(np.unique(calendar.find_bins(np.array(reference.excluded_bin_starts))).tolist())
        period = calendar.frequency.period
        bins = f"{format_count(len(labels), period)} ({join_words(labels, MAX_LISTED_BINS)})"
        yield f"Set aside from the reference, for being far worse than its other {period}s: {bins}."
    if evaluation.span and evaluation.span.outlier_row_count:
        rows = format_count(evaluation.span.outlier_row_count, "row")
        yield f"Left out of the reference and of the alerts: {rows} dated far from all others."
    if verdict.status != "degraded":
        return
    if verdict.blockers or verdict.caveats:
        clauses = describe_limitations(verdict.blockers + verdict.caveats, evaluation)
        yield f"Not everything could be judged, as {clauses}."
    first_time = min(filter(None, (reference and reference.aggregate.first, evaluation.aggregate.first)), default=None)
    is_statistical = any(alert.is_open and alert.kind == "performance" for alert in verdict.alerts)
    if is_statistical and first_time and evaluation.span and evaluation.span.last - first_time < YEAR:
        yield "The rows cover less than a year, so a season could explain the change."
