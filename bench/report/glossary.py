"""What a report's workloads, columns, statuses and flags mean, in words."""

from collections.abc import Iterable
from functools import cache

import yaml

from bench.core.files import shipped_folder
from bench.report.columns import ENERGY, INTERVAL, SPREAD, term_of
from bench.report.rows import Report

Terms = list[tuple[str, str]]  # each with its meaning

# These mean the same in every workload.
COMMON_MEANINGS = {
    "median_ms": "the median time of one call",
    INTERVAL: "the range that holds the true median, with 95% confidence",
    SPREAD: "the slowest rank's time less the fastest's; a row has the slowest's time and the "
    "largest memory",
    "samples": "the number of timed calls",
    "runs": "the number of processes that those calls came from",
    "peak_memory_gib": "the most memory in use during a call, with the inputs and outputs",
    "extra_memory_gib": "that peak less the inputs and outputs",
    ENERGY: "the energy that the GPUs used for one call",
    "speedup": "the baseline's median divided by this row's; above 1 is faster",
    "floor_ratio": "the median divided by the floor, the least time that the device's measured "
    "arithmetic and memory speeds allow; 1 is ideal",
}
# The harness makes these for any workload that asks, and the workload can say more.
METRIC_MEANINGS = {
    "mfu": "model FLOPs utilisation: the useful arithmetic in a second, as a share of the "
    "device's measured rate for matrix products",
    "compile_ms": "the time spent compiling, before any call was timed",
    "kernel_ms": "the sum of the kernels' times in one traced call",
}
STATUS_MEANINGS = {
    "ok": "it passed the check against a reference",
    "wrong": "it failed the check, so it is not ranked",
    "oom": "it ran out of memory",
    "unavailable": "it lacks a library or a device here, or does not support this point",
    "error": "it raised an error",
    "crashed": "its process died",
    "timeout": "a call ran past timeout_s",
}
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
NAME_MEANINGS = {
    "code": "a digest of the source files that a row ran",
    "versions": "the release of a library that a row ran with",
}


def flag_meaning(flag: str) -> str:
    return FLAG_MEANINGS.get(flag, "see the result")


class Glossary:
    """The texts that a report's results carry. For older results, those that rlsweep ships."""

    def __init__(self, report: Report) -> None:
        self._descriptions: dict[str, str] = {}
        self._written: dict[str, dict[str, str]] = {}
        self._derived: dict[str, dict[str, str]] = {}
        seen: set[tuple[object, ...]] = set()
        for contest in sorted(report.contests, key=lambda contest: contest.latest.started):
            workload, origin = contest.setting["workload"], contest.latest
            description, glossary = origin.description, origin.glossary
            if not (description and glossary):
                shipped = _shipped_texts(workload, origin.target)
                description, glossary = description or shipped[0], glossary or shipped[1]
            if description:
                self._descriptions[workload] = description
            self._written.setdefault(workload, {}).update(glossary)
            for *_, run in contest.pools:
                names = run.phases, run.moments, run.yardsticks, tuple(run.origin.counts)
                if (workload, names) not in seen:
                    seen.add((workload, names))
                    self._derived.setdefault(workload, {}).update(_derived(*names))

    def description(self, workload: str) -> str:
        return self._descriptions.get(workload, "")

    def meaning(self, workload: str, key: str) -> str:
        written, derived = self._written[workload], self._derived[workload]
        known = (source.get(key) for source in (written, COMMON_MEANINGS, derived, METRIC_MEANINGS))
        return next(
            filter(None, known), f"the workload's own {key}; see its documentation"
        ).removesuffix(".")

    def own_terms(self, chapter: Report, columns: Iterable[str]) -> Terms:
        """Explains what is particular to one workload: its settings, names and these columns."""
        first = chapter.contests[0].setting
        workload, written = first["workload"], self._written[first["workload"]]
        settings = [key for key in written if key in first]
        own = [key for key in columns if key in written or key not in COMMON_MEANINGS]
        return [
            *((key, self.meaning(workload, key)) for key in settings),
            *((term_of(key), self.meaning(workload, key)) for key in own if key not in settings),
            *name_terms(chapter),
        ]


def common_terms(columns: Iterable[str]) -> Terms:
    shown = set(columns)
    return [(term_of(key), meaning) for key, meaning in COMMON_MEANINGS.items() if key in shown]


def name_terms(chapter: Report) -> Terms:
    keys = dict.fromkeys(key for keys in chapter.name_columns.values() for key in keys)
    return [
        (f"{key}=", f"{meaning}. It tells apart rows that have the same name at one point")
        for key in keys
        if (meaning := NAME_MEANINGS.get(key.partition(".")[0]))
    ]


@cache
def _shipped_texts(name: str, target: str) -> tuple[str, dict[str, str]]:
    """Reads them from the shipped workload of this name and class, and the files it includes."""
    conf = shipped_folder("conf")
    file = next((file for file in conf.glob("workload/*.yaml") if file.stem == name), None)
    own = yaml.safe_load(file.read_bytes()) if file else {"workload": {}}
    if own["workload"].get("_target_") != target:
        return "", {}
    included = [conf / f"{item[1:]}.yaml" for item in own["defaults"] if str(item).startswith("/")]
    parts = [*(yaml.safe_load(file.read_bytes()) for file in included), own]
    meanings = (part["workload"].get("glossary", {}).items() for part in parts)
    return own["workload"]["description"], {key: text for items in meanings for key, text in items}


def _derived(
    phases: Iterable[str], moments: Iterable[str], yardsticks: Iterable[str], counts: Iterable[str]
) -> dict[str, str]:
    """Explains columns by how the harness made them, where the workload has no text for them."""
    meanings = {f"{name}_per_s": f"the {name} of one call, divided by its time" for name in counts}
    for name in phases:
        meanings |= {
            f"{name}_ms": f"the median time of the phase {name} in a call",
            f"{name}_step_ms": f"the time of the phase {name}, divided by its number of steps",
            f"{name}_floor_ratio": f"the floor ratio of the phase {name} alone",
            f"{name}_peak_gib": f"the most memory in use during the phase {name}",
        }
    for name in moments:
        meanings.setdefault(f"{name}_gib", f"the memory in use at the moment {name}")
    for name in yardsticks:
        meanings[f"{name}_ratio"] = f"the median divided by that of the bare {name} alone"
    return meanings
