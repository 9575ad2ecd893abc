"""What passes between the supervisor and a worker."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from bench.core.point import Point
from bench.core.result import Outcome
from bench.run.entries import Entry


class Stage(Enum):
    """A worker's share of a point. It is split where a backend's memory peak cannot be reset."""

    WHOLE = auto()
    SOLVE = auto()  # the reference
    CHECK = auto()  # one implementation
    TIME = auto()  # all that were checked


@dataclass(frozen=True)
class Job:
    point: Point
    entries: list[Entry]
    outcomes: dict[str, Outcome]  # by name; blank, or else as checked
    single_call: bool  # the checked call is the only sample
    folder: Path
    repeats: int = 1  # of the work, in one call
    stage: Stage = Stage.WHOLE
    solution: bytes | None = None  # pickled, so that the launcher imports nothing for it
    scratch: Path | None = None  # shared by a point's stages


@dataclass(frozen=True)
class Step:
    """What the worker does next. If it dies or hangs there, `name` is to blame."""

    activity: str
    name: str | None = None  # None for work on behalf of all
    limited: bool = False  # an implementation's own code, under `timeout_s`


@dataclass(frozen=True)
class Solved:
    solution: bytes | None


@dataclass(frozen=True)
class Checked:
    """The outcome so far, of an implementation that is yet to be timed."""

    outcome: Outcome


@dataclass(frozen=True)
class Finished:
    outcome: Outcome


@dataclass(frozen=True)
class Apart:
    """This implementation needs a worker to itself."""

    name: str


@dataclass(frozen=True)
class Leaving:
    """The worker ends by choice; a new one takes on whatever is unfinished."""

    is_sound: bool = True  # whether it could still use its device
