"""What the HTML report says."""

import datetime
import html
import json
import re
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import make_confusion_rows, make_predictions
from report_pages import (
    SPECIAL_NAMES,
    extract_charts,
    extract_periods,
    extract_sections,
    extract_text,
    generate_incident_rows,
    generate_weekly_rows,
    get_full_result,
    get_incident_result,
    get_sample_result,
    get_search_result,
    render_report,
)

from binned_metrics import MonitorError, calculate_binned_metrics


def extract_first_screen(page):
    return extract_text(page[page.index("<body>") : page.index("<nav")])


def test_the_first_page_names_the_model_the_data_the_reference_and_the_true_outcome(tmp_path):
    make_predictions().assign(label=lambda r: r.label.map({True: "Died", False: "Lived"})).to_csv(tmp_path / "ward.csv")
    rows = pd.read_csv(tmp_path / "ward.csv")
    rows[:1000].to_csv(tmp_path / "trial.csv")
    job = {"MODEL_NAME": "Sepsis 3", "LABEL_TRUE_VALUE": "died", "LABEL_FALSE_VALUE": "lived"}
    text = extract_first_screen(render_report(tmp_path / "ward.csv", tmp_path / "trial.csv", **job))
    assert "Sepsis 3" in text and "ward.csv, 4,000 rows from 2022-01-01" in text
    assert "trial.csv, 1,000 rows" in text and "label is Died" in text


def test_a_measure_that_could_not_be_judged_is_not_said_to_have_no_alert():
    text = extract_first_screen(render_report(make_predictions().assign(label=None)))
    assert text.count("Not judged") == 2


def test_no_metric_reassures_when_the_model_cannot_be_judged():
    rows = generate_weekly_rows(np.full(80, 0.8)).astype({"label": object})
    rows.loc[rows.week >= 70, "label"] = None
    text = extract_first_screen(render_report(rows, BINS_TO_CALC=["W"], NUMERIC_AGGS_TO_CALC={"lab": "mean"}))
    assert "Cannot be judged" in text and text.count("Inconclusive") == 2 and text.count("No open alert") == 1
    assert "21,000 used, 3,000 unlabelled" in text


def test_the_data_is_dated_without_its_outlier_timestamps():
    rows = generate_weekly_rows(np.full(60, 0.8))
    rows.loc[0, "Date"] = pd.Timestamp("2099-01-01")
    text = extract_first_screen(render_report(rows, BINS_TO_CALC=["W"]))
    assert "18,000 rows from 2021-01-04 to 2022-02-27, except 1 outlying date" in text


def test_one_kind_of_alert_does_not_displace_another():
    rows = generate_weekly_rows(np.tile([0.9, 0.1], 30), 100).assign(lab=lambda r: r.lab + 5 * r.week.between(20, 24))
    job = {"REFERENCE_END": "2021-04-11", "DRIFT_COLUMNS": ["lab"], "LIMITS": {"SEN": {"min": 0.5}}}
    text = extract_text(extract_sections(render_report(rows, BINS_TO_CALC=["W"], **job))["Closed alerts"])
    assert "Showing 20 of" in text and "Column lab drifted" in text


def test_every_alert_and_note_is_on_the_page():
    for result in (get_sample_result(), get_incident_result()):
        text = extract_text(result.to_html())
        assert all(alert["message"] in text for alert in result.alerts) and all(note in text for note in result.notes)


def test_alerts_that_others_account_for_are_collapsed():
    expanded = extract_text(extract_sections(get_incident_result().to_html())["Open alerts"].split("<details")[0])
    explained = [alert for alert in get_incident_result().alerts if alert["explained_by"] is not None]
    assert explained and not any(alert["message"] in expanded for alert in explained)


def test_closed_alerts_that_others_account_for_are_collapsed_too():
    rows = generate_weekly_rows(np.repeat([0.8, 0.3, 0.8], [30, 5, 15]))
    page = render_report(rows, BINS_TO_CALC=["W"], REFERENCE_END="2021-06-06", SEGMENT_COLUMNS=["site"])
    expanded, collapsed = map(extract_text, extract_sections(page)["Closed alerts"].split("<details")[:2])
    assert "Sensitivity" in expanded and "site=" not in expanded and "site=A" in collapsed


