"""Keeps one implementation's changes to the process from reaching the others."""

import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil

from bench.core.backend import BackendPackage
from bench.run.identity import is_local

BUSY_WINDOW_S = 0.05  # A thread's CPU time ticks in hundredths of a second.

# An import runs once, so what it switched is kept for every row of that module, across forks.
_import_changes: dict[str, dict[str, Any]] = {}


class Switches:
    """Gives each implementation its own global switches, and the harness the original ones."""

    def __init__(self, package: BackendPackage) -> None:
        self._package = package
        self._original = self._read()
        self._changes: dict[str, dict[str, Any]] = {}
        self._ever_changed: dict[str, set[str]] = {}
        self.are_stuck = False  # Some switch could not be put back.

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        if changes := self._changes.get(name):
            self._write(self._original | changes)
        try:
            yield
        finally:
            self._keep(name, self._differing(self._original))
            if self._changes[name]:
                self.are_stuck |= not self._write(self._original)

    @contextmanager
    def importing(self, name: str, target: str) -> Iterator[None]:
        module = target.rpartition(".")[0]
        self._keep(name, _import_changes.get(module, {}))
        with self.of(name):
            yield
        _import_changes[module] = self._changes[name]

    def changed_by(self, name: str) -> list[str]:
        return sorted(self._ever_changed.get(name, ()))

    def _keep(self, name: str, changes: dict[str, Any]) -> None:
        self._changes[name] = changes
        self._ever_changed.setdefault(name, set()).update(changes)

    def _read(self) -> dict[str, Any]:
        python = {"gc": gc.isenabled(), "cpu_affinity": os.sched_getaffinity(0)}
        return python | self._package.read_switches()

    def _differing(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: now for key, now in self._read().items() if now != values.get(key, now)}

    def _write(self, values: Mapping[str, Any]) -> bool:
        """Returns whether it worked. One switch can move another, so it makes two passes."""
        for _ in range(2):
            for key in self._differing(values):
                if key == "gc":
                    (gc.enable if values[key] else gc.disable)()
                elif key == "cpu_affinity":
                    os.sched_setaffinity(0, values[key])
                else:
                    self._package.set_switch(key, values[key])
        return not self._differing(values)


class Threads:
    """Finds new threads that run local code or keep a core busy. Libraries' idle pools pass."""

    def __init__(self) -> None:
        self._known = set(threading.enumerate())

    def newly_running(self) -> list[str]:
        """Returns the names of those that were started since the last look."""
        new = set(threading.enumerate()) - self._known
        self._known |= new
        if not new:
            return []
        before_s = _cpu_seconds()
        time.sleep(BUSY_WINDOW_S)
        used_s = {key: now_s - before_s.get(key, 0) for key, now_s in _cpu_seconds().items()}
        return sorted(
            thread.name
            for thread in new
            if _runs_local_code(thread) or used_s.get(thread.native_id, 0) > BUSY_WINDOW_S / 2
        )


def _cpu_seconds() -> dict[int | None, float]:
    return {found.id: found.user_time + found.system_time for found in psutil.Process().threads()}


def _runs_local_code(thread: threading.Thread) -> bool:
    top = sys._current_frames().get(thread.ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(top)] if top else []
    return any(is_local(f.f_globals.get("__name__", ""), f.f_code.co_filename) for f in frames)
