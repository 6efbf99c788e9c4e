"""Accumulators keep their precision, and summarised or spilled values keep their ranks."""

import numpy as np
import pandas as pd
import pytest
from helpers import run_monitor

from binned_monitor.aggregate.moments import Moments
from binned_monitor.aggregate.ordered import Run, summarize_values
from binned_monitor.aggregate.regrouping import SortedRows
from binned_monitor.aggregate.values import SpillFile, Values, concatenate_values


def make_values(indices, size, values, weights=None):
    rows = SortedRows.sort(indices, size, weights)
    return Values.from_run(Run(rows.permute(values), weights=rows.weights), rows.starts)


@pytest.mark.parametrize("offsets", [(0, 5), (20, 25), (0, 1e9), (1e9, 1e9)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_central_moments_are_precise_at_any_offset(offsets, is_weighted):
    random, indices = np.random.default_rng(0), np.repeat([0, 1], 15_000)
    values = np.take(offsets, indices) + random.exponential(1, len(indices))
    weights = random.uniform(0, 2, len(indices)) if is_weighted else np.ones(len(indices))
    moments = Moments.from_values(SortedRows.sort(indices, 2, weights if is_weighted else None), values, order=4)
    for index, offset in enumerate(offsets):
        sample, sample_weights = values[indices == index] - offset, weights[indices == index]
        deviations = sample - np.average(sample, weights=sample_weights)
        for power in (2, 3, 4):
            expected = np.average(deviations**power, weights=sample_weights)
            assert moments.compute_central(power)[index] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("bias", [1, 1e7])
def test_regression_of_a_large_batch_matches_numpy(bias):
    random, months = np.random.default_rng(0), np.arange(30_000) % 3
    errors = np.where(months == 0, bias, 0) + random.normal(0, 3, len(months))
    rows = pd.DataFrame({"Date": np.datetime64("2024-01") + months, "label": 0.0, "score": errors})
    result = run_monitor(rows, TASK="regression", NUMERIC_AGGS_TO_CALC={}, ALERT_METHOD="none")
    assert result["MAE_overall"] == pytest.approx(np.abs(errors).mean(), rel=1e-9)
    assert result["RMSE_overall"] == pytest.approx(np.sqrt((errors**2).mean()), rel=1e-9)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("shape", ["skewed", "clustered", "tied"])
def test_summary_has_a_bounded_rank_error(shape, is_weighted):
    random = np.random.default_rng(0)
    values = {
        "skewed": random.lognormal(0, 3, 20_000),
        "clustered": np.append(0.5 + random.normal(0, 1e-12, 19_000), random.uniform(size=1000)),
        "tied": np.append(np.full(12_000, 0.3), random.uniform(size=8000)),
    }[shape]
    weights = random.integers(1, 4, len(values)) if is_weighted else np.ones(len(values), int)
    accumulator = make_values(np.zeros(len(values), np.intp), 1, values, weights * 1.0 if is_weighted else None)
    summary = summarize_values(accumulator.to_ordered(), 100)
    actual, expected = np.repeat(summary.values, summary.weight.astype(int)), np.sort(np.repeat(values, weights))
    assert len(summary.values) <= 100
    assert len(actual) == len(expected)
    for side in ("left", "right"):
        rank_errors = np.abs(actual.searchsorted(expected, side) - expected.searchsorted(expected, side))
        assert rank_errors.max() <= len(expected) / 100


@pytest.mark.parametrize("is_weighted", [False, True])
def test_spilled_values_sort_in_parts_and_their_piece_count_is_bounded(is_weighted, monkeypatch):
    monkeypatch.setattr("binned_monitor.aggregate.values.MAX_SORT_LENGTH", 300)
    random, spill_file = np.random.default_rng(0), SpillFile()
    rows = pd.DataFrame({"bin": random.integers(0, 50, 50_000), "value": random.integers(0, 500, 50_000) / 7})
    rows["weight"] = random.uniform(size=len(rows)) if is_weighted else 1.0
    merged = []
    for _, batch in rows.groupby(rows.index // 500):
        weights = batch.weight.to_numpy() if is_weighted else None
        part = make_values(batch.bin.to_numpy(), 50, batch.value.to_numpy(), weights)
        merged = [concatenate_values([*merged, part]).spill(spill_file)]
    (spilled,) = merged
    assert spilled.in_memory_count == 0
    assert spilled.pieces.shape[1] <= 15 * 50
    for selected, ordered in ((rows, spilled.to_ordered()), (rows[rows.bin == 7], spilled.to_ordered(slice(7, 8)))):
        expected = selected.groupby(["bin", "value"]).weight.agg(["size", "sum"]).reset_index()
        assert ordered.values.tolist() == expected.value.tolist()
        assert ordered.counts.tolist() == expected["size"].tolist()
        assert ordered.weight == pytest.approx(expected["sum"].to_numpy())