def test_an_alerts_months_are_named():
    (alert,) = [a for a in get_incident_result().alerts if (a["series"], a["segment"]) == ("SP", "site=C")]
    since, detected = (pd.Timestamp(alert[key]).strftime("%B %Y") for key in ("since", "detected"))
    row = re.search(
        re.escape(alert["message"]) + r".*?See the chart (\w+ \d+ \w+ \d+)",
        extract_text(get_incident_result().to_html()).split("Since Detected", 1)[1],
    )
    assert row[1] == f"{since} {detected}"


def test_a_segments_flag_gives_the_levels_before_and_since_its_alert():
    (alert,) = [a for a in get_incident_result().alerts if (a["series"], a["segment"]) == ("SP", "site=C")]
    flags = re.findall('class="flag">(.*?)</small>', extract_sections(get_incident_result().to_html())["Segments"])
    assert f"{alert['reference']:.3g} → {alert['value']:.3g} since October 2022" in map(extract_text, flags)


def test_a_months_value_interval_and_rows_can_be_read_overall_and_for_a_segment():
    page, figures = (
        get_incident_result().to_html(),
        get_incident_result().table.query("series == 'SEN' and bin == '2022-03-01'"),
    )
    assert len(figures) == 4
    for record in figures.itertuples():
        figures_text = f"{record.value:.3f} {record.low:.3f} to {record.high:.3f} {record.n:.0f}"
        assert f"March 2022 {figures_text}" in extract_text(page)
        assert (
            f"<title>March 2022: {record.value:.3f} ({record.low:.3f} to {record.high:.3f}), n = {record.n:.0f}</title>"
            in page
        )


def test_a_drifted_column_is_described_by_its_direction_and_size_and_both_distances():
    rows, output = generate_incident_rows(), get_incident_result().to_modelop()
    (alert,) = [a for a in get_incident_result().alerts if (a["series"], a["segment"]) == ("lab_KS", "all")]
    before, after = rows.lab[rows.Date < "2022"].median(), rows.lab[rows.Date >= alert["since"]].median()
    section = extract_sections(get_incident_result().to_html())["Drift"]
    assert f"The median rose from {before:.3g} to {after:.3g} ({after / before - 1:+.0%})." in extract_text(section)
    assert f"lab KS {alert['value']:.3g} {output['lab_KS_overall']:.3g}" in extract_text(section)
    assert "Distance since the alert began" in section and "Values in the reference" in section


def render_drift_report(rows, columns, **parameters):
    job = {"METRICS_TO_CALC": [], "BINS_TO_CALC": ["W"], "REFERENCE_END": "2021-05-23", "DRIFT_COLUMNS": columns}
    return render_report(rows, **job, **parameters)


def test_a_column_that_only_dispersed_is_described_by_its_quartiles_and_not_its_median():
    rows = generate_weekly_rows(np.zeros(40)).assign(lab=lambda r: np.log(r.lab) * np.where(r.week < 30, 1, 4))
    text = extract_first_screen(render_drift_report(rows, ["lab"]))
    assert "The middle half of the values ran from -0.2" in text and "The median" not in text


def test_a_move_that_has_ended_is_described_with_its_period_and_its_closed_alert():
    rows = generate_weekly_rows(np.zeros(50)).assign(lab=lambda r: r.lab * np.where(r.week.between(25, 29), 2, 1))
    text = extract_text(extract_sections(render_drift_report(rows, ["lab"]))["Drift"])
    assert "compared with week ending 2021-07-04 to week ending 2021-08-01. The median rose" in text
    assert text.count("Closed alert") == 1


def test_a_closed_drift_alert_is_not_given_the_move_of_a_later_one():
    rows = generate_weekly_rows(np.zeros(50))
    rows["lab"] *= np.select([rows.week.between(25, 29), rows.week >= 42], [0.5, 2], 1)
    actual = extract_sections(render_drift_report(rows, ["lab"]))
    assert "The median rose" in actual["Open alerts"] and "lab" in actual["Closed alerts"]
    assert "The median" not in actual["Closed alerts"]


def test_every_drawn_column_has_its_distributions_however_many_have_drifted():
    rows = generate_weekly_rows(np.zeros(30), rows_per_week=100)
    columns = {f"x{index}": rows.lab + (rows.week >= 25) * (1 + index / 30) * 0.4 for index in range(14)}
    section = extract_sections(render_drift_report(rows.assign(**columns), list(columns)))["Drift"]
    assert section.count("<figcaption>Distance") == section.count("<figcaption>Percent of the values") == 12


