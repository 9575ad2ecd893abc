"""What device a point will get, found in a worker so that the launcher never holds it."""

import os
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

from bench.core.backend import Backend, Ceilings, Device
from bench.core.errors import InputError, describe
from bench.core.point import HardwareConfig, Point
from bench.run.processes import Send, WorkerDied, start_worker

SURVEY_LIMIT_S = 600


@dataclass(frozen=True)
class Survey:
    device: Device
    dtype: str  # with `auto` resolved
    has_fast_gemm: bool
    ceilings: Ceilings


def open_backend(package: str, hardware: HardwareConfig) -> Backend:
    backend: Backend = import_module(package).open_backend(hardware)
    return backend


def survey(point: Point) -> Survey:
    return _survey(point.workload.backend, point.hardware, point.dtype or "auto")


@cache
def _survey(package: str, hardware: HardwareConfig, dtype: str) -> Survey:
    try:
        with start_worker(package, Path(os.devnull), _measure, package, hardware, dtype) as worker:
            found: Survey | InputError = worker.receive(SURVEY_LIMIT_S)
    except (WorkerDied, TimeoutError) as error:
        raise InputError(f"hardware={hardware.name}: cannot be used: {describe(error)}") from None
    if isinstance(found, InputError):
        raise found
    return found


def _measure(send: Send, package: str, hardware: HardwareConfig, dtype: str) -> None:
    try:
        backend = open_backend(package, hardware)
        if dtype == "auto":
            dtype = "bf16" if backend.has_fast_gemm("bf16") else "fp32"
        ceilings = backend.measure_ceilings(dtype)
        send(Survey(backend.device, dtype, backend.has_fast_gemm(dtype), ceilings))
    except InputError as error:
        send(error)
    except Exception as error:
        send(InputError(f"hardware={hardware.name}: cannot be used: {describe(error)}"))
