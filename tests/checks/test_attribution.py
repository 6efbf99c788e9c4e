"""explained_by reports one cause once, and is set only if removing the cause's rows removes most of the change."""

import numpy as np
import pandas as pd
import pytest
from helpers import run_monitor

WEEKLY = {"BINS_TO_CALC": ["W"], "REFERENCE_END": "2021-07-04"}
SEGMENTS = {**WEEKLY, "SEGMENT_COLUMNS": ["site", "sex", "region"]}


def generate_population():
    """Return 52 weeks of rows, of which 26 are the reference. Changes start in week 36."""
    rng, week = np.random.default_rng(3), np.repeat(np.arange(52), 1000)
    site = rng.choice(list("ABCD"), len(week), p=[0.45, 0.3, 0.15, 0.1])
    return pd.DataFrame(
        {
            "Date": pd.Timestamp("2021-01-04") + pd.to_timedelta(7 * week + rng.integers(0, 7, len(week)), "D"),
            "week": week,
            "late": week >= 36,
            "site": site,
            "region": np.where(np.isin(site, ["A", "B"]), "North", "South"),
            "sex": rng.choice(["M", "F"], len(week), p=[0.8, 0.2]),
            "lab": rng.lognormal(0, 0.4, len(week)),
            **{name: rng.random(len(week)) for name in ("label_draw", "score_draw", "draw")},
        }
    )


ROWS = generate_population()


def make_log(condition="late & ~late", sensitivity=0.45, specificity=0.9):
    """Return a log that has sensitivity and specificity in the rows that satisfy condition."""
    is_changed, label = ROWS.eval(condition), ROWS.label_draw < 0.3
    flag_rate = np.where(label, np.where(is_changed, sensitivity, 0.8), 1 - np.where(is_changed, specificity, 0.9))
    return ROWS.assign(label=label, score=ROWS.score_draw < flag_rate)


def get_roots(result):
    alerts = result["alerts"]
    causes = {alert["explained_by"] for alert in alerts} - {None}
    assert all(alerts[index]["explained_by"] is None for index in causes)
    return sorted((alert["series"], alert["segment"]) for alert in alerts if alert["explained_by"] is None)


def test_failing_site_explains_overall_alert_and_overlapping_segments():
    result = run_monitor(make_log("late & site == 'B'"), **SEGMENTS)
    assert {"all", "region=North", "sex=M"} < {alert["segment"] for alert in result["alerts"]}
    assert get_roots(result) == [("SEN", "site=B")]


def test_correlated_metrics_are_one_incident():
    result = run_monitor(make_log("late & site == 'B'"), **SEGMENTS, METRICS_TO_CALC=["SEN", "F1", "ACC", "NPV", "FN"])
    assert len(result["alerts"]) > 12 and get_roots(result) == [("SEN", "site=B")]


def test_segment_does_not_explain_metric_that_fell_everywhere():
    rows = make_log("late & site == 'B'")
    rows["score"] |= rows.late & ~rows.label & (rows.draw < 0.1)
    assert get_roots(run_monitor(rows, **SEGMENTS)) == [("SEN", "site=B"), ("SP", "all")]


