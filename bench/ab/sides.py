"""Starts both sides' launchers, and lets their workers take turns on the device."""

import os
import random
import socket
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from bench.ab.versions import Version
from bench.core.errors import InputError
from bench.run.identity import BENCH, OWN_PACKAGES
from bench.run.worker.turns import SAMPLE

Statuses = dict[str, str]  # by implementation


class Side:
    def __init__(
        self, version: Version, control: Connection, listener: socket.socket, log: Path
    ) -> None:
        self.version, self._control, self._listener, self._log = version, control, listener, log
        points = self._hear()  # each one's label, rows and devices, by key
        self.points: dict[str, tuple[str, list[str]]] = {k: v[:2] for k, v in points.items()}
        self.devices: set[str] = {device for point in points.values() for device in point[2:]}
        self.statuses: Statuses = {}
        self.request: bytes | None = None  # what its worker waits for; None once its run has ended

    def start(self, key: str, names: Collection[str], pair: int, in_turns: bool) -> None:
        self._control.send(
            (key, [*names], pair, self._listener.getsockname() if in_turns else None)
        )

    def await_idle(self) -> None:
        """Returns when its worker asks for a turn, or its run has ended."""
        if self._listener in wait([self._listener, self._control]):
            self._asker = self._listener.accept()[0]
            self.request = self._asker.recv(1)
        else:
            self.request, self.statuses = None, self._hear()

    def grant(self) -> None:
        self._asker.close()

    def _hear(self) -> Any:
        name = f"{self.version.side.upper()} ({self.version.given})"
        try:
            message = self._control.recv()
        except (EOFError, OSError):
            raise InputError(f"{name}: its launcher has died. Log: {self._log}") from None
        if isinstance(message, str):
            raise InputError(f"{name}: {message}")
        return message


@contextmanager
def open_side(
    version: Version, results: Path, scratch: Path, order: Mapping[str, Any]
) -> Iterator[Side]:
    """Returns once the side has planned its points and measured its device."""
    harness, log = scratch / f"{version.side}_harness", results / "launcher.log"
    harness.mkdir()
    for package in OWN_PACKAGES:
        (harness / package).symlink_to(BENCH.parent / package)
    results.mkdir(parents=True)
    places = {
        "root": version.root,
        "checkout": version.checkout,
        "harness": harness,
        "results": results,
    }
    about = {
        "side": version.side,
        "given": version.given,
        "commit": version.commit,
        "folder": str(version.folder),
        "python": version.python,
    }
    control, theirs = Pipe()
    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(scratch / f"{version.side}.socket"))
        listener.listen()
        try:
            with theirs, log.open("w") as output:
                process = subprocess.Popen(
                    [
                        version.python,
                        "-P",
                        Path(__file__).with_name("bootstrap.py"),
                        str(theirs.fileno()),
                    ],
                    cwd=version.folder,
                    env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    pass_fds=[theirs.fileno()],
                )
        except OSError as error:
            raise InputError(f"{version.given}: cannot be started: {error}") from None
        stack.callback(process.wait)
        stack.callback(process.terminate)
        stack.enter_context(control)
        with suppress(OSError):  # Its silence says more.
            control.send({**order, **{k: str(v) for k, v in places.items()}, "about": about})
        yield Side(version, control, listener, log)


def run_pair(
    sides: Sequence[Side], key: str, names: Collection[str], pair: int, in_turns: bool
) -> list[Statuses]:
    """Runs one point in a fresh worker of each side that has it, in an order drawn at random."""
    draw = random.Random(pair)
    sides = [side for side in sides if key in side.points and {*names} & {*side.points[key][1]}]
    for side in draw.sample(sides, len(sides)):
        side.start(key, names, pair, in_turns)
        if not in_turns:
            side.await_idle()
    if in_turns:
        for side in sides:
            side.await_idle()
    while waiting := [side for side in sides if side.request is not None]:
        if sampling := [side for side in waiting if side.request == SAMPLE]:
            for side in draw.sample(sampling, len(sampling)):
                side.grant()
                side.await_idle()
        else:  # What follows the rounds is not timed, so both do it at once.
            for side in waiting:
                side.grant()
            for side in waiting:
                side.await_idle()
    return [side.statuses for side in sides]
