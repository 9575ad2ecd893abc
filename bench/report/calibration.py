"""What the launches of `bench.calibrate` show, beside what they should."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from bench.report.display import Columns
from bench.report.gate.estimate import Reading, Rule, deviation
from bench.report.gate.resample import FEWEST_CAUGHT, MOST_FALSE_ALARMS, SLOWDOWN, resample
from bench.report.gate.verdicts import DEFAULT_THRESHOLD, noise_floor
from bench.report.rows import Report, Row, is_ranked
from bench.report.runs import Run
from bench.report.text import figure

TWINS = ("twin_a", "twin_b")
TWIN_TOLERANCE = 0.01
LONG_KERNEL_MS = 0.14  # about 150 µs, as the GPU's clock decides
TOLERANCES = {"short": 0.1, "long": 0.02}
EVENT_RESOLUTION_MS = 0.0005  # as CUDA documents cudaEventElapsedTime
PEERS = {
    "do_bench_ms": "do_bench",
    "do_bench_cudagraph_ms": "do_bench cudagraph",
    "torch_benchmark_ms": "torch benchmark",
}
REPLICATES = (1, 3, 5, 10, 20, 30, 50)

Process = dict[str, Run]  # by implementation


@dataclass(frozen=True)
class Section:
    title: str
    columns: Columns
    conclusion: str
    is_met: bool | None  # None where nothing could be measured


def timers(report: Report) -> Section:
    rows = [
        row | {"kernel_ms": kernel.ms / kernel.calls}  # CUPTI can drop some of the launches
        for contest in report.contests
        for row, pool in zip(contest.rows, contest.pools, strict=True)
        for kernel in pool[-1].top_kernels[:1]
        if is_ranked(row)
    ]
    rows.sort(key=lambda row: (not row["workload.graph"], row["seq_len"]))
    verdicts = [_timer_verdict(row) for row in rows]
    columns = {
        "our timer": [
            f"graph of {row['workload.repeats']}" if row["workload.graph"] else "events"
            for row in rows
        ],
        "CUPTI µs": [figure(1e3 * row["kernel_ms"]) for row in rows],
        **{
            name: [f"{_error(row, column):+.2%}" for row in rows]
            for column, name in {"median_ms": "ours", **PEERS}.items()
        },
        "target": verdicts,
    }
    conclusion = (
        f"Target, for graphs: within {TOLERANCES['short']:.0%}, within {TOLERANCES['long']:.0%} "
        "from 150 µs, and at least as close as each other timer. A gap below the events' "
        f"resolution, {1e3 * EVENT_RESOLUTION_MS:g} µs in a sample, is a tie and meets it."
    )
    is_met = len(rows) == len(report.rows) and set(verdicts) <= {"met", "tied", ""}
    return Section("Timers against CUPTI's kernel times", columns, conclusion, is_met)


def twins(orders: Mapping[str, Sequence[Process]]) -> Section:
    first, second = TWINS
    shifts = [[_log(run[second]) - _log(run[first]) for run in runs] for runs in orders.values()]
    are_met = [abs(fmean(found)) <= math.log1p(TWIN_TOLERANCE) for found in shifts]
    columns = {
        "order": list(orders),
        "runs": [str(len(found)) for found in shifts],
        "mean difference": [f"{math.expm1(fmean(found)):+.2%}" for found in shifts],
        "worst run": [f"{math.expm1(max(found, key=abs)):+.2%}" for found in shifts],
        "target": ["met" if is_met else "missed" for is_met in are_met],
    }
    conclusion = f"Target: a mean within {TWIN_TOLERANCE:.0%}, in either order."
    return Section("One implementation under two names", columns, conclusion, all(are_met))


def gate(processes: Sequence[Process]) -> Section:
    names = [name for name in processes[0] if all(name in found for found in processes)]
    readings = [[Reading.of(found[name]) for name in names] for found in processes]
    floor = noise_floor([run for found in processes for run in found.values()])
    rule = Rule(DEFAULT_THRESHOLD, len(names), floor)
    rates = [resample(readings, count, rule) for count in REPLICATES if 2 * count <= len(readings)]
    columns = {
        "replicates a side": [str(found.replicates) for found in rates],
        "false alarms": [f"{found.false_alarms:.1f}" for found in rates],
        f"{SLOWDOWN:.0%} slowdowns caught": [f"{found.caught:.1f}" for found in rates],
        "target": ["met" if found.are_good else "missed" for found in rates],
        "without turns": [f"{found.false_alarms_in_a_row:.1f}" for found in rates],
    }
    enough = [found.replicates for found in rates if found.are_good]
    noise = max(deviation(row) for row in zip(*readings, strict=True))
    conclusion = (
        f"Target: at most {MOST_FALSE_ALARMS} and at least {FEWEST_CAUGHT}. "
        + (f"Use measure.replicates={enough[0]}. " if enough else "It needs more --runs. ")
        + f"Processes differ by {noise:.2%}; of a single run the gate assumes {floor:.0%}, "
        "or --noise-floor. The last column has the false alarms where one side runs first."
    )
    title = f"The gate, in 100 comparisons of {len(names)} rows, from {len(readings)} runs"
    return Section(title, columns, conclusion, bool(enough))


def processes_of(report: Report) -> Iterator[Process]:
    """Those in which all the implementations that ever ran were measured, oldest first."""
    found: dict[str, Process] = {}
    for contest in report.contests:
        for row, pool in zip(contest.rows, contest.pools, strict=True):
            for run in pool if is_ranked(row) else ():
                found.setdefault(run.origin.id, {})[run.name] = run
    names = sorted({name for process in found.values() for name in process})
    for process in sorted(
        found.values(), key=lambda runs: next(iter(runs.values())).origin.started
    ):
        if len(process) == len(names):
            yield {name: process[name] for name in names}


def _log(run: Run) -> float:
    return Reading.of(run).log


def _error(row: Row, column: str) -> float:
    return float(row[column] / row["kernel_ms"] - 1)


def _timer_verdict(row: Row) -> str:
    if not row["workload.graph"]:
        return ""
    ours = abs(_error(row, "median_ms"))
    if ours > TOLERANCES["long" if row["kernel_ms"] >= LONG_KERNEL_MS else "short"]:
        return "missed"
    behind_ms = (ours - min(abs(_error(row, peer)) for peer in PEERS)) * row["kernel_ms"]
    if behind_ms <= 0:
        return "met"
    return "tied" if behind_ms * row["workload.repeats"] < EVENT_RESOLUTION_MS else "not closest"
