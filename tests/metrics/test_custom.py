"""Custom metrics are arithmetic, and nothing else."""

import pytest
from helpers import get_error_message, make_confusion_rows, make_predictions, run_monitor
from pytest import approx

ROWS = make_confusion_rows(28, 72, 23, 2680)


def make_job(formula, better="higher", code="CUSTOM"):
    return {"METRICS_TO_CALC": [code], "CUSTOM_METRICS": {code: {"formula": formula, "better": better}}}


@pytest.mark.parametrize(
    "formula, expected",
    [
        ("2*TP / (2*TP + FP + FN)", 0.370861),
        ("(tp*tn - fp*fn) / sqrt((tp+fp) * (tp+fn) * (tn+fp) * (tn+fn))", 0.376764),
        ("-(TP / (TP + FN)) ** 2 + 1e0", 1 - 0.549020**2),
        ("(TP + TN) * N ** -1", 0.966108),
    ],
)
def test_a_formula_gives_the_published_value_inside_its_interval(formula, expected):
    (measure,) = run_monitor(ROWS, **make_job(formula))["measures"]
    assert measure["value"] == approx(expected, abs=2e-6) and measure["low"] < expected < measure["high"]


def test_a_formula_without_a_value_is_undefined():
    assert run_monitor(make_confusion_rows(0, 0, 5, 5), **make_job("TP / FP"))["CUSTOM_overall"] is None


@pytest.mark.parametrize(
    "formula",
    [
        "TP.real",
        "abs(TP)",
        "[TP][0]",
        "TP if FN else TN",
        "TP // 2",
        "TP < FN",
        "'TP'",
        "TP # why",
        "TP +",
        "5",
        "X + TP",
        "TP ** FN",
        "TP ** 9 ** 9",
        "sqrt(TP, FN)",
        "sqrt(*TP)",
        "1j * TP",
        "True + TP",
        "(" * 100 + "TP" + ")" * 100,
        "TP+" * 200 + "1",
    ],
)
def test_anything_but_bounded_arithmetic_is_rejected_by_its_code(formula):
    assert "CUSTOM_METRICS: 'CUSTOM'" in get_error_message(ROWS, **make_job(formula))


def test_a_built_in_code_cannot_be_taken_over():
    assert "no other metric has" in get_error_message(ROWS, **make_job("TP / N", code="sen"))


def test_a_total_is_shown_by_the_bin_and_evaluated_by_the_row():
    rows = make_predictions(12_000, day_count=420).sort_values("Date", ignore_index=True)
    late = rows.index > 9000
    cost = make_job("5*FN + FP", better="lower")
    busier = run_monitor(rows[late | (rows.index % 2 == 0)], **cost)
    assert busier["status"] == "warning" and "CUSTOM" in [alert["series"] for alert in busier["alerts"]]
    assert busier["CUSTOM_PER_ROW_overall"] == approx(busier["CUSTOM_overall"] / busier["rows_used"])
    worse = run_monitor(rows.assign(score=rows.score.mask(late & (rows.index % 2 == 0), "NO")), **cost)
    total, per_row = worse["measures"][:2]
    assert worse["status"] == "degraded" and "overrides common" not in worse["summary"]
    assert total["reference"] == approx(per_row["reference"] * 200, rel=0.05)


def test_a_constant_that_guards_a_division_makes_no_total():
    assert len(run_monitor(ROWS, **make_job("TP / (TP + FN + 1)"))["measures"]) == 1
