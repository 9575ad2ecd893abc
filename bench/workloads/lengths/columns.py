"""Finds the columns of the completions, the prompts and the counts, or says that it cannot."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from bench.core.errors import suggest
from bench.workloads.lengths.cells import as_list
from bench.workloads.lengths.table import BadLine, Cell, Table, cell_at, is_numeric

SAMPLED_ROWS = 100
# These match a heading's words, in lower case with one space between them.
COMPLETION = re.compile(r"completion|response|output|answer|generated|\bgen\b|new tokens")
PROMPT = re.compile(r"prompt|input|question|query|problem|instruction")
BARE_COMPLETION = re.compile(rf"^({COMPLETION.pattern})s?( text)?$")
BARE_PROMPT = re.compile(rf"^({PROMPT.pattern})s?( text)?$")
LENGTH = re.compile(r"\b(len|tok)|(len|length|tok|token)s?\b")
PLAIN_LENGTH = re.compile(r"^((n|num|seq|sequence|count|(len|length|tok|token)s?) ?)+$")
LISTED_LENGTHS = re.compile(r"(len|length|count)s?\b|\b(num|n)\b")
IDS = re.compile(rf"({COMPLETION.pattern}|{PROMPT.pattern}|token)s? ids\b")
MEAN = re.compile(r"\b(mean|average|avg|median|ema|smoothed)\b")
OTHER = re.compile(  # measures of something else
    r"\b(total|max|min|std|limit|id|chars|characters|words|bytes|rewards?|advantages?|scores?|"
    r"penalty|bonus|accuracy|loss|entropy|ratio|rate|time|duration|latency|ms|seconds|"
    r"p\d\d|percentile|quantile|clip|eos|bos|pad)\b|"
    r"\bper\b(?! (completion|response|output|sequence|sample|rollout|episode|request|row)\b)|"
    r"\b(step|epoch|iter|iteration|timestamp)$"
)
STEP = re.compile(r"\bstep$")
INDEX = re.compile(r"^(|unnamed \d+|index|index level \d+)$")  # as pandas writes one
LABEL = re.compile(r"^(.* )?(id|uid|uuid|idx|name|label|key|row|sample|example)$")
SIZE = re.compile(rf"^(n|size|({COMPLETION.pattern}) (size|count))$")
COUNT = re.compile(r"^(counts?|freq|frequency|occurrences|proportion)$")
TALLY = re.compile(r"^(n|size|((n|num|number of) )?(sequences|samples|rows|completions))$")


class Kind(IntEnum):
    """What a column's cells hold, from the most direct to the least."""

    NUMBER = 0
    NUMBERS = 1  # a list of lengths
    IDS = 2  # a list of token ids, or a mask
    TEXT = 3


@dataclass(frozen=True)
class Column:
    index: int
    name: str  # its heading, or else its number from 1
    words: str
    kind: Kind

    def says(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.search(self.words))


class Chosen(NamedTuple):
    completions: Column
    prompts: Column | None
    counts: Column | None  # how often each row occurs


def choose_columns(
    table: Table, column: str | None, prompt_column: str | None, has_tokenizer: bool
) -> Chosen:
    sample = [cells for _, cells in table.rows[:SAMPLED_ROWS]]
    columns = [
        _column(index, str(cell_at(table.header, index)), sample, has_tokenizer)
        for index in range(max(len(table.header), *map(len, sample)))
    ]

    def the_one(found: Sequence[Column], key: str) -> Column:
        if len(found) == 1:
            return found[0]
        means = [c.name for c in columns if _is_mean(c)]
        cause = "cannot tell which column has the lengths"
        if means and not found:
            cause = f"{means[0]} holds means, and each completion's own length is needed"
        offered = found or [c for c in columns if not _is_mean(c)] or columns
        choices = ", ".join(c.name[:60] for c in offered[:10])
        raise BadLine(
            table.header_line or table.rows[0][0] * table.has_lines,
            f"{cause}; set workload.{key} to one of {choices}",
        )

    counts = _counts(columns)
    if column is not None:
        own = _named(columns, column, "lengths_column")
    else:
        others = [c for c in columns if c not in counts]
        found = _by_heading(others) or _left_over(others, bool(table.header), bool(counts))
        own = the_one(found, "lengths_column")
    if prompt_column is None:
        found = _of_prompts([c for c in columns if c != own and c.kind <= own.kind])
        prompts = the_one(found, "prompt_lengths_column") if found else None
    elif prompt_column.lower() == "none":
        prompts = None
    else:
        prompts = _named(columns, prompt_column, "prompt_lengths_column")
    return Chosen(own, prompts, next((c for c in counts if c not in (own, prompts)), None))


