"""Episodes of Gaussian series, whose sampling error is 0.2 in every period."""

import numpy as np
import pytest

from binned_monitor.stats.detectors import POOLS, run_detector
from binned_monitor.stats.episodes import find_episodes
from binned_monitor.stats.inference import Options
from binned_monitor.stats.observations import Observations, Periods


def make_observations(means, line_count=1, seed=0, worse=1):
    value = means + np.random.default_rng(seed).normal(0, 0.2, (line_count, len(means)))
    by_line = np.ones(line_count)
    return Observations(
        value, np.full(value.shape, 0.04), 0 * by_line, 0.08 * by_line, worse * by_line, np.nan * by_line
    )


def make_periods(count, reference_count=30):
    return Periods(np.arange(float(count)), np.ones(count), reference_count)


def find_tracks(observations, rate=0.025, **options):
    return find_episodes(observations, make_periods(observations.value.shape[1]), rate, Options(**options))


def make_steps(count, *changes):
    means = np.zeros(count)
    for period, level in changes:
        means[period:] = level
    return means


@pytest.mark.parametrize("rate", [0.01, 0.2])
def test_false_episodes_stay_within_the_yearly_rate(rate):
    tracks = find_tracks(make_observations(np.zeros(52), 500), rate)
    assert np.mean([bool(track.episodes) for track in tracks]) <= rate


def test_autocorrelated_noise_opens_few_episodes():
    observations = make_observations(np.zeros(70), 40)
    noise = np.random.default_rng(1).normal(0, 0.2, observations.value.shape)
    for period in range(1, 70):
        noise[:, period] += 0.7 * noise[:, period - 1]
    tracks = find_tracks(observations._replace(value=observations.value + noise))
    assert sum(bool(track.episodes) for track in tracks) <= 5


@pytest.mark.parametrize("seed", range(4))
def test_later_periods_move_no_detection(seed):
    random = np.random.default_rng(seed)
    onset = int(random.integers(32, 40))
    observations = make_observations(
        make_steps(70, (onset, random.uniform(0.4, 1)), (55, random.choice([0, 2]))), seed=seed
    )
    observations.value[0, random.integers(0, 70, 5)] = np.nan
    detections = [episode.detected for episode in find_tracks(observations)[0].episodes]
    assert detections
    for count in range(onset, 70, 3):
        prefix = observations._replace(value=observations.value[:, :count], variance=observations.variance[:, :count])
        assert [episode.detected for episode in find_tracks(prefix)[0].episodes] == [d for d in detections if d < count]


def test_incident_is_one_episode_with_its_dates():
    for track in find_tracks(make_observations(make_steps(80, (40, 1.2), (48, 0)), 8)):
        (episode,) = track.episodes
        assert (episode.since, episode.last) == (40, 47) and episode.detected <= 41 and episode.until <= 51


def test_further_change_is_a_second_episode_that_closes_first():
    (track,) = find_tracks(make_observations(make_steps(90, (35, 0.8), (55, 2.5), (70, 0.8))))
    first, further = track.episodes
    assert (first.until, further.is_further, further.since, further.last) == (None, True, 55, 69)


def test_improvement_opens_nothing_and_becomes_the_baseline_if_it_lasts():
    means = make_steps(100, (35, -1), (75, 0))
    assert not find_tracks(make_observations(means))[0].episodes
    (episode,) = find_tracks(make_observations(means), accept_after=24)[0].episodes
    assert (episode.since, episode.baseline_start, episode.until) == (75, 35, None)
    assert not find_tracks(make_observations(make_steps(100, (35, -1), (45, 0))), accept_after=24)[0].episodes


def test_only_a_change_away_from_the_target_is_harmful():
    def count_episodes(level):
        observations = make_observations(make_steps(60, (40, level)), worse=0)
        return len(find_tracks(observations._replace(target=np.array([-1.0])))[0].episodes)

    assert [count_episodes(level) for level in (1, -1, -1.6, -3)] == [1, 0, 0, 1]


@pytest.mark.parametrize("method", POOLS)
def test_classic_detector_finds_and_closes_a_collapse_and_keeps_the_rate(method):
    def detect(observations):
        lines = np.arange(len(observations.value))
        return run_detector(
            method, observations, make_periods(104, 52), np.arange(104) < 52, 0.05 + 0 * lines, lines, None
        )

    (episodes,) = detect(make_observations(make_steps(104, (70, 1.5), (85, 0))))
    assert [(episode.since, episode.last) for episode in episodes] == [(70, 84)] and episodes[0].until <= 87
    assert np.mean([bool(episodes) for episodes in detect(make_observations(np.zeros(104), 150))]) <= 0.06


def test_holt_winters_sees_a_dip_inside_a_season():
    means = 2 * (np.arange(104) % 7 >= 5) + make_steps(104, (84, -1.2), (86, 0))
    arguments = make_periods(104, 56), np.arange(104) < 56, np.array([0.02]), np.zeros(1), 7
    assert [
        episode.since for episode in run_detector("holt_winters", make_observations(means, worse=0), *arguments)[0]
    ] == [84]
    assert run_detector("zscore", make_observations(means, worse=0), *arguments) == [[]]


@pytest.mark.parametrize(("level", "expected"), [(0, 0), (-1, 0), (1, 1), (2, 2)])
def test_expected_harm_is_the_size_of_a_certain_harmful_change(level, expected):
    observations = make_observations(make_steps(80, (60, level)))
    (track,) = find_episodes(observations, make_periods(80), 0.025, Options(), needs_state=True)
    assert track.state.expected_harm == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize(("min_effect", "expected"), [(0.08, 3), (4, 0)])
def test_outliers_count_by_their_material_distance_from_the_target(min_effect, expected):
    means = np.full(80, -3.0)
    means[[69, 73, 77]] = -6
    line = make_observations(means, worse=0)._replace(target=np.array([-3.0]), min_effect=np.array([min_effect]))
    (track,) = find_episodes(line, make_periods(80), 0.025, Options(), needs_state=True)
    assert track.state.outlier_count == expected
