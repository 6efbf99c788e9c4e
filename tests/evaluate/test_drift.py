import numpy as np
import pandas as pd
import pytest
from helpers import compute_by_bin, get_error_message, make_predictions, run_monitor
from pytest import approx

from binned_metrics import calculate_binned_metrics

JOB = {"METRICS_TO_CALC": [], "BINS_TO_CALC": ["MS"], "DRIFT_METRICS": ["PSI", "JS", "WASSERSTEIN"]}
NUMBERS = {
    "continuous": lambda random, rows, shift: random.normal(shift, 1, rows),
    "tied": lambda random, rows, shift: random.poisson(2 + shift, rows),
    "far from zero": lambda random, rows, shift: 1e12 + random.integers(0, 50 + 20 * shift, rows),
    "disjoint": lambda random, rows, shift: random.uniform(size=rows) - 5 * shift,
    "with missing values": lambda random, rows, shift: np.where(
        random.uniform(size=rows) < 0.3, np.nan, random.gamma(1, 1, rows)
    ),
}


def make_tables(draw):
    random = np.random.default_rng(0)
    return [
        make_predictions(rows, shift, 200).assign(x=draw(random, rows, shift)) for rows, shift in ((500, 0), (150, 1))
    ]


def get_drift_points(result, series):
    return dict(result["drift_graph"]["data"][series])


def compute_distances(reference, observed):
    """TV, JS and PSI of two aligned lists of counts."""
    reference, observed = reference[reference + observed > 0], observed[reference + observed > 0]
    p, q = observed / observed.sum(), reference / reference.sum()
    smoothed, expected = (np.maximum(counts, 0.5) / counts.sum() for counts in (observed, reference))
    return {
        "TV": np.abs(p - q).sum() / 2,
        "JS": pytest.importorskip("scipy.spatial.distance").jensenshannon(p, q, base=2),
        "PSI": ((smoothed - expected) * np.log(smoothed / expected)).sum(),
    }


@pytest.mark.parametrize("shape", NUMBERS)
def test_ks_and_wasserstein_match_scipy(shape):
    stats, (before, after) = pytest.importorskip("scipy.stats"), make_tables(NUMBERS[shape])
    result, reference = run_monitor(after, before, DRIFT_COLUMNS=["x"], **JOB), before.x.dropna()
    for metric, compute in (("KS", lambda *x: stats.ks_2samp(*x)[0]), ("WASSERSTEIN", stats.wasserstein_distance)):
        expected = compute_by_bin(after, "MS", lambda rows, compute=compute: compute(reference, rows.x.dropna()))
        assert get_drift_points(result, f"x_{metric}") == approx(expected, abs=1e-12)
        assert result[f"x_{metric}_overall"] == approx(compute(reference, after.x.dropna()), abs=1e-12)


@pytest.mark.parametrize("shape", ["continuous", "disjoint"])
@pytest.mark.parametrize("metric", ["JS", "PSI"])
def test_numbers_are_banded_at_reference_deciles(shape, metric):
    before, after = make_tables(NUMBERS[shape])
    edges = [-np.inf, *before.x.quantile(np.arange(1, 10) / 10), np.inf]
    reference = np.histogram(before.x, edges)[0]
    expected = compute_by_bin(
        after, "MS", lambda rows: compute_distances(reference, np.histogram(rows.x, edges)[0])[metric]
    )
    assert get_drift_points(run_monitor(after, before, DRIFT_COLUMNS=["x"], **JOB), f"x_{metric}") == approx(
        expected, abs=1e-12
    )


@pytest.mark.parametrize("metric", ["TV", "JS", "PSI"])
def test_new_and_vanished_categories_count(metric):
    before, after = make_tables(lambda random, rows, shift: random.choice(list("abcdefghij")[shift:][:8], rows))

    def compute(rows):
        counts = pd.concat([before.x.value_counts(), rows.x.value_counts()], axis=1).fillna(0)
        return compute_distances(*counts.to_numpy().T)[metric]

    actual = get_drift_points(run_monitor(after, before, DRIFT_COLUMNS=["x"], **JOB), f"x_{metric}")
    assert actual == approx(compute_by_bin(after, "MS", compute), abs=1e-12)


@pytest.mark.parametrize("mode", [0, 1])
def test_nearly_constant_number_shows_shift_either_way(mode):
    before, after = make_tables(lambda random, rows, shift: abs(mode - (random.uniform(size=rows) < 0.03 + shift / 2)))
    result = run_monitor(after, before, DRIFT_COLUMNS={"x": "number"}, **JOB)
    assert result["x_PSI_overall"] > 1 and result["x_JS_overall"] > 0.3


