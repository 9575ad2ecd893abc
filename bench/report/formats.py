"""The report as the text of each output format."""

import json
from collections.abc import Callable

import pandas as pd

from bench.report import display
from bench.report.rows import Report
from bench.report.table import as_table
from bench.report.text import markdown_text, spreadsheet_text


def as_markdown(report: Report) -> str:
    parts = []
    for contest in report.contests:
        cells = []
        for row in contest.rows:
            name = markdown_text(display.row_name(report, row))
            notes = [row["reason"], *display.flags_of(row)]
            if display.ties_winner(contest, row):
                notes.append("overlaps the winner")
            figures = display.figures(report, contest, row)
            cells.append(
                {
                    "implementation": f"**{name}** (winner)" if row["winner"] else name,
                    "status": row["status"],
                    **{markdown_text(heading): value for heading, value in figures.items()},
                    "notes": markdown_text("; ".join(filter(None, notes))),
                }
            )
        parts.append(f"### {markdown_text(display.title(report, contest))}")
        parts.append(_markdown_table(cells))
        for table in display.metric_tables(report, contest):
            escaped = [{markdown_text(k): markdown_text(v) for k, v in r.items()} for r in table]
            parts.append(_markdown_table(escaped))
        parts += [markdown_text(" ".join(labelled)) for labelled in display.texts(contest)]
    return "\n\n".join([*parts, *map(markdown_text, display.footnotes(report))]) + "\n"


def _markdown_table(cells: list[dict[str, str]]) -> str:
    words = ("implementation", "status", "notes")
    align = ["left" if heading in words else "right" for heading in cells[0]]
    return pd.DataFrame(cells).to_markdown(index=False, disable_numparse=True, colalign=align)


def as_csv(report: Report) -> str:
    frame = report.frame()
    cells = [
        [spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row]
        for row in frame.itertuples(index=False)
    ]
    safe = pd.DataFrame(cells, columns=frame.columns.map(spreadsheet_text), dtype=object)
    return safe.to_csv(index=False, lineterminator="\n")


def as_json(report: Report) -> str:
    return json.dumps(report.frame().to_dict("records"), indent=1) + "\n"


FORMATS: dict[str, Callable[[Report], str]] = {
    "table": as_table,
    "markdown": as_markdown,
    "csv": as_csv,
    "json": as_json,
}
