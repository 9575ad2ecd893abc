"""The sweeps among one workload's contests on one device, whichever launches they came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bench.core.point import as_typed, distinguishing_keys
from bench.report.rows import Contest

Settings = dict[Contest, dict[str, str]]  # the swept keys' values, as typed


@dataclass(frozen=True)
class Curve:
    keys: list[str]  # the axis, and those that move with it
    held: list[str]  # the other swept keys
    contests: list[Contest]  # along the axis

    @property
    def values(self) -> list[Any]:
        return [contest.setting.get(self.keys[0]) for contest in self.contests]

    @property
    def is_numeric(self) -> bool:
        return _are_numbers(self.keys[0], self.contests)


def swept_keys(contests: Sequence[Contest]) -> list[str]:
    models = {contest.setting["model"] for contest in contests}
    return ["model"] * (len(models) > 1) + distinguishing_keys(c.setting for c in contests)


def find_curves(contests: Sequence[Contest]) -> list[Curve]:
    curves = list(_curves_among(contests))
    # Keys that one sweep walks together may be independent in another.
    covered = {contest for curve in curves for contest in curve.contests}
    if curves and (rest := [contest for contest in contests if contest not in covered]):
        curves += _curves_among(rest, swept_keys(contests))
    return sorted(curves, key=lambda curve: not curve.is_numeric)


def _curves_among(contests: Sequence[Contest], keys: Sequence[str] = ()) -> Iterator[Curve]:
    keys = keys or swept_keys(contests)
    settings = {c: {key: as_typed(c.setting.get(key)) for key in keys} for c in contests}
    drawn: set[frozenset[Contest]] = set()
    for axis in keys:
        if axis == "find_max":
            continue
        alone = _along([axis], settings)
        zipped = _along([axis, *_followers(axis, settings)], settings)
        for curve in max(alone, zipped, key=lambda found: sum(len(c.contests) for c in found)):
            if (members := frozenset(curve.contests)) not in drawn:
                drawn.add(members)
                yield curve


def _followers(axis: str, settings: Settings) -> list[str]:
    """The keys that the axis decides. A line must not run from one model to another."""
    contests = list(settings)
    is_line = _are_numbers(axis, contests)
    count = len({values[axis] for values in settings.values()})
    return [
        key
        for key in settings[contests[0]]
        if key not in (axis, "find_max")
        and len({(values[axis], values[key]) for values in settings.values()}) == count
        and (not is_line or _are_numbers(key, contests))
    ]


def _along(moving: list[str], settings: Settings) -> list[Curve]:
    held = [key for key in next(iter(settings.values())) if key not in moving]
    groups: dict[tuple[str, ...], list[Contest]] = {}
    for contest, values in settings.items():
        groups.setdefault(tuple(values[key] for key in held), []).append(contest)
    curves = []
    for group in groups.values():
        if len({settings[contest][moving[0]] for contest in group}) > 1:
            if _are_numbers(moving[0], group):
                group.sort(key=lambda contest: contest.setting[moving[0]])
            keys = [key for key in moving if len({settings[c][key] for c in group}) > 1]
            curves.append(Curve(keys, held + [key for key in moving if key not in keys], group))
    return curves


def _are_numbers(key: str, contests: Sequence[Contest]) -> bool:
    return all(type(contest.setting.get(key)) in (int, float) for contest in contests)
