"""The geometry and the labels of the report's charts."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import make_confusion_rows, make_predictions
from report_pages import (
    extract_charts,
    extract_line_points,
    extract_periods,
    extract_sections,
    extract_text,
    extract_y_ticks,
    generate_months,
    generate_weekly_rows,
    get_sample_result,
    render_report,
    run_job,
)


def extract_time_charts(page):
    return extract_charts(extract_sections(page)["Over time"])


def get_time_labels(chart, width):
    return re.findall(rf'x {width}" style="[^"]*"><span>(.*?)<', chart)


def test_each_series_is_drawn_by_week_month_and_year():
    titles = re.findall("<figcaption>(.*?)<", extract_sections(get_sample_result().to_html())["Over time"])
    assert titles == ["By week", "By month", "By year"] * 3


def test_the_legend_names_every_level_and_shading():
    legend = extract_text(
        re.search(r'<ul class="legend">.*?</ul>', extract_sections(get_sample_result().to_html())["Over time"], re.S)[0]
    )
    keys = ("95% interval", "Reference level", "Level during the alert", "Partial", "Pending", "Reference period")
    assert [key for key in keys if key not in legend] == []


def test_points_lie_where_the_axis_says():
    chart = extract_time_charts(
        render_report(generate_months((1, 1, 4, 1), (4, 1, 1, 1), (3, 1, 2, 1)), BINS_TO_CALC=["MS"])
    )[0]
    (points,), positions = extract_line_points(chart), extract_y_ticks(chart)
    assert [y for _, y in points] == pytest.approx([positions[0.2], positions[0.8], positions[0.6]], abs=0.15)


def test_an_undefined_bin_is_a_gap_with_its_reason():
    counts = (3, 1, 1, 3)
    page = render_report(generate_months(counts, counts, (0, 2, 0, 2), counts, counts), BINS_TO_CALC=["MS"])
    assert [len(part) for part in extract_line_points(extract_time_charts(page)[0])] == [2, 2]
    assert "No value in 1 month, as no outcome is true." in page


def test_a_spike_survives_when_not_every_bin_is_drawn():
    rows = pd.DataFrame({"Date": pd.date_range("2020-01-01", periods=3000), "load": 1.0})
    rows.loc[1234, "load"] = 50
    page = render_report(rows, METRICS_TO_CALC=[], NUMERIC_AGGS_TO_CALC={"load": "max"}, BINS_TO_CALC=["D"])
    (points,) = extract_line_points(extract_time_charts(page)[0])
    assert len(points) <= 800 and len({y for _, y in points}) == 2
    assert "The 3,000 days are drawn by the lowest and highest value" in page


def test_neither_a_pending_row_nor_a_naive_answer_of_0_or_1_sets_the_scale():
    rows = generate_weekly_rows(np.full(60, 0.8)).astype({"label": object})
    last = rows.index[rows.week == 59]
    rows.loc[last, "label"] = None
    rows.loc[last[0], ["label", "score"]] = False, True
    page = render_report(rows, BINS_TO_CALC=["W"])
    sensitivity, specificity = map(extract_y_ticks, extract_time_charts(page))
    assert min(sensitivity) >= 0.6 and min(specificity) >= 0.7 and max(specificity) < 1
    assert "Off the scale: 0.000 (week ending 2022-02-27, pending)." in page


def test_a_year_whose_last_weeks_are_pending_is_still_drawn():
    rows = generate_weekly_rows(np.repeat([0.9, 0.4], 52)).astype({"label": object})
    rows.loc[rows.week >= 98, "label"] = None
    result = run_job(rows[rows.Date < "2023"], BINS_TO_CALC=["W", "YS"], METRICS_TO_CALC=["SEN"])
    assert result.table.query("frequency == 'YS'").status.iloc[-1] == "pending"
    assert [len(part) for part in extract_line_points(extract_time_charts(result.to_html())[1])] == [2]


def test_a_yearly_chart_covers_only_the_months_that_have_data():
    rows = generate_weekly_rows(np.full(60, 0.8))
    yearly = extract_time_charts(render_report(rows, BINS_TO_CALC=["W", "YS"]))[1]
    # January 2021 to February 2022 is 424 days, and the second point is in the middle of the last 59.
    assert [x for x, _ in extract_line_points(yearly)[0]] == pytest.approx(
        [100 * 182.5 / 424, 100 * 394.5 / 424], abs=0.1
    )


def test_an_outlier_timestamp_does_not_squeeze_the_chart():
    rows = generate_weekly_rows(np.full(60, 0.8))
    rows.loc[0, "Date"] = pd.Timestamp("2099-01-01")
    (points,) = extract_line_points(extract_time_charts(render_report(rows, BINS_TO_CALC=["W"]))[0])
    assert len(points) == 60 and points[-1][0] > 99


def test_each_alert_is_shaded_over_its_bins_and_an_open_one_hides_no_closed_one():
    rows = generate_weekly_rows(np.repeat([0.8, 0.3, 0.8, 0.3], [60, 5, 25, 10]))
    chart = extract_time_charts(render_report(rows, BINS_TO_CALC=["W"], REFERENCE_END="2021-10-10"))[0]
    assert extract_periods(chart) == [("reference", 0, 40), ("open", 90, 100), ("closed", 60, 65)]


def test_bins_excluded_from_the_reference_are_shaded():
    rows = generate_weekly_rows(np.repeat([0.8, 0.1, 0.8], [20, 2, 78]))
    chart = extract_time_charts(render_report(rows, BINS_TO_CALC=["W"], REFERENCE_END="2021-10-10"))[0]
    assert extract_periods(chart) == [("reference", 0, 40), ("excluded", 20, 21), ("excluded", 21, 22)]


def test_a_counts_weekly_reference_level_is_not_drawn_across_its_months():
    weekly, monthly = extract_time_charts(
        render_report(make_predictions(), METRICS_TO_CALC=["N"], BINS_TO_CALC=["W", "MS"])
    )[:2]
    assert "ink dashed" in weekly and "ink dashed" not in monthly


def test_a_separate_reference_shades_no_reference_period():
    page = render_report(make_predictions(seed=1), make_predictions().drop(columns="Date"))
    assert "Reference level" in page and "Reference period" not in page


def test_small_probabilities_use_one_logarithmic_scale_for_both_periods():
    rows, random = make_predictions(40_000), np.random.default_rng(5)
    probability = random.lognormal(-5, 1.2, len(rows)).clip(0, 1)
    rows = rows.assign(probability=probability, label=random.random(len(rows)) < probability)
    section = extract_sections(render_report(rows, PROBABILITY_COLUMN_NAME="probability", METRICS_TO_CALC=["BRIER"]))[
        "Calibration"
    ]
    reference, monitored = extract_charts(section)
    x_positions = [x for x, _ in extract_line_points(monitored)[0]]
    assert (
        extract_y_ticks(reference) == extract_y_ticks(monitored)
        and len(x_positions) == 10
        and min(np.diff(x_positions)) > 3
    )


def test_the_operating_points_show_the_cut_off_in_use():
    job = {"PROBABILITY_COLUMN_NAME": "probability", "METRICS_TO_CALC": ["AUC"], "THRESHOLD": 0.4}
    (chart,) = extract_charts(extract_sections(render_report(make_predictions(), **job))["Operating points"])
    tick = float(re.search(r'left:([\d.]+)%"><span>0.4<', chart)[1])
    assert int(re.search(r'ink dashed thin" d="M(\d+) ', chart)[1]) / 10 == pytest.approx(tick, abs=0.1)


def test_one_row_in_a_partial_bin_does_not_flatten_a_regressions_means():
    rows = generate_weekly_rows(np.zeros(20)).assign(label=lambda r: r.lab, score=lambda r: r.lab + 0.1)
    rows.loc[0, ["Date", "label"]] = pd.Timestamp("2021-05-24"), 900
    section = extract_sections(render_report(rows, TASK="regression", BINS_TO_CALC=["W"]))["Predicted against actual"]
    assert max(extract_y_ticks(extract_charts(section)[0])) < 2


def test_a_nearly_complete_current_year_is_drawn_however_far_it_fell():
    rows = generate_weekly_rows(np.repeat([0.9, 0.3], [104, 46]))
    yearly = extract_time_charts(
        render_report(rows, BINS_TO_CALC=["W", "YS"], METRICS_TO_CALC=["SEN"], ALERT_METHOD="none")
    )[1]
    assert [len(part) for part in extract_line_points(yearly)] == [3] and min(extract_y_ticks(yearly)) <= 0.4
    assert sorted(get_time_labels(yearly, "medium")) == ["2021", "2022", "2023"]


def test_a_half_width_chart_keeps_its_last_date_label():
    monthly = extract_time_charts(
        render_report(generate_weekly_rows(np.full(160, 0.8), rows_per_week=20), BINS_TO_CALC=["W", "MS", "YS"])
    )[1]
    assert 'class="half"' in monthly and get_time_labels(monthly, "medium")[0] == "Jan 2024"


@pytest.mark.parametrize(
    ("frequency", "name"),
    [
        ("ME", "July 2023"),
        ("QS", "quarter from 2023-07-01"),
        ("YE", "2023"),
        ("YS-APR", "year from 2023-04-01"),
        ("W", "week ending 2023-07-16"),
        ("D", "2023-07-12"),
        ("6h", "bin from 2023-07-12T06:00:00"),
    ],
)
def test_a_bin_is_named_for_the_time_that_it_covers(frequency, name):
    chart = extract_time_charts(
        render_report(make_confusion_rows(3, 1, 1, 3, "2023-07-12 08:00"), BINS_TO_CALC=[frequency])
    )[0]
    assert f"<title>{name}: 0.750" in chart
    assert all(get_time_labels(chart, width) for width in ("narrow", "medium", "broad"))


def test_a_series_has_enough_decimals_to_distinguish_its_values():
    rows = pd.DataFrame({"Date": ["2024-01-01", "2024-01-02"], "load": [0.99912, 0.99951]})
    page = render_report(rows, METRICS_TO_CALC=[], NUMERIC_AGGS_TO_CALC={"load": "max"}, BINS_TO_CALC=["D"])
    assert "2024-01-01: 0.99912" in page and "2024-01-02: 0.99951" in page
