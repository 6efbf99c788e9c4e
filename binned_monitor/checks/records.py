"""The records that checks return."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from binned_monitor.core.arrays import Array, to_optional_float
from binned_monitor.evaluate.bins import ABSENT, OK, SeriesGrid
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.stats.episodes import Episode

# In order of severity. An open alert of one of the first two kinds makes the status degraded.
KINDS = ("performance", "limit", "data", "shift", "drift")
DEGRADING_KINDS = KINDS[:2]

# The series that alerts can name although no parameter asks for them.
ROWS = "rows"
UNSCORED = "unscored_share"
LABELLED = "labelled_share"
OUTCOME_RATE = "outcome_rate"
DATA_AGE = "data_age"
MISSING_SUFFIX = "_missing_share"


class RatioTerms(NamedTuple):
    """The two values behind a segment's ratio."""

    value: float
    largest_group: int
    largest_value: float


@dataclass(frozen=True)
class Alert:
    """One episode of one series. docs/output.md describes the fields that users see."""

    kind: str
    series: str
    segment: str  # "all", a group's name, or a subgroup's rule
    group: int | None  # its index among the aggregate's groups; None for a subgroup
    episode: Episode  # in monitoring bins
    dates: Episode  # the same in primary bins
    since: str  # this and the next two are labels of primary bins
    detected: str
    until: str | None
    reference: float | None
    value: float | None
    explained_by: int | None = None  # the index of the alert that accounts for this one
    grid: SeriesGrid | None = None  # one line in primary bins, if the evaluation has none for this series and group
    column: str | None = None  # of a drift or missing-value alert
    stratum: int | None = None  # of a labelling alert
    ratio: RatioTerms | None = None  # of a limit on a ratio

    @property
    def is_open(self) -> bool:
        return self.until is None

    @property
    def is_overall(self) -> bool:
        return self.group == 0


def make_alert(
    kind: str,
    series: str,
    group: int | None,
    episode: Episode,
    levels: tuple[float, float],
    evaluation: Evaluation,
    dates: Episode | None = None,
    by_bin: Array | None = None,
    **details: Any,
) -> Alert:
    """Return the Alert of an episode.

    Args:
        kind, series, group: the fields of Alert. The caller replaces the segment of a subgroup.
        episode: in the monitoring bins of evaluation.
        levels: the reference and the value; NaN for none.
        evaluation: the job's figures.
        dates: the episode in primary bins, if it was found in those.
        by_bin: the series in each primary bin, if evaluation has no grid of it for group.
        details: the column, stratum or ratio of the Alert.
    """
    dates = dates or convert_episode(episode, evaluation, to_primary=True)
    indices = [index for index in (dates.since, dates.detected, dates.until) if index is not None]
    since, detected, *later = evaluation.primary.calendar.format_labels(indices)
    segment = evaluation.aggregate.groups[group or 0].name
    reference, value = map(to_optional_float, levels)
    until = later[0] if later else None
    details["grid"] = None if by_bin is None else make_grid(by_bin)
    return Alert(kind, series, segment, group, episode, dates, since, detected, until, reference, value, **details)


def convert_episode(episode: Episode, evaluation: Evaluation, to_primary: bool) -> Episode:
    """Return episode, which counts the monitoring bins of evaluation, in its primary bins; or the reverse."""
    source, target = (evaluation.monitoring.calendar, evaluation.primary.calendar)[:: 1 if to_primary else -1]
    if source is target or evaluation.span is None:
        return episode
    start, end = source.edges[episode.since : episode.since + 2]
    # A bin that straddles two longer ones belongs to the one that holds its midpoint.
    onset = start + min(end - start, target.edges[1] - target.edges[0]) // 2
    ends = source.edges[np.array([episode.detected, episode.last, episode.until or 0]) + 1] - 1
    times = np.clip(np.append(onset, ends), evaluation.span.first, evaluation.span.last)
    since, detected, last, until = target.find_bins(times).tolist()
    return episode._replace(since=since, detected=detected, last=last, until=None if episode.until is None else until)


def make_grid(values: Array) -> SeriesGrid:
    """Return values, which have an entry for each primary bin, as a grid of one line without intervals."""
    values = np.where(np.isfinite(values), values, np.nan)[None]
    missing = np.full(values.shape, np.nan)
    return SeriesGrid(values, missing, missing, missing, missing, np.where(np.isnan(values), ABSENT, OK))


class Cause(Enum):
    """Why something could not be evaluated. report/summary.py has the wording of each."""

    NO_ROWS = auto()
    NO_REFERENCE = auto()
    NO_MONITORED_BINS = auto()
    NOTHING_TESTED = auto()
    SHORT_REFERENCE = auto()
    REFERENCE_DEFECT = auto()
    REFERENCE_CHANGED = auto()
    NO_LABELS = auto()
    EVENTS_ONLY = auto()
    TOO_FEW_LABELS = auto()
    AMBIGUOUS_LABELS = auto()
    BIASED_LABELS = auto()
    PENDING_LABELS = auto()
    PENDING_SEGMENTS = auto()
    ALL_DELAYED = auto()
    RELABELLED = auto()
    NO_VALUE = auto()
    NO_LIMIT_VALUE = auto()
    TOO_FEW_ROWS = auto()
    AT_WORST = auto()
    POSSIBLY_DEGRADED = auto()
    WORSE_THAN_CHANCE = auto()
    EXCLUDED_ROWS_WORSE = auto()
    STALE = auto()


class Limitation(NamedTuple):
    """Something that could not be evaluated."""

    cause: Cause
    names: tuple[str, ...] = ()  # of the series or segments concerned
    since: int | None = None  # a monitoring bin


class SeriesChange(NamedTuple):
    """Where an overall series stands, in its own units; NaN where that is unknown."""

    recent: float = np.nan
    change: float = np.nan
    change_low: float = np.nan
    change_high: float = np.nan
    detectable: float = np.nan
    recent_bin_count: int = 0


@dataclass(frozen=True)
class CheckResult:
    """What one or several checks found."""

    alerts: list[Alert] = field(default_factory=list)
    tested: list[str] = field(default_factory=list)  # the overall series that could have raised an alert
    blockers: list[Limitation] = field(default_factory=list)  # each keeps the status from ok and warning
    caveats: list[Limitation] = field(default_factory=list)  # each is only reported
    changes: list[tuple[str, SeriesChange]] = field(default_factory=list)

    def __add__(self, other: CheckResult) -> CheckResult:
        return CheckResult(*(getattr(self, item.name) + getattr(other, item.name) for item in fields(self)))
