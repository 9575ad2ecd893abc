"""What a reader is shown of a contest, whatever the format."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from bench.core.point import as_typed
from bench.report.pool import Pool
from bench.report.rows import Contest, Report, Row, is_ranked
from bench.report.text import clipped, figure

Columns = dict[str, list[str]]  # by heading, a cell for each row

SPREAD = "rank_spread_ms"
ENERGY = "energy_j"
SMALL_GIB = 0.1  # below it, two decimals would tell no rows apart
KERNELS_SHOWN = 5
KERNEL_NAME_LENGTH = 72
FLAG_MEANINGS = {
    "below_floor": "too fast for the work that was asked of it, so it is not ranked",
    "changed_switches": "it changes global settings, which were put back for its peers",
    "few_samples": "under 6 samples, so the interval is only their range",
    "left_thread": "it leaves a thread running, so it was kept away from its peers",
    "not_interleaved": "timed apart from its peers, so drift can favour either",
    "other_processes": "other processes used the device during timing",
    "peak_is_bound": "the inputs or the reference set the process's peak, so its own is no higher",
    "recompiled": "a timed call included compilation",
    "shared_device": "ranks took turns on a GPU, so this shows correctness and is not ranked",
    "single_call": "the checked first call is the only sample, less its compile time",
    "throttled": "a power or heat limit lowered the clocks during the rounds",
    "unmonitored": "the driver would not say whether the device was throttled or shared",
}


def title(contest: Contest, telling_keys: Sequence[str]) -> str:
    return _title(contest.setting, [*contest.typed_keys, *telling_keys])


def common_title(contests: Sequence[Contest], telling_keys: Sequence[str]) -> str:
    """Of what they all share."""
    first = contests[0]
    shared = {
        key: value
        for key, value in first.setting.items()
        if all(contest.setting.get(key) == value for contest in contests)
    }
    return _title(shared, [*first.typed_keys, *telling_keys])


def values_of(contest: Contest, keys: Iterable[str]) -> str:
    return _values(contest.setting, keys)


def _title(setting: Mapping[str, Any], keys: Sequence[str]) -> str:
    others = [key for key in keys if key not in ("workload", "model", "hardware")]
    values = _values(setting, dict.fromkeys(["seq_len", "batch_size", "dtype", *others]))
    device = f"on {setting['device']}" if "device" in setting else ""
    return " ".join(filter(None, [setting["workload"], setting.get("model"), values, device]))


def _values(setting: Mapping[str, Any], keys: Iterable[str]) -> str:
    return " ".join(
        f"{key}={as_typed(setting[key])}" for key in keys if setting.get(key) is not None
    )


def row_name(report: Report, row: Row) -> str:
    """With whatever tells it from other rows of that name, in any contest of its workload."""
    return named(row, report.entry_columns[row["workload"], row["implementation"]])


def named(row: Row, columns: Sequence[str]) -> str:
    details = [f"{column.removeprefix('entry.')}={as_typed(row.get(column))}" for column in columns]
    return " ".join([row["implementation"], *details])


def figures(report: Report, contest: Contest) -> Columns:
    """The first word of a heading is the quantity, and the rest its unit."""
    rows, (unit, per_ms) = contest.rows, contest.time_unit

    def cells(column: str, spell: Callable[[float], str] = "{:.2f}".format) -> list[str]:
        return ["" if (value := row.get(column)) is None else spell(value) for row in rows]

    def scaled(column: str) -> list[str]:
        return cells(column, lambda value: figure(value * per_ms))

    columns: Columns = {}
    if axis := contest.setting["find_max"]:
        columns[f"max {axis}"] = [str(row[axis]) * (row["status"] == "ok") for row in rows]
    columns[f"median {unit}"] = scaled("median_ms")
    ends = zip(scaled("ci_low_ms"), scaled("ci_high_ms"), strict=True)
    columns["interval 95%"] = [low and f"{low}-{high}" for low, high in ends]
    if _measured(contest, [SPREAD]):
        columns[f"spread {unit}"] = scaled(SPREAD)
    columns["n"] = cells("samples", str)
    is_small = all((row.get("peak_memory_gib") or 0) < SMALL_GIB for row in rows)
    for name in ("peak", "extra"):
        columns[f"{name} GiB"] = cells(
            f"{name}_memory_gib", f"{{:.{4 if is_small else 2}f}}".format
        )
    if _measured(contest, [ENERGY]):
        columns["energy J" if per_ms == 1 else "energy mJ"] = scaled(ENERGY)
    if not axis:
        columns["speedup"] = cells("speedup")
    ratios = [c for c in report.metric_columns if c.endswith("_ratio") and "_floor_ratio" not in c]
    for column in ["floor_ratio", *_measured(contest, ratios)]:
        columns[column.replace("_ratio", " ratio")] = cells(column)
    return columns


def metric_tables(report: Report, contest: Contest) -> Iterator[tuple[list[str], Columns]]:
    """The workload's own tables: the names of the timed rows, and their figures."""
    rows = [row for row in contest.rows if row.get("samples")]
    for columns in (_measured(contest, table) for table in contest.tables):
        if rows and columns:
            cells = {heading(name): [spell(row.get(name)) for row in rows] for name in columns}
            yield [row_name(report, row) for row in rows], cells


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


def _measured(contest: Contest, columns: Sequence[str]) -> list[str]:
    return [name for name in columns if any(row.get(name) is not None for row in contest.rows)]


def heading(column: str) -> str:
    return (
        column.replace("_per_s", "/s")
        .replace("gb/", "GB/")
        .replace("_gib", " GiB")
        .replace("_", " ")
    )


def spell(value: object) -> str:
    return figure(value) if isinstance(value, float) else "" if value is None else str(value)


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
        found.setdefault(contest.setting["device"], {}).update(dict.fromkeys(versions))
    return dict(found)


def footnotes(report: Report) -> list[str]:
    timed = [contest for contest in report.contests if not contest.setting["find_max"]]
    baselines = ", ".join(dict.fromkeys(contest.baseline for contest in timed))
    return [
        f"speedup: over {baselines}. "
        * bool(timed)
        + "floor ratio: time over the device's limit for this work. "
        "extra: memory beyond the inputs and outputs."
        + " Ranks: the slowest's time, its spread from the fastest's, and the largest memory."
        * (SPREAD in report.metric_columns),
        *(f"{device}: {', '.join(versions)}." for device, versions in stacks(report).items()),
    ]
