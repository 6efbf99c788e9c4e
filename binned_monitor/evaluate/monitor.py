"""Runs the series model on a job's timeline, under one budget of false alerts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from binned_monitor.core.arrays import Array
from binned_monitor.evaluate.binned import BinnedData
from binned_monitor.evaluate.observations import build_timeline
from binned_monitor.reference.reference import Origin
from binned_monitor.stats.episodes import Episode, Track, find_episodes
from binned_monitor.stats.inference import Options
from binned_monitor.stats.observations import WEEKS_PER_YEAR, Observations, stack_observations

# The proportions of FALSE_ALERT_RATE. The job's own series get what the checks in use leave.
BUDGETS = {"rows": 0.04, "missing": 0.04, "labelled": 0.02, "drift": 0.1, "estimates": 0.05, "search": 0.2}
DATA_CHECKS = ("rows", "missing", "labelled")
# Within each check, the segments share this proportion, so that adding segments does not weaken the overall test.
SEGMENT_BUDGET = 0.3
# A segment has ended after so many periods without rows in which other rows arrived.
ENDED_PERIOD_COUNT = 4


class Monitor:
    """Finds the episodes of any series of a job that has a reference."""

    def __init__(self, binned: BinnedData) -> None:
        assert binned.reference is not None
        self.binned, self.timeline = binned, build_timeline(binned)
        self.is_reference_chosen = binned.reference.origin is not Origin.DEFAULT

    def get_budget(self, check: str | None = None) -> float:
        """Return the yearly rate of false alerts for a key of BUDGETS, or for the job's own series if check is None."""
        config = self.binned.config
        is_unused = {
            "drift": not config.drift_columns,
            "estimates": not config.estimate_without_labels,
            "search": not config.search_columns,
        }
        remainder = 1 - sum(budget for name, budget in BUDGETS.items() if not is_unused.get(name))
        return -np.log1p(-config.false_alert_rate) * (remainder if check is None else BUDGETS[check])

    def split_budget(self, parts: Sequence[Observations], check: str | None) -> tuple[Observations, Array, Array]:
        """Return parts stacked, each line's rate of false alerts under check, and a mask of the overall lines."""
        observations = stack_observations(parts)
        is_overall = np.concatenate([np.arange(len(part.value)) == 0 for part in parts])
        segment_count = int((~is_overall & np.isfinite(observations.value).any(axis=1)).sum())
        overall_proportion = (1 - SEGMENT_BUDGET * bool(segment_count)) / len(parts)
        proportions = np.where(is_overall, overall_proportion, SEGMENT_BUDGET / max(segment_count, 1))
        return observations, self.get_budget(check) * proportions, is_overall

    def get_options(self, accept_after: int | None = None, has_trend: bool = False) -> Options:
        """Return the model's Options for this job's reference. accept_after is in weeks."""
        accept_after = accept_after and math.ceil(accept_after * self.timeline.periods.per_year / WEEKS_PER_YEAR - 0.1)
        return Options(self.is_reference_chosen, self.timeline.offset > 0, False, has_trend, accept_after)

    def find_alerts(
        self, parts: Sequence[Observations], check: str, options: Options | None = None, series_count: int = 0
    ) -> list[list[tuple[int, Episode]]]:
        """Return, for each of parts, its groups and their episodes in monitoring bins, under the budget of check.

        If series_count is given, the budget is divided among so many series, of which parts are some.
        """
        if not parts:
            return []
        is_data = check in DATA_CHECKS
        options = (options or self.get_options())._replace(counts_outliers=is_data)
        observations, rates, _ = self.split_budget(parts, check)
        rates *= len(parts) / (series_count or len(parts))
        tracks = iter(find_episodes(observations, self.timeline.periods, rates, options))
        return [
            [
                (group, episode)
                for group in range(len(part.value))
                for episode in self.select_episodes(next(tracks), group * (check != "rows"), is_data)
            ]
            for part in parts
        ]

    def select_episodes(self, track: Track, group: int, is_data: bool = False) -> list[Episode]:
        """Return the episodes of track that are alerts, in monitoring bins.

        One that closed within the reference is no alert, unless is_data and the monitor chose that reference. One that
        is open on a group without rows is closed.
        """
        timeline, episodes = self.timeline, []
        for episode in track.episodes:
            is_inside = episode.until is not None and timeline.is_reference[episode.detected]
            if not is_inside or (is_data and not self.is_reference_chosen):
                episodes.append(self._close_if_ended(episode.shift(-timeline.offset), group))
        return episodes

    def _close_if_ended(self, episode: Episode, group: int) -> Episode:
        if episode.until is not None or not group:
            return episode
        bins = self.binned.monitoring
        row_counts = bins.row_counts[:, : bins.end]
        populated = np.flatnonzero(row_counts[group])
        later = np.flatnonzero(row_counts[0])
        later = later[later > populated.max(initial=-1)]
        # A segment that is often absent needs a longer absence.
        required_count = max(ENDED_PERIOD_COUNT, 2 * np.diff(populated).max(initial=0))
        return episode if len(later) < required_count else episode._replace(until=int(later[required_count - 1]))

    def get_mask(self, start: int, last: int) -> Array:
        """Return a mask of the included monitoring bins from start through last."""
        index = np.arange(self.binned.monitoring.calendar.size)
        return (index >= start) & (index <= last) & self.timeline.is_included[self.timeline.offset :]
