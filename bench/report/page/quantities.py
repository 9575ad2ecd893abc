"""What a plot can show of a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from bench.report.rows import Contest, Row, is_ranked
from bench.report.text import figure, hundredths, memory_unit


@dataclass(frozen=True)
class Quantity:
    name: str
    title: str
    column: str
    unit: str  # as an axis says it
    factor: float = 1
    has_interval: bool = False
    limit: float | None = None  # that the device sets
    spell: Callable[[float], str] = hundredths

    def of(self, row: Row) -> float | None:
        """Only of rows that are ranked."""
        value = row.get(self.column) if is_ranked(row) else None
        return value and float(value * self.factor)

    def interval(self, row: Row) -> tuple[float, float]:
        value = self.of(row) or 0
        if not self.has_interval or row.get("ci_low_ms") is None:
            return value, value
        return row["ci_low_ms"] / row["median_ms"] * value, row["ci_high_ms"] / row[
            "median_ms"
        ] * value

    def is_in(self, contests: Sequence[Contest]) -> bool:
        return any(self.of(row) for contest in contests for row in contest.rows)


def time_of(contests: Sequence[Contest]) -> Quantity:
    times = [row["median_ms"] for contest in contests for row in contest.rows if is_ranked(row)]
    unit, per_ms = ("s", 1e-3) if min(times, default=0) >= 1000 else contests[0].time_unit
    spell = partial(figure, digits=3)
    return Quantity("time", "Time", "median_ms", f"median {unit}", per_ms, True, spell=spell)


def memory_of(contests: Sequence[Contest]) -> Quantity:
    peaks = [row["peak_memory_gib"] or 0 for contest in contests for row in contest.rows]
    unit, per_gib = memory_unit(max(peaks))
    return Quantity("memory", "Memory", "peak_memory_gib", f"peak {unit}", per_gib)


def quantities_of(contests: Sequence[Contest]) -> list[Quantity]:
    """Those that were measured. Under `find_max` each row has its own size, so only that."""
    if axis := contests[0].setting["find_max"]:
        wanted = [Quantity("largest", f"Largest {axis}", axis, axis, spell="{:,.0f}".format)]
    else:
        unit = "time over the floor"
        floor = Quantity("floor", "Distance from the floor", "floor_ratio", unit, 1, True, limit=1)
        wanted = [time_of(contests), memory_of(contests), floor]
    return [quantity for quantity in wanted if quantity.is_in(contests)]
