"""The group-versus-rest contrast: whether the mean loss of a group rose more than that of the other rows.

A loss lies between 0 and 1. Means are compared after the arcsine transform of Anscombe (1948), under which the
sampling variance depends only on the sample size. Rows are compared within strata of the loss that the reference
predicts for them, which removes a shift of the population, and lets a global change affect rows unequally.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.core.arrays import Array, divide, fill_non_finite

GROUP, REST = 0, 1
# The transform adds this many rows with the loss 0, and as many with the loss 1.
ANSCOMBE_COUNT = 3 / 8
# The grid of global changes: an offset in the logit of the mean loss, and a proportion of rows replaced by noise.
LOGIT_OFFSETS = np.append(0, np.geomspace(0.02, 6, 30))
NOISE_PROPORTIONS = np.append(0, np.geomspace(0.004, 1, 25))
# The rise of a group must exceed this multiple of the predicted rise by MAJORITY_Z standard errors.
MAJORITY_FACTOR, MAJORITY_Z = 2.0, 2.0
# A group or level whose proportion of the rows has grown by this factor consists mostly of rows that were not in it.
RECODING_FACTOR = 2.0
# A shift in a group's mix of strata is global if the rest's mix has moved at least this proportion as far.
GLOBAL_SHIFT_PROPORTION = 0.25
# The median of a chi-square variable of one degree of freedom, and the relative standard error of a median of one.
CHI_SQUARE_MEDIAN, MEDIAN_ERROR = 0.455, 2.33
MIN_DIFFERENCE_COUNT = 15
STRATUM_COUNT = 32
# With fewer rows in the reference, one side of a stratum borrows its baseline from both sides or from adjacent strata.
MIN_BASELINE_ROW_COUNT = 10


class LossEstimate(NamedTuple):
    """The mean losses of several sets of rows. Every field is finite."""

    mean: Array
    size: Array  # the effective sample size: the sampling variance is mean * (1 - mean) / size
    weight: Array  # the total weight of the rows


def estimate_loss(moments: Array) -> LossEstimate:
    """Return the mean and effective size that moments give. An empty set has size 0.

    The first axis of moments holds the sums of 1, w, wx, ww, wwx and wwxx over rows with weight w and loss x.
    """
    row_count, w, wx, ww, wwx, wwxx = moments
    is_filled = (row_count > 0) & (w > 0) & (ww > 0)
    mean = np.where(is_filled, divide(wx, w), 0).clip(0, 1)
    kish_size = divide(w * w, ww)
    variance = np.maximum(divide(wwxx - mean * (2 * wwx - mean * ww), ww), 0)
    # The prior keeps the ratio of the two variances at 1 where all values are equal.
    prior = divide(0.25, kish_size)
    size = kish_size * (mean * (1 - mean) + prior) / (variance + prior)
    return LossEstimate(mean, np.where(is_filled, size, 0), np.where(is_filled, w, 0))


def _shrink_mean(mean: Array, size: Array | float) -> Array:
    return (mean * size + ANSCOMBE_COUNT) / (size + 2 * ANSCOMBE_COUNT)


def _transform_mean(mean: Array, size: Array | float) -> Array:
    """Return the arcsine transform of mean, whose variance is 1 / (size + 0.5)."""
    return 2 * np.arcsin(np.sqrt(_shrink_mean(mean, size)))


def _compute_rise(before: LossEstimate, after: LossEstimate) -> tuple[Array, Array]:
    """Return the rise of the transformed mean from before to after, and its sampling variance."""
    rise = _transform_mean(after.mean, after.size) - _transform_mean(before.mean, before.size)
    return rise, 1 / (before.size + 0.5) + 1 / (after.size + 0.5)


def compute_contrast_z(before: LossEstimate, after: LossEstimate) -> Array:
    """Return the standard errors by which each group's rise from before to after exceeds both 0 and the rest's.

    The first axis of before and after holds GROUP and REST. The other axes broadcast.
    """
    rise, variance = _compute_rise(before, after)
    return (rise[GROUP] - np.maximum(rise[REST], 0)) / np.sqrt(variance.sum(axis=0))


def estimate_step_dispersion(moments: Array) -> float:
    """Return the overdispersion of the group's loss less the rest's, from moments by step and side.

    Successive differences (von Neumann and others, 1941) show repeated rows and noise between steps, but not a lasting
    change. The largest is left out, as it may be the change itself.
    """
    steps, mean = estimate_loss(moments[:, (moments[0] > 0).all(axis=1)]), estimate_loss(moments.sum(axis=1)).mean
    gap, variance = steps.mean[:, GROUP] - steps.mean[:, REST], divide(mean * (1 - mean), steps.size).sum(axis=1)
    squares = np.sort(fill_non_finite(divide(np.diff(gap) ** 2, variance[1:] + variance[:-1]), 0))[:-1]
    return max(float(squares.mean()), 1.0) if len(squares) else 1.0


def estimate_level_dispersion(moments_by_column: Sequence[Array], min_row_count: int) -> float:
    """Return the overdispersion of the rises of adjacent levels, from each column's moments before and after.

    This is genomic control (Devlin and Roeder, 1999) on the levels with min_row_count rows. It shows entities that are
    scored repeatedly for months. The estimate is reduced by its standard error.
    """
    squares: list[float] = []
    for moments in moments_by_column:
        has_enough_rows = moments[:, 0].min(axis=0) >= min_row_count
        rise, variance = _compute_rise(*map(estimate_loss, moments[:, :, has_enough_rows]))
        squares.extend(np.diff(rise) ** 2 / (variance[1:] + variance[:-1]))
    if len(squares) < MIN_DIFFERENCE_COUNT:
        return 1.0
    return float(np.median(squares)) / CHI_SQUARE_MEDIAN - MEDIAN_ERROR / len(squares) ** 0.5


def assign_strata(effects: Mapping[str, Array], levels: Mapping[str, Array], is_monitored: Array) -> Array:
    """Return each row's stratum: the integer part of the sum of the effects of its levels, given if it is_monitored."""
    score = np.zeros(len(is_monitored), np.float32)
    for column, table in effects.items():
        score += table.take(levels[column] + is_monitored.astype(np.uint16) * table.shape[1])
    return np.minimum(score, STRATUM_COUNT - 1).astype(np.uint8)


