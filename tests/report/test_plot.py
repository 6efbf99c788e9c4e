"""Result.plot."""

import io
import sys
from functools import lru_cache

import numpy as np
import pandas as pd
import pytest
from helpers import make_predictions
from report_pages import generate_weekly_rows

from binned_metrics import MonitorError, calculate_binned_metrics

dates = pytest.importorskip("matplotlib.dates")
ROWS = generate_weekly_rows(np.repeat([0.8, 0.5], [70, 34]))


@lru_cache(maxsize=None)
def get_result():
    return calculate_binned_metrics(ROWS, {"SEGMENT_COLUMNS": ["site"], "DRIFT_COLUMNS": ["lab"]})


def get_artists(axes):
    handles, labels = axes.get_legend_handles_labels()
    return dict(zip(map(str.strip, labels), handles))


def compute_monthly_sensitivity(rows):
    positives = rows[rows.label]
    return positives.groupby(positives.Date.dt.to_period("M")).score.mean().to_numpy()


def test_no_arguments_draw_every_series_in_every_frequency():
    titles = [axes.get_title("left") for axes in get_result().plot().axes]
    periods = ("week", "month", "year")
    assert titles == [f"{series} by {period}" for series in ("Sensitivity", "Specificity") for period in periods]


def test_a_panel_has_the_values_their_intervals_the_reference_and_the_alert():
    (axes,) = get_result().plot("SEN", "MS").axes
    artists, table = get_artists(axes), get_result().table.query("frequency == 'MS' and series == 'SEN'")
    np.testing.assert_allclose(artists["Value"].get_ydata()[:24], compute_monthly_sensitivity(ROWS)[:24])
    assert artists["Partial bin"].get_ydata()[24] == compute_monthly_sensitivity(ROWS)[24]
    assert artists["95% interval"].get_paths()[0].vertices[:, 1].min() == table[table.segment == "all"].low[:24].min()
    assert artists["Reference level"].get_ydata()[0] == pytest.approx(0.8, abs=0.02)
    assert artists["Open alert"].get_x() == pytest.approx(dates.date2num(pd.Timestamp("2022-05-09")), abs=14)


def test_by_draws_a_line_for_each_segment():
    artists = get_artists(get_result().plot("SEN", "MS", by="site").axes[0])
    for site, rows in ROWS.groupby("site"):
        # The last month holds one day, which a small segment withholds.
        np.testing.assert_allclose(artists[f"site={site}"].get_ydata()[:24], compute_monthly_sensitivity(rows)[:24])


def test_a_drift_series_is_drawn_in_the_first_frequency():
    assert len(get_result().plot("lab_KS").axes) == 1


def test_users_text_is_neither_parsed_as_a_formula_nor_dropped_from_the_legend():
    rows = make_predictions(300).assign(_site=lambda r: np.where(r.label, r"$\broken{$", "b"))
    figure = calculate_binned_metrics(rows, {"SEGMENT_COLUMNS": ["_site"]}).plot("patient_age_mean", "YS", by="_site")
    figure.savefig(io.BytesIO())
    assert sum("_site=" in text.get_text() for text in figure.legends[0].get_texts()) == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"series": "SENS"}, "Did you mean 'SEN'"),
        ({"frequency": "D"}, "frequency 'D' is not in this result. Choose from W, MS, YS"),
        ({"by": "channel"}, "segment column 'channel' is not"),
        ({"series": "lab_KS", "frequency": "MS"}, "For 'lab_KS', frequency 'MS'"),
        ({"series": "lab_KS", "by": "site"}, "By segment"),
    ],
)
def test_an_invalid_argument_is_named(arguments, expected):
    with pytest.raises(MonitorError, match=expected):
        get_result().plot(**arguments)


def test_an_empty_result_has_nothing_to_plot():
    with pytest.raises(MonitorError, match="nothing to plot"):
        calculate_binned_metrics(ROWS[:0]).plot()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(MonitorError, match=r"\[plot\]"):
        get_result().plot()
