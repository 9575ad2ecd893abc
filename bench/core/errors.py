"""The failures that are a user's to mend, and how to word them."""

import difflib
import math
import re
from collections.abc import Collection

MAX_DESCRIPTION = 400
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]+")


class InputError(Exception):
    """Bad configuration or input. Commands print it as one line and exit with code 2."""


class Unavailable(Exception):
    """Raised by an implementation that cannot run here. The message says what to do."""


def suggest(typed: str, choices: Collection[str]) -> str:
    """The nearest valid choice, or all of them where none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    holders = [choice for choice in by_lower if typed and typed.lower() in choice]
    close = difflib.get_close_matches(typed.lower(), by_lower, 1)
    if nearest := holders if 0 < len(holders) <= 3 else close:
        return f"did you mean {' or '.join(by_lower[choice] for choice in nearest)}?"
    return f"choose from {', '.join(sorted(choices))}"


def require_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{key}={value}: unknown value; {suggest(value, choices)}")


def require_range(key: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Accepts None, and finite values from `low` to `high`."""
    if value is not None and not (low <= value <= high and abs(value) != math.inf):
        span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{key}={value}: must be a finite number, {span}")


def require_positive(key: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"{key}={value}: must be a finite number above 0")


def printable(text: str) -> str:
    """One line, with no terminal escapes."""
    return _CONTROL.sub(" ", text)


def clipped(text: str, length: int, mark: str = "…") -> str:
    return text if len(text) <= length else text[: length - len(mark)] + mark


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), "")


def describe(error: BaseException) -> str:
    """An exception in one line of bounded length; the log has the rest."""
    line = f"{type(error).__name__}: {first_line(error)}".removesuffix(": ")
    return clipped(line, MAX_DESCRIPTION, "...")