def fit_difficulty_effects(moments_by_column: Mapping[str, Array]) -> dict[str, Array]:
    """Return each column's effects by period (before, after) and level, from moments by period, moment and level.

    A level's effect is the logit of its mean loss in the reference. Each column's effects are shrunk towards their mean
    as by James and Stein (1961), so that a column that is unrelated to the loss has none.
    """
    effects = {}
    for column, moments in moments_by_column.items():
        before, after = map(estimate_loss, moments)
        overall = (before.mean @ before.size + 0.5) / (before.size.sum() + 1)
        chi_square = before.size @ (before.mean - overall) ** 2 / (overall * (1 - overall))
        shrinkage = 1 - divide(2 * np.count_nonzero(before.size), chi_square)
        if shrinkage <= 0:
            continue
        mean = (before.mean * before.size + overall) / (before.size + 1)
        proportion, later_proportion = (side.weight / side.weight.sum() for side in (before, after))
        lost = np.maximum(proportion - later_proportion, 0)
        # Rows that were renamed or went missing keep the difficulty of the levels that they left.
        inherited = np.maximum(mean, fill_non_finite(divide(lost @ mean, lost.sum()), 0))
        means = np.array([mean, np.where(later_proportion > RECODING_FACTOR * proportion, inherited, mean)])
        logits = shrinkage * np.log(means / (1 - means))
        effects[column] = logits - logits.min()
    scale = STRATUM_COUNT / max(sum(logits.max() for logits in effects.values()), 1e-9)
    # Rounding keeps the order of a sum from moving a row across a boundary.
    return {column: (scale * logits).round(3).astype(np.float32) for column, logits in effects.items()}


def estimate_strata(before: Array, after: Array) -> tuple[LossEstimate, LossEstimate]:
    """Return the mean losses of the moments before and after, each by side and stratum, with a baseline for each."""
    pooled_moments = before.sum(axis=1)
    baseline, pooled, current = estimate_loss(before), estimate_loss(pooled_moments), estimate_loss(after)
    known = np.flatnonzero(pooled_moments[0] >= min(MIN_BASELINE_ROW_COUNT, pooled_moments[0].max()))
    borrowed_mean, borrowed_size = (np.interp(np.arange(STRATUM_COUNT), known, field[known]) for field in pooled[:2])
    # The reference cannot say that a stratum harder than any that it covers has degraded.
    is_harder = np.arange(STRATUM_COUNT) > known[-1]
    borrowed_mean = np.where(is_harder, np.maximum(current.mean, borrowed_mean), borrowed_mean)
    has_baseline = before[0] >= MIN_BASELINE_ROW_COUNT
    mean = np.where(has_baseline, baseline.mean, borrowed_mean)
    return LossEstimate(mean, np.where(has_baseline, baseline.size, borrowed_size), baseline.weight), current


