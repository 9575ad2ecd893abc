"""Numbers for reading, and users' text made safe for where it is going."""

import math
import re
from functools import lru_cache

from bench.core.errors import printable

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$!#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
SIGNIFICANT_DIGITS = 4


def figure(value: float, digits: int = SIGNIFICANT_DIGITS) -> str:
    """With this many significant digits, and never an exponent."""
    whole_digits = math.floor(math.log10(value)) + 1 if 0 < value < math.inf else 1
    return f"{value:.{max(0, digits - whole_digits)}f}"


def memory_unit(largest_gib: float) -> tuple[str, int]:
    """Its name, and its count in a GiB."""
    return (
        ("GiB", 1)
        if largest_gib >= 1
        else ("MiB", 2**10)
        if largest_gib >= 2**-10
        else ("KiB", 2**20)
    )


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@lru_cache(4096)
def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


@lru_cache(4096)
def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
