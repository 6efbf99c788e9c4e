"""SEARCH_COLUMNS reports the subgroup in which the model has degraded, and nothing else."""

import numpy as np
import pandas as pd
import pytest
from helpers import PROJECT_DIRECTORY, run_monitor
from pytest import approx

from binned_metrics import MonitorError
from binned_monitor.io import source
from binned_monitor.subgroups import rows as search_rows
from tools.simulate_search import OLD_APP_USERS, REFERENCE_END, SCENARIOS, Scenario, compute_overlap

UNCHANGED = Scenario(weekly_row_count=300, extra_column_count=0)
PLANTED = UNCHANGED._replace(planted=(OLD_APP_USERS,), severity=0.9)
ROWS, JOB = PLANTED.generate_rows(0), PLANTED.build_parameters()
IS_REFERENCE, IS_LATE, IS_PLANTED = ROWS.Date <= REFERENCE_END, ROWS.Date >= "2022-05-09", ROWS.eval(OLD_APP_USERS)
COARSE_INCOME = ROWS.income.round(-2) + 0.5
OUTPUTS = ROWS[["Date", "label", "score", "probability"]]


def search_rules(rows, reference=None, **changes):
    return [row["rule"] for row in run_monitor(rows, reference, **{**JOB, **changes})["subgroups"]]


def search_scenario(scenario):
    rows = scenario.generate_rows(0)
    return rows, [row["rule"] for row in run_monitor(rows, **scenario.build_parameters())["subgroups"]]


def assert_selects_planted_rows(rows, rule):
    # A rounded cut can include a few more rows.
    assert len(rows.query(rule).index.symmetric_difference(ROWS.index[IS_PLANTED])) < 0.05 * IS_PLANTED.sum()


def join_notes(result):
    return " ".join(row["note"] for row in result["notes"])


def make_log(columns, error_before, error_after):
    """Return 104 weeks with columns, in which a row is wrong with the probability that its period gives."""
    rng = np.random.default_rng(1)
    label, is_wrong = rng.random(len(ROWS)) < 0.5, rng.random(len(ROWS)) < np.where(IS_LATE, error_after, error_before)
    return OUTPUTS.assign(label=label, score=label ^ is_wrong, **columns)


def test_subgroup_has_figures_of_pandas_and_explains_overall_alerts():
    result = run_monitor(ROWS, **JOB)
    (row,) = result["subgroups"]
    is_recent = ROWS.Date > pd.Timestamp(row["since"]) - pd.Timedelta(weeks=1)
    is_correct, is_counted = ROWS.score == ROWS.label, ROWS.label == (row["series"] == "SEN")
    expected = [
        is_correct[is_counted & side & period].mean()
        for side in (IS_PLANTED, ~IS_PLANTED)
        for period in (IS_REFERENCE, is_recent)
    ]
    assert row["rule"] == OLD_APP_USERS and row["rows"] == (IS_PLANTED & is_recent).sum()
    assert abs(pd.Timestamp(row["since"]) - pd.Timestamp("2022-05-15")) <= pd.Timedelta(weeks=2)
    assert [row[key] for key in ("reference", "value", "rest_reference", "rest_value")] == approx(expected)
    (root,) = [alert for alert in result["alerts"] if alert["explained_by"] is None]
    assert (root["kind"], root["segment"], root["value"]) == ("performance", row["rule"], row["value"])
    assert result["status"] == "degraded" and row["rule"] in result["summary"]


@pytest.mark.parametrize(
    "changes",
    [
        {"score_offset": 1.5},
        {"outcome_offset": 1.5},
        {"x1_scale": 0.3},
        {"noise": 3},
        {"stay": 26},
        {"task": "regression", "metrics": ("RMSE", "BIAS"), "score_slope": 1.6},
    ],
    ids=str,
)
def test_global_change_or_dependent_rows_give_no_subgroup(changes):
    scenario = UNCHANGED._replace(weekly_row_count=600, metrics=("SEN", "SP", "PPV"))
    assert search_scenario(scenario._replace(**changes))[1] == []


@pytest.mark.parametrize(("name", "seed"), [("global: outcome odds times 2.7", 1), ("global: noise in every score", 5)])
def test_global_change_gives_no_subgroup_in_a_metric_that_follows_the_outcome_rate(name, seed):
    scenario = SCENARIOS[name]
    assert run_monitor(scenario.generate_rows(seed), **scenario.build_parameters())["subgroups"] == []


@pytest.mark.parametrize(
    "changes",
    [
        {"task": "multiclass", "metrics": ("ACC",)},
        {"metrics": ("FDR",)},
        {"metrics": ("AUC",)},
        {"metrics": ("BRIER",)},
        {"extra_column_count": 8, "score_offset": 0.5},
        {"planted": ("age >= 39 and age < 54",)},
    ],
    ids=str,
)
def test_planted_subgroup_is_only_one_reported(changes):
    scenario = PLANTED._replace(**changes)
    rows, (rule,) = search_scenario(scenario)
    assert compute_overlap(rows, rule, scenario.planted[0]) > 0.7


