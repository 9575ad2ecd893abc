"""What a reader is shown of a contest, whatever the format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bench.core.errors import clipped
from bench.core.point import as_typed
from bench.report.columns import ENERGY, INTERVAL, SPREAD, column_of, measured
from bench.report.glossary import Glossary, Terms, common_terms
from bench.report.pool import Pool
from bench.report.rows import Contest, Report, Row, is_ranked
from bench.report.text import figure

Columns = dict[str, list[str]]  # by heading, a cell for each row

KERNELS_SHOWN = 5
KERNEL_NAME_LENGTH = 72


def title(contest: Contest, telling_keys: Sequence[str]) -> str:
    point = _point(contest.setting, [*contest.typed_keys, *telling_keys])
    return f"{contest.setting['workload']} {point} on {device_of(contest)}"


def common_title(contests: Sequence[Contest], telling_keys: Sequence[str]) -> str:
    """Of one workload on one device."""
    point, first = common_point(contests, telling_keys), contests[0]
    return " ".join(filter(None, [first.setting["workload"], point, "on", device_of(first)]))


def common_point(contests: Sequence[Contest], telling_keys: Sequence[str]) -> str:
    return _point(shared_setting(contests), [*contests[0].typed_keys, *telling_keys])


def shared_setting(contests: Sequence[Contest]) -> dict[str, Any]:
    return {
        key: value
        for key, value in contests[0].setting.items()
        if all(contest.setting.get(key) == value for contest in contests)
    }


def device_of(contest: Contest) -> str:
    kind, name = contest.device_kind, contest.setting["device"]
    return name if name.startswith(kind) else f"{kind} {name}"


def values_of(contest: Contest, keys: Iterable[str]) -> str:
    return _values(contest.setting, keys)


def _point(setting: Mapping[str, Any], keys: Sequence[str]) -> str:
    others = [key for key in keys if key not in ("workload", "model", "hardware")]
    values = _values(setting, dict.fromkeys(["seq_len", "batch_size", "dtype", *others]))
    return " ".join(filter(None, [setting.get("model"), values]))


def _values(setting: Mapping[str, Any], keys: Iterable[str]) -> str:
    return " ".join(
        f"{key}={as_typed(setting[key])}" for key in keys if setting.get(key) is not None
    )


def row_name(report: Report, row: Row) -> str:
    """With whatever tells it from other rows of that name on its device."""
    return named(row, report.name_columns[row["workload"], row["device"], row["implementation"]])


def named(row: Row, columns: Sequence[str]) -> str:
    details = [f"{column.removeprefix('entry.')}={as_typed(row.get(column))}" for column in columns]
    return " ".join([row["implementation"], *details])


def figure_keys(report: Report, contest: Contest) -> list[str]:
    """Returns the columns of a contest's main table."""
    ratios = [c for c in report.metric_columns if c.endswith("_ratio") and "_floor_ratio" not in c]
    return [
        "median_ms", INTERVAL, *measured([SPREAD], contest.rows), "samples",
        "peak_memory_gib", "extra_memory_gib", *measured([ENERGY], contest.rows),
        *["speedup"] * (not contest.setting["find_max"]),
        "floor_ratio", *measured(ratios, contest.rows),
    ]  # fmt: skip


def figures(report: Report, contest: Contest) -> Columns:
    sizes: Columns = {}
    if axis := contest.setting["find_max"]:
        sizes[f"max {axis}"] = [str(row[axis]) * (row["status"] == "ok") for row in contest.rows]
    return sizes | _cells(figure_keys(report, contest), contest, contest.rows)


def metric_tables(report: Report, contest: Contest) -> Iterator[tuple[list[str], Columns]]:
    """The workload's own tables: the names of the timed rows, and their figures."""
    rows = [row for row in contest.rows if row.get("samples")]
    for table in contest.tables:
        if keys := measured(table, rows):
            yield [row_name(report, row) for row in rows], _cells(keys, contest, rows)


def _cells(keys: Iterable[str], contest: Contest, rows: Sequence[Row]) -> Columns:
    columns = (column_of(key, contest) for key in keys)
    return {column.heading: list(map(column.spell, rows)) for column in columns}


def remarks(row: Row, pool: Pool) -> list[str]:
    """Returns why a row failed, or what its time does not show."""
    return list(filter(None, [row["reason"], row["status"] == "ok" and pool[-1].caveat]))


