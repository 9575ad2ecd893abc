"""Named parts of a timed call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Span = tuple[str, Any, Any]  # a name and two of the backend's clock marks

_recording: ContextVar[tuple[Callable[[], Any], list[Span]] | None] = ContextVar(
    "recording", default=None
)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Times the enclosed code as the column `<name>_ms`. Outside a timed call it does nothing."""
    recording = _recording.get()
    if recording is None:
        yield
        return
    mark, spans = recording
    start = mark()
    yield
    spans.append((name, start, mark()))


@contextmanager
def record_phases(mark: Callable[[], Any]) -> Iterator[list[Span]]:
    spans: list[Span] = []
    token = _recording.set((mark, spans))
    try:
        yield spans
    finally:
        _recording.reset(token)
