"""A text file of records, as spreadsheets and loggers save it: CSV, JSON Lines, or one a line."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

DELIMITERS = ("\t", ";", ",")  # a comma last, since it may be a decimal mark beside the others
NO_DATA_MARKS = ("//", "```")  # a comment, or the fence around a paste
SAMPLED_LINES = 200
MAX_LEADING_LINES = 50  # titles and the header
MAX_JSON_DEPTH = 32
# What is meant as a number, even if it is no length.
NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[\d.,'_\s]*(e[-+]?\d+)?", re.IGNORECASE)
NO_VALUE = re.compile(r"-|nan|#?n/?a|null|none|-?inf(inity)?|#[a-z/0]+[!?]", re.IGNORECASE)
WITH_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}|\d+,0+")  # one number, rather than two cells

Row = tuple[int, Sequence[str]]  # a line's number and its cells


class BadLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(frozen=True)
class Table:
    header: Sequence[str]  # empty if there is none
    header_line: int
    rows: Sequence[Row]


def parse_table(text: str) -> Table:
    lines = ["" if line.startswith(NO_DATA_MARKS) else line for line in text.split("\n")]
    first = next((line.strip() for line in lines if _has_content(line)), "")
    return _from_json(lines) if first.startswith(("{", "[")) else _from_csv(lines)


def is_numeric(cell: str) -> bool:
    return bool(NUMERIC.fullmatch(cell))


def _has_content(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")


def _from_csv(lines: Sequence[str]) -> Table:
    rows = [(line, _trimmed(cells)) for line, cells in _records(lines, _delimiter(lines))]
    width = max((len(cells) for _, cells in rows[-SAMPLED_LINES:] if _is_data(cells)), default=0)
    start = _first_data_row(rows, width)
    if not start or len(rows[start - 1][1]) < min(2, width):  # no header, or only a title
        return Table((), 0, rows[start:])
    line, header = rows[start - 1]
    return Table(header, line, [row for row in rows[start:] if row[1] != header])  # joined files


def _is_data(cells: Sequence[str]) -> bool:
    return any(NUMERIC.fullmatch(cell) or NO_VALUE.fullmatch(cell) for cell in cells)


def _first_data_row(rows: Sequence[Row], width: int) -> int:
    """A narrow title may hold a number too, if a header as wide as the data follows it."""
    leading = [cells for _, cells in rows[:MAX_LEADING_LINES]]
    first = next((i for i, cells in enumerate(leading) if _is_data(cells)), len(leading))
    wide = next((i for i in range(first, len(leading)) if len(leading[i]) >= width), first)
    return wide + 1 if wide > first and not _is_data(leading[wide]) else first


def _delimiter(lines: Sequence[str]) -> str:
    """The one that splits the most rows near the top, if it splits half. Else, one column."""

    def rows_split(delimiter: str) -> int:
        try:
            rows = [cells for _, cells in islice(_records(lines, delimiter), SAMPLED_LINES)]
        except BadLine:
            return 0
        split = [delimiter.join(cells) for cells in rows if len(cells) > 1]
        is_real = 2 * len(split) >= len(rows) and not all(map(WITH_COMMA.fullmatch, split))
        return len(split) * is_real

    return max(DELIMITERS, key=rows_split)


def _records(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Without blank rows and comments."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells) and not cells[0].startswith("# ") and cells != ["#"]:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"is not CSV: {error}") from None


def _trimmed(cells: list[str]) -> list[str]:
    while not cells[-1]:
        cells.pop()
    return cells


def _from_json(lines: Sequence[str]) -> Table:
    columns: dict[str, int] = {}
    rows: list[Row] = []
    for line, text in enumerate(lines, 1):
        if not _has_content(text):
            continue
        try:
            record = json.loads(text, parse_int=str, parse_float=_spell_float, parse_constant=str)
        except (ValueError, RecursionError):
            raise BadLine(line, "is not one whole JSON value; write one record a line") from None
        for item in record if isinstance(record, list) else [record]:
            cells = {columns.setdefault(k, len(columns)): v for k, v in _leaves(item, "", line, 0)}
            rows.append((line, _Sparse(cells)))
    return Table(list(columns) if any(columns) else (), rows[0][0] if rows else 0, rows)


def _spell_float(text: str) -> str:
    """JSON's point is never a thousands mark, as a cell's could be."""
    return f"{float(text):.17e}" if re.fullmatch(r"\d+\.\d{3}", text) else text


def _leaves(value: Any, name: str, line: int, depth: int) -> Iterator[tuple[str, str]]:
    if depth > MAX_JSON_DEPTH:
        raise BadLine(line, f"is nested deeper than {MAX_JSON_DEPTH}")
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}".removeprefix("."), line, depth + 1)
    elif value is not None:
        yield name, "a list" if isinstance(value, list) else str(value).strip()[:100]


class _Sparse(Sequence[str]):
    """Records may each have keys of their own."""

    def __init__(self, cells: dict[int, str]) -> None:
        self._cells = cells

    def __len__(self) -> int:
        return max(self._cells, default=-1) + 1

    def __getitem__(self, index: Any) -> Any:
        if index >= len(self):
            raise IndexError(index)
        return self._cells.get(index, "")
