"""Tables of records, from JSON Lines or from one JSON value as pandas and wandb lay it out."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bench.workloads.lengths.table import NO_DATA_MARKS, BadLine, Cell, Row, Table

MAX_DEPTH = 32


def has_content(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith(("#", *NO_DATA_MARKS))


def parse_json(lines: Sequence[str]) -> Table:
    filled = [(number, line) for number, line in enumerate(lines, 1) if has_content(line)]
    try:
        json.loads(filled[0][1])
    except (ValueError, RecursionError):  # so one value spans the lines
        whole = "\n".join(line if has_content(line) else "" for line in lines)
        return table_of(enumerate(_records(_load(whole, 1)), 1), has_lines=False)
    records = ((number, one) for number, line in filled for one in _records(_load(line, number)))
    return table_of(records, has_lines=True)


def table_of(records: Iterable[tuple[int, Any]], has_lines: bool) -> Table:
    """Nested keys become headings such as `usage.output_tokens`."""
    columns: dict[str, int] = {}
    rows: list[Row] = []
    for number, record in records:
        leaves = _leaves(record, "", number * has_lines, 0)
        rows.append((number, _Sparse({columns.setdefault(k, len(columns)): v for k, v in leaves})))
    header_line = rows[0][0] if rows and has_lines else 0
    return Table(list(columns) if any(columns) else (), header_line, rows, has_lines)


def as_cell(value: Any) -> Cell:
    if isinstance(value, list):
        return value
    # A float's point is never a thousands mark, as a typed one could be.
    is_at_risk = isinstance(value, float) and re.fullmatch(r"\d+\.\d{3}", str(value))
    return f"{value}0" if is_at_risk else str(value)


def _load(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise BadLine(line, "is not one whole JSON value; write one record a line") from None


def _records(value: Any) -> Iterable[Any]:
    """Undoes the orients of pandas' `to_json`. A wandb table has the one named split."""
    match value:
        case list():
            return value
        case {"columns": list(names), "data": list(rows)} if all(type(r) is list for r in rows):
            return (dict(zip(map(str, names), row, strict=False)) for row in rows)
        case dict() if value and list(value) == [str(row) for row in range(len(value))]:
            return value.values()
        case dict() if value and all(map(_is_indexed, value.values())):
            index = next(iter(value.values()))
            if all(column.keys() == index.keys() for column in value.values()):
                return ({"": row} | {name: value[name][row] for name in value} for row in index)
    return [value]


def _is_indexed(column: Any) -> bool:
    return isinstance(column, dict) and all(map(str.isdecimal, column))


def _leaves(value: Any, name: str, line: int, depth: int) -> Iterator[tuple[str, Cell]]:
    if depth > MAX_DEPTH:
        raise BadLine(line, f"is nested deeper than {MAX_DEPTH}")
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}".removeprefix("."), line, depth + 1)
    elif value is not None:
        yield name, as_cell(value)


class _Sparse(Sequence[Cell]):
    """Records may each have keys of their own."""

    def __init__(self, cells: dict[int, Cell]) -> None:
        self._cells = cells

    def __len__(self) -> int:
        return max(self._cells, default=-1) + 1

    def __getitem__(self, index: Any) -> Any:
        if index >= len(self):
            raise IndexError(index)
        return self._cells.get(index, "")
