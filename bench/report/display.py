"""What a reader is shown of a contest, in the terminal and in Markdown alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bench.core.point import as_typed
from bench.report.rows import Contest, Report, is_ranked
from bench.report.text import figure

SPREAD = "rank_spread_ms"
FLAG_MEANINGS = {
    "few_samples": "under 6 samples, so the interval is only their range",
    "not_interleaved": "timed apart from its peers, so drift can favour either",
    "other_processes": "other processes used the device during timing",
    "peak_is_bound": "the inputs or the reference set the process's peak, so its own is no higher",
    "recompiled": "a timed call included compilation",
    "shared_device": "ranks took turns on a GPU, so this shows correctness and is not ranked",
    "single_call": "the checked first call is the only sample, less its compile time",
    "throttled": "a power or heat limit lowered the clocks during the rounds",
    "unmonitored": "the driver would not say whether the device was throttled or shared",
}


def title(report: Report, contest: Contest) -> str:
    setting = contest.setting
    typed = [key for key in contest.typed_keys if key not in ("workload", "model", "hardware")]
    keys = dict.fromkeys(["seq_len", "batch_size", "dtype", *typed, *report.setting_columns])
    values = [f"{key}={as_typed(setting[key])}" for key in keys if setting.get(key) is not None]
    return f"{setting['workload']} {setting['model']} {' '.join(values)} on {setting['device']}"


def row_name(report: Report, row: dict[str, Any]) -> str:
    """With whatever tells it from other rows of that name, in any contest."""
    name = row["implementation"]
    details = [
        f"{column.removeprefix('entry.')}={as_typed(row.get(column))}"
        for column in report.entry_columns.get(name, ())
    ]
    return " ".join([name, *details])


def figures(report: Report, contest: Contest, row: dict[str, Any]) -> dict[str, str]:
    """By heading, whose first word is the quantity and the rest its unit."""

    def cell(column: str, spell: Callable[[float], str] = "{:.2f}".format) -> str:
        return "" if row.get(column) is None else spell(row[column])

    unit, per_ms = contest.time_unit

    def time(column: str) -> str:
        return cell(column, lambda ms: figure(ms * per_ms))

    low, high = time("ci_low_ms"), time("ci_high_ms")
    spread = {f"spread {unit}": time(SPREAD)} if _measured(contest, [SPREAD]) else {}
    ratios = [
        column
        for column in _measured(contest, report.metric_columns)
        if column.endswith("_ratio") and not column.endswith("_floor_ratio")
    ]
    axis = contest.setting["find_max"]
    largest = cell(axis, str) if row.get("status") == "ok" else ""
    return {
        **({f"max {axis}": largest} if axis else {}),
        f"median {unit}": time("median_ms"),
        "interval 95%": low and f"{low}-{high}",
        **spread,
        "n": cell("samples", str),
        "peak GiB": cell("peak_memory_gib"),
        "extra GiB": cell("extra_memory_gib"),
        **({} if axis else {"speedup": cell("speedup")}),
        **{column.replace("_ratio", " ratio"): cell(column) for column in ["floor_ratio", *ratios]},
    }


def metric_tables(report: Report, contest: Contest) -> Iterator[list[dict[str, str]]]:
    """The workload's own tables: of each timed row, its cells by heading."""
    rows = [row for row in contest.rows if row.get("samples")]
    for columns in (_measured(contest, table) for table in contest.tables):
        if rows and columns:
            yield [
                {"implementation": row_name(report, row)}
                | {_heading(column): _spell(row.get(column)) for column in columns}
                for row in rows
            ]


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


def _heading(column: str) -> str:
    return (
        column.replace("_per_s", "/s")
        .replace("gb/", "GB/")
        .replace("_gib", " GiB")
        .replace("_", " ")
    )


def _spell(value: object) -> str:
    return figure(value) if isinstance(value, float) else "" if value is None else str(value)


def flags_of(row: dict[str, Any]) -> list[str]:
    return [flag for flag in row["flags"].split(",") if flag]


def ties_winner(contest: Contest, row: dict[str, Any]) -> bool:
    """Whether the intervals overlap, so that the order is not settled."""
    if (axis := contest.setting["find_max"]) and row[axis] != contest.rows[0][axis]:
        return False
    low, high = row.get("ci_low_ms"), contest.rows[0].get("ci_high_ms")
    return is_ranked(row) and not row["winner"] and bool(low and high and low <= high)


def footnotes(report: Report) -> list[str]:
    timed = [contest for contest in report.contests if not contest.setting["find_max"]]
    baselines = ", ".join(dict.fromkeys(contest.baseline for contest in timed))
    stacks: dict[str, dict[str, None]] = {}
    for contest in report.contests:
        versions = (f"{name} {version}" for name, version in contest.versions.items())
        stacks.setdefault(contest.setting["device"], {}).update(dict.fromkeys(versions))
    return [
        f"speedup: over {baselines}. "
        * bool(timed)
        + "floor ratio: time over the device's limit for this work. "
        "extra: memory beyond the inputs and outputs."
        + " Ranks: the slowest's time, its spread from the fastest's, and the largest memory."
        * (SPREAD in report.metric_columns),
        *(f"{device}: {', '.join(versions)}." for device, versions in stacks.items()),
    ]