def compute_excess_z(before: LossEstimate, after: LossEstimate, is_outcome: bool = False) -> float:
    """Return the standard errors by which one group's rise exceeds what any global change predicts.

    Under the null model, the mix of strata shifts in all rows, every stratum's mean loss moves by one offset in its
    logit, and one proportion of the rows becomes noise or wrong. The statistic is the root of the profile chi-square:
    the smallest sum, over the last two parameters, of the rest's misfit and the group's squared excess. It is 0 if a
    global change can explain half of the group's rise.

    Args:
        before: the reference, with a line each for GROUP and REST, and a column for each stratum of difficulty.
        after: the same for the period of the change.
        is_outcome: whether the loss is the outcome itself. Noise pulls that towards its mean, and it is always compared
            within strata, because a global change of the predictions selects other rows in each group.
    """
    mix = normalize_weights(after.weight[GROUP])
    expected_mix = mix if is_outcome else _predict_mix(before.weight, after.weight)
    noise_losses = [0.5, 1, np.average(after.mean, weights=after.weight)] if is_outcome else [0.5, 1]
    reference_size = 1 / max(expected_mix**2 @ (1 / (before.size[GROUP] + 0.5)), 1e-12)
    size = 1 / max(mix**2 @ (1 / (after.size[GROUP] + 0.5)), 1e-12)
    # No offset moves a mean of 0, so the group's reference is shrunk as the transform shrinks it.
    baseline = _shrink_mean(before.mean[GROUP], reference_size)
    predicted = _predict_global_changes(np.array([baseline, before.mean[REST]]), noise_losses)

    rest_size = after.size[REST]
    residual = _transform_mean(predicted[:, REST], rest_size) - _transform_mean(after.mean[REST], rest_size)
    misfit = residual**2 @ (1 / _compute_rise(before, after)[1][REST])
    dispersion = max(misfit.min() / max(np.count_nonzero(rest_size) - 2, 1), 1)
    misfit = (misfit - misfit.min()) / dispersion

    def profile_excess(factor: float) -> float:
        expected = np.clip((baseline + factor * (predicted[:, GROUP] - baseline)) @ expected_mix, 0, 1)
        excess = _transform_mean(after.mean[GROUP] @ mix, size) - _transform_mean(expected, size)
        return float(np.sqrt(np.min(misfit + np.maximum(excess, 0) ** 2 / (1 / size + 1 / reference_size))))

    return profile_excess(1) if mix.any() and profile_excess(MAJORITY_FACTOR) > MAJORITY_Z else 0.0


def normalize_weights(weights: Array) -> Array:
    """Return weights as proportions along their last axis, or 0 where they add up to 0."""
    return fill_non_finite(divide(weights, weights.sum(axis=-1, keepdims=True)), 0)


def _predict_mix(before: Array, after: Array) -> Array:
    """Return the group's mix of strata under the null model, from the weights before and after by side and stratum.

    That is its actual mix if the rest has shifted too, or if most of its rows are new to it. Otherwise a shift is the
    group's alone, and its reference is only reweighted by the growth of each stratum in all rows.
    """
    distance = np.abs(normalize_weights(after) - normalize_weights(before)).sum(axis=1)
    reweighted = before[GROUP] * fill_non_finite(divide(after.sum(axis=0), before.sum(axis=0)), 0)
    is_recoded = after[GROUP].sum() > RECODING_FACTOR * reweighted.sum()
    is_global = is_recoded or distance[REST] >= GLOBAL_SHIFT_PROPORTION * distance[GROUP]
    return normalize_weights(after[GROUP] if is_global else reweighted)


def _predict_global_changes(mean: Array, noise_losses: list[float]) -> Array:
    """Return mean after each global change of the grid, on a new first axis. Noise has one of noise_losses."""
    odds_ratio = np.exp(LOGIT_OFFSETS)[:, None, None]
    shifted = mean * odds_ratio / (1 + mean * (odds_ratio - 1))
    proportion = NOISE_PROPORTIONS[:, None, None, None]
    mixed = [shifted + proportion * (loss - shifted) for loss in noise_losses]
    return np.reshape(mixed, (-1, *mean.shape)).clip(0, 1)
