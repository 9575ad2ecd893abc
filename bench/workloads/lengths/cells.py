"""The lengths in one cell: a number as it was spelt, a list of token ids, or a text."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from bench.workloads.lengths.records import as_cell
from bench.workloads.lengths.table import is_numeric

GROUPED = re.compile(r"[1-9]\d{0,2}([\s'_]\d{3})+([.,]0*)?|[1-9]\d{0,2}(,\d{3})+\.0*")
THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
PRINTED_LIST = re.compile(r"\[[-\d,\s]*\]")  # of integers, by Python or NumPy
PRINTED_MESSAGES = re.compile(r"""\[?\s*'?\{\s*["'](role|content)["']""")
NOT_SPOKEN = ("role", "type", "id")  # the keys of a message that the model does not write


class BadCell(ValueError):
    """The cause alone; the caller knows the line."""


def numbers(cell: Any) -> list[float]:
    items = as_list(cell)
    return [number(cell)] if items is None else [number(item) for item in items]


def number(cell: Any) -> float:
    text = str(as_cell(cell)).strip()
    if text.isascii() and text.isdecimal():
        return float(text)
    if not text:
        raise BadCell("has no length")
    if THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise BadCell(
            f"{text} may or may not mean {text[:-4]}{text[-3:]}; write it with no separator, "
            "and give lengths rather than their means"
        )
    digits = re.sub(r"[\s'_]|,(?=\d{3})", "", text) if GROUPED.fullmatch(text) else text
    with suppress(ValueError):
        if is_numeric(text):
            return float(digits.replace(",", ".").replace("\u2212", "-"))
    raise BadCell(f"{text[:40]} is not a number")


def id_lists(cell: Any) -> list[list[Any]]:
    """A cell may hold a whole group's."""
    if (items := as_list(cell)) is None:
        raise BadCell(f"{cell[:40]} is not a whole list of ids" if cell else "has no ids")
    return items if items and all(isinstance(item, list) for item in items) else [items]


def texts(cell: Any) -> list[str]:
    """A cell holds a text, a chat's messages, or a list of either."""
    cell = _unprinted(cell)
    items = [_unprinted(item) for item in cell] if isinstance(cell, list) else [cell]
    is_chat = all(isinstance(item, dict) for item in items)
    return [_spoken(items)] if is_chat else [_spoken(item) for item in items]


def as_list(cell: Any) -> list[Any] | None:
    if isinstance(cell, str) and PRINTED_LIST.fullmatch(cell):
        return cell[1:-1].replace(",", " ").split()
    return cell if isinstance(cell, list) else None


def _unprinted(cell: Any) -> Any:
    """CSV, and Parquet with mixed types, store messages as they print."""
    if isinstance(cell, str) and PRINTED_MESSAGES.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return parse(cell)
    return cell


def _spoken(value: Any) -> str:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in NOT_SPOKEN]
    if isinstance(value, list):
        return "\n".join(filter(None, map(_spoken, value)))
    return "" if value is None else str(value)
