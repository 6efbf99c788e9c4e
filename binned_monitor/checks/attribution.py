"""Decides which alert explains which, by comparing the change of segments with that of the rest of their column.

An alert explains another only if removing its rows removes most of the other's change.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import comb

import numpy as np

from binned_monitor.checks.records import ROWS, Alert, make_alert
from binned_monitor.core.arrays import Array, Records, divide, fill_non_finite
from binned_monitor.evaluate.estimates import get_estimate_name
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.observations import find_new_segments
from binned_monitor.metrics.estimators import get_normal_upper_quantile
from binned_monitor.metrics.formula import Estimates
from binned_monitor.stats.contrast import normalize_weights
from binned_monitor.subgroups.search import Subgroup

# The probability of blaming any segments of a column for a global change.
BLAME_ALPHA = 0.01
# Segments are blamed only for exceeding this multiple of the change that the other segments predict for them.
EXCESS_FACTOR = 1.5
# A crossed segment must raise the squared statistic by more than this factor for each further column.
CROSSING_FACTOR = 1.25
# A new segment has replaced the others if it holds TAKEOVER_PROPORTION of the rows. It is then blamed for a change that
# begins at most MAX_TAKEOVER_GAP bins after it became the majority.
TAKEOVER_PROPORTION, MAX_TAKEOVER_GAP = 0.9, 4
# An interval with this confidence is four standard errors wide.
CONFIDENCE = 0.9545
# Alerts on different series belong to one incident only if each began within this many bins of the other's detection.
MAX_ONSET_GAP = 4
# No column has this name.
MODEL = "\0model"


@dataclass(frozen=True)
class Outliers:
    """Segments of one column that changed clearly more than the rest, the largest contribution first."""

    changes: SegmentChanges
    groups: list[int]
    alert_indices: list[int]
    merit: float  # the squared statistic less its squared limit

    @cached_property
    def largest(self) -> Outliers:
        """The first segment alone."""
        return replace(self, groups=self.groups[:1])

    @cached_property
    def rest_change(self) -> float:
        """The change once the segments' rows are removed."""
        changes, is_rest = self.changes, self.changes.split_column(self.groups)[1]
        if changes.formula is None:
            return float(normalize_weights(is_rest * changes.proportion) @ changes.change)
        before, after = (changes.formula.compute_values(rows.merge(is_rest))[0] for rows in changes.rollups)
        return float(fill_non_finite(changes.sign * (after - before), 0))

    @property
    def carries_change(self) -> bool:
        """Whether removing the segments removes most of the overall change."""
        return bool(max(self.rest_change, 0) < self.changes.change[0] / 2)

    def contains_change(self, other: Outliers) -> bool:
        """Return whether the rows outside the segments changed too little to hold half of the change of other."""
        rest_proportion = max(1 - self.changes.proportion[self.groups].sum(), 0)
        upper_bound = rest_proportion * self.rest_change + 2 * np.sqrt(rest_proportion * self.changes.variance[0])
        return bool(upper_bound < other.changes.change[other.groups] @ other.changes.proportion[other.groups] / 2)


