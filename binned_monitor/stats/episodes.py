"""Replays series period by period, and opens and closes episodes from the model's posterior.

Every decision rests only on the periods up to it, so later data never moves a detection.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.core.arrays import Array, divide
from binned_monitor.stats.inference import BLOCK_LENGTH, WINDOW_LENGTH, Belief, Options, SeriesModel
from binned_monitor.stats.model import CHANGE_RATE, CHANGED, CHANGED_AGAIN, RECOVERED, UNCHANGED, History
from binned_monitor.stats.observations import Observations, Periods
from binned_monitor.stats.residuals import Screen, get_scan_limit, locate_step, scan_windows, screen_series

# Probabilities of harm. A series is sound, or has recovered, under the first. An episode is withdrawn under the
# second, and one opens over the third.
IMPROBABLE, CLOSING, PROBABLE = 0.35, 0.6, 0.75
# The probability at which the history is revised although no episode opens or closes.
SETTLED = 0.9
# The odds that open an episode are also at least this times the rate of changes over the rate of false alerts.
ODDS_FACTOR = 0.15
# A regime is reviewed when a window within it passes the first z-score, or its distance from the baseline the second.
REVIEW_Z, FADED_Z = 3.0, 2.0
# A further change is an episode of its own if it makes up this proportion of the whole change.
FURTHER_PROPORTION = 0.2
RECENT_PERIOD_COUNT = 13
# A series with a trend is compared with only so many preceding periods.
TREND_HORIZON = 8
# A series with a lower rate of false alerts is one of very many. It is fitted with steps alone, to save time.
MIN_RAMP_ALPHA = 3e-6
# The standard errors by which a change must exceed the limit to be found four times in five.
POWER_Z = 0.84


class Episode(NamedTuple):
    """One change of a series. Indices count periods."""

    since: int
    detected: int
    last: int  # the last period that belongs to the change
    until: int | None  # the period that confirmed its end; None while it is open
    sign: int
    is_further: bool = False  # whether it began during another episode
    baseline_start: int = 0  # the first period of the level that it departed from

    def shift(self, offset: int) -> Episode:
        """Return the episode with offset added to every index."""
        return self._replace(
            since=self.since + offset,
            detected=self.detected + offset,
            last=self.last + offset,
            until=None if self.until is None else self.until + offset,
            baseline_start=self.baseline_start + offset,
        )


class State(NamedTuple):
    """Where a series stands after its last period, on the model's scale."""

    harm_probability: float
    expected_harm: float  # the size of each harmful change times its probability
    outlier_count: int  # of the harmful outliers among the recent periods, which the model leaves out
    baseline: float
    change: float  # the present level less the baseline, net of season
    change_error: float  # its standard error
    recent_error: float  # the standard error of a change that covers the recent periods
    detectable: float  # the size of such a change that opens an episode four times in five
    recent_start: int  # the first of the recent periods, or the period of the last change if that is later


class Track(NamedTuple):
    """The result for one series."""

    episodes: Sequence[Episode] = ()
    baseline_start: int = 0  # the first period of the present baseline
    state: State | None = None


@np.errstate(all="ignore")
def find_episodes(
    observations: Observations,
    periods: Periods,
    false_alert_rate: Array | float,
    options: Options,
    needs_state: Array | bool = False,
) -> list[Track]:
    """Return the Track of each line of observations.

    Args:
        observations: the series.
        periods: their time axis.
        false_alert_rate: the expected number of false episodes a year, for all lines or for each.
        options: how the series are monitored.
        needs_state: whether a Track also gets its State, for all lines or for each.
    """
    is_observed = ~np.isnan(observations.value)
    order, counts = np.argsort(~is_observed, axis=1, kind="stable"), is_observed.sum(axis=1)
    screen = screen_series(observations, order, TREND_HORIZON if options.has_trend else None)
    alphas = false_alert_rate / np.where(observations.worse == 0, 2, 1) / max(periods.per_year, 1)
    limits = np.array([get_scan_limit(alpha) for alpha in alphas.tolist()])
    needs_state = np.broadcast_to(needs_state, len(counts))
    # The model runs only on the lines in which the window test finds something.
    is_active = ((np.abs(screen.z_score) > limits[:, None]) | screen.is_outlier).any(axis=1) | needs_state
    tracks = [Track()] * len(counts)
    for line in np.flatnonzero(is_active & (counts > 1)).tolist():
        index = order[line, : counts[line]]
        line_screen = Screen(*(field[line, : counts[line]] for field in screen))
        has_ramps = (alphas[line] > MIN_RAMP_ALPHA or needs_state[line]) and not options.has_trend
        model = SeriesModel(observations.select([line]), periods, index, line_screen, options, has_ramps)
        tracks[line] = Replay(model, index, alphas[line]).run(needs_state[line])
    return tracks