def test_documented_example_is_result_of_sample():
    (row,) = run_monitor(PROJECT_DIRECTORY / "synthetic_2021_2024_prediction_data.csv", SEARCH_COLUMNS="*")["subgroups"]
    cells = [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row.values()]
    page = (PROJECT_DIRECTORY / "docs" / "subgroups.md").read_text(encoding="utf-8")
    assert f"| {' | '.join(cells)} |" in page.replace("`", "")


def test_two_subgroups_are_both_reported():
    planted = (OLD_APP_USERS, "region == 'C'")
    assert set(search_scenario(PLANTED._replace(planted=planted, task="regression", metrics=("MAE",)))[1]) == set(
        planted
    )


def test_copies_of_few_misranked_rows_are_no_subgroup():
    # Among so many rules, some hold only copies of a few rows, whose losses show no variance.
    scenario = SCENARIOS["no change, each row logged 12 times"]
    assert run_monitor(scenario.generate_rows(10), **scenario.build_parameters())["subgroups"] == []


def test_subgroup_under_steady_total_degrades_model():
    rows = make_log(ROWS[["age", "channel"]], 0.2, np.where(IS_PLANTED, 0.5, 0.165))
    assert run_monitor(rows, **{**JOB, "SEARCH_COLUMNS": []})["status"] == "ok"
    result = run_monitor(rows, **JOB)
    assert (result["status"], {alert["segment"] for alert in result["alerts"]}) == ("degraded", {OLD_APP_USERS})


@pytest.mark.parametrize("is_hard", [False, True])
def test_subgroup_that_was_always_easy_or_hard_is_reported_if_it_degrades(is_hard):
    error = np.where((ROWS.region == "C") == is_hard, 0.3, 0.05)
    rows = make_log(ROWS[["region", "age"]], error, error + 0.3 * (ROWS.region == "C"))
    assert search_rules(rows) == ["region == 'C'"]


@pytest.mark.parametrize(
    "column",
    [
        np.where(ROWS.x1 > 1, np.where(IS_LATE, "MICU", "ICU"), "ward"),
        ROWS.x1.mask(IS_LATE & (ROWS.x1 > 1), -9),
    ],
    ids=["renamed", "sentinel"],
)
@pytest.mark.parametrize("rise", [0, 0.55])
def test_recoded_hard_rows_are_reported_only_if_they_degraded(column, rise):
    error = 0.1 + 0.3 * (ROWS.x1 > 1)
    assert bool(search_rules(make_log({"unit": column}, error, error + rise * (ROWS.x1 > 1)))) == bool(rise)


def test_rows_that_arrive_during_global_change_are_not_reported():
    version = np.where(IS_LATE & (ROWS.age % 2 == 0), "v2", "v1")
    assert search_rules(make_log({"version": version}, 0.15, 0.4)) == []


def test_values_that_go_missing_later_are_compared_with_whole_reference():
    (row,) = run_monitor(
        OUTPUTS.assign(lab=ROWS.age.mask(IS_LATE & IS_PLANTED)), **{**JOB, "METRICS_TO_CALC": ["SEN"]}
    )["subgroups"]
    assert (row["rule"], row["reference"]) == ("lab.isna()", approx(ROWS.score[ROWS.label & IS_REFERENCE].mean()))


def test_weights_count_in_figures():
    rows = ROWS.assign(weight=np.random.default_rng(1).lognormal(0, 0.7, len(ROWS)))
    (row,) = run_monitor(rows, **{**JOB, "METRICS_TO_CALC": ["SEN"]}, WEIGHT_COLUMN_NAME="weight")["subgroups"]
    positives = rows[rows.label & IS_REFERENCE].query(row["rule"])
    assert row["reference"] == approx(np.average(positives.score, weights=positives.weight))


def test_one_extreme_error_is_no_subgroup():
    scenario = UNCHANGED._replace(task="regression", metrics=("RMSE",))
    rows = scenario.generate_rows(0)
    rows.loc[rows.Date.idxmax(), "score"] = 1e5
    assert run_monitor(rows, **scenario.build_parameters())["subgroups"] == []


def test_result_does_not_depend_on_order_format_batching_or_caching(tmp_path, monkeypatch):
    rows = OUTPUTS.assign(channel=ROWS.channel, age=ROWS.age + 0.5)
    expected = run_monitor(rows, **JOB)["subgroups"]
    rows.sort_values("age").to_csv(tmp_path / "rows.csv", index=False, sep=";", decimal=",")
    monkeypatch.setattr(search_rows, "MAX_CACHE_BYTES", 0)
    assert expected and run_monitor(tmp_path / "rows.csv", **JOB)["subgroups"] == expected
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 15_000)
    assert run_monitor(rows.sort_values("channel"), **JOB)["subgroups"] == expected


