"""A text file of records, as spreadsheets and loggers save it: CSV, JSON Lines, or one a line."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

DELIMITERS = ("\t", ";", ",")  # a comma last, since it may be a decimal mark beside the others
SAMPLED_LINES = 200
MAX_LEADING_LINES = 50  # titles and the header
MAX_JSON_DEPTH = 32
# What is meant as a number, even if it is no length.
NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[\d.,'_\s]*(e[-+]?\d+)?", re.IGNORECASE)

Row = tuple[int, Sequence[str]]  # a line's number and its cells


class BadLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(frozen=True)
class Table:
    header: Sequence[str]  # empty if there is none
    header_line: int
    rows: list[Row]


def parse_table(text: str) -> Table:
    lines = text.split("\n")
    first = next((line.strip() for line in lines if _has_content(line)), "")
    return _from_json(lines) if first.startswith(("{", "[")) else _from_csv(lines)


def is_numeric(cell: str) -> bool:
    return bool(NUMERIC.fullmatch(cell))


def _has_content(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")


def _from_csv(lines: Sequence[str]) -> Table:
    rows = list(_records(lines, _delimiter(lines)))
    width = max((len(cells) for _, cells in rows[-SAMPLED_LINES:]), default=0)
    start = _first_data_row(rows, width)
    if not start or len(rows[start - 1][1]) < min(2, width):  # no header, or only a title
        return Table((), 0, rows[start:])
    line, header = rows[start - 1]
    return Table(header, line, rows[start:])


def _first_data_row(rows: Sequence[Row], width: int) -> int:
    """A title may hold a number, so a header further down, as wide as the data, outranks it."""
    leading = [cells for _, cells in rows[:MAX_LEADING_LINES]]
    has_number = [any(map(is_numeric, cells)) for cells in leading]
    first = has_number.index(True) if any(has_number) else len(leading)
    for index in range(first + 1, len(leading) - 1):
        if has_number[index - 1] and len(leading[index - 1]) >= width:
            break
        if not has_number[index] and len(leading[index]) >= width:
            return index + 1
    return first


def _delimiter(lines: Sequence[str]) -> str:
    """The one that splits the most rows near the top."""

    def rows_split(delimiter: str) -> int:
        try:
            rows = [cells for _, cells in islice(_records(lines, delimiter), SAMPLED_LINES)]
        except BadLine:
            return 0
        split = sum(len(cells) > 1 for cells in rows)
        return split if 2 * split >= len(rows) else 0

    counts = {delimiter: rows_split(delimiter) for delimiter in DELIMITERS}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    ends = {line.rstrip(" ")[-1:] for line in lines[:SAMPLED_LINES]}  # of empty columns
    return next((delimiter for delimiter in DELIMITERS if delimiter in ends), "\t")


def _records(lines: Sequence[str], delimiter: str) -> Iterator[Row]:
    """Without blank rows, comments, or empty cells at a row's end."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            is_comment = cells and cells[0].startswith("#") and not (cells[0] == "#" and cells[1:])
            if cells and not is_comment:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"is not CSV: {error}") from None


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
