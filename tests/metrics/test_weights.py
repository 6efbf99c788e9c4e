"""Row weights in every task: integer weights equal repeated rows, and the scale of the weights does not matter."""

from functools import lru_cache, partial

import numpy as np
import pandas as pd
import pytest
from helpers import get_error_message, make_predictions, run_monitor
from pytest import approx

from binned_metrics import calculate_binned_metrics
from binned_monitor.aggregate.aggregate import roll_up
from binned_monitor.config.build import build_config
from binned_monitor.core.calendar import DAY
from binned_monitor.evaluate.evaluation import get_monitored_specs
from binned_monitor.io.source import FrameSource
from binned_monitor.scan.scan import scan_source

AGGREGATIONS = ["mean", "sum", "count", "std", "var", "median", "p10", "p0", "p100", "min", "max", "nunique"]
CONFUSION = ["TP", "FP", "FN", "TN", "SEN", "SP", "PPV", "ACC", "F1", "MCC", "BACC", "KAPPA"]
TOTALS = ("TP", "FP", "FN", "TN", "amount_sum", "amount_count")
COMMON = {
    "BINS_TO_CALC": ["QS"],
    "REFERENCE_END": "2022-12-31",
    "SEGMENT_COLUMNS": ["site"],
    "NUMERIC_AGGS_TO_CALC": {},
    "ALERT_METHOD": "none",
}


def make_weighted_rows(count=800):
    """Weights from 0 to 6 that follow the outcome and the age, with columns for every task."""
    rows, random = make_predictions(count, seed=3), np.random.default_rng(4)
    proportions, other_proportions = random.dirichlet([2, 2, 2], count), random.dirichlet([4, 4, 4], count)
    kind = np.array(list("abc"))[(proportions.cumsum(axis=1) < random.random((count, 1))).sum(axis=1)]
    amount = random.gamma(2, 30, count)
    return rows.assign(
        w=rows.patient_age % 4 + 3 * (~rows.label & (rows.patient_age > 50)),
        amount=np.where(random.random(count) < 0.05, np.nan, amount),
        outcome=amount,
        forecast=amount + random.normal(2, 9, count),
        challenger_forecast=amount + random.normal(0, 8, count),
        other_score=np.where(rows.probability + random.normal(0, 0.1, count) > 0.4, "YES", "NO"),
        kind=kind,
        predicted_kind=np.array(list("abc"))[proportions.argmax(axis=1)],
        other_predicted_kind=np.array(list("abc"))[(proportions + other_proportions).argmax(axis=1)],
        **{f"p_{name}": proportions[:, index] for index, name in enumerate("abc")},
        **{f"q_{name}": other_proportions[:, index] for index, name in enumerate("abc")},
    )


ROWS = make_weighted_rows()
JOBS = {
    "binary": {
        "METRICS_TO_CALC": [*CONFUSION, "BRIER", "LOG_LOSS"],
        "PROBABILITY_COLUMN_NAME": "probability",
        "CHALLENGER_COLUMN_NAME": "other_score",
    },
    "columns": {
        "NUMERIC_AGGS_TO_CALC": {"amount": AGGREGATIONS, "patient_age": ["median", "p90", "nunique"]},
        "DRIFT_COLUMNS": ["amount", "patient_age", "kind"],
        "DRIFT_METRICS": ["KS", "PSI", "JS", "WASSERSTEIN"],
    },
    "multiclass": {
        "TASK": "multiclass",
        "METRICS_TO_CALC": [*CONFUSION, "BRIER", "LOG_LOSS"],
        "LABEL_COLUMN_NAME": "kind",
        "SCORE_COLUMN_NAME": "predicted_kind",
        "PROBABILITY_COLUMN_NAME": {name: f"p_{name}" for name in "abc"},
        "CHALLENGER_COLUMN_NAME": "other_predicted_kind",
    },
    "regression": {
        "TASK": "regression",
        "METRICS_TO_CALC": ["RMSE", "MAE", "MAPE", "WAPE", "SMAPE", "BIAS", "R2"],
        "LABEL_COLUMN_NAME": "outcome",
        "SCORE_COLUMN_NAME": "forecast",
        "CHALLENGER_COLUMN_NAME": "challenger_forecast",
    },
    "distribution": {
        "TASK": "distribution",
        "METRICS_TO_CALC": ["RPS", "RMSE", "MAE"],
        "LABEL_COLUMN_NAME": ["p_a", "p_b", "p_c"],
        "SCORE_COLUMN_NAME": ["q_a", "q_b", "q_c"],
    },
}