class SegmentChanges:
    """The change of one series in every group during the episode of one alert, positive in the alert's direction."""

    def __init__(self, leader: Alert, alerts: Sequence[Alert], evaluation: Evaluation) -> None:
        """Measure the series of leader in evaluation. If its rows cannot be pooled, take the changes from alerts."""
        self.evaluation, self.episode, self.sign = evaluation, leader.episode, leader.episode.sign or 1
        self.columns = np.array([group.column for group in evaluation.aggregate.groups], object)
        self.is_new = find_new_segments(evaluation) & (leader.kind == "performance")
        series = next((series for series in evaluation.series if series.name == leader.series), None)
        is_total = series.formula.is_total if series else leader.series == ROWS
        pooled = evaluation.get_pooled_reference(series) if series else evaluation.pooled_reference
        assert pooled is not None
        self.formula = series.formula if series and not is_total and leader.episode.sign else None
        bins = np.arange(evaluation.monitoring.calendar.size)
        mask = (bins >= leader.episode.since) & (bins <= leader.episode.last)
        if series and self.formula:
            self.rollups = pooled, evaluation.monitoring.pool(mask & evaluation.monitoring.get_evaluable_mask(series))
            before, after = (self.formula.estimate(rows, CONFIDENCE) for rows in self.rollups)
            # A new segment is compared with all rows of the reference.
            before = Estimates(*(np.where(self.is_new, field[0], field) for field in before))
            change = self.sign * (after.value - before.value)
            weight = np.where(np.isfinite(change), after.n, 0)
            self.baseline: Array = np.nan_to_num(before.value)
            variance = ((before.high - before.low) / 4) ** 2 + ((after.high - after.low) / 4) ** 2
        else:
            weight = pooled.rows + 1 if is_total else evaluation.monitoring.row_counts @ mask
            change, variance = self._read_changes(alerts, weight, is_total), np.full(len(weight), np.nan)
        self.change, self.proportion = np.nan_to_num(change), fill_non_finite(divide(weight, weight[0]), 0)
        # Without an interval, a row is taken to vary as much as the largest change.
        self.variance = fill_non_finite(variance, np.abs(self.change).max() ** 2 / np.maximum(weight, 1))

    def _read_changes(self, alerts: Sequence[Alert], weight: Array, is_relative: bool) -> Array:
        """Return the change of each group in alerts. The other segments get the remainder of the overall change."""
        change = np.full(len(weight), np.nan)
        for alert in reversed(alerts):
            if alert.value is not None and alert.group is not None:
                reference = alert.reference or 0
                change[alert.group] = self.sign * (alert.value - reference) / (is_relative and abs(reference) or 1)
        for column in set(self.columns[1:]):
            is_unknown = (self.columns == column) & np.isnan(change)
            remainder = change[0] * weight[0] - np.nansum((change * weight)[self.columns == column])
            change[is_unknown] = divide(remainder, weight[is_unknown].sum()).clip(0)
        return change

    def find_outliers(self, alert_index_by_group: Mapping[int, int]) -> Outliers | None:
        """Return those groups of alert_index_by_group, all of one column, that changed clearly more than the rest."""
        ranked = sorted(alert_index_by_group, key=lambda group: -self.change[group])
        sibling_count = int((self.columns == self.columns[ranked[0]]).sum())
        crossing_factor = CROSSING_FACTOR ** (len(self.evaluation.aggregate.groups[ranked[0]].columns) - 1)
        merits = []
        for count in range(1, len(ranked) + 1):
            # Bonferroni's bound for the sets of this many segments.
            z_limit = get_normal_upper_quantile(BLAME_ALPHA / comb(sibling_count, count))
            merits.append(self._compute_excess_z(ranked[:count]) ** 2 / crossing_factor - z_limit**2)
        groups = ranked[: int(np.argmax(merits)) + 1] if max(merits) > 0 else list(filter(self._is_takeover, ranked))
        groups.sort(key=lambda group: -self.change[group] * self.proportion[group])
        indices = [alert_index_by_group[group] for group in groups]
        return Outliers(self, groups, indices, max(*merits, 0)) if groups else None

    def split_column(self, groups: Sequence[int]) -> Array:
        """Return a mask of groups, and one of the other segments of their column."""
        is_inside = np.isin(np.arange(len(self.columns)), groups)
        return np.array([is_inside, (self.columns == self.columns[groups[0]]) & ~is_inside])

    def _compute_excess_z(self, groups: Sequence[int]) -> float:
        """Return the standard errors by which groups changed more than a global change explains, or 0.

        A global change may add to the series, or scale its distance from either bound. The largest prediction counts.
        """
        mixes, factor = normalize_weights(self.split_column(groups) * self.proportion), 1.0
        (change, rest_change), (variance, rest_variance) = mixes @ self.change, mixes**2 @ self.variance
        if self.formula and rest_change > 0:
            distances = np.subtract.outer(mixes @ self.baseline, self.formula.bounds)
            factor = fill_non_finite(divide(*distances), 1).max(initial=1)
        excess = change - EXCESS_FACTOR * factor * max(rest_change, 0)
        return float(excess / np.sqrt(variance + factor**2 * rest_variance)) if excess > 0 and mixes[1].any() else 0.0

    def _is_takeover(self, group: int) -> bool:
        row_counts = self.evaluation.monitoring.row_counts
        takeover = int(np.argmax(2 * row_counts[group] > row_counts[0]))
        is_dominant = self.is_new[group] and self.proportion[group] > TAKEOVER_PROPORTION
        return bool(is_dominant and self.episode.since <= takeover + MAX_TAKEOVER_GAP)


def make_subgroup_alerts(subgroups: Sequence[Subgroup], evaluation: Evaluation) -> list[Alert]:
    """Return a performance alert for each of subgroups, dated in the primary bins of evaluation."""
    return [
        replace(
            make_alert("performance", one.series.name, None, one.episode, (one.reference, one.value), evaluation),
            segment=one.rule,
            grid=one.grid,
        )
        for one in subgroups
    ]


