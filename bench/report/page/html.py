"""The report as one file that needs no network."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from bench.core.errors import printable
from bench.report import display
from bench.report.glossary import STATUS_MEANINGS, Glossary, common_terms, flag_meaning
from bench.report.page import sheet
from bench.report.page.answer import answer
from bench.report.page.chapters import chapters_of
from bench.report.page.looks import Looks
from bench.report.rows import Report
from bench.report.text import counted


def as_html(report: Report, filters: Sequence[str] = ()) -> str:
    """`filters` are the conditions that chose its rows."""
    style, script = (
        (files(__package__) / f"report.{suffix}").read_text("utf-8") for suffix in ("css", "js")
    )
    looks, rows = Looks(report), report.rows
    days = sorted(
        run.origin.started[:10] for c in report.contests for pool in c.pools for run in pool
    )
    flags = sorted({flag for row in rows for flag in display.flags_of(row)})
    statuses, chapters = {row["status"] for row in rows}, list(chapters_of(report, looks))
    columns = (column.key for chapter in chapters for column in sheet.figure_columns(chapter))
    terms = [
        *((status, meaning) for status, meaning in STATUS_MEANINGS.items() if status in statuses),
        *common_terms(columns),
        *((flag, flag_meaning(flag)) for flag in flags),
    ]
    page = _template().render(
        report=report,
        chapters=chapters,
        looks=looks,
        filters=filters,
        days=list(dict.fromkeys([days[0], days[-1]])),
        stacks=display.stacks(report),
        terms=terms,
        glossary=Glossary(report),
        answer=answer,
        sheet=sheet,
        display=display,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return "\n".join(map(printable, page.split("\n")))


@cache
def _template() -> Template:
    loader = PackageLoader("bench.report", "page")
    environment = Environment(
        loader=loader,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["counted"] = counted
    return environment.get_template("report.html")