def compute_table(rows, job, **overrides):
    return calculate_binned_metrics(rows, {**COMMON, **JOBS[job], "CHALLENGER_COLUMN_NAME": None, **overrides}).table


@lru_cache(maxsize=None)
def get_weighted_table(job):
    return compute_table(ROWS, job, WEIGHT_COLUMN_NAME="w")


def approx_columns(table, *columns):
    return pytest.approx(table[list(columns)].to_numpy(float), rel=1e-6, abs=1e-9, nan_ok=True)


@pytest.mark.parametrize("job", JOBS)
def test_integer_weights_give_the_figures_of_repeated_rows(job):
    weighted = get_weighted_table(job)
    repeated = compute_table(ROWS.loc[ROWS.index.repeat(ROWS.w)], job)
    assert weighted.value.notna().sum() > 50
    assert weighted[["value", "naive"]].to_numpy(float) == approx_columns(repeated, "value", "naive")


@pytest.mark.parametrize("job", JOBS)
def test_scaling_all_weights_changes_only_counts_and_sums(job):
    unscaled, scaled = get_weighted_table(job), compute_table(ROWS.assign(w=ROWS.w / 700), job, WEIGHT_COLUMN_NAME="w")
    columns = ["value", "low", "high", "naive"]
    scaled.loc[scaled.series.isin(TOTALS), columns] *= 700
    assert scaled[columns].to_numpy(float) == approx_columns(unscaled, *columns)


@pytest.mark.parametrize("job", JOBS)
def test_weights_of_one_change_nothing_and_n_counts_real_rows(job):
    plain, ones = compute_table(ROWS, job), compute_table(ROWS.assign(w=1), job, WEIGHT_COLUMN_NAME="w")
    columns = ["value", "low", "high", "naive"]
    assert ones[columns].to_numpy(float) == approx_columns(plain, *columns)
    assert get_weighted_table(job)[["n"]].to_numpy(float) == approx_columns(plain, "n")


def get_measure(result, series):
    (row,) = [row for row in result["measures"] if row["series"] == series]
    return row


def test_correlations_and_paired_differences_are_those_of_repeated_rows():
    job = {**COMMON, **JOBS["regression"]}
    job["CORRELATION_COLUMNS"] = ["amount", "forecast", "patient_age"]
    weighted, repeated = (
        run_monitor(ROWS, WEIGHT_COLUMN_NAME="w", **job),
        run_monitor(ROWS.loc[ROWS.index.repeat(ROWS.w)], **job),
    )
    for table, column in (("correlations", "pearson"), ("correlations", "spearman"), ("comparison", "difference")):
        assert [row[column] for row in weighted[table]] == approx([row[column] for row in repeated[table]])
    assert weighted["correlations"][0]["rows"] == ROWS.amount.count()


def test_rows_of_no_weight_are_not_extremes_and_do_not_disturb_a_mean():
    rows = ROWS.assign(amount=np.where(ROWS.w == 0, 1e200, ROWS.outcome))
    result = run_monitor(rows, WEIGHT_COLUMN_NAME="w", NUMERIC_AGGS_TO_CALC={"amount": ["max", "p100", "mean"]})
    assert result["amount_max_overall"] == result["amount_p100_overall"] == ROWS.outcome[ROWS.w > 0].max()
    assert result["amount_mean_overall"] == approx(np.average(ROWS.outcome, weights=ROWS.w))