def make_subgroup_table(subgroups: Sequence[Subgroup], evaluation: Evaluation) -> Records:
    """Return the table of those subgroups that have not recovered, dated in the primary bins of evaluation."""
    return [
        {
            "series": alert.series,
            "rule": subgroup.rule,
            "since": alert.since,
            "rows": int(subgroup.rows.used[subgroup.group]),
            **{name: getattr(subgroup, name) for name in ("reference", "value", "rest_reference", "rest_value")},
        }
        for subgroup, alert in zip(subgroups, make_subgroup_alerts(subgroups, evaluation))
        if alert.is_open and not alert.episode.is_further
    ]


def attribute_alerts(alerts: Sequence[Alert], evaluation: Evaluation, subgroups: Sequence[Subgroup]) -> list[Alert]:
    """Return alerts with explained_by set to the index of an alert that no other explains.

    alerts are those of evaluation and of subgroups, the most severe first.
    """
    parents: dict[int, int] = {}

    def find_root(index: int) -> int:
        return find_root(parents[index]) if index in parents else index

    for incident in _group_incidents(alerts):
        parents.update(_link_incident(incident, alerts, evaluation, subgroups))
    for index, cause_index in _link_series(alerts, set(parents), evaluation):
        if find_root(cause_index) != index:
            parents[index] = cause_index
    return [replace(alert, explained_by=find_root(i) if i in parents else None) for i, alert in enumerate(alerts)]


def find_local_causes(
    alert: Alert, alerts: Sequence[Alert], evaluation: Evaluation, subgroups: Sequence[Subgroup]
) -> list[Alert]:
    """Return those of alerts, on segments of one column or on subgroups, that carry most of the change of alert.

    The largest contribution is first. There are none unless alert is on all rows of evaluation.
    """
    incident = {index: other for index, other in enumerate(alerts) if _is_same_incident(alert, other)}
    ranked = _find_outliers(alert, incident, alerts, evaluation, subgroups) if alert.is_overall else []
    return [alerts[index] for index in ranked[0].alert_indices] if ranked and ranked[0].carries_change else []


def _can_explain(cause: Alert, effect: Alert) -> bool:
    """Return whether cause and effect overlap in time, and cause is open if effect is."""
    overlaps = cause.episode.since <= effect.episode.last and effect.episode.since <= cause.episode.last
    return overlaps and (cause.is_open or not effect.is_open)


def _is_same_incident(leader: Alert, alert: Alert) -> bool:
    is_same_change = (leader.kind, leader.series) == (alert.kind, alert.series) and leader.kind != "limit"
    return is_same_change and leader.episode.sign * alert.episode.sign >= 0 and _can_explain(leader, alert)


def _group_incidents(alerts: Sequence[Alert]) -> list[dict[int, Alert]]:
    """Group alerts, by index, into concurrent changes of one series. The first of each is overall if any is."""
    incidents: dict[int, dict[int, Alert]] = {}
    leaders_by_series: dict[str, list[int]] = defaultdict(list)
    for index, alert in sorted(enumerate(alerts), key=lambda item: (not item[1].is_overall, not item[1].is_open)):
        leaders = [i for i in leaders_by_series[alert.series] if _is_same_incident(alerts[i], alert)]
        if leaders and not alert.is_overall:
            incidents[min(leaders, key=lambda i: abs(alerts[i].episode.since - alert.episode.since))][index] = alert
        elif alert.kind != "limit":
            incidents[index] = {index: alert}
            leaders_by_series[alert.series].append(index)
    return list(incidents.values())


def _find_outliers(
    leader: Alert,
    incident: Mapping[int, Alert],
    alerts: Sequence[Alert],
    evaluation: Evaluation,
    subgroups: Sequence[Subgroup],
) -> list[Outliers]:
    """Return the segments of each column, and the subgroups, that changed clearly more than the rest during leader.

    Those that carry the overall change come first, and then subgroups, and then the clearest.
    """
    # A subgroup has alerts on one metric, and can explain those on any.
    group_by_rule = {subgroup.rule: subgroup.exclusive_group for subgroup in subgroups if leader.kind == "performance"}
    by_subgroup: dict[int, int] = {}
    by_column: dict[str, dict[int, int]] = defaultdict(dict)
    for index, alert in enumerate(alerts) if subgroups else incident.items():
        if alert.segment in group_by_rule and _can_explain(alert, leader):
            by_subgroup.setdefault(group_by_rule[alert.segment], index)
        elif alert.group and index in incident:
            by_column[evaluation.aggregate.groups[alert.group].column].setdefault(alert.group, index)
    results = [SegmentChanges(leader, [], subgroups[0].evaluation).find_outliers(by_subgroup)] if by_subgroup else []
    if by_column:
        results += map(SegmentChanges(leader, list(incident.values()), evaluation).find_outliers, by_column.values())
    return sorted(
        filter(None, results),
        key=lambda item: (not item.carries_change, item.changes.evaluation is evaluation, -round(item.merit, 6)),
    )


