"""Runs threaded code until it ends, or until all of its threads only wait for one another."""

import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait

POLL_S = 0.05
POLLS = 30  # in a row. A thread that compiles, computes or waits for a device is not parked
PARKED = {("threading", "wait"), ("selectors", "select"), ("concurrent.futures.thread", "_worker")}


def finishes(work: Callable[[], object], strangers: Collection[threading.Thread]) -> bool:
    """False leaves its threads as they are. `strangers` are threads that it has no part in."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    idle_polls = 0
    while not wait([outcome], POLL_S).done:
        idle_polls = idle_polls + 1 if _are_parked(strangers) else 0
        if idle_polls == POLLS:
            return False
    outcome.result()
    return True


def _are_parked(strangers: Collection[threading.Thread]) -> bool:
    # The work's threads are all `threading`'s. Others have frames too: a debugger's, say.
    own = {thread.ident for thread in threading.enumerate() if thread not in strangers}
    return all(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) in PARKED
        for thread, frame in sys._current_frames().items()
        if thread in own and thread != threading.get_ident()
    )