@pytest.mark.parametrize("job", JOBS)
def test_a_bin_whose_rows_all_weigh_nothing_has_no_value_but_its_totals(job):
    table = compute_table(ROWS.assign(w=ROWS.w * (ROWS.Date < "2023-10-01")), job, WEIGHT_COLUMN_NAME="w")
    last = table[(table.bin == table.bin.max()) & ~table.series.str.endswith("_nunique")]
    assert len(last) and last.value[~last.series.isin(TOTALS)].isna().all()
    assert (last.value.fillna(0) == 0).all()


def draw_population(random, count):
    """Two years of an unchanging model whose rare true rows have larger amounts."""
    probability = random.beta(0.5, 5, count)
    label = random.random(count) < probability
    dates = np.datetime64("2021-01-04") + random.integers(0, 7 * 104, count).astype("m8[D]")
    amount = random.gamma(4, 10, count) + 30 * label
    return pd.DataFrame(
        {"Date": dates, "label": label, "flag": 1 * label, "probability": probability, "amount": amount}
    )


POPULATION = draw_population(np.random.default_rng(0), 114_400).assign(weight=lambda rows: 10.0 - 9 * rows.label)
SAMPLED = POPULATION[POPULATION.label | (POPULATION.index % 10 == 0)]


@pytest.mark.parametrize("series", ["PPV", "ACC", "BRIER", "amount_mean", "flag_mean"])
def test_an_interval_has_the_width_that_the_sandwich_estimator_gives(series):
    models = pytest.importorskip("statsmodels.regression.linear_model")
    rows, flagged = SAMPLED, SAMPLED.probability >= 0.2
    values = {
        "PPV": rows.label[flagged],
        "ACC": rows.label == flagged,
        "BRIER": (rows.probability - rows.label) ** 2,
        "amount_mean": rows.amount,
        "flag_mean": rows.flag,
    }[series].astype(float)
    fit = models.WLS(values, np.ones(len(values)), weights=rows.weight[values.index]).fit(cov_type="HC0")
    job = {"METRICS_TO_CALC": ["PPV", "ACC", "BRIER"], "NUMERIC_AGGS_TO_CALC": {"amount": "mean", "flag": "mean"}}
    job.update(ALERT_METHOD="none", BINS_TO_CALC=["YS"])
    actual = get_measure(
        run_monitor(rows, WEIGHT_COLUMN_NAME="weight", PROBABILITY_COLUMN_NAME="probability", THRESHOLD=0.2, **job),
        series,
    )
    assert actual["value"] == approx(fit.params.iloc[0])
    assert actual["high"] - actual["low"] == approx(3.92 * fit.bse.iloc[0], rel=0.04)


@pytest.mark.parametrize("job, series", [("binary", "ACC"), ("regression", "MAE")])
def test_a_paired_interval_has_the_width_of_the_weighted_mean_difference(job, series):
    rows = make_weighted_rows(6000)
    differences = {
        "ACC": 1.0 * ((rows.other_score == "YES") == rows.label) - ((rows.score == "YES") == rows.label),
        "MAE": (rows.challenger_forecast - rows.outcome).abs() - (rows.forecast - rows.outcome).abs(),
    }[series]
    error = np.sqrt((rows.w**2 * (differences - np.average(differences, weights=rows.w)) ** 2).sum()) / rows.w.sum()
    result = run_monitor(rows, WEIGHT_COLUMN_NAME="w", **{**COMMON, **JOBS[job], "METRICS_TO_CALC": [series]})
    (actual,) = result["comparison"]
    assert actual["high"] - actual["low"] == approx(3.92 * error, rel=0.02)


