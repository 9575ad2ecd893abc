"""Divides a step into phases that follow one another, so that their times add up to the step's."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from bench.core.phases import note_peak_memory, start_phase

OTHER = "other"
SYNC = "sync"  # It interrupts generation, and shares its peak of memory.


class Timeline:
    def __init__(self) -> None:
        self._name: str | None = None
        self._end: Callable[[], None] = lambda: None

    def switch(self, name: str | None) -> None:
        """Ends the current phase, and begins the named one."""
        self._end()
        if SYNC not in (self._name, name):
            note_peak_memory(None if self._name in (None, OTHER) else f"{self._name}_peak")
        self._name, self._end = name, start_phase(name) if name else lambda: None

    def mark(self, owner: Any, method: str, during: str | None, after: str) -> None:
        """Makes each call of this method switch the phase: at its start, if `during` is given."""
        call = getattr(owner, method)

        @wraps(call)
        def marked(*arguments: Any, **options: Any) -> Any:
            if during:
                self.switch(during)
            result = call(*arguments, **options)
            self.switch(after)
            return result

        setattr(owner, method, marked)
