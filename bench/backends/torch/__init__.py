"""PyTorch on CUDA devices or the CPU, as one process or as ranks."""

import gc
from contextlib import AbstractContextManager
from typing import Any

from bench.core.backend import Backend
from bench.core.errors import InputError
from bench.core.hardware import HardwareConfig

TORCH_DEVICES = {"cpu": "cpu", "gpu": "cuda"}  # by the kind of device
PRELOAD = tuple(f"{__name__}.{module}" for module in ("cpu", "cuda", "switches", "warm"))
# Otherwise asking whether there is a GPU starts CUDA, and forked children cannot use it.
PRELOAD_ENV = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def keeping_forkable() -> AbstractContextManager[None]:
    from bench.backends.torch import forking

    return forking.keeping_forkable()


def start_driver(device_kind: str) -> None:
    from bench.backends.nvidia import start_cuda

    if device_kind == "gpu":
        start_cuda()  # a failure shows again when the backend is opened


def open_backend(hardware: HardwareConfig) -> Backend:
    from bench.backends.torch.cpu import CpuBackend
    from bench.backends.torch.cuda import CudaBackend

    return CudaBackend() if _uses_gpu(hardware) else CpuBackend()


def read_switches() -> dict[str, Any]:
    from bench.backends.torch import switches

    return switches.read_switches()


def set_switch(name: str, value: Any) -> None:
    from bench.backends.torch import switches

    switches.set_switch(name, value)


def join_ranks(hardware: HardwareConfig) -> dict[str, Any]:
    from bench.backends.torch import ranks

    return ranks.join(hardware, _uses_gpu(hardware))


def count_progress() -> tuple[int, ...]:
    from bench.backends.torch import ranks

    return ranks.count_progress()


def forget_job() -> None:
    import torch

    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def _uses_gpu(hardware: HardwareConfig) -> bool:
    import torch

    if hardware.device != "cpu" and torch.cuda.is_available():
        return True
    if hardware.device == "gpu":
        advice = "multi_cpu" if hardware.name == "multi_gpu" else "cpu or hardware=auto"
        raise InputError(
            f"hardware={hardware.name}: torch {torch.__version__} finds no CUDA GPU; "
            f"use hardware={advice}"
        )
    return False
