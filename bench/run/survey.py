"""What device a point will get, found in a worker so that the launcher never holds it."""

import os
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

from bench.core.backend import Backend, Ceilings, Device
from bench.core.errors import InputError, Unavailable, describe
from bench.core.hardware import HardwareConfig
from bench.core.point import Point
from bench.run.lanes import environment_for
from bench.run.workers import Send, WorkerDied, start_worker

SURVEY_LIMIT_S = 600


@dataclass(frozen=True)
class Survey:
    device: Device
    dtype: str  # with `auto` resolved
    has_fast_gemm: bool
    ceilings: Ceilings
    gpus: int = 0  # that a process here can see
    obstacle: str | None = None  # the framework is missing, so nothing else here is known


@dataclass(frozen=True)
class Question:
    """All of a point that its survey depends on."""

    backend: str
    hardware: str
    device: str
    dtype: str
    mesh: tuple[int, int] | None = None
    nnodes: int = 1  # of the mesh

    @staticmethod
    def of(point: Point) -> "Question":
        hardware = point.hardware
        device = hardware.device if hardware.devices is None else "gpu"
        mesh = (hardware.mesh_shape, hardware.nnodes) if hardware.mesh else (None, 1)
        return Question(point.workload.backend, hardware.name, device, point.dtype or "auto", *mesh)


def open_backend(package: str, hardware: HardwareConfig) -> Backend:
    backend: Backend = import_module(package).open_backend(hardware)
    return backend


def open_backend_for(point: Point, scratch: Path | None = None) -> Backend:
    """On one device, a distributed workload gets a group of one rank."""
    package = import_module(point.workload.backend)
    if point.workload.distributed:
        package.join_ranks(point.hardware)
    if scratch and hasattr(package, "share_compilations"):
        package.share_compilations(scratch)
    return open_backend(point.workload.backend, point.hardware)


@cache
def survey(question: Question, gpu: str | None) -> Survey:
    """`gpu` is an entry of CUDA_VISIBLE_DEVICES. The first call must be the main thread's."""
    try:
        with start_worker(
            question.backend, environment_for(gpu), Path(os.devnull), _measure, question
        ) as worker:
            found: Survey | InputError = worker.receive(SURVEY_LIMIT_S)
    except (WorkerDied, TimeoutError) as error:
        found = _unusable(question, error)
    if isinstance(found, InputError):
        raise found if gpu is None else InputError(f"hardware.devices: GPU {gpu}: {found}")
    return found


def _measure(send: Send, question: Question) -> None:
    try:
        hardware = HardwareConfig(question.hardware, question.device, nnodes=question.nnodes)
        hardware.mesh = list(question.mesh) if question.mesh else None
        backend, dtype = open_backend(question.backend, hardware), question.dtype
        if dtype == "auto":
            dtype = "bf16" if backend.has_fast_gemm("bf16") else "fp32"
        ceilings = backend.measure_ceilings(dtype)
        gpus = getattr(backend, "gpus", 0)
        send(Survey(backend.device, dtype, backend.has_fast_gemm(dtype), ceilings, gpus))
    except InputError as error:
        send(error)
    except Unavailable as error:
        device = Device(question.device.replace("auto", "cpu"), "no device", 0, {})
        dtype = question.dtype.replace("auto", "bf16")
        send(Survey(device, dtype, True, Ceilings(0, 0, 0), obstacle=str(error)))
    except Exception as error:
        send(_unusable(question, error))


def _unusable(question: Question, error: Exception) -> InputError:
    return InputError(f"hardware={question.hardware}: cannot be used: {describe(error)}")
