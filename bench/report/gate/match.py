"""Which row of the old results answers to which of the new."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bench.report.pool import Pool
from bench.report.rows import Contest, Report, Row, differing_keys
from bench.report.runs import Run, as_key

PLACE_KEYS = ("hardware", "device")


@dataclass(frozen=True, eq=False)
class Side:
    """A row of one set of results."""

    contest: Contest
    row: Row
    pool: Pool

    @cached_property
    def point(self) -> dict[str, Any]:
        """What is computed, wherever and with whatever versions."""
        setting = self.contest.setting.items()
        point = {k: v for k, v in setting if k not in PLACE_KEYS and not k.startswith("versions.")}
        return point | {"measure.cold_l2": self.row["measure.cold_l2"]}

    @cached_property
    def place(self) -> str:
        return as_key([self.row[key] for key in PLACE_KEYS])

    @cached_property
    def variant(self) -> str:
        """The whole point, and the entry's parameters."""
        entry = {k: v for k, v in self.pool[-1].entry.items() if k.startswith("entry.")}
        return as_key([self.point, entry])

    @property
    def circumstances(self) -> dict[str, Any]:
        return self.contest.setting | self.pool[-1].entry


@dataclass(frozen=True)
class Pair:
    old: Side | None
    new: Side | None

    @property
    def either(self) -> Side:
        side = self.new or self.old
        assert side
        return side

    @property
    def took_turns(self) -> bool:
        """Whether the two sides' runs overlap in time."""
        pools = [side.pool for side in (self.old, self.new) if side]
        return max(p[0].origin.started for p in pools) < min(p[-1].origin.started for p in pools)

    @cached_property
    def paired_runs(self) -> list[tuple[Run, Run]]:
        """The old and new runs that `rlsweep ab` made together."""
        olds = (
            {run.origin.pair: run for run in self.old.pool if run.origin.pair} if self.old else {}
        )
        news = self.new.pool if self.new else []
        return [(olds[run.origin.pair], run) for run in news if run.origin.pair in olds]

    @property
    def crosses_devices(self) -> bool:
        return bool(self.old and self.new and self.old.row["device"] != self.new.row["device"])


def match_rows(old: Report, new: Report, warn: Callable[[str], None]) -> list[Pair]:
    """Every row once: in the order of the new results, and then those that only the old have."""
    sides = _newest("OLD", old, warn), _newest("NEW", new, warn)
    known = _keys_known_to_both(*sides)
    groups: dict[str, tuple[list[Side], list[Side]]] = {}
    for index in (1, 0):
        for side in sides[index]:
            shared = {key: side.point.get(key) for key in known[_family(side)]}
            key = as_key([shared, side.row["implementation"]])
            groups.setdefault(key, ([], []))[index].append(side)
    return [pair for group in groups.values() for pair in _pair_off(*group)]


def _newest(label: str, report: Report, warn: Callable[[str], None]) -> list[Side]:
    """Of rows that differ only in their versions or code."""
    alike: dict[tuple[str, ...], list[Side]] = {}
    for contest in report.contests:
        for row, pool in zip(contest.rows, contest.pools, strict=True):
            side = Side(contest, row, pool)
            alike.setdefault((row["implementation"], side.place, side.variant), []).append(side)
    several = [[side.circumstances for side in sides] for sides in alike.values() if sides[1:]]
    if several:
        keys = dict.fromkeys(key for found in several for key in differing_keys(found))
        warn(
            f"{label} has {len(several)} of its rows more than once, with another "
            f"{', '.join(keys) or 'size'}; the newest of each is compared"
        )
    return [max(sides, key=lambda s: s.pool[-1].origin.started) for sides in alike.values()]


def _family(side: Side) -> tuple[str, str]:
    return side.row["workload"], side.row["model"]


def _keys_known_to_both(*sides: Sequence[Side]) -> Mapping[tuple[str, str], set[str]]:
    """A setting that a later release added must not keep its rows from the earlier ones."""
    known: dict[tuple[str, str], set[str]] = {}
    for rows in sides:
        keys: dict[tuple[str, str], set[str]] = {}
        for side in rows:
            keys.setdefault(_family(side), set()).update(side.point)
        known |= {family: found & known.get(family, found) for family, found in keys.items()}
    return known


def _pair_off(olds: list[Side], news: list[Side]) -> Iterator[Pair]:
    """The most alike first, and only where there is no doubt."""
    likenesses: list[Callable[[Side], object]] = [
        lambda side: (side.place, side.variant),
        lambda side: side.place,
        lambda side: side.variant,
        lambda side: None,
    ]
    for likeness in likenesses:
        groups: dict[object, tuple[list[Side], list[Side]]] = {}
        for index, sides in ((1, news), (0, olds)):
            for side in sides:
                groups.setdefault(likeness(side), ([], []))[index].append(side)
        olds, news = [], []
        for left, right in groups.values():
            if len(left) == len(right) == 1:
                yield Pair(left[0], right[0])
            else:
                olds += left
                news += right
    yield from (Pair(None, side) for side in news)
    yield from (Pair(side, None) for side in olds)
