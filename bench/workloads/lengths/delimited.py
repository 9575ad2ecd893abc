"""CSV as spreadsheets, loggers and people save it, or one value a line."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from bench.workloads.lengths.table import NO_DATA_MARKS, NO_VALUE, NUMERIC, BadLine, Table

DELIMITERS = ("\t", ";", ",")  # a comma last, since it may be a decimal mark beside the others
SAMPLED_LINES = 200
MAX_LEADING_LINES = 50  # titles and the header
MAX_CELL_CHARACTERS = 2**24  # a long completion is beyond the csv module's own limit
WITH_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}|\d+,0+")  # one number, rather than two cells
# pandas heads a Series that has no name with 0, which is no length.
SERIES_HEADERS = (["0"], ["", "0"], ["0", "count"])

_Record = tuple[int, list[str]]


def parse_delimited(lines: Sequence[str]) -> Table:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    rows = [(line, _trimmed(cells)) for line, cells in _records(lines, _delimiter(lines))]
    width = max((len(cells) for _, cells in rows[-SAMPLED_LINES:] if _is_data(cells)), default=0)
    start = _first_data_row([cells for _, cells in rows[:SAMPLED_LINES]], width)
    if not start or len(rows[start - 1][1]) < min(2, width):  # no header, or only a title
        return Table((), 0, rows[start:])
    line, header = rows[start - 1]
    return Table(header, line, [row for row in rows[start:] if row[1] != header])  # joined files


def _is_data(cells: Sequence[str]) -> bool:
    is_header = cells in SERIES_HEADERS
    return not is_header and any(NUMERIC.fullmatch(c) or NO_VALUE.fullmatch(c) for c in cells)


def _first_data_row(rows: Sequence[list[str]], width: int) -> int:
    """The first with a number. In a table of texts, the one after the first of full width."""
    leading = rows[:MAX_LEADING_LINES]
    first = next((i for i, cells in enumerate(leading) if _is_data(cells)), len(rows))
    if first and 2 * sum(map(_is_data, rows[first:])) <= len(rows) - first:
        widths = [len(cells) for cells in leading]
        return min(first, widths.index(max(widths)) + 1)
    # A narrow title may hold a number too, if a header as wide as the data follows it.
    wide = next((i for i in range(first, len(leading)) if len(leading[i]) >= width), first)
    return wide + 1 if wide > first and not _is_data(leading[wide]) else first


def _delimiter(lines: Sequence[str]) -> str:
    """The one that splits the rows near the top evenly, or else the most of them, if half."""

    def merit(delimiter: str) -> tuple[bool, int]:
        try:
            rows = [cells for _, cells in islice(_records(lines, delimiter), SAMPLED_LINES)]
        except BadLine:
            return False, 0
        split = [delimiter.join(cells) for cells in rows if len(cells) > 1]
        if 2 * len(split) < len(rows) or all(map(WITH_COMMA.fullmatch, split)):
            return False, 0
        return len(set(map(len, rows))) == 1, len(split)

    return max(DELIMITERS, key=merit)


def _records(lines: Sequence[str], delimiter: str) -> Iterator[_Record]:
    """Without blank rows and comments. Inside a quoted text, a comment's mark is text."""
    start = 1

    def is_comment(number: int, line: str) -> bool:
        return number == start and line.lstrip(" ").startswith(("# ", *NO_DATA_MARKS))

    source = ("\n" if is_comment(n, line) else f"{line}\n" for n, line in enumerate(lines, 1))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            is_remark = cells[:1] and re.match(r"#( |$)", cells[0]) and not any(cells[1:])
            if any(cells) and not is_remark:
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise BadLine(start, f"is not CSV: {error}") from None


def _trimmed(cells: list[str]) -> list[str]:
    while not cells[-1]:
        cells.pop()
    return cells
