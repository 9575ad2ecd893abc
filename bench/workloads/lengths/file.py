"""A user's completion lengths, and perhaps their prompts' lengths, from a file."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.core.errors import InputError, describe, printable
from bench.core.files import short_digest
from bench.core.hub import load_tokenizer
from bench.workloads.lengths import cells
from bench.workloads.lengths.cells import BadCell
from bench.workloads.lengths.columns import SAMPLED_ROWS, Column, Kind, choose_columns
from bench.workloads.lengths.formats import files_of, read_table
from bench.workloads.lengths.table import BadLine, Cell, Row, Table, cell_at

MAX_COLUMNS = 1000
MAX_COUNTED = 2**24  # sequences, where a column of counts repeats the rows
SUMMARY = re.compile(r"(grand )?(total|sum|mean|average|avg|median|min|max|count):?", re.IGNORECASE)
COUNTED = {Kind.IDS: "the ids in ", Kind.TEXT: "the tokens in "}


@dataclass(frozen=True)
class LengthsFile:
    completions: NDArray[np.int64]
    prompts: NDArray[np.int64] | None
    digest: str  # of the lengths, however they were spelt
    notes: tuple[str, ...] = ()  # which columns were taken, and what they hold


class _Limit(NamedTuple):
    key: str
    tokens: int


class _Values(NamedTuple):
    """One item for each sequence, of which a row may hold several."""

    lengths: NDArray[np.int64]
    rows: NDArray[np.intp]


def read_lengths(
    name: str,
    column: str | None,
    prompt_column: str | None,
    limit: int,
    prompt_limit: int,
    limit_key: str = "response_limit",
    distributions: str = "high_variance or random",
    tokenizer: str | None = None,
) -> LengthsFile:
    """Errors name the workload's own `limit_key`, and its `distributions` as the other choice."""
    try:
        if not (files := tuple(files_of(Path(name).expanduser()))):
            raise InputError(f"workload.lengths={name}: is no file, nor {distributions}")
        stamp = tuple((s.st_ino, s.st_mtime_ns, s.st_size) for s in map(Path.stat, files))
        limits = _Limit(limit_key, limit), _Limit("prompt_limit", prompt_limit)
        return _read(name, files, stamp, column, prompt_column, *limits, tokenizer)
    except (OSError, RuntimeError) as error:
        raise InputError(f"{name}: cannot be read: {describe(error)}") from None


@lru_cache(maxsize=8)
def _read(
    name: str,
    files: Sequence[Path],
    stamp: object,
    column: str | None,
    prompt_column: str | None,
    limit: _Limit,
    prompt_limit: _Limit,
    tokenizer: str | None,
) -> LengthsFile:
    with _naming(name, has_lines=True):
        table = read_table(files)
    with _naming(name, table.has_lines):
        _require_plain_rows(table)
        chosen = choose_columns(table, column, prompt_column, bool(tokenizer))
        rows, counts = _counted_rows(table.rows, chosen.counts)
        own = _values(rows, chosen.completions, limit, tokenizer)
        completions, prompts = own.lengths.repeat(counts[own.rows]), None
        if not completions.size:
            raise BadLine(0, "holds no lengths")
        notes = [_note("Completions", name, chosen.completions, chosen.counts, completions)]
        if chosen.prompts:
            found = _values(rows, chosen.prompts, prompt_limit, tokenizer)
            prompts = _paired(rows, found, own).repeat(counts[own.rows])
            notes.append(_note("Prompts", name, chosen.prompts, chosen.counts, prompts))
    content = completions.tobytes() + (b"" if prompts is None else b"|" + prompts.tobytes())
    return LengthsFile(completions, prompts, short_digest(content), tuple(notes))


@contextmanager
def _naming(name: str, has_lines: bool) -> Iterator[None]:
    try:
        yield
    except BadLine as error:
        place = f":{error.line}" if has_lines else f": row {error.line}"
        raise InputError(f"{name}{place if error.line else ''}: {error}") from None


def _note(
    what: str, name: str, column: Column, counts: Column | None, lengths: NDArray[np.int64]
) -> str:
    source = f"{COUNTED.get(column.kind, '')}column {column.name} of {name}"
    source += f", repeated by its column {counts.name}" if counts else ""
    figures = f"{len(lengths)} lengths, median {np.median(lengths):.15g}, longest {lengths.max()}"
    return printable(f"{what} are {source}: {figures}.")


def _require_plain_rows(table: Table) -> None:
    if not any(row for _, row in table.rows):
        raise BadLine(0, "holds no lengths")
    width = len(table.header) or max(1, len(table.rows[0][1]))
    if width > MAX_COLUMNS:
        raise BadLine(table.rows[0][0], f"has more than {MAX_COLUMNS} columns; write one a line")
    for line, row in table.rows:
        if len(row) > width:
            raise BadLine(line, f"has {len(row)} values, and the lines above have {width}")
    for line, row in table.rows[-SAMPLED_ROWS:]:
        if row and isinstance(row[0], str) and SUMMARY.fullmatch(row[0]):
            raise BadLine(line, f"is a summary ({row[0]}), not a sequence; delete it")


