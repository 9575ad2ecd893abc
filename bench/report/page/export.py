"""The page's plots by themselves, for a pull request or a notebook."""

import base64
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
            warn(f"{chapter.workload} on {chapter.device} has no ranked row, and so no plot")
        for plot in chapter.plots:
            for suffix, contents in zip(FORMATS, plot.render(*FORMATS), strict=True):
                yield f"{plot.name}.{suffix}", contents


def plots_as_images(report: Report) -> str:
    """Returns HTML for a notebook: each sweep's first curves, or else the plots of one point."""
    images = []
    for chapter in chapters_of(report, Looks(report)):
        for view in [views[0] for views in chapter.sweeps.values()] or chapter.points[:1]:
            for plot in view.plots:
                content = base64.b64encode(plot.render("svg")[0]).decode()
                images.append(f'<img alt="{plot.name}" src="data:image/svg+xml;base64,{content}">')
    return "".join(images)