def test_table_has_no_distance_from_itself():
    rows = make_predictions(500)
    likeness = run_monitor(rows, rows, DRIFT_COLUMNS=["probability", "site"], **JOB)["likeness"]
    assert [row["distance"] for row in likeness] == approx([0] * 7, abs=1e-7)


def test_missing_values_are_omitted_and_their_rate_reported():
    before, after = make_tables(NUMBERS["with missing values"])
    result = run_monitor(after, before, DRIFT_COLUMNS=["x"], **JOB)
    row = result["likeness"][0]
    assert (row["rows"], row["reference_rows"]) == (after.x.count(), before.x.count())
    assert row["missing_share"] == approx(after.x.isna().mean())
    by_month = compute_by_bin(after, "MS", lambda rows: rows.x.isna().mean())
    assert dict(result["missing_graph"]["data"]["x_missing_share"]) == approx(by_month)


@pytest.mark.parametrize("column, kind", [("probability", "number"), ("site", "category")])
def test_column_missing_in_reference_has_no_distance(column, kind):
    rows = make_predictions(300)
    row = run_monitor(rows, rows.assign(**{column: None}), DRIFT_COLUMNS={column: kind}, **JOB)["likeness"][0]
    assert (row["distance"], row["rows"], row["missing_share"], row["above"]) == (None, 300, 0, None)


def test_bin_across_reference_end_counts_only_overall():
    rows = make_predictions(1000, day_count=120)
    result = run_monitor(rows, DRIFT_COLUMNS=["site"], REFERENCE_END="2022-02-10", **JOB)
    later = int((rows.Date >= "2022-02-11").sum())
    assert list(get_drift_points(result, "site_TV")) == ["2022-03-01", "2022-04-01"]
    assert (result["likeness"][0]["rows"], result["likeness"][0]["reference_rows"]) == (later, 1000 - later)


def test_keys_are_null_without_reference():
    result = calculate_binned_metrics(make_predictions(100, day_count=1), {"DRIFT_COLUMNS": ["site"], **JOB})
    output = result.to_modelop()
    assert (output["site_TV_overall"], get_drift_points(output, "site_TV"), output["status"]) == (None, {}, "unknown")
    assert "no reference" in result.table[result.table.series == "site_TV"].status.iloc[0]


def test_reference_decides_kind_unless_given():
    before, after = make_tables(NUMBERS["tied"])
    assert "x_TV_overall" in run_monitor(after, before, DRIFT_COLUMNS={"x": "category"}, **JOB)
    assert run_monitor(after, before.assign(x="none"), DRIFT_COLUMNS={"x": "category"}, **JOB)[
        "x_TV_overall"
    ] == approx(1)
    assert "x_TV_overall" in run_monitor(after, before.assign(x="low"), DRIFT_COLUMNS=["x"], **JOB)


@pytest.mark.parametrize("segments", [[], ["site"]])
def test_identifier_is_rejected(segments):
    rows = make_predictions(300).assign(visit=[f"V{number}" for number in range(300)])
    assert "'visit' looks like an identifier" in get_error_message(
        rows, DRIFT_COLUMNS=["visit"], SEGMENT_COLUMNS=segments
    )


def test_empty_reference_error_names_cause():
    assert "REFERENCE_END" in get_error_message(make_predictions(50), REFERENCE_END="2020-01-01")
    assert "reference table" in get_error_message(make_predictions(50), make_predictions(50)[:0])


@pytest.mark.parametrize("kind", ["number", "category"])
def test_segment_distance_is_from_its_reference_rows(kind):
    rows = make_predictions(20_000, day_count=280).assign(x=lambda r: r.patient_age // 20 + 10 * (r.site == "North"))
    is_later = (rows.site == "East") & (rows.Date >= "2022-08-01")
    rows.loc[is_later, "x"] += 1
    result = run_monitor(rows, DRIFT_COLUMNS={"x": kind}, SEGMENT_COLUMNS=["site"], REFERENCE_END="2022-05-01", **JOB)
    (alert,) = [alert for alert in result["alerts"] if alert["segment"] != "all"]
    reference = rows.x[(rows.site == "East") & (rows.Date < "2022-05-02")].value_counts(normalize=True)
    difference = rows.x[is_later].value_counts(normalize=True).sub(reference, fill_value=0).sort_index()
    expected = difference.cumsum().abs().max() if kind == "number" else difference.abs().sum() / 2
    assert (alert["segment"], alert["value"]) == ("site=East", approx(expected))
