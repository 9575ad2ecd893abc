"""A user's completion lengths, and perhaps their prompts' lengths, from a file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.core.errors import InputError, describe, suggest
from bench.core.files import short_digest
from bench.workloads.sequence_packing.table import BadLine, Table, is_numeric, parse_table

MAX_FILE_BYTES = 64 * 2**20
MAX_COLUMNS = 1000
SAMPLED_ROWS = 100
COMPLETION = re.compile(r"completion|response|output|answer|generated|\bgen\b|new tokens")
PROMPT = re.compile(r"prompt|input|question|query")
LENGTH = re.compile(r"len|tok")
OTHER = re.compile(r"\b(total|max|min|limit|per|id|chars)\b")  # counts of something else
SUMMARY = re.compile(r"(grand )?(total|sum|mean|average|avg|median|min|max|count):?", re.IGNORECASE)
GROUPED = re.compile(r"[1-9]\d{0,2}([\s'_]\d{3})+([.,]0*)?|[1-9]\d{0,2}(,\d{3})+\.0*")
THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class LengthsFile:
    completions: NDArray[np.int64]
    prompts: NDArray[np.int64] | None
    digest: str  # of the lengths, however they were spelt


def read_lengths(
    name: str,
    column: str | None,
    prompt_column: str | None,
    limit: int,
    prompt_limit: int,
    limit_key: str = "response_limit",
    distributions: str = "high_variance or random",
) -> LengthsFile:
    """Errors name the workload's own `limit_key`, and its `distributions` as the other choice."""
    try:
        file = Path(name).expanduser()
        if not file.is_file():
            raise InputError(f"workload.lengths={name}: is no file, nor {distributions}")
        status = file.stat()
        if status.st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{name}: is over {MAX_FILE_BYTES // 2**20} MiB; keep only the lengths"
            )
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        return _read(file, stamp, column, prompt_column, limit, prompt_limit, limit_key)
    except BadLine as error:
        raise InputError(f"{name}{f':{error.line}' * bool(error.line)}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{name}: is not UTF-8 text; save it as CSV UTF-8") from None
    except (OSError, RuntimeError) as error:
        raise InputError(f"{name}: cannot be read: {describe(error)}") from None


@lru_cache(maxsize=8)
def _read(
    file: Path,
    stamp: object,
    column: str | None,
    prompt_column: str | None,
    limit: int,
    prompt_limit: int,
    limit_key: str,
) -> LengthsFile:
    table = parse_table(file.read_text(encoding="utf-8-sig"))
    if not table.rows:
        raise BadLine(0, "holds no lengths")
    _require_plain_rows(table)
    own, of_prompts = _choose_columns(table, column, prompt_column)
    completions = _values(table, own, limit, limit_key)
    prompts = (
        None if of_prompts is None else _values(table, of_prompts, prompt_limit, "prompt_limit")
    )
    content = completions.tobytes() + (b"" if prompts is None else b"|" + prompts.tobytes())
    return LengthsFile(completions, prompts, short_digest(content))


def _require_plain_rows(table: Table) -> None:
    width = len(table.header) or len(table.rows[0][1])
    if width > MAX_COLUMNS:
        raise BadLine(table.rows[0][0], f"has more than {MAX_COLUMNS} columns; write one a line")
    for line, cells in table.rows:
        if len(cells) > width:
            raise BadLine(line, f"has {len(cells)} values, and the lines above have {width}")
    for line, cells in table.rows[-SAMPLED_ROWS:]:
        if cells and SUMMARY.fullmatch(cells[0]):
            raise BadLine(line, f"is a summary ({cells[0]}), not a sequence; delete it")


