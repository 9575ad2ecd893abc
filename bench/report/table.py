"""The report for a terminal, within 100 columns."""

from collections.abc import Iterator
from string import ascii_lowercase

from bench.report import display, grid
from bench.report.glossary import Glossary, flag_meaning
from bench.report.grid import BLANK, Line, aligned, paragraph
from bench.report.rows import Contest, Report

STATUS_STYLES = {"ok": "", "unavailable": "dim", "oom": "yellow"}


def show_table(report: Report) -> None:
    grid.show(_lines(report, grid.terminal_width()))


def as_table(report: Report) -> str:
    return grid.plain(_lines(report, grid.WIDTH))


def _lines(report: Report, width: int) -> Iterator[Line]:
    flags = sorted({flag for row in report.rows for flag in display.flags_of(row)})
    letters = dict(zip(flags, ascii_lowercase * len(flags), strict=False))
    glossary, shown = Glossary(report), []
    for chapter in report.chapters():
        if introduction := display.introduction(chapter, glossary):
            yield from [*paragraph(introduction, width), BLANK]
        for contest in chapter.contests:
            yield from paragraph(display.title(contest, chapter.setting_columns), width, "bold")
            yield from _ranking(chapter, contest, letters, width)
            yield BLANK
            yield from _details(chapter, contest, width)
        shown += (keys := display.shown_keys(chapter))
        if own := display.chapter_notes(chapter, glossary, keys):
            yield from [*_notes(own, width), BLANK]

    notes = []
    if not all(contest.setting["find_max"] for contest in report.contests):
        notes.append("* the fastest that passed the check; ~ its interval overlaps the fastest's.")
    if any(contest.setting["find_max"] for contest in report.contests):
        notes.append("With find_max, * marks the largest size, and each row is at its own size.")
    for flag, letter in letters.items():
        notes.append(f"({letter}) {flag}: {flag_meaning(flag)}.")
    yield from _notes(notes + display.footnotes(report, shown), width)


def _notes(notes: list[str], width: int) -> Iterator[Line]:
    for note in notes:
        first, *rest = paragraph(note, width - 2, "dim")
        yield from [first, *((f"  {text}", style) for text, style in rest)]


def _ranking(
    report: Report, contest: Contest, letters: dict[str, str], width: int
) -> Iterator[Line]:
    names, statuses, marks, styles = [], [], [], []
    for row in contest.rows:
        flags = ",".join(letters[flag] for flag in display.flags_of(row))
        names.append(display.row_name(report, row))
        statuses.append(row["status"] + f" ({flags})" * bool(flags))
        marks.append("*" if row["winner"] else "~" if display.ties_winner(contest, row) else " ")
        styles.append("bold green" if row["winner"] else STATUS_STYLES.get(row["status"], "red"))
    columns = {"implementation": names, "status": statuses, **display.figures(report, contest)}
    yield from aligned(columns, width, marks, styles, words=["status"])
    for name, row, pool in zip(names, contest.rows, contest.pools, strict=True):
        for remark in display.remarks(row, pool):
            yield from paragraph(f"{name}: {remark}", width, indent="  ")


def _details(report: Report, contest: Contest, width: int) -> Iterator[Line]:
    for names, columns in display.metric_tables(report, contest):
        yield from aligned({"implementation": names, **columns}, width)
        yield BLANK
    for label, names, columns in display.kernel_tables(report, contest):
        yield from aligned({label: names, **columns}, width)
        yield BLANK
    for label, text in display.texts(contest):
        yield from paragraph(label, width, "bold")
        for line in text.splitlines():
            yield from paragraph(line, width, indent="  ")
        yield BLANK
