"""The group-versus-rest contrast is standard normal without a change, and allows for global changes."""

import numpy as np
import pytest

from binned_monitor.stats.contrast import LossEstimate, compute_contrast_z, compute_excess_z, estimate_step_dispersion


def make_losses(group_means, rest_means, size=5000):
    mean = np.array([np.atleast_1d(group_means), np.atleast_1d(rest_means)], float)
    sizes = np.broadcast_to(size, mean.shape).astype(float)
    return LossEstimate(mean, sizes, sizes)


def test_contrast_is_standard_normal_when_both_sides_rise_alike():
    rng = np.random.default_rng(0)
    before, after = (make_losses(*rng.binomial(400, rate, (2, 20_000)) / 400, size=400) for rate in (0.1, 0.3))
    z_score = compute_contrast_z(before, after)
    assert (z_score.mean(), z_score.std()) == pytest.approx((0, 1), abs=0.03)


@pytest.mark.parametrize("repeat_count", [1, 12])
def test_step_dispersion_is_repeat_count_despite_lasting_change(repeat_count):
    rates = np.where(np.arange(2000)[:, None] >= 1500, [0.3, 0.2], 0.2)
    errors = repeat_count * np.random.default_rng(0).binomial(50, rates)
    row_counts = np.full(errors.shape, 50 * repeat_count)
    moments = np.array([row_counts, row_counts, errors, row_counts, errors, errors], float)
    assert estimate_step_dispersion(moments) == pytest.approx(repeat_count, rel=0.1)


def test_improvement_of_rest_is_no_evidence_against_group():
    assert compute_contrast_z(make_losses(0.3, 0.3), make_losses(0.3, 0.1)) == pytest.approx(0)


@pytest.mark.parametrize(
    "group, rest",
    [
        ((0.4, 0.5), (0.1, 0.2)),
        ((0.1, 0.55), (0.6, 0.8)),
        ((0.5, 0.88), (0.01, 0.07)),
        ((0.02, 0.26), (0.48, 0.49)),
        ((0.1, 0.3), (0.0, 0.0001)),
    ],
    ids=["errors added", "hits halved", "logit offset", "noise", "uninformative rest"],
)
def test_global_change_has_no_excess(group, rest):
    assert compute_excess_z(*map(make_losses, group, rest)) == 0


@pytest.mark.parametrize(
    "group, rest",
    [((0.1, 0.5), (0.1, 0.2)), ((0.05, 0.2), (0.3, 0.3)), ((0.45, 0.7), (0.15, 0.15))],
    ids=["beside a global change", "easy group", "hard group"],
)
def test_change_of_group_has_excess(group, rest):
    assert compute_excess_z(*map(make_losses, group, rest)) > 6


@pytest.mark.parametrize("rest_sizes, has_excess", [([10_000, 90_000], False), ([90_000, 10_000], True)])
def test_shift_towards_hard_stratum_is_global_only_if_rest_shifts_too(rest_sizes, has_excess):
    before = make_losses([0.1, 0.6], [0.1, 0.6], size=[[9000, 1000], [90_000, 10_000]])
    after = make_losses([0.1, 0.6], [0.1, 0.6], size=[[1000, 9000], rest_sizes])
    assert (compute_excess_z(before, after) > 6) == has_excess
