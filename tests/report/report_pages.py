"""Jobs whose reports the tests read, and ways to read them."""

import html
import json
import re
from functools import lru_cache

import numpy as np
import pandas as pd
import pytest
from helpers import PROJECT_DIRECTORY, make_confusion_rows, make_predictions

from binned_metrics import calculate_binned_metrics

SPECIAL_NAMES = {"North": "<img src=x onerror=go()>", "South": r"_$\broken{$ 東京", "East": "long" * 500 + "end"}


def run_job(data, reference=None, **parameters):
    pytest.importorskip("jinja2")
    result = calculate_binned_metrics(data, parameters, reference)
    result.to_html = lru_cache(maxsize=None)(result.to_html)  # Many tests read the same page.
    return result


def render_report(data, reference=None, **parameters):
    return run_job(data, reference, **parameters).to_html()


@lru_cache(maxsize=None)
def get_sample_result():
    parameters = json.loads((PROJECT_DIRECTORY / "job_parameters.json").read_text())
    return run_job(PROJECT_DIRECTORY / "synthetic_2021_2024_prediction_data.csv", **parameters)


def generate_weekly_rows(sensitivity, rows_per_week=300):
    """From Monday 2021-01-04, with a sensitivity for each week."""
    random, week = np.random.default_rng(0), np.repeat(np.arange(len(sensitivity)), rows_per_week)
    label = random.random(len(week)) < 0.4
    return pd.DataFrame(
        {
            "Date": pd.Timestamp("2021-01-04") + pd.to_timedelta(7 * week + random.integers(0, 7, len(week)), "D"),
            "week": week,
            "label": label,
            "score": random.random(len(week)) < np.where(label, np.asarray(sensitivity)[week], 0.1),
            "site": random.choice(list("ABC"), len(week), p=[0.5, 0.3, 0.2]),
            "channel": random.choice(["app", "web"], len(week)),
            "lab": random.lognormal(0, 0.4, len(week)).round(3),
        }
    )


@lru_cache(maxsize=None)
def generate_incident_rows():
    """Site C's specificity collapses, lab doubles and goes missing, and the app's sensitivity falls."""
    rows, random = generate_weekly_rows(np.full(156, 0.8)), np.random.default_rng(1)
    probability = random.random(len(rows))
    rows.loc[(rows.site == "C") & (rows.week >= 91) & ~rows.label & (probability < 0.5), "score"] = True
    rows.loc[(rows.channel == "app") & (rows.week >= 104) & rows.label & (probability < 0.5), "score"] = False
    rows.loc[rows.week >= 117, "lab"] *= 2
    rows.loc[(rows.week >= 143) & (probability > 0.7), "lab"] = np.nan
    return rows.assign(label=rows.label.map({True: "Yes", False: "No"}))


@lru_cache(maxsize=None)
def get_incident_result():
    """A monthly job with alerts of every kind."""
    return run_job(
        generate_incident_rows(),
        MODEL_NAME="Sepsis 3",
        BINS_TO_CALC=["MS"],
        REFERENCE_END="2021-12-31",
        SEGMENT_COLUMNS=["site"],
        DRIFT_COLUMNS=["lab", "channel"],
        DRIFT_METRICS=["PSI"],
        NUMERIC_AGGS_TO_CALC={"lab": "mean"},
        LIMITS={"lab_PSI": {"max": 0.25}, "SP_ratio": {"min": 0.9}},
    )


@lru_cache(maxsize=None)
def get_search_result():
    return run_job(generate_incident_rows(), METRICS_TO_CALC=["SEN"], BINS_TO_CALC=["W"], SEARCH_COLUMNS=["channel"])


@lru_cache(maxsize=None)
def get_full_result():
    """Every section, with awkward names."""
    rows = make_predictions().assign(site=lambda r: r.site.map(SPECIAL_NAMES), constant=1)
    return run_job(
        rows.assign(rival=np.where(rows.label, "YES", "NO")),
        MODEL_NAME='A "</style><b>\\',
        METRICS_TO_CALC=["SEN", "AUC", "N"],
        BINS_TO_CALC=["W", "MS"],
        PROBABILITY_COLUMN_NAME="probability",
        CHALLENGER_COLUMN_NAME="rival",
        SEGMENT_COLUMNS=["site"],
        DRIFT_COLUMNS=["patient_age", "site"],
        CORRELATION_COLUMNS=["patient_age", "probability", "constant"],
        ESTIMATE_WITHOUT_LABELS=True,
        LIMITS={"SEN": {"min": 0.4}},
    )


def generate_months(*counts):
    """Complete months of 2024, each with these confusion counts."""
    rows = pd.concat(
        [make_confusion_rows(*record, date=f"2024-{month:02}-01") for month, record in enumerate(counts, 1)]
    )
    last_day = str((pd.Timestamp(rows.Date.iloc[-1]) + pd.offsets.MonthEnd()).date())
    return rows.assign(Date=[*rows.Date[:-1], last_day])


def extract_text(markup):
    markup = re.sub(r"<style>.*?</style>|<svg.*?</svg>|<[^>]*>", " ", re.sub("<wbr>|</?time>", "", markup), flags=re.S)
    return " ".join(html.unescape(markup).split())


def extract_sections(page):
    return dict(re.findall(r"<section(?! class=\"verdict).*?<h2>(.*?)</h2>(.*?)</section>", page, re.S))


def extract_charts(markup):
    return re.findall(r"<figure.*?</figure>", markup, re.S)


def extract_y_ticks(chart):
    """Each value on the y axis, and its position from 0 to 100."""
    actual = re.findall(r'bottom:([\d.]+)%"><span>(.*?)<', chart)
    return {float(label.replace(",", "")): float(index) for index, label in actual}


def extract_periods(chart):
    """Each shaded period's style, start and end, in the order of painting."""
    actual = re.findall(r'period (\w+)" style="left:([\d.]+)%;right:([\d.]+)%', chart)
    return [(kind, float(left), 100 - float(right)) for kind, left, right in actual]


def extract_line_points(chart):
    """The points of each unbroken run of a chart's value line, from 0 to 100 across and up."""
    (path,) = re.findall(r'<path class="line first solid regular" d="([^"]*)"', chart)
    runs = [re.findall(r"(\d+) (\d+)", run) for run in path.split("M")[1:]]
    return [[(int(x) / 10, 100 - int(y) / 10) for x, y in run] for run in runs]
