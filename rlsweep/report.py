"""The report that `measure` returns, and that `load` makes of stored results."""

import html
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlsweep.harness import importing_harness

if TYPE_CHECKING:
    import pandas as pd

    from bench.report import rows


@contextmanager
def raising_value_errors() -> Iterator[None]:
    """The harness's own exception cannot be named beside a user's `bench`."""
    from bench.core.errors import InputError

    try:
        yield
    except InputError as error:
        raise ValueError(str(error)) from None


class Report:
    """Prints as the table. A notebook also shows its plots."""

    def __init__(self, report: "rows.Report") -> None:
        self._report = report

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A dict for each function at each point, with the columns of `frame`."""
        columns = self._report.columns
        return [dict(zip(columns, values, strict=True)) for values in self._report.values()]

    def frame(self) -> "pd.DataFrame":
        return self._report.frame()

    @importing_harness()
    def save_html(self, path: str | os.PathLike[str]) -> None:
        from bench.core.files import write_atomically
        from bench.report.page.html import as_html

        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(path), as_html(self._report))

    @importing_harness()
    def assert_correct(self) -> None:
        """Raises AssertionError unless every function was checked and passed at every point."""
        from bench.report.assertions import incorrect_rows

        _assert_none(list(incorrect_rows(self._report)))

    @importing_harness()
    def assert_faster(self, name: str, than: str, by: float = 1.0) -> None:
        """Raises AssertionError unless `name` is surely `by` times as fast at every point."""
        from bench.report.assertions import points_not_faster

        with raising_value_errors():
            _assert_none(list(points_not_faster(self._report, name, than, by)))

    @importing_harness()
    def __repr__(self) -> str:
        from bench.report.table import as_table

        return as_table(self._report).rstrip()

    @importing_harness()
    def _repr_html_(self) -> str:
        from bench.report.page.export import plots_as_images

        return f"<pre>{html.escape(repr(self))}</pre>{plots_as_images(self._report)}"


@importing_harness()
def load(*paths: str | os.PathLike[str]) -> Report:
    """Returns the report of all results under these folders, by default `outputs`."""
    from bench.report.load import load_report

    with raising_value_errors():
        return Report(load_report([Path(path) for path in paths or ["outputs"]], warnings.warn))


def _assert_none(problems: list[str]) -> None:
    if problems:
        raise AssertionError("\n".join(problems))
