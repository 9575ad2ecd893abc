"""The page's plots as files, for a pull request."""

from collections.abc import Callable, Iterator

from bench.report.page.chapters import chapters_of
from bench.report.page.looks import Looks
from bench.report.rows import Report

FORMATS = ("svg", "png")


def plot_files(report: Report, warn: Callable[[str], None]) -> Iterator[tuple[str, bytes]]:
    """Each one's name and contents."""
    for chapter in chapters_of(report, Looks(report)):
        if chapter.omission:
            warn(chapter.omission)
        if not chapter.plots:
            warn(f"{chapter.workload} has no ranked row, and so no plot")
        for plot in chapter.plots:
            for suffix, contents in zip(FORMATS, plot.render(*FORMATS), strict=True):
                yield f"{plot.name}.{suffix}", contents
