"""Sizes as people type them: `8_192`, `"8192"`, `8k`."""

import re
from fractions import Fraction

_SIZE = re.compile(r"\s*(\d{1,20}(?:_\d{1,20}){0,6}(?:\.\d{1,20})?) ?([km]?)\s*", re.I | re.ASCII)
_UNITS = {"": 1, "k": 2**10, "m": 2**20}


def read_size(value: object) -> int | None:
    """The whole number that a text or a float spells, if it spells one."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        size = Fraction(match[1]) * _UNITS[match[2].lower()]
        return int(size) if size.denominator == 1 else None
    return None


def may_hold_size(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(may_hold_size, value))
    return read_size(value) is not None
