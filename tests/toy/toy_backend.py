"""A backend with no framework: its GPUs are made up, and its memory is a ledger."""

import os
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

from bench.core.backend import Ceilings, Device, Kernel, Sample
from bench.core.errors import InputError

PRELOAD = ()
PRELOAD_ENV = {}
MEMORY_BYTES = 2**30
ledger = SimpleNamespace(peak_bytes=0, joules=0, held_bytes={}, forget_peak=lambda: None)
keeping_forkable = nullcontext


def allocate(size):
    if size > MEMORY_BYTES:
        raise MemoryError(f"{size} bytes")
    ledger.peak_bytes = size


def open_backend(hardware):
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if gpu == "absent":
        raise InputError("finds no GPU")
    name = "Other" if gpu == "other" else os.environ.get("TOY_DEVICE", "Toy")
    kind = "cpu" if hardware.device == "cpu" else "gpu"
    return Backend(Device(kind, name, MEMORY_BYTES, {"toy": os.environ.get("TOY_VERSION", "1")}))


def note(event):
    """Where a test asks for them."""
    if path := os.environ.get("TOY_EVENTS"):
        with Path(path).open("a") as file:
            print(event, file=file)


class EnergyMeter:
    def __enter__(self):
        self.before_j = ledger.joules
        return self

    def __exit__(self, *error):
        self.joules = ledger.joules - self.before_j


class Replay:
    def __init__(self, backend, call):
        self.backend, self.call = backend, call

    def __call__(self):
        note("replay")
        return self.backend.time(self.call)

    def repeat(self, times):
        note("burst")
        for _ in range(times):
            self.call()


class Backend(SimpleNamespace):
    timer = "perf_counter"
    replay_timer = "replay"

    def __init__(self, device):
        self.device = device
        self.uuids = [f"GPU-{os.environ.get('CUDA_VISIBLE_DEVICES', '0')}"]

    def time(self, call):
        started_s = time.perf_counter()
        outputs = call()
        return Sample(1e3 * (time.perf_counter() - started_s), {}), outputs

    def record(self, call):
        return Replay(self, call)

    def flush_cache(self):
        note("flush")
        allocate(MEMORY_BYTES)

    def meter_energy(self):
        return EnergyMeter() if "TOY_EVENTS" in os.environ else None

    @contextmanager
    def trace(self, path):
        note("trace")
        yield [Kernel("long", 8, 6.0), Kernel("short", 4, 2.0)]

    @contextmanager
    def meter_memory(self):
        ledger.peak_bytes = 0
        yield ledger

    def limit_memory(self, limit_bytes):
        return nullcontext()

    def measure_ceilings(self, dtype):
        return Ceilings(1e9, 1e9, 1e9)

    def monitor(self):
        return SimpleNamespace(poll=lambda: None, flags=set)

    def is_out_of_memory(self, error):
        return isinstance(error, MemoryError)

    def has_fast_gemm(self, dtype):
        return True

    def is_usable(self):
        return True

    def compile_ms(self):
        return 0.0

    def size_of(self, outputs):
        return 0

    def release_memory(self):
        return 0
