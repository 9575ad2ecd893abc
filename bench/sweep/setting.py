"""One key with one value, and its spelling as a Hydra override."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from bench.core.errors import InputError
from bench.core.point import as_typed, override_key

_BARE = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_/][\w./-]*", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Setting:
    key: str
    value: Any
    prefix: str = ""  # Hydra's "+", "++" or "~"
    origin: str = ""  # "file:line", or nothing for the command line
    typed: str = ""  # a lone value as it was typed, for a key that takes a text: 0.10 is not 0.1

    @property
    def value_as_text(self) -> str:
        return self.value if isinstance(self.value, str) else self.typed or str(self.value)

    @cached_property
    def text(self) -> str:
        if self.prefix == "~" and self.value is None:
            return f"~{self.key}"
        return f"{self.prefix}{self.key}={_spell(self.value)}"


def is_for_hydra(override: str) -> bool:
    return override_key(override).startswith(("hydra.", "hydra/"))


def error_at(origin: str, message: object) -> InputError:
    return InputError(f"{origin}: {message}" if origin else str(message))


@contextmanager
def locating(settings: Sequence[Setting]) -> Iterator[None]:
    """Adds the file and line to an error, which begins with the key that it is about."""
    try:
        yield
    except InputError as error:
        key = re.split("[=:]", override_key(str(error)))[0]
        holders = [found for found in settings if f"{key}.".startswith(f"{found.key}.")]
        holders = holders or [found for found in settings if found.key.startswith(f"{key}.")]
        nearest = max(reversed(holders), key=lambda found: len(found.key), default=None)
        raise error_at(nearest.origin if nearest else "", error) from None


def _spell(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_spell_key(k)}:{_spell(v)}" for k, v in value.items()) + "}"
    if isinstance(value, str) and not _BARE.fullmatch(value):
        return QuotedString(value, Quote.single).with_quotes()
    return as_typed(value)


def _spell_key(key: object) -> str:
    """The grammar has no quotes for these."""
    return re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", as_typed(key))
