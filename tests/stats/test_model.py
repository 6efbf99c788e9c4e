"""The posterior against a direct computation, and the transforms."""

import numpy as np
import pytest
from pytest import approx

from binned_monitor.stats import model
from binned_monitor.stats.observations import LogScale, ProportionScale, Scale, observe, observe_proportions

stats = pytest.importorskip("scipy.stats")


def make_series(seed, size=14):
    random = np.random.default_rng(seed)
    variance = random.uniform(0.02, 0.1, size)
    value = random.normal(0, np.sqrt(variance)) + 0.8 * ((np.arange(size) >= 5) & (np.arange(size) < 10))
    return model.Series(value, variance, np.arange(size) + 0.5, np.ones(size), np.ones(size), None, 52.0, False)


@pytest.mark.parametrize("history", [model.History(), model.History(((1, 3),), 3, 5)])
def test_posterior_equals_normal_densities_of_each_hypothesis(history):
    series, prefixes = make_series(0), np.array([11, 13])
    weight, starts = 1 / series.variance, np.arange(14)
    posterior = model.compute_posterior(series, weight, starts, history, prefixes, np.ones(2, bool))

    blocks = model.pool_blocks(series, weight, starts)
    hypotheses = model.list_hypotheses(series, blocks, history, prefixes)
    grid_prior = np.outer(model.SEASON_GRID[:, 1], model.NOISE_GRID[:, 3]).ravel()
    for prefix, last in enumerate(prefixes):
        value, expected = series.value[: last + 1], np.zeros(posterior.probability[:, prefix].shape)
        for point, covariance in enumerate(
            model.build_covariances(series, blocks, history, model.NOISE_GRID)[:, : last + 1, : last + 1]
        ):
            for index in np.flatnonzero(hypotheses.block <= last):
                present, past = hypotheses.present[: last + 1, index], hypotheses.past[: last + 1, index]
                present = present / (present[-1] or 1)
                total = covariance + model.CHANGE_VARIANCE * (np.outer(present, present) + np.outer(past, past))
                density = np.exp(-value @ np.linalg.solve(total, value) / 2) / np.sqrt(np.linalg.det(total))
                expected[point, index] = density * grid_prior[point] * np.exp(hypotheses.log_odds[prefix, index])
                mean = model.CHANGE_VARIANCE * present @ np.linalg.solve(total, value)
                assert abs(posterior.mean[point, prefix, index] - mean) < 1e-8
        np.testing.assert_allclose(posterior.probability[:, prefix], expected / expected.sum(), atol=1e-9)


def test_correlation_of_intervals_equals_the_average_over_fine_steps():
    edges = np.array([0, 1, 5, 6, 19])
    times = [np.linspace(start, end, 401)[:-1] + (end - start) / 800 for start, end in zip(edges, edges[1:])]
    expected = np.array([[np.exp(-np.abs(a[:, None] - b) / 3).mean() for a in times] for b in times])
    found = model.compute_correlation((edges[1:] + edges[:-1]) / 2, np.diff(edges), 3)
    assert found == approx(expected / expected[0, 0], rel=1e-3)


def test_normal_cdf_is_within_its_stated_error():
    z_score = np.linspace(-12, 12, 481)
    assert np.abs(model.compute_normal_cdf(z_score) - stats.norm.cdf(z_score)).max() < 2e-4


@pytest.mark.parametrize(
    "scale",
    [
        Scale(np.array([[0.6]]), np.array([[2.0]])),
        ProportionScale(np.array([[0.6]]), -1, 1),
        LogScale(np.array([[0.6]])),
    ],
)
def test_scale_is_invertible_and_has_its_derivative(scale):
    values = np.array([[0.1, 0.6, 0.95]])
    assert scale.invert(scale.transform(values)) == approx(values)
    slope = (scale.transform(values + 1e-6) - scale.transform(values - 1e-6)) / 2e-6
    assert scale.differentiate(values) == approx(slope, rel=1e-5)


def test_precise_proportions_move_by_about_their_logit():
    rates = np.array([[0.8, 0.7]])
    observations = observe(rates, np.full((1, 2), 1e-9), ProportionScale(rates[:, :1]), 0.0)
    assert observations.value[0, 1] == approx(np.log(0.7 / 0.3 / 4), rel=0.1)


@pytest.mark.parametrize("row_count", [2, 10, 60, 5000])
def test_observed_proportion_has_little_bias_and_its_stated_variance(row_count):
    hits = np.arange(row_count + 1.0)[None]
    probability = stats.binom.pmf(hits[0], row_count, 0.85)
    hits, totals = np.append(hits, [[85e6]], axis=1), np.append(np.full(hits.shape, row_count), [[1e8]], axis=1)
    observations = observe_proportions(hits, totals, totals == 1e8)
    mean = probability @ observations.value[0, :-1]
    assert abs(mean) < 0.04
    assert probability @ (observations.value[0, :-1] - mean) ** 2 == approx(observations.variance[0, 0], rel=0.1)