def test_a_category_that_has_few_rows_on_one_side_is_withheld_on_that_side():
    rows = generate_weekly_rows(np.zeros(40))
    rows.loc[(rows.index < 3) | ((rows.week >= 30) & (rows.channel == "app")), "site"] = "New"
    text = extract_text(extract_sections(render_drift_report(rows, ["site"], SEGMENT_COLUMNS=["site"]))["Drift"])
    assert "The share of New went from a few rows to" in text and "New withheld" in text


def test_the_column_that_holds_an_alerted_segment_comes_first():
    job = {"METRICS_TO_CALC": ["SEN"], "BINS_TO_CALC": ["MS"], "SEGMENT_COLUMNS": ["site", "channel"]}
    actual = extract_sections(render_report(generate_incident_rows(), **job))
    assert "split by channel" in actual["For whom and why"].split("<details")[0]
    assert actual["Segments"].index("By channel") < actual["Segments"].index("By site")


def test_a_subgroup_is_shown_beside_all_other_rows():
    record = get_search_result().to_modelop()["subgroups"][0]
    text = extract_text(extract_sections(get_search_result().to_html())["For whom and why"])
    assert record["rule"] in text and f"{record['reference']:.3g} → {record['value']:.3g}" in text


def test_each_feature_of_the_job_gets_its_section():
    actual = extract_sections(get_full_result().to_html())
    expected = {"Calibration", "Operating points", "Drift", "Correlations", "Estimated against realised", "Challenger"}
    assert expected <= set(actual)
    assert "Limit" in extract_text(actual["Over time"]) and "Bound" in extract_text(actual["Drift"])
    assert "better" in extract_text(actual["Challenger"]) and "not compared" in extract_text(actual["Challenger"])
    assert len(re.findall(r"-?\d\.\d\d", extract_text(actual["Correlations"]))) == 4  # The constant has no values.


def test_a_challenger_with_a_lower_error_rate_is_better():
    rows = make_predictions(500).assign(rival=lambda r: np.where(r.label, "YES", "NO"))
    page = render_report(rows, METRICS_TO_CALC=["ERR"], CHALLENGER_COLUMN_NAME="rival", BINS_TO_CALC=["YS"])
    assert extract_text(extract_sections(page)["Challenger"]).endswith(" better 500")


def test_the_confusion_matrix_has_actual_classes_down_and_predicted_across():
    assert "true false true 5 3 false 2 7" in extract_text(
        extract_sections(render_report(make_confusion_rows(5, 2, 3, 7)))["Confusion matrix"]
    )


def test_a_multiclass_matrix_includes_a_class_that_is_only_predicted():
    rows = pd.DataFrame({"Date": "2024-01-10", "label": ["a", "a", "b"], "score": ["a", "c", "b"]})
    assert "a b c a 1 0 1 b 0 1 0 c 0 0 0" in extract_text(render_report(rows, TASK="multiclass"))


def test_a_single_label_in_a_pending_bin_does_not_flatten_a_regressions_means():
    rows = generate_weekly_rows(np.zeros(20), 100).assign(label=lambda r: r.lab.where(r.week < 19), score=1.0)
    rows.loc[rows.index[-1], "label"] = 900
    page = render_report(rows, TASK="regression", BINS_TO_CALC=["W"])
    assert "Off the scale: 900" in extract_sections(page)["Predicted against actual"]


def test_regression_shows_means_and_residuals():
    rows = make_predictions().assign(label=lambda r: r.patient_age, score=lambda r: r.patient_age + r.probability)
    section = extract_sections(render_report(rows, TASK="regression"))["Predicted against actual"]
    assert len(extract_charts(section)) == 4 and "Mean residual" in section


def test_a_distribution_shows_each_band():
    rows = make_predictions().assign(low=0.25, high=0.75, p_low=0.4, p_high=0.6)
    page = render_report(
        rows, TASK="distribution", LABEL_COLUMN_NAME=["low", "high"], SCORE_COLUMN_NAME=["p_low", "p_high"]
    )
    assert "low 0.400 0.250 high 0.600 0.750" in extract_text(extract_sections(page)["Predicted against actual"])


