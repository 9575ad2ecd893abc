"""Tells launches that use the same device of each other. It never holds one back.

A launch has a shared lock on a file for each of its devices. The kernel says who else has one, and
drops a lock however its holder ends.
"""

import fcntl
import os
import socket
import struct
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bench.core.command import warn
from bench.core.files import safe_name
from bench.core.point import Point
from bench.run.messages import DeviceInfo

FOLDER_VARIABLE = "RLSWEEP_LOCK_DIR"
LOOK_INTERVAL_S = 1
FLOCK = struct.Struct("hhqqi4x")  # Linux's: the type, whence, start, length and process id


def devices_of(point: Point, info: DeviceInfo) -> list[str]:
    """Names the devices of this machine that a point will use, where its backend can tell."""
    if info.obstacle or info.device.kind == "gpu":
        return list(info.uuids[: point.hardware.devices_per_node])
    return [f"the {info.device.kind.upper()} of {socket.gethostname()}"]


@contextmanager
def announcing_use(devices: Iterable[str]) -> Iterator[None]:
    """Warns once of each other launch on these devices, whether it came first or comes later."""
    locks, told, is_over = dict[str, int](), set[int](), threading.Event()

    def look() -> None:
        for device, lock in locks.items():
            if (pid := _other_holder(lock)) is not None and pid not in told:
                told.add(pid)
                who = f"process {pid}" if pid > 0 else "in another container"
                warn(f"another launch ({who}) is using {device}; each disturbs the other's times")

    def watch() -> None:
        with suppress(OSError):  # The terminal has gone.
            while not is_over.wait(LOOK_INTERVAL_S):
                look()

    with ExitStack() as stack:
        for device in sorted(set(devices)):
            with suppress(OSError):  # A launch runs all the same.
                lock = _open_lock(device)
                stack.callback(os.close, lock)
                fcntl.lockf(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                locks[device] = lock
        look()
        watcher = threading.Thread(target=watch)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(is_over.set)
        yield


def _open_lock(device: str) -> int:
    """The file may be another user's, in a folder where anyone can put a link or a pipe."""
    folder = os.environ.get(FOLDER_VARIABLE) or tempfile.gettempdir()
    path = Path(folder, safe_name(f"rlsweep {device}.lock"))
    with suppress(FileExistsError), path.open("x") as file:
        os.fchmod(file.fileno(), 0o444)  # whatever the umask
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def _other_holder(lock: int) -> int | None:
    """Asks who would stand in the way of an exclusive lock."""
    question = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    kind, *_, pid = FLOCK.unpack(fcntl.fcntl(lock, fcntl.F_GETLK, question))
    return None if kind == fcntl.F_UNLCK else int(pid)