def _parsed(
    rows: Sequence[Row], column: Column, parse: Callable[[Cell], Sequence[float]]
) -> Iterator[tuple[int, float]]:
    """Yields each value with the index of its row."""
    for index, (line, row) in enumerate(rows):
        try:
            yield from ((index, value) for value in parse(cell_at(row, column.index)))
        except BadCell as error:
            raise BadLine(line, str(error)) from None


def _counted_rows(
    rows: Sequence[Row], column: Column | None
) -> tuple[Sequence[Row], NDArray[np.int64]]:
    """Returns the rows that occur at all, and how often."""
    if column is None:
        return rows, np.ones(len(rows), np.int64)
    counts = [count for _, count in _parsed(rows, column, lambda cell: [cells.number(cell)])]
    for (line, _), count in zip(rows, counts, strict=True):
        if count < 0 or count % 1 > 0:
            raise BadLine(line, f"{count:g} in column {column.name} is not a count of sequences")
    if sum(counts) > MAX_COUNTED:
        raise BadLine(0, f"counts more than {MAX_COUNTED} sequences; scale {column.name} down")
    kept = [index for index, count in enumerate(counts) if count]
    return [rows[index] for index in kept], np.array(counts, np.int64)[kept]


def _values(rows: Sequence[Row], column: Column, limit: _Limit, tokenizer: str | None) -> _Values:
    found = np.fromiter(_parsed(rows, column, _parser(rows, column, tokenizer)), (float, 2))
    indices, lengths = found[:, 0].astype(np.intp), found[:, 1]
    means = f"column {column.name} looks like means, and each sequence's own length is needed"
    longest = f"raise that to the longest, {lengths.max(initial=0):.15g} in column {column.name}"
    for is_bad, cause in (
        (lengths < 0, "is negative"),
        (lengths == 0, "is no tokens"),
        (lengths != lengths.round(), f"is not a whole number of tokens; {means}"),
        (lengths > limit.tokens, f"is beyond workload.{limit.key}={limit.tokens}; {longest}"),
    ):
        if is_bad.any():
            line, row = rows[indices[is_bad.argmax()]]
            shown = f"a length of {lengths[is_bad.argmax()]:.15g}"
            if column.kind == Kind.NUMBER:
                shown = str(cell_at(row, column.index))[:40]
            raise BadLine(line, f"{shown} {cause}")
    return _Values(lengths.astype(np.int64), indices)


def _parser(
    rows: Sequence[Row], column: Column, tokenizer: str | None
) -> Callable[[Cell], Sequence[float]]:
    if column.kind <= Kind.NUMBERS:
        return cells.numbers
    if column.kind == Kind.IDS and "mask" in column.words:
        return lambda cell: [sum(map(cells.number, mask)) for mask in cells.id_lists(cell)]
    if column.kind == Kind.IDS:
        _require_unpadded(rows, column)
        return lambda cell: [len(ids) for ids in cells.id_lists(cell)]
    if not tokenizer:
        raise BadLine(
            0,
            f"column {column.name} holds text; to count its tokens, set "
            "workload.lengths_tokenizer to the model's hub name or folder",
        )
    encode = load_tokenizer(tokenizer, "workload.lengths_tokenizer").encode
    count = cache(lambda text: len(encode(text, add_special_tokens=False, verbose=False)))
    return lambda cell: [count(text) or 1 for text in cells.texts(cell)]  # empty: its EOS alone


def _require_unpadded(rows: Sequence[Row], column: Column) -> None:
    sample = (cell_at(row, column.index) for _, row in rows[:SAMPLED_ROWS])
    lists = [ids for cell in sample if cells.as_list(cell) for ids in cells.id_lists(cell)]
    if len(lists) < 2 or len(set(map(len, lists))) > 1 or len(lists[0]) < 2:
        return
    runs = [ids[end] for ids in lists for end, near in ((0, 1), (-1, -2)) if ids[end] == ids[near]]
    if runs and runs.count(runs[0]) == len(runs):
        raise BadLine(
            0,
            f"column {column.name} looks padded with id {runs[0]}; name a column of its masks "
            "or of its lengths instead",
        )


def _paired(rows: Sequence[Row], prompts: _Values, completions: _Values) -> NDArray[np.int64]:
    """Returns a prompt for each completion. A row has one for each, or one for all."""
    given, wanted = (np.bincount(v.rows, minlength=len(rows)) for v in (prompts, completions))
    if (is_bad := (given != wanted) & (given != 1)).any():
        row = is_bad.argmax()
        raise BadLine(rows[row][0], f"has {given[row]} prompts for {wanted[row]} completions")
    return prompts.lengths.repeat(np.where(given == 1, wanted, 1)[prompts.rows])
