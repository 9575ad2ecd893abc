"""What every format is read into: rows of cells, under headings if it has any."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# What is meant as a number, even if it is no length.
NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[\d.,'_\s]*(e[-+]?\d+)?", re.IGNORECASE)
NO_VALUE = re.compile(r"-|nan|#?n/?a|null|none|-?inf(inity)?|#[a-z/0]+[!?]", re.IGNORECASE)
NO_DATA_MARKS = ("//", "```")  # a comment, or the fence around a paste

Cell = str | list[Any]
Row = tuple[int, Sequence[Cell]]  # its number, and its cells


class BadLine(ValueError):
    """Line 0 stands for the whole file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(frozen=True)
class Table:
    header: Sequence[str]  # empty if there is none
    header_line: int
    rows: Sequence[Row]
    has_lines: bool = True  # otherwise a row's number is its place among the rows


def is_numeric(cell: Cell) -> bool:
    return isinstance(cell, str) and bool(NUMERIC.fullmatch(cell.strip()))


def cell_at(cells: Sequence[Cell], index: int) -> Cell:
    return cells[index] if index < len(cells) else ""
