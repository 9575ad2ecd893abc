"""A backend with no framework: its GPUs are made up, and its memory is a ledger."""

import os
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

from bench.core.backend import Ceilings, Device, Sample
from bench.core.errors import InputError

PRELOAD = ()
PRELOAD_ENV = {}
MEMORY_BYTES = 2**30
ledger = SimpleNamespace(peak_bytes=0, held_bytes={}, forget_peak=lambda: None)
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


class Backend(SimpleNamespace):
    timer = "perf_counter"

    def __init__(self, device):
        self.device = device

    def time(self, call):
        started_s = time.perf_counter()
        outputs = call()
        return Sample(1e3 * (time.perf_counter() - started_s), {}), outputs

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
