"""Numbers for reading, and users' text made safe for where it is going."""

import math
import re
from functools import lru_cache

from bench.core.errors import printable

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$!#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
SIGNIFICANT_DIGITS = 4
SMALLEST_PLAIN = 1e-3  # smaller amounts get an exponent
MULTIPLES = {"T": 1e12, "G": 1e9, "M": 1e6}


def figure(value: float, digits: int = SIGNIFICANT_DIGITS, most_decimals: int = 99) -> str:
    """With this many significant digits, and never an exponent."""
    size = abs(value) * (1 + 0.5 / 10**digits)  # 9.99996 rounds up to two whole digits.
    whole_digits = math.floor(math.log10(size)) + 1 if 0 < size < math.inf else 1
    decimals = min(most_decimals, max(0, digits - whole_digits))
    return f"{value:,.{decimals}f}"


def hundredths(value: float) -> str:
    """For a ratio, or a size beside larger ones, where finer digits would say nothing."""
    if not value:
        return "0"
    return "<0.01" if 0 < value < 0.005 else figure(value, most_decimals=2)


def amount(value: float) -> str:
    """For a number that can have any size, such as a rate."""
    for letter, multiple in MULTIPLES.items():
        if abs(value) >= multiple:
            return f"{figure(value / multiple)} {letter}"
    if value == int(value):
        return figure(value, most_decimals=0)
    return f"{value:.2e}" if abs(value) < SMALLEST_PLAIN else figure(value)


def time_text(ms: float) -> str:
    unit, per_ms = ("s", 1e-3) if ms >= 1000 else ("ms", 1) if ms >= 1 else ("µs", 1e3)
    return f"{figure(ms * per_ms, 3)}\N{NO-BREAK SPACE}{unit}"


def memory_unit(largest_gib: float) -> tuple[str, int]:
    """Its name, and its count in a GiB."""
    if largest_gib >= 1:
        return "GiB", 1
    return ("MiB", 2**10) if largest_gib >= 2**-10 else ("KiB", 2**20)


def memory_text(gib: float) -> str:
    unit, per_gib = memory_unit(gib)
    return f"{figure(gib * per_gib, 3)}\N{NO-BREAK SPACE}{unit}" if gib else "0"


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