def test_overall_alert_stands_if_no_one_segment_carries_most_of_it():
    ward = (ROWS.draw * 20).astype(int)
    rows = make_log("late & draw < 0.15", sensitivity=0.2).assign(ward=ward, wing=ward // 5)
    roots = get_roots(run_monitor(rows, **WEEKLY, SEGMENT_COLUMNS=["ward", "wing"]))
    assert [segment for _, segment in roots] == ["all", "ward=0", "ward=1", "ward=2"]


def test_wing_explains_its_wards_if_all_fail():
    ward = (ROWS.draw * 20).astype(int)
    rows = make_log("late & draw < 0.25").assign(ward=ward, wing=ward // 5)
    assert get_roots(run_monitor(rows, **WEEKLY, SEGMENT_COLUMNS=["ward", "wing"])) == [("SEN", "wing=0")]


def test_small_independent_fall_is_not_explained_by_large_one():
    rows = make_log("late & (site == 'B' | draw < 0.03)", sensitivity=0.3).assign(scanner=ROWS.draw < 0.03)
    roots = get_roots(run_monitor(rows, **WEEKLY, SEGMENT_COLUMNS=["site", "scanner"]))
    assert roots == [("SEN", "scanner=True"), ("SEN", "site=B")]


def test_site_does_not_explain_slight_fall_at_another_site():
    rows = make_log("late & site == 'B'", sensitivity=0.1)
    rows["score"] &= ~rows.eval("late & site == 'A' & draw < 0.12")
    assert get_roots(run_monitor(rows, **WEEKLY, SEGMENT_COLUMNS=["site"])) == [("SEN", "site=A"), ("SEN", "site=B")]


def test_global_fall_explains_its_segments():
    result = run_monitor(make_log("late", sensitivity=0.6), **SEGMENTS)
    assert len(result["alerts"]) > 5 and get_roots(result) == [("SEN", "all")]


def test_proportional_fall_is_not_blamed_on_best_segment():
    rows = make_log()
    rows["score"] &= ((rows.site == "A") | (rows.score_draw < 0.3)) & (~rows.late | (rows.draw < 0.5))
    assert get_roots(run_monitor(rows, **SEGMENTS)) == [("SEN", "all")]


def test_site_that_fell_further_stands_beside_global_fall():
    rows = make_log("late", sensitivity=0.65)
    rows["score"] &= ~rows.eval("late & site == 'D' & draw < 0.7")
    assert get_roots(run_monitor(rows, **WEEKLY, SEGMENT_COLUMNS=["site"])) == [("SEN", "all"), ("SEN", "site=D")]


@pytest.mark.parametrize(
    "condition, expected", [("site == 'B'", "site=B"), ("site == 'B' & sex == 'F'", "site & sex=B & F")]
)
def test_crossed_segment_is_cause_only_if_fall_is_confined_to_it(condition, expected):
    result = run_monitor(make_log(f"late & {condition}", 0.2), **WEEKLY, SEGMENT_COLUMNS=["site", "sex", "site & sex"])
    assert get_roots(result) == [("SEN", expected)]


def test_subgroup_explains_segment_with_same_rows():
    result = run_monitor(make_log("late & site == 'B'"), **SEGMENTS, SEARCH_COLUMNS=["site", "lab"])
    assert get_roots(result) == [("SEN", "site == 'B'")]


@pytest.mark.parametrize("arrival_week, expected", [(42, "version=v2"), (27, "all")])
def test_new_version_is_cause_only_if_fall_came_with_it(arrival_week, expected):
    rows = make_log("week >= 42", sensitivity=0.6).assign(version=np.where(ROWS.week >= arrival_week, "v2", "v1"))
    result = run_monitor(rows, **WEEKLY, SEGMENT_COLUMNS=["version", "site"])
    assert get_roots(result) == [("SEN", expected)] and ("v2" in result["summary"]) == (expected != "all")


def test_closed_alert_never_explains_open_one():
    rows = make_log("site == 'B' & 28 <= week < 42 | site == 'C' & week >= 42", sensitivity=0.3)
    alerts = run_monitor(rows, **SEGMENTS)["alerts"]
    assert any(alert["segment"] == "site=B" and alert["until"] for alert in alerts)
    causes = {alert["explained_by"] for alert in alerts if not alert["until"]} - {None}
    assert causes and not any(alerts[index]["until"] for index in causes)


@pytest.mark.parametrize(
    "change, expected",
    [
        (lambda rows: rows.assign(lab=rows.lab * np.where(rows.late, 1.5, 1)), ("lab_mean", "all")),
        (lambda rows: rows.assign(lab=rows.lab * (1 + 2 * rows.eval("late & site == 'B'"))), ("lab_mean", "site=B")),
        (lambda rows: rows.assign(lab=rows.lab.mask(rows.eval("late & draw < 0.4"))), ("lab_missing_share", "all")),
        (lambda rows: rows.assign(lab=rows.lab.mask(rows.eval("late & site == 'B'"))), ("lab_missing_share", "site=B")),
        (lambda rows: rows.query("week < 47 | site != 'A'"), ("rows", "site=A")),
        (lambda rows: rows.query("week < 47 | draw < 0.4"), ("rows", "all")),
    ],
    ids=["shift", "shift at a site", "missing values", "missing values at a site", "a site stops", "volume"],
)
def test_one_event_in_data_is_reported_once(change, expected):
    parameters = {"NUMERIC_AGGS_TO_CALC": {"lab": ["mean", "median", "sum"]}, "DRIFT_COLUMNS": ["lab"]}
    result = run_monitor(change(make_log()), **SEGMENTS, **parameters)
    assert len(result["alerts"]) > 3 and get_roots(result) == [expected]


def test_shift_and_much_later_missing_values_are_two_events():
    lab = (ROWS.lab * np.where(ROWS.week >= 28, 1.5, 1)).mask(ROWS.eval("week >= 46 & draw < 0.4"))
    result = run_monitor(make_log().assign(lab=lab), **WEEKLY, NUMERIC_AGGS_TO_CALC={"lab": "mean"})
    assert get_roots(result) == [("lab_mean", "all"), ("lab_missing_share", "all")]
