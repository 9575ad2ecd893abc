"""Columns of text laid out for a terminal or for Markdown.

rich and tabulate take milliseconds for a table, and a report can have ten thousand.
"""

import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from bench.core.errors import printable
from bench.report.text import markdown_text

WIDTH = 100
NARROWEST_NAME = 14

Line = tuple[str, str]  # a text and its rich style
BLANK: Line = ("", "")


def terminal_width() -> int:
    return min(Console().width, WIDTH) if sys.stdout.isatty() else WIDTH


def show(lines: Iterable[Line]) -> None:
    if sys.stdout.isatty():
        console = Console()
        for text, style in lines:
            console.print(Text(text, style=style), soft_wrap=True)
    else:
        sys.stdout.write(plain(lines))


def plain(lines: Iterable[Line]) -> str:
    return "".join(f"{text}\n" for text, _ in lines)


def paragraph(text: str, width: int, style: str = "", indent: str = "") -> list[Line]:
    text = indent + printable(text)
    if len(text) <= width:
        return [(text.rstrip(), style)]
    lines = textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False)
    return [(line, style) for line in lines]


def aligned(
    columns: Mapping[str, Sequence[str]],
    width: int,
    marks: Sequence[str] = (),
    styles: Sequence[str] = (),
    words: Collection[str] = (),
) -> Iterator[Line]:
    """The first column folds to fit. It and `words` stand left, and figures right."""
    (title, names), *others = columns.items()
    names = [printable(name) for name in [title, *names]]
    headings = [printable(heading).split(" ") for heading, _ in others]
    depth = max(map(len, headings))
    padded = []
    for parts, (heading, cells) in zip(headings, others, strict=True):
        texts = [*[""] * (depth - len(parts)), *parts, *cells]
        size, pad = max(map(len, texts)), str.ljust if heading in words else str.rjust
        padded.append([pad(text, size) for text in texts])
    rests = list(map(" ".join, zip(*padded, strict=True)))
    room = min(max(map(cell_len, names)), max(NARROWEST_NAME, width - len(rests[0]) - 3))

    marks = [" "] * depth + list(marks or " " * len(names[1:]))
    styles = [""] * (depth - 1) + ["underline"] + list(styles or [""] * len(names[1:]))
    for mark, name, rest, style in zip(
        marks, [""] * (depth - 1) + names, rests, styles, strict=True
    ):
        first, *more = chop_cells(name, room) if cell_len(name) > room else [name]
        yield f"{mark} {first}{' ' * (room - cell_len(first))} {rest}".rstrip(), style
        for part in more:
            yield f"  {part}", style


def markdown_table(columns: Mapping[str, Sequence[str]], words: Collection[str]) -> str:
    """Of cells that are Markdown already. `words` stand left, and figures right."""
    padded = []
    for heading, cells in columns.items():
        texts = [markdown_text(heading), *cells]
        size, is_word = max(3, *map(len, texts)), heading in words
        texts.insert(1, ":".ljust(size, "-") if is_word else ":".rjust(size, "-"))
        padded.append([text.ljust(size) if is_word else text.rjust(size) for text in texts])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*padded, strict=True))
