"""JAX's compiler: the time that it takes, and two ways to wait less for it."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import jax

COMPILE_EVENTS = "/jax/core/compile/"

Key = TypeVar("Key", bound=tuple[Any, ...])


class CompileClock:
    """Traces nest and threads compile side by side, so time in several is counted once."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []  # apart, and in order
        self._lock = threading.Lock()

    def listen(self) -> None:
        """Before every call, since a library may drop all listeners: Tunix's logger does."""
        with suppress(AssertionError, ValueError):
            jax.monitoring.unregister_event_time_span_listener(self.record)
        jax.monitoring.register_event_time_span_listener(self.record)

    def record(self, event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith(COMPILE_EVENTS):
            with self._lock:
                while self._spans and self._spans[-1][1] >= start_time:
                    begun, ended = self._spans.pop()
                    start_time, end_time = min(start_time, begun), max(end_time, ended)
                self._spans.append((start_time, end_time))

    def total_ms(self) -> float:
        with self._lock:
            return 1e3 * sum(end - start for start, end in self._spans)


def compile_all(lower: Callable[..., Any], keys: Iterable[Key]) -> dict[Key, Any]:
    """`lower(*key).compile()` for each, side by side, since a deep model takes a minute."""
    # Hosts tune their kernels together, and so must compile in one order.
    with ThreadPoolExecutor(None if jax.process_count() == 1 else 1) as pool:
        futures = {key: pool.submit(lower(*key).compile) for key in keys}
    return {key: future.result() for key, future in futures.items()}


def cache_in(folder: Path) -> None:
    """A user's own cache stands. Hosts that compile together must all miss, so they get none."""
    if not jax.config.values["jax_compilation_cache_dir"] and not jax.distributed.is_initialized():
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
