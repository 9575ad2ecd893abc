"""Reading thousands of files quickly."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

BULK_FROM = 1000
MOST_PROCESSES = 4  # past these, receiving their answers takes the time
CHUNK = 50


@contextmanager
def bulk_map(count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` for this many items, whose answers are to be kept."""
    if count < BULK_FROM:
        yield map
        return
    processes = min(MOST_PROCESSES, os.cpu_count() or 1)
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _leave_ctrl_c)
    gc.disable()  # it would search what is kept again and again, for a third of the time
    try:
        yield partial(pool.map, chunksize=CHUNK)
    finally:
        pool.shutdown(cancel_futures=True)
        gc.freeze()
        gc.enable()


def _leave_ctrl_c() -> None:
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
