"""Merges the results in any number of folders into one table."""

import argparse
import sys
from pathlib import Path

from bench.core.command import parse_arguments, run_command, warn
from bench.core.errors import InputError, require_choice
from bench.core.files import write_atomically
from bench.core.result import RESULT_FILE
from bench.report.formats import FORMATS
from bench.report.load import load_results
from bench.report.rows import build_report
from bench.report.table import show_table

SUFFIX_FORMATS = {".md": "markdown", ".csv": "csv", ".json": "json"}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench.aggregate", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument(
        "--format",
        type=str.lower,
        metavar="|".join(FORMATS),
        help="by default, what the suffix of --output says, or table",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="in place of stdout")
    arguments = parse_arguments(parser, argv)
    output: Path | None = arguments.output
    name = arguments.format or SUFFIX_FORMATS.get(output.suffix.lower() if output else "", "table")
    require_choice("--format", name, FORMATS)
    if output and (output.name == RESULT_FILE or output in arguments.folders):
        raise InputError(f"--output {output}: is where a result is kept; choose another name")

    report = build_report(load_results(arguments.folders, warn))
    if output:
        _write(output, FORMATS[name](report))
    elif name == "table":
        show_table(report)
    else:
        sys.stdout.write(FORMATS[name](report))
    return 0


def _write(output: Path, text: str) -> None:
    try:
        if output.exists() and not output.is_file():  # such as /dev/stdout, not to be replaced
            output.write_text(text, encoding="utf-8")
        else:
            output.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(output.resolve(), text)
    except OSError as error:
        raise InputError(f"--output {output}: cannot be written ({error.strerror})") from None


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