def test_the_page_loads_nothing_and_every_link_has_one_target():
    for page in (get_full_result().to_html(), get_incident_result().to_html()):
        tags = " ".join(re.findall(r"<[^>]*>", re.sub(r'(aria|data)-label="[^"]*"', "", page)))
        assert not re.search(r'<script|<link|<img|\bsrc=|href="[^#]', tags)
        assert "url(" not in page and "@import" not in page
        ids = re.findall(r' id="([^"]*)"', tags)
        assert len(ids) == len(set(ids)) and set(re.findall('href="#([^"]*)"', tags)) <= set(ids)


def test_users_text_stays_text():
    page = get_full_result().to_html()
    assert "<img" not in page and "<b>" not in page and page.count("</style>") == 1
    assert SPECIAL_NAMES["North"] in extract_text(page) and SPECIAL_NAMES["South"] in extract_text(page)


def test_a_column_name_stays_text_wherever_it_appears():
    name = 'x"><b>{{ 7 * 7 }}</pre>'
    rows = make_predictions().rename(columns={"patient_age": name})
    page = render_report(
        rows, NUMERIC_AGGS_TO_CALC={name: "mean"}, DRIFT_COLUMNS=[name], CORRELATION_COLUMNS=[name, "probability"]
    )
    assert "<b>" not in page and page.count("</pre>") == 1 and name in extract_text(page)


def test_a_small_segment_stays_withheld():
    rows = make_predictions()
    rows.loc[:3, ["site", "patient_age"]] = "Tiny", 77_777
    page = render_report(rows, SEGMENT_COLUMNS=["site"], DRIFT_COLUMNS=["site"])
    assert "Tiny withheld withheld withheld withheld" in extract_text(extract_sections(page)["Segments"])
    assert "77,777" not in page and "Tiny" not in extract_sections(page)["Drift"]


def test_the_samples_page_is_under_450_kb():
    assert len(get_sample_result().to_html().encode()) < 450_000


def test_a_missing_package_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    result = calculate_binned_metrics(make_confusion_rows(1, 1, 1, 1))
    with pytest.raises(MonitorError, match=r"pip install .*\[report\]"):
        result.to_html()
    assert result._repr_html_() is None


def test_a_notebook_gets_the_report_inside_a_frame():
    frame = re.fullmatch(r'<iframe [^<>]*srcdoc="([^"<>]*)"[^<>]*></iframe>', get_sample_result()._repr_html_())
    assert extract_sections(html.unescape(frame[1])) == extract_sections(get_sample_result().to_html())


def test_the_listed_parameters_repeat_the_run():
    given = {"REFERENCE_END": datetime.date(2022, 6, 30), "MIN_SEGMENT_ROWS": np.int64(5), "BINS_TO_CALC": ("MS",)}
    page = render_report(make_predictions(), **given)
    listed = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", page, re.S)[1]))
    assert render_report(make_predictions(), **listed) == page


@pytest.mark.parametrize(
    ("rows", "parameters", "expected"),
    [
        (make_predictions()[:0], {"SEGMENT_COLUMNS": ["site"]}, "Cannot be judged"),
        (make_confusion_rows(1, 0, 0, 0), {"METRICS_TO_CALC": ["SEN", "DOR"]}, "No values to show"),
        (
            make_predictions(day_count=1),
            {"DRIFT_COLUMNS": ["site"], "SEGMENT_COLUMNS": ["site"]},
            "There is no reference",
        ),
        (
            make_predictions(),
            {"METRICS_TO_CALC": [], "NUMERIC_AGGS_TO_CALC": {}, "SEGMENT_COLUMNS": ["site"]},
            "Volume",
        ),
        (make_predictions().assign(label=None), {"PROBABILITY_COLUMN_NAME": "probability"}, "Without a label"),
        (make_predictions().assign(label=3.0, score=3.0), {"TASK": "regression"}, "Residuals"),
        (make_predictions().assign(label=np.nan, score=3.0), {"TASK": "regression"}, "No values to show"),
        (make_predictions().assign(patient_age=lambda r: r.patient_age * 1e-30), {}, "e-29"),
        (make_predictions(day_count=1), {"BINS_TO_CALC": ["15min"]}, "By 15min"),
    ],
    ids=["empty", "one row", "no reference", "no series", "no labels", "perfect", "no outcomes", "tiny", "minutes"],
)
def test_a_degenerate_job_still_gives_a_sensible_page(rows, parameters, expected):
    page = render_report(rows, **parameters)
    assert expected in extract_text(page) and "Row accounting" in page
    assert not re.search(r"\b(nan|inf|None)\b", page)


