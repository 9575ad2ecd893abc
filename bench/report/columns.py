"""How a column of figures is headed and rounded for people. Files keep the exact values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from bench.report.rows import Contest, Row
from bench.report.text import amount, figure, hundredths, memory_text, memory_unit

INTERVAL = "ci_low_ms"  # The column of this key shows both ends.
SPREAD = "rank_spread_ms"
ENERGY = "energy_j"
TERMS = {
    INTERVAL: "95% interval", SPREAD: "spread", ENERGY: "energy", "samples": "n",
    "peak_memory_gib": "peak", "extra_memory_gib": "extra",
}  # fmt: skip


@dataclass(frozen=True)
class Column:
    key: str  # whose value sorts it
    heading: str
    spell: Callable[[Row], str]


def term_of(key: str) -> str:
    """Returns a column's heading without its unit."""
    words = key.removesuffix("_ms").removesuffix("_gib").replace("gb_per_s", "GB/s")
    return TERMS.get(key) or words.replace("_per_s", "/s").replace("_", " ")


def measured(keys: Iterable[str], rows: Sequence[Row]) -> list[str]:
    return [key for key in dict.fromkeys(keys) if any(row.get(key) is not None for row in rows)]


def column_of(key: str, contest: Contest, spans_points: bool = False) -> Column:
    """Over several points, sizes lie too far apart to share a unit, so each cell has its own."""
    term, (unit, per_ms) = term_of(key), contest.time_unit

    def headed(heading: str, spell: Callable[[float], str], factor: float = 1) -> Column:
        def cell(row: Row) -> str:
            value = row.get(key)
            if isinstance(value, int | float):
                return spell(value * factor)
            return "" if value is None else str(value)

        return Column(key, heading, cell)

    def interval(row: Row) -> str:
        ends = row.get(INTERVAL), row.get("ci_high_ms")
        return "-".join(figure(end * per_ms) for end in ends if end)

    if key == INTERVAL:
        return Column(key, term, interval)
    if key == ENERGY:
        return headed(f"{term} {'J' if per_ms == 1 else 'mJ'}", figure, per_ms)
    if key == "median_ms":
        return headed(f"{term} {unit}", figure, per_ms)
    if key.endswith("_ms"):
        return headed(f"{term} {unit}", partial(figure, most_decimals=3), per_ms)
    if key.endswith("_gib") and spans_points:
        return headed(f"{term} memory", memory_text)
    if key.endswith("_gib"):
        sizes = [size for row in contest.rows if isinstance(size := row.get(key), int | float)]
        size_unit, per_gib = memory_unit(max(sizes, default=0) or 1)
        return headed(f"{term} {size_unit}", hundredths, per_gib)
    if key == "mfu" or key.endswith("_share"):
        return headed(term, "{:.1%}".format)
    return headed(term, hundredths if key == "speedup" or key.endswith("_ratio") else amount)
