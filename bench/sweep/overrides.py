"""Hydra's override grammar, read into columns of settings."""

import itertools
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from bench.core.errors import first_line
from bench.core.sizes import read_size
from bench.sweep.block import MAX_POINTS, Column
from bench.sweep.setting import Setting, error_at

MAX_OVERRIDE_LENGTH = 100_000
MAX_NESTING = 20
_RANGE = re.compile(r"[^='\"]*=[\w( ]*\brange\(.*")
_SYNTAX = re.compile(r"""^\s*(\w+\(|['"\[{])|,|\$\{""")
_PLAIN_VALUES = re.compile(r"[\w.+, -]+")
_SHORT_SIZE = re.compile(r"(?<=[(,= ])[\d.]+[kKmM](?= *[,)])")


def parse_override(text: str, origin: str = "") -> Column:
    """One setting, or one for each value of a sweep expression."""
    override = _parse(text, origin)
    element = override.get_key_element()
    key = element.lstrip("+~")
    values = _swept_values(override, origin) if override.is_sweep_override() else [override.value()]
    typed = text.partition("=")[2]
    words = typed.split(",") if _PLAIN_VALUES.fullmatch(typed) else [""] * len(values)
    return [
        Setting(key, value, element.removesuffix(key), origin, word.strip())
        for value, word in zip(values, words, strict=True)
    ]


def _parse(text: str, origin: str) -> Override:
    depths = itertools.accumulate((char in "[{(") - (char in ")}]") for char in text)
    if len(text) > MAX_OVERRIDE_LENGTH or max(depths, default=0) > MAX_NESTING:
        raise error_at(
            origin,
            f"{text[:40]}...: is longer than {MAX_OVERRIDE_LENGTH} characters "
            f"or nested deeper than {MAX_NESTING}",
        )
    key, equals, value = text.partition("=")
    if not value.strip() and (equals or not key.startswith("~")):
        raise error_at(origin, f"{text}: has no value; write KEY=VALUE with no spaces")
    if _RANGE.fullmatch(text):  # it takes only numbers
        text = _SHORT_SIZE.sub(lambda size: str(read_size(size[0]) or size[0]), text)
    try:
        return _parser().parse_overrides([text])[0]
    except HydraException as error:
        if not _SYNTAX.search(value):  # a path or a text, with letters that the grammar lacks
            with suppress(HydraException):
                quoted = QuotedString(value, Quote.single).with_quotes()
                return _parser().parse_overrides([f"{key}={quoted}"])[0]
        raise error_at(origin, f"{text}: cannot be parsed: {first_line(error)}") from None


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def _swept_values(override: Override, origin: str) -> list[object]:
    text = override.input_line
    if not override.is_discrete_sweep():
        raise error_at(origin, f"{text}: is not a finite set; use a list of values or range()")
    override.config_loader = GlobalHydra.instance().config_loader()  # for glob()
    try:
        sweep = override.value()
        # Counted in order, because Hydra lists a whole range to shuffle it.
        values = sweep.range() if isinstance(sweep, RangeSweep) else override.sweep_iterator()
        count = sum(1 for _ in itertools.islice(values, MAX_POINTS + 1))
    except (ArithmeticError, HydraException, ValueError) as error:
        raise error_at(origin, f"{text}: {first_line(error)}") from None
    if not 0 < count <= MAX_POINTS:
        cause = f"makes more than {MAX_POINTS} points" if count else "has no values"
        raise error_at(origin, f"{text}: {cause}")
    return [replace(override, _value=value).value() for value in override.sweep_iterator()]
