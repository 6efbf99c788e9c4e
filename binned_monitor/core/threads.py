"""Runs array work on a few threads. numpy and pandas' parser release the interpreter's lock."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Lock
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")
Output = TypeVar("Output")

# Each thread holds a batch, so more of them would cost memory for little gain.
MAX_THREADS = 4
# Once it has freed a block this large, glibc reuses smaller ones and stops asking the system for fresh pages.
HEAP_WARM_UP_BYTES = 30 * 2**20


def map_in_threads(
    function: Callable[[Item], Output], items: Iterable[Item], max_threads: int = MAX_THREADS
) -> Generator[Output, None, None]:
    """Yield `function` of each of `items` in order, on up to `max_threads`, so that results are deterministic."""
    items, thread_count = iter(items), min(max_threads, os.cpu_count() or 1)
    first_items = list(islice(items, thread_count + 1))
    if len(first_items) <= 1:
        yield from map(function, first_items)
        return
    np.empty(HEAP_WARM_UP_BYTES, np.uint8)
    start_lock, error_state = Lock(), np.geterr()

    def process_item(item: Item) -> Output:
        # No thread starts work until all exist, as a busy thread delays the creation of the next by milliseconds.
        with start_lock:
            pass
        # Threads do not inherit numpy's error state.
        with np.errstate(**error_state):
            return function(item)

    with ThreadPoolExecutor(thread_count) as pool:
        with start_lock:
            running = deque(pool.submit(process_item, item) for item in first_items)
        del first_items
        while running:
            running.extend(pool.submit(process_item, item) for item in islice(items, 1))
            yield running.popleft().result()
