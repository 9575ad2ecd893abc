"""Turns programmatic dependent launch off, so that any GPU can run the kernels as an A100 does."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

IS_ALLOWED = ContextVar("dependent_launch", default=True)


@contextmanager
def allow_dependent_launch(is_allowed: bool) -> Iterator[None]:
    """Applies to the kernels that this thread launches or captures meanwhile."""
    token = IS_ALLOWED.set(is_allowed)
    try:
        yield
    finally:
        IS_ALLOWED.reset(token)
