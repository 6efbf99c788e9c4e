"""Work on threads gives what map gives, holds few tasks at once, and reports the first fault."""

import os
import time

import numpy as np
import pytest

from binned_monitor.core.threads import map_in_threads


@pytest.fixture(autouse=True, params=[1, 2, 4])
def cores(request, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: request.param)


def return_after_delay(number):
    time.sleep(np.random.default_rng(number).uniform(0, 0.002))
    return number


@pytest.mark.parametrize("count", [0, 1, 2, 20])
def test_results_keep_the_order_of_the_tasks(count):
    assert list(map_in_threads(return_after_delay, map(return_after_delay, range(count)))) == list(range(count))


def test_tasks_are_not_fetched_far_ahead_of_a_slow_consumer():
    fetched = []
    for done in map_in_threads(int, (fetched.append(number) or number for number in range(30))):
        time.sleep(0.002)
        assert len(fetched) <= done + 8


def test_the_earliest_error_is_raised():
    with pytest.raises(KeyError, match="9"):
        list(map_in_threads(lambda number: dict.fromkeys(range(9))[return_after_delay(number)], range(30)))


def test_threads_inherit_the_error_state_of_numpy():
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        list(map_in_threads(np.log, [1.0, 0.0]))
