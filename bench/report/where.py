"""`--where`: conditions on a row's columns. Nothing in one is run as code."""

import math
import operator
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NoReturn

from packaging.version import InvalidVersion, Version

from bench.core.errors import InputError, clipped, suggest
from bench.core.point import DTYPE_ALIASES, as_typed
from bench.core.sizes import read_size
from bench.report.rows import COLUMNS, Report, Row

MAX_LENGTH = 10_000
MAX_DEPTH = 20
EXAMPLE = "seq_len>=4k and implementation=fused,eager"
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
SYNONYMS = {"==": "=", "&": "and", "&&": "and", "|": "or", "||": "or", "~": "not", "!": "not"}
QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")  # as a word processor curls them
# A word may end in brackets, as a variant's name does.
_TOKEN = re.compile(
    r"""\s*(?: (?P<quote>['"`])(?P<quoted>.*?)(?P=quote)
    | (?P<sign>[=!<>]= | && | \|\| | [=<>()\[\],&|~!])
    | (?P<word>[^\s=!<>()\[\],&|~'"`]+ (?:(?<!\bin)\[[^\[\]]*\])?) )""",
    re.X | re.S,
)

Condition = Callable[[Row], bool]


def row_condition(expression: str, reports: Sequence[Report]) -> Condition:
    """Raises InputError unless it is well formed, and true of some row of these."""
    rows = [row for report in reports for row in report.rows]
    condition = _Parser(expression, {*COLUMNS}.union(*rows)).parse()
    if not any(map(condition, rows)):
        raise InputError(f"--where {clipped(expression, 200)}: no row matches")
    return condition


@dataclass(frozen=True)
class _Token:
    text: str
    kind: str  # quoted, sign or word

    @property
    def meaning(self) -> str | None:
        """As a sign or a keyword."""
        return None if self.kind == "quoted" else SYNONYMS.get(self.text, self.text.lower())


class _Parser:
    def __init__(self, expression: str, columns: Collection[str]) -> None:
        self._expression, self._columns = expression, columns
        if len(expression) > MAX_LENGTH:
            self._refuse(f"is longer than {MAX_LENGTH:,} characters")
        self._tokens: list[_Token] = []  # the next one last
        text, at = expression.translate(QUOTES).rstrip(), 0
        while at < len(text):
            if not (match := _TOKEN.match(text, at)):
                self._refuse("has a quote that is not closed")
            kind, at = str(match.lastgroup), match.end()
            self._tokens.insert(0, _Token(match[kind], kind))

    def parse(self) -> Condition:
        condition = self._either(0)
        if self._tokens:
            self._refuse_next("'and' or 'or'")
        return condition

    def _either(self, depth: int) -> Condition:
        parts = [self._both(depth)]
        while self._take("or"):
            parts.append(self._both(depth))
        return lambda row: any(part(row) for part in parts)

    def _both(self, depth: int) -> Condition:
        parts = [self._single(depth)]
        while self._take("and"):
            parts.append(self._single(depth))
        return lambda row: all(part(row) for part in parts)

    def _single(self, depth: int) -> Condition:
        if depth > MAX_DEPTH:
            self._refuse(f"is nested more than {MAX_DEPTH} deep")
        if self._take("not"):
            return _opposite(self._single(depth + 1))
        if self._take("("):
            inner = self._either(depth + 1)
            self._expect(")")
            return inner
        return self._comparison(self._column())

    def _comparison(self, column: str) -> Condition:
        if sign := self._take(*ORDERS):
            return self._ordering(column, sign, self._text("a value"))
        if not (sign := self._take("=", "!=", "in", "not")):
            return lambda row: bool(row.get(column))
        if sign == "not":
            self._expect("in")
        equal = _equality(column, self._values())
        return equal if sign in ("=", "in") else _opposite(equal)

    def _values(self) -> list[str]:
        opening = self._take("[", "(")
        values = [self._text("a value")]
        while self._take(","):
            values.append(self._text("a value"))
        if opening:
            self._expect("]" if opening == "[" else ")")
        return values

    def _ordering(self, column: str, sign: str, text: str) -> Condition:
        is_version = column.startswith("versions.")
        limit = _as_version(text) if is_version else _as_number(text)
        if limit is None:
            self._refuse(f"{sign} needs a {'version' if is_version else 'number'}, not {text}")

        def holds(row: Row) -> bool:
            value = _as_version(str(row.get(column))) if is_version else row.get(column)
            return isinstance(value, int | float | Version) and ORDERS[sign](value, limit)

        return holds

    def _column(self) -> str:
        name = self._text("a column")
        matches = [column for column in self._columns if column.lower() == name.lower()]
        if not matches:
            self._refuse(f"no column is named {name}; {suggest(name, self._columns)}")
        return name if name in matches else matches[0]

    def _text(self, wanted: str) -> str:
        if not self._tokens or self._tokens[-1].kind == "sign":
            self._refuse_next(wanted)
        return self._tokens.pop().text

    def _take(self, *meanings: str) -> str | None:
        is_next = self._tokens and self._tokens[-1].meaning in meanings
        return self._tokens.pop().meaning if is_next else None

    def _expect(self, meaning: str) -> None:
        if not self._take(meaning):
            self._refuse_next(f"'{meaning}'")

    def _refuse_next(self, wanted: str) -> NoReturn:
        place = f"before {self._tokens[-1].text}" if self._tokens else "at its end"
        self._refuse(f"needs {wanted} {place}, as in '{EXAMPLE}'; quote a text that has spaces")

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(f"--where {clipped(self._expression, 200)}: {cause}")


def _opposite(condition: Condition) -> Condition:
    return lambda row: not condition(row)


def _equality(column: str, texts: list[str]) -> Condition:
    """Whatever the letter case, with `*` for any text. One of a row's flags is enough."""
    numbers = {_as_number(text) for text in texts}
    words = {text.lower() for text in texts}
    words |= {"null"} if "none" in words else set()
    words |= {DTYPE_ALIASES[word] for word in words & DTYPE_ALIASES.keys() if column == "dtype"}
    patterns = [re.sub(r"[\[?]", r"[\g<0>]", word) for word in words if "*" in word]

    @cache
    def is_named(text: str) -> bool:
        parts = text.lower().split(",") if column == "flags" else [text.lower()]
        return any(p in words or any(fnmatchcase(p, found) for found in patterns) for p in parts)

    def holds(row: Row) -> bool:
        value: Any = row.get(column)
        return (isinstance(value, int | float) and value in numbers) or is_named(as_typed(value))

    return holds


def _as_number(text: str) -> float | None:
    with suppress(ValueError):
        return None if math.isnan(number := float(text)) else number
    return read_size(text)


@cache
def _as_version(text: str) -> Version | None:
    """Less a build's suffix, such as `+cpu`."""
    with suppress(InvalidVersion):
        return Version(text.partition("+")[0])
    return None
