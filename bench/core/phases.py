"""Named parts of a timed call, and named moments of a metered one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Span = tuple[str, Any, Any]  # a name and two of the backend's clock marks

_recording: ContextVar[tuple[Callable[[], Any], list[Span]] | None] = ContextVar(
    "recording", default=None
)
_noting: ContextVar[Callable[[str], None] | None] = ContextVar("noting", default=None)
_noting_peak: ContextVar[Callable[[str], None] | None] = ContextVar("noting_peak", default=None)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Times the enclosed code as the column `<name>_ms`. Outside a timed call it does nothing."""
    end = start_phase(name)
    yield
    end()


def start_phase(name: str) -> Callable[[], None]:
    """For a phase that ends in a callback. Unless what this returns is called, it has no column."""
    recording = _recording.get()
    if recording is None:
        return lambda: None
    mark, spans = recording
    start = mark()
    return lambda: spans.append((name, start, mark()))


def note_memory(name: str) -> None:
    """Gives the memory now in use the column `<name>_gib`. It costs a timed call nothing."""
    if note := _noting.get():
        note(name)


def note_peak_memory(name: str | None) -> None:
    """Gives the most memory in use since the last such note the column `<name>_gib`, or none."""
    if note := _noting_peak.get():
        note(name or "")


@contextmanager
def record_phases(mark: Callable[[], Any]) -> Iterator[list[Span]]:
    spans: list[Span] = []
    with _holding(_recording, (mark, spans)):
        yield spans


def sum_phases(spans: Iterable[Span], elapsed_ms: Callable[[Any, Any], float]) -> dict[str, float]:
    phases_ms: dict[str, float] = {}
    for name, begun, ended in spans:
        phases_ms[name] = phases_ms.get(name, 0.0) + elapsed_ms(begun, ended)
    return phases_ms


@contextmanager
def record_moments(
    note: Callable[[str], None], note_peak: Callable[[str], None] | None = None
) -> Iterator[None]:
    with _holding(_noting, note), _holding(_noting_peak, note_peak):
        yield


@contextmanager
def _holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
