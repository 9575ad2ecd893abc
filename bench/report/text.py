"""Numbers for reading, and users' text made safe for where it is going."""

import math
import re

from bench.core.errors import printable

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$!#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
SIGNIFICANT_DIGITS = 4


def figure(value: float) -> str:
    """Four significant digits, and never an exponent."""
    whole_digits = math.floor(math.log10(value)) + 1 if value > 0 else 1
    return f"{value:.{max(0, SIGNIFICANT_DIGITS - whole_digits)}f}"


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