class Replay:
    """The sequential decisions for one series. Indices count its observed periods, until run returns."""

    def __init__(self, model: SeriesModel, index: Array, alpha: float) -> None:
        """Prepare model, whose observed periods are index, for alpha false episodes a period on each side."""
        self.model, self.index, self.size, self.value = model, index, len(index), model.series.value
        self.limit = get_scan_limit(alpha)
        odds = ODDS_FACTOR * CHANGE_RATE / alpha
        self.threshold = max(PROBABLE, odds / (1 + odds))
        self.history, self.baseline_start = History(), 0
        self.episodes: list[Episode] = []
        self.is_withdrawn = False  # whether the last episode closed for lack of evidence, and not by a recovery

    def run(self, needs_state: bool) -> Track:
        """Return the Track of the series, with its State if needs_state."""
        period, final_belief = 0, None
        is_alarm, is_review = self._screen_periods()
        is_last = (np.arange(self.size) == self.size - 1) & needs_state
        while len(candidates := period + 1 + np.flatnonzero((is_alarm | is_review | is_last)[period + 1 :])):
            candidates = candidates[candidates < self.model.get_batch_end(candidates[0])]
            for period, belief in zip(candidates.tolist(), self.model.infer(candidates, self.history)):
                if self._decide(period, belief, is_alarm[period]):
                    is_alarm, is_review = self._screen_periods()
                    break
                final_belief = belief if is_last[period] else None
        state = None
        if needs_state:
            state = self._describe(final_belief or self.model.infer(np.array([self.size - 1]), self.history)[0])
        return Track([self._finish(episode) for episode in self.episodes], int(self.index[self.baseline_start]), state)

    def _get_open_episodes(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.until is None]

    def _scan(self, weight: Array) -> Array:
        """Return the absolute z-scores of the window test, with weight for the periods."""
        line, horizon = self.model.line, TREND_HORIZON if self.model.options.has_trend else None
        return np.abs(scan_windows(self.value[None], weight[None], line.skew, line.min_effect, horizon)[0])

    def _screen_periods(self) -> tuple[Array, Array]:
        """Return masks of the periods at which an episode may open, and at which the history may need revision."""
        model, onset, weight = self.model, self.history.onset, self.model.get_baseline_weight(self.history)
        z_score = self._scan(weight) if self.history.regimes else np.abs(model.screen.z_score)
        is_alarm = (z_score > self.limit) | model.screen.is_outlier
        if onset is None:
            return is_alarm, np.zeros(self.size, bool)

        present_weight = weight * (np.arange(self.size) >= onset)
        z_within, total = self._scan(present_weight), np.cumsum(present_weight)
        change = divide(np.cumsum(present_weight * self.value), total) - model.estimate_baseline(self.history, onset)
        has_faded = ~(np.abs(change) > FADED_Z * np.sqrt(divide(1, total) + divide(1, weight[:onset].sum())))
        is_review = (z_within > REVIEW_Z) | has_faded
        is_review[model.confirmations] = True
        due = slice(self._get_acceptance_period(), None, WINDOW_LENGTH)
        is_review[due] |= self._is_acceptable(change[due])
        is_undecided = is_alarm & (change * model.line.worse[0] >= 0) & (not self._get_open_episodes())
        return is_undecided | (z_within > self.limit), is_review

    def _get_acceptance_period(self) -> int:
        """Return the period from which the present regime, if it is acceptable, is the baseline."""
        onset, options = self.history.onset or 0, self.model.options
        is_fixed = options.is_reference_chosen and onset >= self.model.reference_count and not options.has_trend
        if options.accept_after is None or is_fixed:
            return self.size
        # Early in a log, it is enough to have lasted twice as long as all that came before.
        return onset + min(options.accept_after, max(2 * onset, BLOCK_LENGTH))

    def _is_acceptable(self, change: Array) -> Array:
        """Return whether a level that differs from the baseline by change may become the baseline."""
        if self.model.options.has_trend:
            return change > 0
        offset = self.model.estimate_baseline(self.history, self.size) - self.model.line.target[0]
        return (change * self.model.line.worse[0] < 0) | (np.abs(offset + change) < abs(offset))

    def _decide(self, period: int, belief: Belief, is_alarm: bool) -> bool:
        """Open or close episodes and revise the history after period. Return whether anything changed."""
        onset, open_episodes = self.history.onset, self._get_open_episodes()
        # One period alone does not end a regime.
        is_tentative = (belief.kind >= RECOVERED) & (belief.onset == period)
        probability = belief.probability * ~is_tentative
        for sign in (1, -1) if is_alarm and not open_episodes else ():
            if belief.get_harm(sign).sum() > self.threshold:
                self._revise(period, belief, belief.get_harm(sign))
                self._open(period, sign)
                return True
        if open_episodes:
            harm = np.where(is_tentative, belief.probability, belief.get_harm(open_episodes[0].sign))
            has_ended = belief.sum_by_kind(probability).argmax() >= RECOVERED
            if harm.sum() < (IMPROBABLE if has_ended else CLOSING):
                self._revise(period, belief, probability)
                self._close(open_episodes, (self.history.regimes[-1][1] if has_ended else period) - 1, period)
                self.is_withdrawn = not has_ended
                return True

        kinds = belief.sum_by_kind(probability)
        if open_episodes and kinds[CHANGED_AGAIN] > max(SETTLED, self.threshold):
            self._revise(period, belief, probability)
            self._change_level(period, np.average(belief.mean, weights=probability), onset or 0)
            return True
        if not open_episodes and kinds.sum() - kinds[UNCHANGED if onset is None else CHANGED] > SETTLED:
            self._revise(period, belief, probability)
            return True
        is_due = period >= self._get_acceptance_period() and kinds[CHANGED] > 0.5
        change = (belief.mean * probability)[belief.kind == CHANGED].sum() / kinds[CHANGED]
        if onset and is_due and self._is_acceptable(change):
            self._close(open_episodes, period, period)
            self.history, self.baseline_start = History((*self.history.regimes, (0, onset)), onset + 1), onset
            return True
        return False

    def _revise(self, period: int, belief: Belief, probability: Array) -> None:
        """Adopt the class of hypothesis of belief that has most of probability after period."""
        kind = int(belief.sum_by_kind(probability).argmax())
        regimes, first_onset, onset = self.history
        if kind == UNCHANGED:
            self.history = History(regimes, first_onset)
            return
        cumulative = np.cumsum(np.bincount(belief.onset, probability * (belief.kind == kind)))
        change = int(np.searchsorted(cumulative, cumulative[-1] / 2))
        if change < period // WINDOW_LENGTH * WINDOW_LENGTH:
            # The model dates an older change only to its block.
            start = first_onset - 1 if kind == CHANGED or onset is None else onset
            change = locate_step(self.value, self.model.screen.weight, change, start, period)
        if kind == CHANGED or onset is None:
            self.history = History(regimes, first_onset, change)
        elif kind == RECOVERED:
            self.history = History((*regimes, (onset, change)), first_onset)
        else:
            self.history = History((*regimes, (onset, change)), change, change)

    def _open(self, period: int, sign: int) -> None:
        """Open an episode of sign at period. If the last one closed only for lack of evidence, it resumes."""
        since = self.history.onset or period
        if self.is_withdrawn and self.episodes[-1].sign == sign and self.episodes[-1].last >= since:
            self.episodes[-1] = self.episodes[-1]._replace(until=None)
        else:
            self.episodes.append(Episode(since, period, period, None, sign, False, self.baseline_start))

    def _change_level(self, period: int, change: float, previous_onset: int) -> None:
        """Open or close a further episode, after the regime from previous_onset has given way to one at change."""
        onset, open_episodes = self.history.onset or period, self._get_open_episodes()
        sign, weight = open_episodes[0].sign, self.model.screen.weight
        before, after = (
            divide(weight[part] @ self.value[part], weight[part].sum())
            for part in (slice(previous_onset, onset), slice(onset, period + 1))
        )
        min_step = max(FURTHER_PROPORTION * sign * change, self.model.line.min_effect[0])
        if sign * (after - before) < 0:
            self._close(open_episodes[1:][-1:], onset - 1, period)
        elif onset - previous_onset > 1 and sign * (after - before) > min_step:
            self.episodes.append(Episode(onset, period, period, None, sign, True, self.baseline_start))

    def _close(self, episodes: list[Episode], last: int, period: int) -> None:
        for episode in episodes:
            self.episodes[self.episodes.index(episode)] = episode._replace(last=max(last, episode.since), until=period)

    def _finish(self, episode: Episode) -> Episode:
        """Return episode in indices of all periods, with an onset that also uses the periods after its detection."""
        since, detected, last, until = episode[:4]
        last = self.size - 1 if until is None else last
        if last > detected:
            earlier = [other for other in self.episodes if other.since < since]
            start = max((other.since if other.until is None else other.last + 1 for other in earlier), default=0)
            end = min([last, *(other.since - 1 for other in self.episodes if other.since > detected)])
            since = min(locate_step(self.value, self.model.screen.weight, since, min(start, since - 1), end), detected)
        since, detected, last, baseline_start = self.index[[since, detected, last, episode.baseline_start]].tolist()
        until = None if until is None else int(self.index[until])
        return Episode(since, detected, last, until, episode.sign, episode.is_further, baseline_start)

    def _describe(self, belief: Belief) -> State:
        """Return the State that belief gives after the last period."""
        history, min_effect = self.history, self.model.line.min_effect[0]
        recent_start = max(self.size - RECENT_PERIOD_COUNT, min(self.model.reference_count, self.size - 1))
        change, error = belief.estimate_change(recent_start)
        last_change = max([history.onset or 0, *(end for _, end in history.regimes)])
        baseline, outliers = self.model.estimate_baseline(history, recent_start or 1), self.model.outliers
        line = self.model.line._replace(target=self.model.line.target - baseline)
        outlier_harm = line.compute_harm(self.value[None, outliers[outliers >= recent_start]] - baseline)
        return State(
            float(belief.rise.sum() + belief.fall.sum()),
            float((belief.rise + belief.fall) @ np.abs(belief.mean)),
            int((outlier_harm > min_effect).sum()),
            baseline,
            *(belief.estimate_change(None) if history.onset else (change, error)),
            recent_error=error,
            detectable=max((self.limit + POWER_Z) * error, min_effect + 2 * POWER_Z * error),
            recent_start=int(self.index[min(max(recent_start, last_change), self.size - 1)]),
        )