def _choose_columns(
    table: Table, column: str | None, prompt_column: str | None
) -> tuple[int, int | None]:
    sample = [cells for _, cells in table.rows[:SAMPLED_ROWS]]
    width = max(len(table.header), *map(len, sample))
    names = [_cell(table.header, index) or str(index + 1) for index in range(width)]
    words = [re.sub(r"[\W_]+", " ", name).strip().lower() for name in names]
    numeric = [i for i in range(width) if any(is_numeric(_cell(cells, i)) for cells in sample)]

    def matching(pattern: re.Pattern[str], among: Sequence[int]) -> list[int]:
        return [index for index in among if pattern.search(words[index])]

    def the_one(found: Sequence[int], key: str) -> int:
        if len(found) != 1:
            choices = ", ".join(names[index] for index in (found or range(width))[:10])
            raise BadLine(
                table.header_line or table.rows[0][0],
                f"cannot tell which column has the lengths; set workload.{key} to one of {choices}",
            )
        return found[0]

    numeric = [index for index in numeric if index not in matching(OTHER, numeric)]
    counts = matching(LENGTH, numeric)
    for_prompts = matching(PROMPT, counts) or matching(re.compile("^prompts?$"), numeric)
    if column is not None:
        own = _named(names, column, "lengths_column")
    else:
        of_prompts = set(matching(PROMPT, numeric)) - set(matching(COMPLETION, numeric))
        rest = [index for index in numeric if index not in of_prompts]
        counts = [index for index in counts if index in rest]
        bare = matching(re.compile(f"^({COMPLETION.pattern})s?$"), rest)
        bare = [i for i in bare if all(is_numeric(_cell(cells, i)) for cells in sample)]  # not text
        own = the_one(matching(COMPLETION, counts) or bare + counts or rest, "lengths_column")
    if prompt_column is not None:
        is_ignored = prompt_column.lower() == "none"
        return own, None if is_ignored else _named(names, prompt_column, "prompt_lengths_column")
    for_prompts = [index for index in for_prompts if index != own]
    return own, the_one(for_prompts, "prompt_lengths_column") if for_prompts else None


def _named(names: Sequence[str], typed: str, key: str) -> int:
    """By its heading, or by its number from 1."""
    found = [index for index, name in enumerate(names) if _plain(name) == _plain(typed)]
    if len(found) > 1:
        raise BadLine(0, f"has {len(found)} columns named {typed}; give workload.{key} a number")
    if not found and typed.isdecimal() and 0 < float(typed) <= len(names):
        return int(typed) - 1
    if not found:
        raise BadLine(0, f"has no column {typed} (workload.{key}); {suggest(typed, names)}")
    return found[0]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _cell(cells: Sequence[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _values(table: Table, index: int, limit: int, limit_key: str) -> NDArray[np.int64]:
    values = []
    for line, cells in table.rows:
        text = _cell(cells, index)
        value = _number(text, line)
        if value < 1:
            raise BadLine(line, f"{text} is {'negative' if value else 'no tokens'}")
        values.append(value)
    if (longest := max(values)) > limit:
        line, cells = next(row for row, n in zip(table.rows, values, strict=True) if n > limit)
        raise BadLine(
            line,
            f"{_cell(cells, index)[:40]} is beyond workload.{limit_key}={limit}; "
            f"raise that to the longest, {longest:.15g}",
        )
    return np.array(values, np.int64)


def _number(text: str, line: int) -> float:
    if text.isascii() and text.isdecimal():
        return float(text)
    if not text:
        raise BadLine(line, "has no length")
    if THOUSANDS_OR_DECIMALS.fullmatch(text):
        whole = text[:-4] + text[-3:]
        raise BadLine(line, f"{text} may or may not mean {whole}; write it with no separator")
    digits = re.sub(r"[\s'_]|,(?=\d{3})", "", text) if GROUPED.fullmatch(text) else text
    try:
        value = float(digits.replace(",", ".").replace("\u2212", "-")) if is_numeric(text) else None
    except ValueError:
        value = None
    if value is None:
        raise BadLine(line, f"{text[:40]} is not a number")
    if value > 0 and value % 1 > 0:
        raise BadLine(line, f"{text[:40]} is not a whole number of tokens")
    return value
