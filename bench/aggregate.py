"""Merges the results in any number of folders into one table or report."""

import argparse
import sys
from pathlib import Path

from bench.core.command import command_line, parse_arguments, run_command, warn
from bench.core.errors import InputError, require_choice
from bench.core.files import write_atomically
from bench.core.result import RESULT_FILE
from bench.report.formats import FORMATS, as_parquet
from bench.report.load import load_report
from bench.report.rows import Report
from bench.report.table import show_table
from bench.report.where import row_condition

FILE_FORMATS = ("parquet", "html")  # of no use in a terminal
SUFFIX_FORMATS = {
    ".md": "markdown", ".markdown": "markdown", ".csv": "csv", ".json": "json",
    ".parquet": "parquet", ".html": "html", ".htm": "html",
}  # fmt: skip


def main(argv: list[str]) -> int:
    arguments = parse_arguments(_parser(), argv)
    output: Path | None = arguments.output
    name = arguments.format or SUFFIX_FORMATS.get(output.suffix.lower() if output else "", "table")
    require_choice("--format", name, [*FORMATS, *FILE_FORMATS])
    if output and (output.name == RESULT_FILE or output in arguments.folders):
        raise InputError(f"--output {output}: is where a result is kept; choose another name")
    if name in FILE_FORMATS and not output and sys.stdout.isatty():
        raise InputError(f"--format {name}: needs a file; add --output report.{name}")

    report = load_report(arguments.folders, warn, arguments.baseline, owns_process=True)
    report = _select(report, arguments)
    if output:
        _write("--output", output, _render(report, name, arguments.where))
    elif name == "table":
        show_table(report)
    elif isinstance(content := _render(report, name, arguments.where), bytes):
        sys.stdout.buffer.write(content)
    else:
        sys.stdout.write(content)
    if arguments.plots:
        from bench.report.page.export import plot_files  # matplotlib is slow to import

        for file, picture in plot_files(report, warn):
            _write("--plots", arguments.plots / file, picture)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(command_line("aggregate"), description=__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR")
    add(
        "--format",
        type=str.lower,
        metavar="|".join([*FORMATS, *FILE_FORMATS]),
        help="by default, what the suffix of --output says, or table",
    )
    add("--output", type=Path, metavar="FILE", help="in place of stdout")
    add("--plots", type=Path, metavar="DIR", help="also write each plot there, as SVG and PNG")
    for flag, value, meaning in (
        ("--where", "EXPR", "only these rows, as in 'seq_len>=4k and status=ok'"),
        ("--baseline", "NAME", "what speedup is relative to; repeat it for other workloads"),
    ):
        add(flag, action="append", default=[], metavar=value, help=meaning)
    return parser


def _select(report: Report, arguments: argparse.Namespace) -> Report:
    for baseline in arguments.baseline:
        require_choice("--baseline", baseline, {name for _, name in report.entry_columns})
    for expression in arguments.where:
        report = report.where(row_condition(expression, [report]))
    return report


def _render(report: Report, name: str, filters: list[str]) -> str | bytes:
    if name == "html":
        from bench.report.page.html import as_html  # matplotlib is slow to import

        return as_html(report, filters)
    return as_parquet(report) if name == "parquet" else FORMATS[name](report)


def _write(flag: str, output: Path, content: str | bytes) -> None:
    try:
        if output.exists() and not output.is_file():  # such as /dev/stdout, not to be replaced
            output.write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            output.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(output.resolve(), content)
    except OSError as error:
        raise InputError(f"{flag} {output}: cannot be written ({error.strerror})") from None


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