def test_twenty_metrics_on_hourly_bins_stay_small():
    codes = "SEN,SP,PPV,NPV,FNR,FPR,FDR,FOR,ACC,ERR,PR,TS,F1,MCC,INF,MK,DOR,TP,N,KAPPA"
    page = render_report(
        make_predictions(3000, day_count=35),
        METRICS_TO_CALC=codes,
        BINS_TO_CALC=["h", "D"],
        ALERT_METHOD="none",
        LIMITS={"SEN": {"min": 0.5}},
    )
    assert len(page) < 2_500_000 and "hours are drawn by the lowest and highest" in page
    assert re.search(r"Showing 20 of [\d,]+ closed alerts", page)


def test_many_segments_classes_and_columns_are_cut_and_say_so():
    rows, inputs = make_predictions(4000), [f"x{index}" for index in range(14)]
    numbers = pd.DataFrame(np.random.default_rng(0).normal(size=(len(rows), 14)), columns=inputs)
    rows = rows.assign(site=rows.index % 200, label=rows.index % 1000, score=rows.index % 997).join(numbers)
    page = render_report(
        rows,
        TASK="multiclass",
        SEGMENT_COLUMNS=["site"],
        DRIFT_COLUMNS=inputs,
        CORRELATION_COLUMNS=inputs[:12],
        BINS_TO_CALC=["MS"],
        ALERT_METHOD="none",
    )
    cuts = ("10 of 1,000 classes", "12 of 14 columns", "10 of 12 columns")
    assert [cut for cut in cuts if f"Showing {cut}" not in page] == []
    assert len(page) < 600_000 and "175 more segments" in page


def test_the_first_screen_has_the_summary_and_one_chart_with_baseline_and_onset():
    page = get_sample_result().to_html()
    assert get_sample_result().summary in extract_first_screen(page)
    (chart,) = extract_charts(page[: page.index("<nav")])
    assert "Sensitivity for site=East" in extract_text(chart) and "ink dashed" in chart
    (onset,) = {start for style, start, _ in extract_periods(chart) if style == "open"}
    assert onset == pytest.approx(100 * 2.5 / 4, abs=2)  # July 2023, on an axis from 2021 to 2024


def test_every_segment_is_listed_with_the_worst_first():
    rows = generate_weekly_rows(np.full(20, 0.9), rows_per_week=1000)
    rows["site"] = [f"site{index:02}" for index in np.where(rows.index < 100, 99, rows.index % 49)]
    rows.loc[rows.site == "site99", "score"] = False
    text = extract_text(
        extract_sections(render_report(rows, SEGMENT_COLUMNS=["site"], ALERT_METHOD="none"))["Segments"]
    )
    listed = list(dict.fromkeys(re.findall(r"site\d\d", text)))
    sensitivity = rows[rows.label].groupby("site").score.mean()
    assert listed[0] == "site99" and len(listed) == 50
    assert sensitivity[listed].is_monotonic_increasing


def test_a_subgroups_chart_has_intervals_and_row_counts():
    section = extract_sections(get_search_result().to_html())["Evidence"]
    assert "channel == " in extract_text(section) and 'class="area pale ' in extract_charts(section)[0]
    assert "Value 95% interval Rows counted" in extract_text(section)


def test_an_estimates_table_is_headed_estimate():
    assert "Week Estimate" in extract_text(extract_sections(get_full_result().to_html())["Estimated against realised"])


def test_calibration_is_explained_in_terms_of_the_outcome():
    rows = make_predictions(500).assign(label=lambda r: r.label.map({True: "repaid", False: "defaulted"}))
    job = {"LABEL_TRUE_VALUE": "repaid", "LABEL_FALSE_VALUE": "defaulted", "PROBABILITY_COLUMN_NAME": "probability"}
    text = extract_text(render_report(rows, METRICS_TO_CALC=["OE", "CAL_SLOPE"], **job))
    assert "Above the diagonal, label is repaid more often than the model predicts" in text and "risk" not in text


def test_long_names_that_differ_in_the_middle_stay_distinct():
    rows = make_predictions(300).assign(site=lambda r: "a" * 300 + (r.index % 2).astype(str) + "z" * 300)
    names = re.findall(r"<th>(a+…\S*)<td", extract_sections(render_report(rows, SEGMENT_COLUMNS=["site"]))["Segments"])
    assert len(set(names)) == 2 and max(map(len, names)) <= 200