def _link_incident(
    incident: Mapping[int, Alert], alerts: Sequence[Alert], evaluation: Evaluation, subgroups: Sequence[Subgroup]
) -> dict[int, int]:
    """Return, for the index of each alert of incident that is explained, that of the alert that explains it."""
    leader_index, leader = next(iter(incident.items()))
    ranked = _find_outliers(leader, incident, alerts, evaluation, subgroups) if len(incident) > 1 or subgroups else []
    primary, links = ranked[0] if ranked else None, {}
    for index, alert in incident.items():
        if alert.group is None or (primary and index in primary.alert_indices):
            continue
        peers = next((outliers for outliers in ranked if index in outliers.alert_indices), None)
        causes = list(_list_local_causes(alert.group, peers, primary, evaluation)) if primary else []
        is_distinct = primary and peers and not primary.contains_change(peers)
        if leader.is_overall and alert.group and leader_index not in links and not is_distinct:
            causes.append(leader_index)
        if causes := [cause for cause in causes if _can_explain(alerts[cause], alert)]:
            links[index] = causes[0]
    return links


def _list_local_causes(group: int, peers: Outliers | None, primary: Outliers, evaluation: Evaluation) -> Iterator[int]:
    """Yield the indices of the alerts of primary that explain one on group. peers holds group if that is an outlier."""
    segment, source, largest = evaluation.aggregate.groups[group], primary.changes.evaluation, primary.largest
    for cause, index in zip(primary.groups, primary.alert_indices):
        has_same_rows = np.array_equal(source.monitoring.row_counts[cause], evaluation.monitoring.row_counts[group])
        if has_same_rows or set(source.aggregate.groups[cause].conditions) < set(segment.conditions):
            yield index
    is_disjoint = set(source.aggregate.groups[largest.groups[0]].columns) <= set(segment.columns)
    if not is_disjoint and (largest.contains_change(peers) if peers else largest.carries_change):
        yield primary.alert_indices[0]


def _link_series(alerts: Sequence[Alert], explained: set[int], evaluation: Evaluation) -> Iterator[tuple[int, int]]:
    """Yield the links, by index, among alerts that show one incident in several series of the same rows.

    The alerts in explained have their cause already. Such an alert explains only the totals that follow from it.
    """
    totals = {series.name for series in evaluation.series if series.formula.is_total}
    volumes = {series.name for series in evaluation.series if series.formula.empty_is_zero} | {ROWS}
    # Alerts with one subject show one event. The subject is a column, or MODEL for a metric and what follows from it.
    subjects = {f"{column}_{name}": column for column, name in evaluation.config.numeric_aggs_to_calc}
    for series in evaluation.series:
        if series.metric and series.name not in volumes:
            subjects[series.name if series.name in totals else get_estimate_name(series.name)] = MODEL

    def get_subject(alert: Alert) -> str:
        return MODEL if alert.kind == "performance" else alert.column or subjects.get(alert.series, alert.series)

    def is_cause(cause_index: int, effect: Alert) -> bool:
        cause = alerts[cause_index]
        if effect.series in totals and cause.series in volumes and effect.kind != "performance":
            is_same_event = cause.episode.sign == effect.episode.sign
        else:
            is_available = cause_index not in explained or effect.series in totals
            is_same_event = is_available and get_subject(cause) == get_subject(effect)
        onset = max(cause.episode.since, effect.episode.since)
        is_concurrent = onset <= min(cause.episode.detected, effect.episode.detected) + MAX_ONSET_GAP
        is_allowed = cause.kind == "performance" or (cause.kind != "limit" and effect.kind != "performance")
        return is_same_event and is_concurrent and is_allowed and _can_explain(cause, effect)

    causes_by_segment: dict[str, list[int]] = defaultdict(list)
    # A volume precedes the totals that follow from it.
    for index, effect in sorted(enumerate(alerts), key=lambda item: item[1].series not in volumes):
        is_eligible = index not in explained and effect.kind in ("performance", "shift", "drift")
        # A segment's total also follows from the overall volume, as the segment's volume may have no alert.
        overall_volumes = [other for other in causes_by_segment["all"] if alerts[other].series in volumes]
        others = causes_by_segment[effect.segment] + overall_volumes if is_eligible else []
        if causes := [other for other in others if alerts[other].series != effect.series and is_cause(other, effect)]:
            yield index, causes[0]
        else:
            causes_by_segment[effect.segment].append(index)