def _column(
    index: int, heading: str, sample: Sequence[Sequence[Cell]], has_tokenizer: bool
) -> Column:
    run, _, metric = heading.rpartition(" - ")  # wandb puts the run's name first
    has_run = re.search(r"[-_\d]", run) or COMPLETION.search(metric.lower())
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric if has_run else heading)
    words = re.sub(r"[\W_]+", " ", words).strip().lower()
    cells = [cell for row in sample if (cell := cell_at(row, index))]
    lists = [items for cell in cells if (items := as_list(cell))]
    numeric = sum(map(is_numeric, cells))
    if BARE_COMPLETION.search(words) or BARE_PROMPT.search(words):  # a text may be "42"
        is_numbers = numeric == len(cells) > 0 and not has_tokenizer
    else:
        is_numbers = numeric > 0 and bool(LENGTH.search(words) or 2 * numeric >= len(cells))
    kind = Kind.NUMBER if is_numbers else Kind.TEXT
    if not is_numbers and IDS.search(words):
        kind = Kind.IDS
    elif len(lists) == len(cells) > 0 and all(map(_holds_numbers, lists)):
        kind = Kind.NUMBERS if LISTED_LENGTHS.search(words) else Kind.IDS
    return Column(index, heading or str(index + 1), words, kind)


def _holds_numbers(items: list[Any]) -> bool:
    first = items[0]
    return is_numeric(str(first[0] if isinstance(first, list) and first else first))


def _usable(columns: Sequence[Column], kind: Kind) -> list[Column]:
    return [c for c in columns if c.kind == kind and not (c.says(OTHER) or c.says(MEAN))]


def _is_of_prompts(column: Column) -> bool:
    return column.says(PROMPT) and not column.says(COMPLETION)


def _is_mean(column: Column) -> bool:
    return column.says(MEAN) and column.says(LENGTH) and not column.says(OTHER)


def _counts(columns: Sequence[Column]) -> list[Column]:
    """The column that says how often each row occurs, if there is one."""
    if any(c.says(LABEL) for c in columns):  # Rows are then single sequences.
        return []
    numbers = [c for c in columns if c.kind == Kind.NUMBER and columns[1:]]
    held = [c for c in columns if not c.says(INDEX)]
    is_histogram = len(held) == 2 and held[0].says(LENGTH)
    return [c for c in numbers if c.says(COUNT) or (is_histogram and c.says(TALLY))][:1]


def _by_heading(columns: Sequence[Column]) -> list[Column]:
    """The candidates of the most direct kind that has any."""
    texts = _usable(columns, Kind.TEXT)
    # Beside a prompt's text, a number under `answer` or `completion` is what was said.
    is_dialogue = any(c.says(BARE_PROMPT) or c.says(BARE_COMPLETION) for c in texts)
    has_means, has_steps = any(map(_is_mean, columns)), any(c.says(STEP) for c in columns)
    last_resorts: list[Column] = []  # such as `think_length`, which may count only a part
    for kind in (Kind.NUMBER, Kind.NUMBERS, Kind.IDS):
        usable = [c for c in _usable(columns, kind) if not _is_of_prompts(c)]
        counts = [c for c in usable if c.says(IDS if kind == Kind.IDS else LENGTH)]
        if found := [c for c in counts if c.says(COMPLETION)]:
            return found
        if kind == Kind.NUMBER:
            # A row is a step beside a mean length, and TRL logs a running total as `num_tokens`.
            totals = [c for c in counts if has_means or (has_steps and "num tokens" in c.words)]
            counts = [c for c in counts if c not in totals]
            found = [c for c in usable if c.says(BARE_COMPLETION) and not is_dialogue]
        if found or any(kind == Kind.IDS or c.says(PLAIN_LENGTH) for c in counts):
            return found + counts
        last_resorts = last_resorts or counts
    return [c for c in texts if c.says(BARE_COMPLETION) and "answer" not in c.words] or last_resorts


def _left_over(columns: Sequence[Column], has_header: bool, has_counts: bool) -> list[Column]:
    """Where no heading says so, the lengths are its only numbers, beside labels or as a size."""
    numbers = [c for c in _usable(columns, Kind.NUMBER) if not _is_of_prompts(c)]
    if has_counts:  # of a Series with no name
        return [c for c in numbers if c.words in ("", "0") and len(columns) == 1]
    if not has_header or (len(numbers) == 1 and numbers[0].says(SIZE)):
        return numbers
    prompts = [c for c in columns if c.kind == Kind.NUMBER and _is_of_prompts(c)]
    held = [c for c in columns if not (c.says(INDEX) or c.says(LABEL) or c in prompts)]
    return held if len(held) == 1 and held[0] in numbers else []


def _of_prompts(columns: Sequence[Column]) -> list[Column]:
    headings = [
        (Kind.NUMBER, LENGTH),
        (Kind.NUMBER, re.compile("^prompts?$")),
        (Kind.NUMBERS, LENGTH),
        (Kind.IDS, re.compile(r"(prompt|query)s?( token)? ids")),  # `input_ids` may be all tokens
        (Kind.TEXT, BARE_PROMPT),
    ]
    for kind, heading in headings:
        if found := [c for c in _usable(columns, kind) if c.says(PROMPT) and c.says(heading)]:
            return found
    return []


def _named(columns: Sequence[Column], typed: str, key: str) -> Column:
    """By its heading, or by its number from 1."""
    found = [column for column in columns if _plain(column.name) == _plain(typed)]
    if len(found) > 1:
        raise BadLine(0, f"has {len(found)} columns named {typed}; give workload.{key} a number")
    if not found and typed.isdecimal() and 0 < float(typed) <= len(columns):
        return columns[int(typed) - 1]
    if not found:
        advice = suggest(typed, [column.name for column in columns])
        raise BadLine(0, f"has no column {typed} (workload.{key}); {advice}")
    return found[0]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()
