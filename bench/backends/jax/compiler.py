"""The time that JAX spends tracing, lowering and compiling, and the cache of what it compiles."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

COMPILE_EVENTS = "/jax/core/compile/"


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


def cache_in(folder: Path) -> None:
    """A user's own cache stands. Hosts that compile together must all miss, so they get none."""
    if not jax.config.values["jax_compilation_cache_dir"] and not jax.distributed.is_initialized():
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