@pytest.mark.parametrize("job, code", [("binary", "F1"), ("multiclass", "ACC"), ("regression", "WAPE")])
def test_alerts_do_not_depend_on_the_scale_of_the_weights(job, code):
    """The same fall alerts at any scale, from the same bin."""
    rows = make_weighted_rows(6000)
    late = rows.Date > "2023-06-01"
    rows = rows.assign(
        score=rows.score.mask(late, "NO"),
        predicted_kind=rows.predicted_kind.mask(late, "a"),
        forecast=rows.forecast + 6 * late,
    )
    parameters = {**JOBS[job], "METRICS_TO_CALC": [code], "REFERENCE_END": "2022-12-31", "WEIGHT_COLUMN_NAME": "w"}
    light, heavy = (
        [
            (alert["series"], alert["segment"], alert["since"])
            for alert in run_monitor(rows.assign(w=rows.w * by), **parameters)["alerts"]
        ]
        for by in (1e-3, 1e4)
    )
    assert light and light == heavy


def test_estimates_recover_the_population_from_a_sampled_log():
    job = {"METRICS_TO_CALC": ["PPV", "AUC"], "PROBABILITY_COLUMN_NAME": "probability", "THRESHOLD": 0.2}
    truth = run_monitor(POPULATION, **job)
    job.update(ESTIMATE_WITHOUT_LABELS=True, WEIGHT_COLUMN_NAME="weight", REFERENCE_END="2021-12-31")
    actual, scaled = (run_monitor(SAMPLED.assign(weight=SAMPLED.weight * by), **job) for by in (1, 0.003))
    for code in ("PPV", "AUC"):
        assert actual[f"{code}_estimated_overall"] == approx(truth[f"{code}_overall"], abs=0.02)
        assert scaled[f"{code}_estimated_overall"] == approx(actual[f"{code}_estimated_overall"])


def test_the_mean_of_zeros_and_ones_has_wilsons_interval_even_where_all_are_zero():
    rows = pd.DataFrame({"Date": ["2024-01-10"] * 20 + ["2024-02-10"] * 20, "flag": [0] * 37 + [1] * 3})
    job = {"METRICS_TO_CALC": [], "BINS_TO_CALC": ["MS"], "NUMERIC_AGGS_TO_CALC": {"flag": "mean"}}
    ends = calculate_binned_metrics(rows, job).table[["low", "high"]].to_numpy(float)
    assert ends == approx(np.array([[0, 0.1611], [0.0524, 0.3604]]), abs=1e-4)
    halves = calculate_binned_metrics(rows.assign(flag=rows.flag / 2), job).table
    assert halves.low.min() < 0


def test_totals_do_not_alert_when_the_log_starts_to_be_sampled():
    random = np.random.default_rng(0)
    rows = draw_population(random, 100_000)
    sampled = (rows.Date >= "2022-01-03") & ~rows.label
    rows = rows.assign(weight=np.where(sampled, 10, 1))[~sampled | (random.random(len(rows)) < 0.1)]
    job = {"METRICS_TO_CALC": ["TN"], "PROBABILITY_COLUMN_NAME": "probability", "THRESHOLD": 0.2, "BINS_TO_CALC": ["W"]}
    job.update(
        NUMERIC_AGGS_TO_CALC={"amount": ["sum", "count"]}, WEIGHT_COLUMN_NAME="weight", REFERENCE_END="2022-01-02"
    )
    assert [alert["series"] for alert in run_monitor(rows, **job)["alerts"] if alert["kind"] != "data"] == []
    halved = rows.assign(weight=rows.weight * np.where(rows.Date > "2022-08-01", 0.5, 1))
    assert {alert["series"] for alert in run_monitor(halved, **job)["alerts"]} >= {"TN", "amount_sum", "amount_count"}


