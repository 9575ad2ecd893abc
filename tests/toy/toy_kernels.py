"""Implementations of the toy workload. Files in the current folder steer them."""

import ctypes
import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

import toy_backend


def double(value, point, token_bytes=0, wrong_from=None, longest=None):
    if longest and point.seq_len > longest:
        raise ValueError("too long for its grid")
    toy_backend.allocate(token_bytes * point.seq_len * point.batch_size)
    return (3 if wrong_from and point.seq_len >= wrong_from else 2) * value


def warm(value, point, joules):
    toy_backend.ledger.joules += joules
    time.sleep(0.001)
    return 2 * value


def too_large(*_):
    raise MemoryError


def too_large_to_check(value, point):
    return type("Output", (), {"__sub__": too_large})()


class WithProcesses:
    process_bytes = 2**30

    def __call__(self, value, point):
        return 2 * value


class Resetting:
    def reset(self):
        pass

    def __call__(self, value, point):
        return warm(value, point, 1)


def fragile(value, point):
    """Fails at the seed n for as long as there is a file such as `hangs-n`."""
    if Path(f"raises-{point.seed}").exists():
        raise ValueError("planted")
    if Path(f"segfaults-{point.seed}").exists():
        ctypes.string_at(0)
    if (note := Path(f"hangs-{point.seed}")).exists():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        note.write_text(f"{os.getpid()} {child.pid}\n")
        time.sleep(600)
    if (gate := Path(f"waits-{point.seed}")).exists():
        gate.write_text("waiting")
        while gate.exists():
            time.sleep(0.05)
    return 2 * value


class Occupies:
    """Raises if its GPU is in use, and waits until `company` GPUs have been."""

    def __init__(self, company):
        self.lock = Path(f"gpu-{os.environ['CUDA_VISIBLE_DEVICES']}").open("a")  # noqa: SIM115
        fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        while len(list(Path().glob("gpu-*"))) < company:
            time.sleep(0.05)

    def __call__(self, value, point):
        print("on", os.environ["CUDA_VISIBLE_DEVICES"])
        time.sleep(0.02)
        return 2 * value

    def close(self):
        self.lock.close()
