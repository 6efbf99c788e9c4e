"""The exported detector gives the same sums in another engine."""

import json

import pytest

from binned_metrics import Cusum


@pytest.mark.parametrize("reset", [0, -2.5])
def test_a_pfa_engine_carries_on_with_the_same_sums(reset):
    engines = pytest.importorskip("titus.genpy").PFAEngine
    cusum = Cusum.fit([-3, 7], [12, 18], reset)
    cusum.update(14)
    (engine,) = engines.fromJson(json.dumps(cusum.to_pfa(), allow_nan=False))
    values = [15.2, 1.3, 2.1, 0.5, 8.9, None, 13.4, float("nan"), 15.2, 12]
    assert [engine.action(value) for value in values] == pytest.approx([cusum.update(value) for value in values])
