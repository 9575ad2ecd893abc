"""The report in each output format but the terminal's and the page's."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bench.report import display
from bench.report.glossary import Glossary, flag_meaning
from bench.report.grid import markdown_table
from bench.report.rows import COLUMN_TYPES, Contest, Report
from bench.report.table import as_table
from bench.report.text import markdown_text, spreadsheet_text

WORD_COLUMNS = ("implementation", "status", "notes")


def as_markdown(report: Report) -> str:
    glossary, parts, shown = Glossary(report), [], []
    for chapter in report.chapters():
        parts.append(markdown_text(display.introduction(chapter, glossary)))
        parts += [part for c in chapter.contests for part in _markdown_parts(chapter, c)]
        shown += (keys := display.shown_keys(chapter))
        parts.append(_markdown_list(display.chapter_notes(chapter, glossary, keys)))
    flags = sorted({flag for row in report.rows for flag in display.flags_of(row)})
    notes = [f"{flag}: {flag_meaning(flag)}." for flag in flags]
    parts.append(_markdown_list(notes + display.footnotes(report, shown)))
    return "\n\n".join(filter(None, parts)) + "\n"


def _markdown_list(notes: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(note)}" for note in notes)


def _markdown_parts(report: Report, contest: Contest) -> Iterator[str]:
    names, notes = [], []
    for row, pool in zip(contest.rows, contest.pools, strict=True):
        name = markdown_text(display.row_name(report, row))
        names.append(f"**{name}** (winner)" if row["winner"] else name)
        overlap = "overlaps the winner" * display.ties_winner(contest, row)
        said = [*display.remarks(row, pool), *display.flags_of(row), overlap]
        notes.append(markdown_text("; ".join(filter(None, said))))
    ranking = {"implementation": names, "status": [row["status"] for row in contest.rows]}
    ranking |= display.figures(report, contest) | {"notes": notes}
    yield f"### {markdown_text(display.title(contest, report.setting_columns))}"
    yield markdown_table(ranking, WORD_COLUMNS)
    tables = [("implementation", *table) for table in display.metric_tables(report, contest)]
    for label, names, columns in [*tables, *display.kernel_tables(report, contest)]:
        cells = {label: names, **columns}
        escaped = {heading: list(map(markdown_text, texts)) for heading, texts in cells.items()}
        yield markdown_table(escaped, [label])
    for labelled in display.texts(contest):
        yield markdown_text(" ".join(labelled))


def as_csv(report: Report) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row]
        for row in (report.columns, *report.values())
    )
    return text.getvalue()


def as_json(report: Report) -> str:
    columns = report.columns
    return json_list(dict(zip(columns, row, strict=True)) for row in report.values())


def json_list(records: Iterable[dict[str, Any]]) -> str:
    """A record to a line."""
    text, separator = io.StringIO(), "\n"
    text.write("[")
    for record in records:
        text.write(separator + json.dumps(record))
        separator = ",\n"
    text.write("\n]\n")
    return text.getvalue()


def as_parquet(report: Report) -> bytes:
    import pyarrow as pa  # slow to import
    import pyarrow.parquet as pq

    def typed(name: str, values: Sequence[Any]) -> pa.Array:
        try:
            return pa.array(values, COLUMN_TYPES.get(name))
        except (pa.ArrowException, OverflowError, UnicodeError):  # they share no type
            return pa.array([None if v is None else _as_text(v) for v in values], "string")

    columns = zip(report.columns, zip(*report.values(), strict=True), strict=True)
    file = io.BytesIO()
    pq.write_table(pa.table({_as_text(name): typed(name, cells) for name, cells in columns}), file)
    return file.getvalue()


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text.encode(errors="backslashreplace").decode()


FORMATS: dict[str, Callable[[Report], str]] = {
    "table": as_table,
    "markdown": as_markdown,
    "csv": as_csv,
    "json": as_json,
}