def test_monthly_charts_give_same_rule_with_monthly_date():
    (row,) = run_monitor(ROWS, **{**JOB, "BINS_TO_CALC": ["MS"]})["subgroups"]
    assert (row["rule"], row["since"]) == (OLD_APP_USERS, "2022-05-01")


@pytest.mark.parametrize("dropped", [[], ["Date"]], ids=["timed", "untimed"])
def test_second_table_serves_as_reference(dropped):
    reference = ROWS[IS_REFERENCE].drop(columns=dropped)
    assert search_rules(ROWS[~IS_REFERENCE], reference, REFERENCE_END=None) == [OLD_APP_USERS]


@pytest.mark.parametrize(
    "name, inside, outside",
    [
        ("sales channel", " O'Brien's \"app\"", "O'Brien's \"app\""),
        ("class", "a `b` \\ @c & d\n", "web"),
        ("flag", True, False),
        ("code", 13, np.resize([11, 12, 14, 15], len(ROWS))),
        ("single", np.float32(0.7), np.resize(np.float32([0.1, 0.5]), len(ROWS))),
        ("owed", ROWS.income + 0.5, 0),
        ("measured", ROWS.income, np.nan),
        ("amount", "NA", COARSE_INCOME.astype(str)),
        ("fee", "0.5", np.where(ROWS.age % 9 == 0, "", COARSE_INCOME.astype(str))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rule_selects_its_rows_in_query(name, inside, outside):
    rows = OUTPUTS.assign(**{name: np.where(IS_PLANTED, inside, outside)})
    (rule,) = search_rules(rows)
    assert_selects_planted_rows(rows, rule)


@pytest.mark.parametrize("inside, outside", [("NA", "EU"), ("true", "false")])
def test_rule_from_file_selects_its_rows_after_read_csv(inside, outside, tmp_path):
    OUTPUTS.assign(kind=np.where(IS_PLANTED, inside, outside)).to_csv(tmp_path / "rows.csv", index=False)
    (rule,) = search_rules(tmp_path / "rows.csv")
    assert_selects_planted_rows(pd.read_csv(tmp_path / "rows.csv"), rule)


@pytest.mark.parametrize("inside, other", [(1, -9999), ("?", "1")])
def test_rule_spells_out_special_values(inside, other):
    rows = OUTPUTS.assign(lab=np.where(IS_PLANTED, inside, np.where(ROWS.age % 5 == 0, other, COARSE_INCOME)))
    (rule,) = search_rules(rows, SPECIAL_VALUES={"lab": [-9999, "?"]})
    assert_selects_planted_rows(rows, rule)


def test_identifiers_times_and_time_proxies_are_excluded_with_note():
    identifier = np.arange(len(ROWS)) + 10**6 * IS_PLANTED
    result = run_monitor(OUTPUTS.assign(customer_id=identifier, batch=ROWS.Date.rank(), copy=ROWS.Date), **JOB)
    assert result["subgroups"] == []
    assert all(text in join_notes(result) for text in ("'customer_id'", "times: 'copy'", "tracks time: 'batch'"))


def test_only_named_columns_are_searched_and_absent_one_is_error():
    assert search_rules(ROWS, SEARCH_COLUMNS=["channel", "region"]) == ["channel == 'app'"]
    with pytest.raises(MonitorError, match="Did you mean 'channel'"):
        search_rules(ROWS, SEARCH_COLUMNS=["chanel"])


def test_subgroup_has_min_segment_rows_in_denominator():
    (rule,) = search_rules(ROWS, METRICS_TO_CALC=["SEN"], MIN_SEGMENT_ROWS=520, SEARCH_COLUMNS=["channel", "age"])
    assert ROWS.label[IS_LATE & IS_PLANTED].sum() < 520 <= ROWS[IS_LATE].query(rule).label.sum()


def test_min_change_and_false_alert_rate_apply():
    rows = make_log({"channel": ROWS.channel}, 0.2, 0.2 + 0.12 * (ROWS.channel == "app"))
    assert search_rules(rows, METRICS_TO_CALC=["ACC"]) == ["channel == 'app'"]
    assert search_rules(rows, METRICS_TO_CALC=["ACC"], MIN_CHANGE=0.9) == []
    assert search_rules(rows, METRICS_TO_CALC=["ACC"], FALSE_ALERT_RATE=1e-15) == []


def test_pending_bins_are_not_searched():
    assert search_rules(ROWS, LABEL_DELAY="35W") == []


def test_search_without_alerts_gives_note():
    result = run_monitor(ROWS, **JOB, ALERT_METHOD="none")
    assert result["subgroups"] == [] and "No subgroups were searched for" in join_notes(result)
