"""The report for a terminal, within 100 columns."""

import io
import sys
from collections.abc import Iterable
from string import ascii_lowercase

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from bench.core.errors import printable
from bench.report import display
from bench.report.rows import Contest, Report

WIDTH = 100
STATUS_STYLES = {"ok": "", "unavailable": "dim", "oom": "yellow"}


def show_table(report: Report) -> None:
    if sys.stdout.isatty():
        _print(report, Console(width=min(Console().width, WIDTH)))
    else:
        sys.stdout.write(as_table(report))


def as_table(report: Report) -> str:
    buffer = io.StringIO()
    _print(report, Console(file=buffer, width=WIDTH, force_terminal=False, color_system=None))
    return "".join(line.rstrip() + "\n" for line in buffer.getvalue().splitlines())


def _print(report: Report, console: Console) -> None:
    rows = [row for contest in report.contests for row in contest.rows]
    flags = sorted({flag for row in rows for flag in display.flags_of(row)})
    letters = dict(zip(flags, ascii_lowercase * len(flags), strict=False))
    for contest in report.contests:
        console.print(_text(display.title(report, contest), "bold"))
        console.print(_table(report, contest, letters))
        for row in contest.rows:
            if row["reason"]:
                reason = _text(f"{display.row_name(report, row)}: {row['reason']}")
                console.print(Padding(reason, (0, 0, 0, 2), expand=False))
        console.line()
        for cells in display.metric_tables(report, contest):
            console.print(_metric_table(cells))
            console.line()
        for label, text in display.texts(contest):
            console.print(_text(label, "bold"))
            for line in text.splitlines():
                console.print(Padding(_text(line), (0, 0, 0, 2), expand=False))
            console.line()

    notes = []
    if not all(contest.setting["find_max"] for contest in report.contests):
        notes.append("* the fastest that passed the check; ~ its interval overlaps the fastest's.")
    if any(contest.setting["find_max"] for contest in report.contests):
        notes.append("With find_max, * marks the largest size, and each row is at its own size.")
    for flag, letter in letters.items():
        notes.append(f"({letter}) {flag}: {display.FLAG_MEANINGS.get(flag, 'see the result')}.")
    for note in notes + display.footnotes(report):
        console.print(_text(note, "dim"))


def _table(report: Report, contest: Contest, letters: dict[str, str]) -> Table:
    table = _blank_table()
    table.add_column("status", no_wrap=True)
    _add_figure_columns(table, display.figures(report, contest, {}))
    for row in contest.rows:
        marks = ",".join(letters[flag] for flag in display.flags_of(row))
        table.add_row(
            "*" if row["winner"] else "~" if display.ties_winner(contest, row) else "",
            _text(display.row_name(report, row)),
            row["status"] + f" ({marks})" * bool(marks),
            *display.figures(report, contest, row).values(),
            style="bold green" if row["winner"] else STATUS_STYLES.get(row["status"], "red"),
        )
    return table


def _metric_table(rows: list[dict[str, str]]) -> Table:
    table = _blank_table()
    _add_figure_columns(table, list(rows[0])[1:])
    for cells in rows:
        table.add_row("", *map(_text, cells.values()))
    return table


def _blank_table() -> Table:
    table = Table(box=None, padding=(0, 0, 0, 1), pad_edge=False, header_style="underline")
    table.add_column("", width=1)
    table.add_column("implementation", overflow="fold")
    return table


def _add_figure_columns(table: Table, headings: Iterable[str]) -> None:
    for heading in headings:
        table.add_column(Text(printable(heading).replace(" ", "\n")), justify="right", no_wrap=True)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)