@pytest.mark.parametrize("column", ["patient_age", "site"])
@pytest.mark.parametrize("weights", [500.0, np.append(1e-12, np.ones(599))], ids=["all heavy", "one light"])
def test_psi_gives_an_empty_band_half_a_real_row(column, weights):
    before, job = make_predictions(600, seed=1), {"DRIFT_COLUMNS": [column], "DRIFT_METRICS": ["PSI"]}
    job.update(ALERT_METHOD="none", METRICS_TO_CALC=[], BINS_TO_CALC=["YS"])
    after = make_predictions(600, seed=2).assign(site="North", patient_age=lambda rows: rows.patient_age % 20 + 18)
    weighted = run_monitor(after.assign(w=weights), before.assign(w=weights), WEIGHT_COLUMN_NAME="w", **job)
    key = f"{column}_PSI_overall"
    assert weighted[key] == approx(run_monitor(after, before, **job)[key], rel=0.02)


@pytest.mark.parametrize("name", ["binary", "multiclass"])
def test_a_reference_whose_weights_are_all_zero_has_no_majority_and_is_not_ok(name):
    job = {**JOBS[name], "WEIGHT_COLUMN_NAME": "w", "METRICS_TO_CALC": ["ACC"], "BINS_TO_CALC": ["QS"]}
    result = run_monitor(ROWS, ROWS.assign(w=0), **job)
    assert result["status"] == "unknown" and result["measures"][0]["naive"] is None


@pytest.mark.parametrize("weight", [1e160, 1e-170])
def test_weights_whose_squares_would_not_fit_a_float_are_rejected(weight):
    assert "the largest weight in column 'w'" in get_error_message(ROWS.assign(w=weight), WEIGHT_COLUMN_NAME="w")


def test_weeks_without_a_heavy_error_do_not_raise_the_level_of_a_composite():
    random, count = np.random.default_rng(0), 60_000
    kind = random.choice(4, count, p=[0.2, 0.1, 0.004, 0.696])  # TP, FP, FN and TN
    dates = np.datetime64("2021-01-04") + random.integers(0, 7 * 200, count).astype("m8[D]")
    rows = pd.DataFrame({"Date": dates, "label": kind % 2 == 0, "score": kind < 2, "w": np.where(kind == 2, 20, 1)})
    config = build_config({"METRICS_TO_CALC": ["INF"], "WEIGHT_COLUMN_NAME": "w", "NUMERIC_AGGS_TO_CALC": {}})
    with np.errstate(all="ignore"):
        aggregate = scan_source(FrameSource(rows), config, partial(get_monitored_specs, config)).aggregate
        week = (aggregate.time_bucket - aggregate.time_bucket.min()) // (7 * DAY)
        signal = config.series[0].formula.compute_signal(roll_up(aggregate, week, 200), roll_up(aggregate, 0 * week, 1))
    assert np.average(signal.deviation, weights=signal.size) == approx(0, abs=0.005)


@pytest.mark.parametrize("sampled", ["label", "~label", "~score"])
def test_a_composite_allows_for_one_class_being_sampled_more_thinly_than_in_the_reference(sampled):
    random, count, week_count = np.random.default_rng(0), 200_000, 200
    label, week = random.random(count) < 0.3, random.integers(0, week_count, count)
    dates = np.datetime64("2021-01-04") + 7 * week.astype("m8[D]")
    rows = pd.DataFrame({"Date": dates, "label": label, "score": label ^ (random.random(count) < 0.12)})
    rows["w"] = np.where(rows.eval(sampled) & (week >= 50), 10, 1)
    rows = rows[random.random(count) < 1 / rows.w]
    config = build_config({"METRICS_TO_CALC": ["F1"], "WEIGHT_COLUMN_NAME": "w", "NUMERIC_AGGS_TO_CALC": {}})
    with np.errstate(all="ignore"):
        aggregate = scan_source(FrameSource(rows), config, partial(get_monitored_specs, config)).aggregate
        week = (aggregate.time_bucket - aggregate.time_bucket.min()) // (7 * DAY)
        reference = roll_up(aggregate, week // 50, 1)
        signal = config.series[0].formula.compute_signal(roll_up(aggregate, week - 50, week_count - 50), reference)
    assert np.std(signal.deviation * np.sqrt(signal.size / signal.row_variance)) == approx(1.1, abs=0.2)
