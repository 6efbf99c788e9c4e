"""The sketch does not depend on the order of the rows, and its cuts are round numbers at the deciles."""

from functools import reduce
from operator import add

import numpy as np
import pytest

from binned_monitor.subgroups.quantiles import build_sketch

RNG = np.random.default_rng(0)
COLUMNS = {
    "normal": RNG.standard_normal(30_000),
    "skewed": RNG.lognormal(10, 1, 30_000),
    "narrow": 40.7 + RNG.random(30_000) / 100,
    "tiny and negative": -RNG.random(30_000) * 1e-12,
}


@pytest.mark.parametrize("name", COLUMNS)
def test_cuts_lie_at_deciles_in_any_batching(name):
    values = COLUMNS[name]
    cuts = build_sketch(values).choose_decile_cuts()
    merged = reduce(add, map(build_sketch, np.split(np.sort(values), [0, 10, 5000, 29_000])))
    assert merged.choose_decile_cuts() == cuts
    assert [(values < cut).mean() for cut, is_strict in sorted(cuts) if not is_strict] == pytest.approx(
        np.arange(1, 10) / 10, abs=0.015
    )


def test_cuts_are_round_numbers():
    assert build_sketch(np.linspace(0.0003, 100.0003, 9999)).choose_decile_cuts() == {
        (cut, False) for cut in range(10, 100, 10)
    }


def test_missing_values_give_no_cuts():
    assert build_sketch(np.full(50, np.nan)).choose_decile_cuts() == set()