def kernel_table(contest: Contest, pool: Pool) -> tuple[list[str], Columns]:
    """Of a row's latest trace, if it has one: the kernels' names, and their figures."""
    run = next((run for run in reversed(pool) if run.top_kernels), pool[0])
    kernels, (unit, per_ms) = run.top_kernels, contest.time_unit
    total_ms = run.metrics.get("kernel_ms")
    return [kernel.name for kernel in kernels], {
        unit: [figure(kernel.ms * per_ms) for kernel in kernels],
        "share": [f"{kernel.ms / total_ms:.0%}" if total_ms else "" for kernel in kernels],
        "calls": [f"{kernel.calls:.6g}" for kernel in kernels],
    }


def kernel_tables(report: Report, contest: Contest) -> Iterator[tuple[str, list[str], Columns]]:
    """After a label, the head of each traced row's `kernel_table`."""
    for row, pool in zip(contest.rows, contest.pools, strict=True):
        if row.get("kernel_ms") is not None:
            names, columns = kernel_table(contest, pool)
            heads = {title: cells[:KERNELS_SHOWN] for title, cells in columns.items()}
            short = [clipped(name, KERNEL_NAME_LENGTH) for name in names[:KERNELS_SHOWN]]
            if short:
                yield f"top kernels of {row_name(report, row)}", short, heads


def texts(contest: Contest) -> Iterator[tuple[str, str]]:
    """Each distinct text of an implementation, after a label with the rows that have it."""
    for name, written in contest.texts.items():
        rows_of: dict[str, list[str]] = {}
        for number, text in enumerate(written, 1):
            rows_of.setdefault(text, []).append(str(number))
        for text, rows in rows_of.items():
            yield f"{name}, row{'s' * (len(rows) > 1)} {', '.join(rows)}:", text


def flags_of(row: Row) -> list[str]:
    return [flag for flag in row["flags"].split(",") if flag]


def ties_winner(contest: Contest, row: Row) -> bool:
    """Whether the intervals overlap, so that the order is not settled."""
    first = contest.rows[0]
    return first["winner"] and row is not first and is_ranked(row) and overlaps(first, row)


def overlaps(better: Row, worse: Row) -> bool:
    if (axis := better["find_max"]) and better[axis] != worse[axis]:
        return False
    low, high = worse.get("ci_low_ms"), better.get("ci_high_ms")
    return bool(low and high and low <= high)


def stacks(report: Report) -> dict[str, Iterable[str]]:
    """By device, the libraries that ran on it, with their versions."""
    found: dict[str, dict[str, None]] = {}
    for contest in report.contests:
        versions = (f"{name} {version}" for name, version in contest.versions.items())
        found.setdefault(device_of(contest), {}).update(dict.fromkeys(versions))
    return dict(found)


def shown_keys(report: Report) -> list[str]:
    """Returns the columns that have a figure in any of a report's tables."""
    keys: dict[str, None] = {}
    for contest in report.contests:
        listed = [*figure_keys(report, contest), *(key for t in contest.tables for key in t)]
        keys |= dict.fromkeys(measured((key for key in listed if key not in keys), contest.rows))
    return list(keys)


def introduction(chapter: Report, glossary: Glossary) -> str:
    workload = chapter.contests[0].setting["workload"]
    return (description := glossary.description(workload)) and f"{workload}: {description}"


def chapter_notes(chapter: Report, glossary: Glossary, keys: Sequence[str]) -> list[str]:
    """Explains those of the columns that are particular to one workload on one device."""
    return _sentences([*baseline_terms(chapter), *glossary.own_terms(chapter, keys)])


def baseline_terms(chapter: Report) -> Terms:
    timed = [contest for contest in chapter.contests if not contest.setting["find_max"]]
    names = " or ".join(dict.fromkeys(contest.baseline for contest in timed))
    role = "which must be ranked at a point for it to have speedups"
    if any("speedup" in row for contest in timed for row in contest.rows):
        role = "which the speedups are relative to"
    return [("baseline", f"{names}, {role}")] if timed else []


def footnotes(report: Report, keys: Iterable[str]) -> list[str]:
    """Explains those of the columns that all workloads share, and lists the versions."""
    versions = [(device, ", ".join(libraries)) for device, libraries in stacks(report).items()]
    return _sentences([*common_terms(keys), *versions])


def _sentences(terms: Terms) -> list[str]:
    return [f"{term}: {meaning}." for term, meaning in terms]
