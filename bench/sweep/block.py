"""A block of a sweep: axes to combine, less the points that are excluded."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bench.core.errors import suggest
from bench.core.point import DTYPE_ALIASES
from bench.core.sizes import read_size
from bench.sweep.setting import Setting, error_at

MAX_POINTS = 100_000

Column = Sequence[Setting]  # the values of one key
Axis = Sequence[Column]  # columns of one length, walked together


@dataclass(frozen=True)
class Exclusion:
    values: Mapping[str, Sequence[object]]  # a point goes if each key has one of its values
    origin: str


@dataclass(frozen=True)
class Block:
    axes: Sequence[Axis] = field(default_factory=list)  # a fixed key is an axis of one value
    exclusions: Sequence[Exclusion] = field(default_factory=list)

    @property
    def size(self) -> int:
        """Before exclusions."""
        return math.prod(len(axis[0]) for axis in self.axes)

    def overridden_by(self, later: "Block") -> "Block":
        """A key of `later` leaves the axis that it had here, a zipped one too."""
        axes = list(self.axes)
        for axis in later.axes:
            columns = []
            for column in axis:
                replaced = [old for kept in axes for old in kept if _replaces(column[0], old[0])]
                if replaced:
                    axes = [[old for old in kept if old is not replaced[-1]] for kept in axes]
                    axes = [kept for kept in axes if kept]
                columns.append(_with_prefix(column, replaced[-1][0].prefix if replaced else ""))
            axes.append(columns)
        return Block(axes, [*self.exclusions, *later.exclusions])

    def points(self) -> Iterator[Sequence[Setting]]:
        """The last axis changes fastest, as in Hydra."""
        excluded = self._excluded()
        for rows in itertools.product(*(zip(*axis, strict=True) for axis in self.axes)):
            settings = [setting for row in rows for setting in row]
            values = {found.key: found.value for found in settings}
            if not any(
                tuple(_comparable(values[key]) for key in keys) in combinations
                for keys, combinations in excluded.items()
            ):
                yield settings

    def _excluded(self) -> dict[tuple[str, ...], set[tuple[object, ...]]]:
        """As sets, so that many exclusions cost a point no more than one."""
        taken = self._values()
        excluded: dict[tuple[str, ...], set[tuple[object, ...]]] = {}
        for exclusion in self.exclusions:
            keys = tuple(sorted(exclusion.values))
            choices = [taken[key] & set(map(_comparable, exclusion.values[key])) for key in keys]
            excluded.setdefault(keys, set()).update(itertools.product(*choices))
        return excluded

    def _values(self) -> dict[str, set[object]]:
        return {
            column[0].key: {_comparable(setting.value) for setting in column}
            for axis in self.axes
            for column in axis
        }

    def idle_exclusions(self) -> Iterator[str]:
        """Warnings of values that no point has, which are often slips."""
        taken = self._values()
        for exclusion in self.exclusions:
            for key, values in exclusion.values.items():
                for value in values:
                    if _comparable(value) not in taken[key]:
                        yield f"{exclusion.origin}: exclude: {key} is never {value} in this file"


def require_axes(exclusions: Sequence[Exclusion], axes: Sequence[str]) -> None:
    for exclusion in exclusions:
        for key in exclusion.values:
            if key not in axes:
                advice = suggest(key, axes) if axes else "this block has none"
                raise error_at(
                    exclusion.origin, f"exclude: {key} is no axis of grid or zip; {advice}"
                )


def _replaces(new: Setting, old: Setting) -> bool:
    """Hydra merges mappings, and deletes what is there by then, so those keep both."""
    stacks = isinstance(new.value, dict) or "~" in (new.prefix, old.prefix)
    return new.key == old.key and not stacks


def _with_prefix(column: Column, prefix: str) -> Column:
    """A key that needed `+` still does when its value is replaced."""
    if column[0].prefix or not prefix:
        return column
    return [replace(setting, prefix=prefix) for setting in column]


def _comparable(value: object) -> object:
    """The same for all spellings of a value."""
    if (size := read_size(value)) is not None:
        return size
    if isinstance(value, str):
        return DTYPE_ALIASES.get(value.lower(), value.lower())
    return repr(value) if isinstance(value, list | dict) else value
