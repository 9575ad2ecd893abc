"""Builds an implementation from its entry, and turns its exceptions into a row's status."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from bench.core.backend import Backend, MemoryMeter, Sample
from bench.core.errors import InputError, Unavailable, describe, first_line
from bench.core.hardware import HardwareConfig
from bench.core.point import as_literal
from bench.core.result import Status
from bench.run.entries import Entry
from bench.run.identity import OWN_PACKAGES, is_local
from bench.run.worker import judge


def import_target(entry: Entry) -> None:
    """Imports ahead of building, so that a library's import counts as neither set-up nor memory."""
    get_object(entry.config["_target_"])


class Implementation:
    def __init__(self, entry: Entry) -> None:
        built = instantiate(as_literal(entry.config), _convert_="all")
        self.function: Callable[..., Any] = _as_plain_partial(built)
        if not callable(self.function):
            raise TypeError(f"its _target_ made a {type(self.function).__name__}, not a callable")
        self.replay: Callable[[], tuple[Sample, Any]] | None = None

    def capturing(self) -> AbstractContextManager[object]:
        """Returns the context in which its calls are to be recorded, if it has one."""
        context: AbstractContextManager[object] = getattr(self.function, "capturing", nullcontext)()
        return context

    @property
    def pids(self) -> list[int]:
        """Returns the processes that work for it, as a serving engine's do."""
        return list(getattr(self.function, "pids", ()))

    def add_process_memory(self, meter: MemoryMeter) -> None:
        """Adds what those processes hold, which no allocator of this one sees."""
        size = getattr(self.function, "process_bytes", 0)
        meter.peak_bytes += size
        meter.held_bytes = {moment: held + size for moment, held in meter.held_bytes.items()}

    def has(self, step: str) -> bool:
        return bool(getattr(self.function, step, None))

    def step(self, name: str, *arguments: object) -> None:
        """Runs `setup`, `reset` or `close`, where the implementation has it."""
        if method := getattr(self.function, name, None):
            method(*arguments)


def _as_plain_partial(built: Any) -> Any:
    """Hydra vets its partials' targets again at every call, for 0.1 ms that would be timed."""
    if not isinstance(built, partial):
        return built
    keywords = {name: _as_plain_partial(value) for name, value in built.keywords.items()}
    plain = partial(built.func, *map(_as_plain_partial, built.args), **keywords)
    vars(plain).update(vars(built))  # a factory may have given it `setup`
    return plain


def limiting_memory(backend: Backend, hardware: HardwareConfig) -> AbstractContextManager[None]:
    limit = hardware.memory_limit_bytes
    return nullcontext() if limit is None else backend.limit_memory(limit)


def require_within_limit(peak_bytes: int, hardware: HardwareConfig) -> None:
    if hardware.memory_limit_bytes is not None and peak_bytes > hardware.memory_limit_bytes:
        raise MemoryError(
            f"its peak of {peak_bytes / 2**30:.3g} GiB is past "
            f"hardware.memory_limit_gib={hardware.memory_limit_gib:g}"
        )


def classify(error: BaseException, entry: Entry, backend: Backend) -> tuple[Status, str]:
    while_building = isinstance(error, InstantiationException)
    while error.__cause__ and _is_hydra_wrapper(error):
        error = error.__cause__
    target = entry.config["_target_"]
    if isinstance(error, Unavailable):
        return Status.UNAVAILABLE, first_line(error)
    if isinstance(error, ModuleNotFoundError):
        if not entry.requires and f"{target}.".startswith(f"{error.name}."):
            return Status.ERROR, f"its _target_ {target} does not exist"
        advice = entry.install_line() if entry.requires else "install the package that has it"
        return Status.UNAVAILABLE, f"cannot import {error.name or first_line(error)}: {advice}"
    if backend.is_out_of_memory(error):
        subject = "its call fitted, but the check " if _arose_in_check(error) else ""
        return Status.OOM, f"{subject}ran out of memory: {describe(error)}"
    if while_building and isinstance(error, TypeError) and "required positional" in str(error):
        return Status.ERROR, f"{describe(error)}; a plain function needs _partial_: true"
    return Status.ERROR, describe(error) + _place_in(entry.top_module, error)


def classify_for_all(error: BaseException, backend: Backend) -> tuple[Status, str]:
    """Classifies a failure in the workload's own code, which every row of the point shares."""
    if isinstance(error, InputError):
        return Status.ERROR, str(error)
    if isinstance(error, Unavailable):
        return Status.UNAVAILABLE, str(error)
    status = Status.OOM if backend.is_out_of_memory(error) else Status.ERROR
    return status, f"in the inputs or the reference: {describe(error)}"


def _arose_in_check(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals is vars(judge) for frame, _ in frames)


def _place_in(top_module: str, error: BaseException) -> str:
    """Returns the last line of a user's own code that the error passed."""
    places = [
        f" ({Path(frame.f_code.co_filename).name}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if (package := frame.f_globals.get("__name__", "").partition(".")[0]) not in OWN_PACKAGES
        and (package == top_module or is_local(package, frame.f_code.co_filename))
    ]
    return places[-1] if places else ""


def _is_hydra_wrapper(error: BaseException) -> bool:
    return isinstance(error, InstantiationException) or (
        type(error) is ImportError and str(error).startswith("Error loading '")
    )
