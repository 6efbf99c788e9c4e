"""Tables that have passed through pandas.read_json, as the platform's JSON assets do."""

import io
import json

import pandas as pd
import pytest
from helpers import get_timeline_points, make_confusion_rows, make_predictions

from binned_metrics import MonitorError, init, metrics

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = make_predictions(300, day_count=200).sort_values("Date")[["Date", "label", "score"]]
DAILY_COUNTS = ROWS.Date.dt.strftime("%Y-%m-%d").value_counts().to_dict()
IS_PANDAS_1 = pd.__version__.startswith("1.")


@pytest.fixture(autouse=True)
def reset_job():
    yield
    init()


def run_json_asset(rows, **parameters):
    asset = pd.read_json(io.StringIO("\n".join(map(json.dumps, rows.to_dict("records")))), lines=True)
    original = asset.copy()
    job = {"METRICS_TO_CALC": ["N"], "BINS_TO_CALC": ["D"], "ALERT_METHOD": "none", **parameters}
    init({"rawJson": json.dumps({"jobParameters": job})})
    result = next(metrics(asset))
    pd.testing.assert_frame_equal(asset, original)
    return result


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("time_format", ["%Y%m%d%H%M%S", "%Y%m%d%H%M", "%d/%m/%Y %H:%M", "%m/%d/%Y"])
def test_times_fall_on_the_day_written(time_format, is_given):
    parameters = {"TIMESTAMP_FORMAT": time_format} if is_given else {}
    for rows in (ROWS, ROWS.sort_index()):
        result = run_json_asset(rows.assign(Date=rows.Date.dt.strftime(time_format)), **parameters)
        assert get_timeline_points(result, "N", "daily") == DAILY_COUNTS


def test_dates_that_fit_both_orders_follow_the_given_format():
    rows = make_confusion_rows(1, 0, 0, 1, ["03/04/2024", "05/06/2024"])
    assert list(get_timeline_points(run_json_asset(rows, TIMESTAMP_FORMAT="%d/%m/%Y"), "N", "daily")) == [
        "2024-04-03",
        "2024-06-05",
    ]
    assert ("TIMESTAMP_FORMAT" in json.dumps(run_json_asset(rows)["notes"])) == IS_PANDAS_1


def test_monthly_rows_are_not_swapped_because_of_a_few_other_days():
    dates = [f"2024-{month:02}-01" for month in range(1, 13)] * 10 + ["2024-01-15"]
    result = run_json_asset(make_confusion_rows(121, 0, 0, 0, sorted(dates)))
    assert get_timeline_points(result, "N", "daily") == pd.Series(dates).value_counts().to_dict()


def test_times_in_a_column_that_read_json_ignores_are_not_swapped():
    job = {"TIMESTAMP_COLUMN": "scored", "TIMESTAMP_FORMAT": "%d/%m/%Y"}
    init({"rawJson": json.dumps({"jobParameters": job})})
    result = next(metrics(make_confusion_rows(1, 0, 0, 1).assign(scored=pd.Timestamp("2024-04-03"))))
    assert result["firstPredictionDate"] == "2024-04-03"


def test_two_digit_year_in_front_is_rejected():
    with pytest.raises(MonitorError, match="cannot be applied"):
        run_json_asset(make_confusion_rows(1, 0, 0, 1, "24/01/13"), TIMESTAMP_FORMAT="%y/%m/%d")


def test_sas_seconds_are_restored_or_rejected():
    today = pd.Timestamp.now().normalize()
    rows = make_confusion_rows(1, 0, 0, 1, (today - pd.Timestamp("1960-01-01")) // pd.Timedelta(seconds=1) + 60)
    assert run_json_asset(rows, TIMESTAMP_FORMAT="sas_s")["firstPredictionDate"] == f"{today:%Y-%m-%d}"
    with pytest.raises(MonitorError, match="sas_s"):
        run_json_asset(rows)


def test_unix_time_is_converted_to_the_zone():
    result = run_json_asset(
        make_confusion_rows(1, 0, 0, 1, 1706743800), TIMESTAMP_FORMAT="epoch_s", TIMEZONE="Asia/Tokyo"
    )
    assert result["firstPredictionDate"] == "2024-02-01"


def test_short_decimals_reach_their_threshold_and_keep_their_name():
    rows = make_confusion_rows(30, 0, 0, 30).assign(score=[0.3, 0.7] * 30, dose=0.3)
    result = run_json_asset(rows, SCORE_DIRECTION="lower", THRESHOLD=0.3, METRICS_TO_CALC="TP", SEGMENT_COLUMNS="dose")
    assert (result["TP_overall"], result["segments"][0]["segment"]) == (15, "0.3")
