"""The model of one series, and its posterior.

    observation = baseline + change + earlier regimes + annual season + autocorrelated noise + sampling error

Given the size of the noise and of the season, every term is Gaussian, so each hypothesis about the change has a
marginal likelihood in closed form. The posterior averages over a grid of those sizes and over the hypotheses, as in
Zhao and others (2019), "Detecting change-point, trend, and seasonality in satellite time series data", Remote Sensing
of Environment 232. docs/alerts.md gives the method and explains each constant.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from binned_monitor.core.arrays import Array

# The prior of a change. Rates are for each period.
CHANGE_ODDS = 0.28
CHANGE_RATE = 0.004
RAMP_PROPORTION = 0.4
ONSET_OFFSET = 4
RAMP_LENGTHS = (5, 16, np.inf)
RECOVERY_ODDS = 0.4
KNOWN_ONSET_ODDS = 0.1
CHANGE_VARIANCE = 1.0
REGIME_VARIANCE = 9.0
BASELINE_VARIANCE = 100.0
TREND_VARIANCE = 4.0

# Each row: the noise's standard deviation, its correlation time in periods, the proportion of the sampling variance
# that has this correlation time too, and the prior weight.
NOISE_GRID = np.array(
    [
        (0.0, 0, 0.0, 5.0),
        (0.0, 3, 0.8, 0.3),
        (0.0, 13, 0.8, 0.3),
        *((deviation, 0, 0.0, 0.5) for deviation in (0.1, 0.25, 0.55, 1.2)),
        *((deviation, 3, 0.0, 0.4) for deviation in (0.1, 0.25, 0.55, 1.2)),
        *((deviation, 13, 0.0, 0.3) for deviation in (0.12, 0.3)),
    ]
)
# A noise is not evaluated if its log-likelihood of the pairs within blocks is this far below the best.
MAX_PAIR_DEFICIT = 9.0
# Each row: the season's standard deviation, and its prior weight after and within the first year.
SEASON_GRID = np.array([(0.0, 0.5, 0.96), (0.2, 0.3, 0.03), (0.6, 0.2, 0.01)])
HARMONIC_VARIANCES = np.array([0.7, 0.2, 0.1])

# The classes of hypothesis: no change, one lasting change, a change that has ended, and a change to another level.
UNCHANGED, CHANGED, RECOVERED, CHANGED_AGAIN = range(4)


class Series(NamedTuple):
    """The observed periods of one series, in order."""

    value: Array
    variance: Array
    time: Array  # of each period's midpoint, in periods
    length: Array
    onset_weight: Array  # of each period in the prior of the onset
    known_onset: int | None  # a period at which a change is likely, as when another table begins
    periods_per_year: float
    has_trend: bool
    has_ramps: bool = True


class History(NamedTuple):
    """What is settled about a series. Indices count its observed periods."""

    regimes: tuple[tuple[int, int], ...] = ()  # the start and end of each past stretch at a level of its own
    first_onset: int = 1  # the earliest period at which a new change can begin
    onset: int | None = None  # of the present regime, if that is not the baseline


class Blocks(NamedTuple):
    """Consecutive periods pooled. Each field has an entry for each block."""

    start: Array  # the index of its first period
    value: Array
    variance: Array
    time: Array
    length: Array  # the number of equally weighted periods that it is worth
    harmonics: Array  # with a column for each sine and cosine
    onset_weight: Array


class Posterior(NamedTuple):
    """kind and onset have an entry for each hypothesis. The other fields also have axes for the grid and the prefix."""

    kind: Array
    onset: Array  # the period at which the hypothesis' last change begins
    is_ramp: Array
    probability: Array
    mean: Array  # of the present level less the baseline
    deviation: Array  # its standard deviation

    def compute_exceedance(self, threshold: float, sign: int) -> Array:
        """Return the probability of each prefix and hypothesis together with a change of sign beyond threshold."""
        is_changed = (self.kind == CHANGED) | (self.kind == CHANGED_AGAIN)
        exceedance = compute_normal_cdf((sign * self.mean - threshold) / self.deviation)
        return (self.probability * exceedance).sum(axis=0) * is_changed


def compute_normal_cdf(z_score: Array) -> Array:
    """Return the standard normal distribution function to within 0.0002 (Bowling and others, 2009)."""
    z_score = np.clip(z_score, -9, 9)
    return 1 / (1 + np.exp(-z_score * (1.5976 + 0.070566 * z_score * z_score)))


def pool_blocks(series: Series, weight: Array, starts: Array) -> Blocks:
    """Pool the first len(weight) periods of series into blocks that begin at starts, if they have weight."""
    value, variance, time, length, onset_weight = (field[: len(weight)] for field in series[:5])
    starts = starts[np.add.reduceat(weight, starts) > 0]
    frequency = np.arange(1, len(HARMONIC_VARIANCES) + 1) / series.periods_per_year
    amplitude = np.sqrt(HARMONIC_VARIANCES) * np.sinc(length[:, None] * frequency)
    angle = 2 * np.pi * time[:, None] * frequency
    terms = [value, time, weight * variance, weight / length, amplitude * np.sin(angle), amplitude * np.cos(angle)]
    total = np.add.reduceat(weight, starts)
    means = np.add.reduceat(np.column_stack(terms) * weight[:, None], starts) / total[:, None]
    return Blocks(
        start=starts,
        value=means[:, 0],
        variance=means[:, 2] / total,
        time=means[:, 1],
        length=total / means[:, 3],
        harmonics=means[:, 4:],
        onset_weight=np.add.reduceat(onset_weight, starts),
    )


def compute_correlation(time: Array, length: Array, correlation_time: float) -> Array:
    """Return the covariance of an Ornstein-Uhlenbeck process averaged over intervals, which is 1 for one period.

    The intervals have their midpoints at time. A correlation_time of 0 gives independent periods.
    """
    if not correlation_time:
        return np.diag(1 / length)

    def integrate(lag: Array | float) -> Array:
        scaled = np.abs(lag) / correlation_time
        return scaled + np.expm1(-scaled)

    lag, half = time[:, None] - time, length / 2
    outer, inner = half[:, None] + half, half[:, None] - half
    covariance = integrate(lag + outer) + integrate(lag - outer) - integrate(lag + inner) - integrate(lag - inner)
    return covariance / (np.outer(length, length) * 2 * integrate(1.0))


def build_covariances(series: Series, blocks: Blocks, history: History, noise_grid: Array) -> Array:
    """Return the covariance of blocks without a new change, for each row of SEASON_GRID and of noise_grid."""
    deviation, correlation_time, shared, _ = noise_grid.T
    times, kernel_index = np.unique(correlation_time, return_inverse=True)
    kernels = np.array([compute_correlation(blocks.time, blocks.length, time) for time in times])[kernel_index]
    period_error = np.sqrt(blocks.variance * blocks.length)
    noise = kernels * (deviation[:, None, None] ** 2 + shared[:, None, None] * np.outer(period_error, period_error))
    noise += (1 - shared[:, None, None]) * np.diag(blocks.variance)

    noise += BASELINE_VARIANCE
    if history.regimes:
        starts, ends = np.array(history.regimes).T
        is_inside = (blocks.start[:, None] >= starts) & (blocks.start[:, None] < ends)
        noise += REGIME_VARIANCE * is_inside @ is_inside.T
    if series.has_trend:
        years = (blocks.time - blocks.time[0]) / series.periods_per_year
        noise += TREND_VARIANCE * np.outer(years, years)
    season = SEASON_GRID[:, 0, None, None, None] ** 2 * (blocks.harmonics @ blocks.harmonics.T)
    return (noise + season).reshape(-1, *noise.shape[1:])


def score_within_blocks(series: Series, weight: Array, starts: Array) -> Array:
    """Return the log-likelihood of the differences within pairs of pooled periods, for each season and noise."""
    first = np.arange(0, len(weight) - 1, 2)
    is_start = np.zeros(len(weight), bool)
    is_start[starts] = True
    first = first[~is_start[first + 1] & (weight[first] * weight[first + 1] > 0) & (series.length[first] < 2)]
    deviation, correlation_time, shared, _ = NOISE_GRID.T[:, :, None]
    correlation = np.exp(-0.7 / np.maximum(correlation_time, 1e-9))
    sampling = series.variance[first] + series.variance[first + 1]
    season = (SEASON_GRID[:, 0, None, None] * 3 * np.pi / series.periods_per_year) ** 2
    variance = sampling * (1 - shared * correlation) + 2 * deviation**2 * (1 - correlation) + season
    # A pair can straddle a change, so Student's t with 8 degrees of freedom limits its influence.
    squares = (series.value[first + 1] - series.value[first]) ** 2 / variance
    return -(np.log(variance) + 9 * np.log1p(squares / 7)).sum(axis=2) / 2


class Hypotheses(NamedTuple):
    """Each hypothesis adds two regressors, of which either can be zero. They have a line for each block."""

    kind: Array
    block: Array  # at which the last change begins
    is_ramp: Array
    log_odds: Array
    present: Array  # the regressor whose coefficient is the present change
    past: Array  # the regressor of the regime that the last change ended


def list_hypotheses(series: Series, blocks: Blocks, history: History, prefixes: Array) -> Hypotheses:
    """Return every course that series may have taken since history.first_onset, with its odds at each of prefixes."""
    index = np.arange(len(blocks.start))
    steps = index[(blocks.start >= history.first_onset) & (index > 0)]
    ramps = steps[::2] if series.has_ramps else steps[:0]
    # The density of the onset rises towards the present, because an old change would probably have been noticed.
    density = 2 * (blocks.start + ONSET_OFFSET) / (prefixes[:, None] + 1) ** 2
    onset_odds = CHANGE_ODDS * density * blocks.onset_weight
    is_known = np.isin(blocks.start, [series.known_onset or 0, *(end for _, end in history.regimes[-1:])])
    step_odds = onset_odds * (1 - RAMP_PROPORTION) + KNOWN_ONSET_ODDS * is_known
    ramp_odds = onset_odds[:, ramps] * 2 * RAMP_PROPORTION / len(RAMP_LENGTHS)

    # The present regime's block, and those at which it may have ended. A long regime is less likely to end.
    onset_block = len(index) if history.onset is None else np.searchsorted(blocks.start, history.onset)
    ends = index[onset_block + 1 :]
    regime_odds = step_odds[:, onset_block : onset_block + 1].sum(axis=1, keepdims=True) + CHANGE_RATE
    end_odds = regime_odds * np.diff(blocks.start, append=blocks.start[-1] + 1)[ends]
    recovery_rate = RECOVERY_ODDS / (blocks.start[ends] - (history.onset or 0) + 2 * ONSET_OFFSET)
    families = [
        (UNCHANGED, 0, index[:1], np.ones((len(prefixes), 1))),
        (CHANGED, 0, steps, step_odds[:, steps]),
        *((CHANGED, length, ramps, ramp_odds) for length in RAMP_LENGTHS),
        (RECOVERED, 0, ends, end_odds * recovery_rate),
        (CHANGED_AGAIN, 0, ends, end_odds * CHANGE_RATE),
    ]
    kinds, ramp_lengths, first_blocks, odds = zip(*families)
    kind, ramp_length = (np.repeat(field, list(map(len, first_blocks))) for field in (kinds, ramp_lengths))
    block, is_ramp = np.concatenate(first_blocks), ramp_length > 0

    is_after = index[:, None] >= block
    elapsed = np.cumsum(blocks.length) - blocks.length / 2
    ramp = np.minimum(elapsed[:, None] - (elapsed - blocks.length / 2)[block], ramp_length)
    present = is_after * np.where(is_ramp, ramp, (kind == CHANGED) | (kind == CHANGED_AGAIN))
    past = ~is_after & (index[:, None] >= onset_block) & (kind >= RECOVERED)
    return Hypotheses(kind, block, is_ramp, np.log(np.hstack(odds)), present, past.astype(float))


def solve_lower(factors: Array, columns: Array) -> Array:
    """Return the inverse of each lower triangular matrix of factors times columns. numpy has no such solver."""
    diagonal = np.diagonal(factors, axis1=1, axis2=2)[:, :, None]
    factors, solution = factors / diagonal, columns / diagonal
    for row in range(1, len(columns)):
        solution[:, row : row + 1] -= factors[:, row : row + 1, :row] @ solution[:, :row]
    return solution


def compute_posterior(
    series: Series, weight: Array, starts: Array, history: History, prefixes: Array, is_seasonal: Array
) -> Posterior:
    """Return the posterior after each of several prefixes of series.

    Whitening by a Cholesky factor is causal, so one factorisation serves every prefix.

    Args:
        series: the observations.
        weight: of each period within its block, up to the last prefix; 0 leaves a period out.
        starts: the first period of each block. Each prefix must end a block.
        history: the regimes that are settled.
        prefixes: the last period of each prefix.
        is_seasonal: for each prefix, whether the season has its full prior weight.
    """
    blocks = pool_blocks(series, weight, starts)
    hypotheses = list_hypotheses(series, blocks, history, prefixes)
    last_block = np.searchsorted(blocks.start, prefixes, side="right") - 1
    in_prefix = (np.arange(len(blocks.start)) <= last_block[:, None]).astype(float)

    pair_scores = score_within_blocks(series, weight, starts)
    is_plausible = pair_scores.max(axis=0) > pair_scores.max() - MAX_PAIR_DEFICIT
    factors = np.linalg.cholesky(build_covariances(series, blocks, history, NOISE_GRID[is_plausible]))
    has_past = hypotheses.kind >= RECOVERED
    whitened = solve_lower(factors, np.column_stack([blocks.value, hypotheses.present, hypotheses.past[:, has_past]]))
    value, present, past = np.split(whitened, [1, 1 + len(has_past)], axis=2)
    log_diagonal = np.log(np.diagonal(factors, axis1=1, axis2=2))[:, :, None]
    log_likelihood = -in_prefix @ (log_diagonal + value**2 / 2) + np.zeros(len(has_past))

    # A ramp's regressor is scaled to end at 1, so that its coefficient is the present change too.
    final = np.where(hypotheses.present[last_block] > 0, hypotheses.present[last_block], 1)
    precision = in_prefix @ present**2 / final**2 + 1 / CHANGE_VARIANCE
    score = (in_prefix * value.transpose(0, 2, 1)) @ present / final
    if has_past.any():
        # The level of the regime that has ended is integrated out first.
        past_precision = in_prefix @ past**2 + 1 / CHANGE_VARIANCE
        past_score, overlap = in_prefix @ (past * value), in_prefix @ (past * present[..., has_past])
        log_likelihood[..., has_past] += (past_score**2 / past_precision - np.log(past_precision * CHANGE_VARIANCE)) / 2
        precision[..., has_past] -= overlap**2 / past_precision
        score[..., has_past] -= overlap * past_score / past_precision
    mean = score / precision
    log_likelihood = log_likelihood + (score * mean - np.log(precision * CHANGE_VARIANCE)) / 2

    season_prior = np.where(is_seasonal, SEASON_GRID[:, 1:2], SEASON_GRID[:, 2:3])
    grid_prior = (season_prior[:, None] * NOISE_GRID[is_plausible, 3, None]).reshape(-1, len(prefixes))
    log_grid = np.log(grid_prior) + pair_scores[:, is_plausible].reshape(-1, 1)
    log_odds = np.where(hypotheses.block <= last_block[:, None], hypotheses.log_odds, -np.inf)
    log_posterior = log_likelihood + log_grid[:, :, None] + log_odds
    probability = np.exp(np.maximum(log_posterior - log_posterior.max(axis=(0, 2), keepdims=True), -600))
    probability /= probability.sum(axis=(0, 2), keepdims=True)
    onset = blocks.start[hypotheses.block]
    return Posterior(hypotheses.kind, onset, hypotheses.is_ramp, probability, mean, precision**-0.5)
