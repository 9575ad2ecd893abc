"""PyTorch on one CUDA device or the CPU."""

from contextlib import AbstractContextManager

from bench.core.backend import Backend
from bench.core.errors import InputError
from bench.core.point import HardwareConfig

TORCH_DEVICES = {"cpu": "cpu", "gpu": "cuda"}  # by the kind of device
PRELOAD = tuple(f"{__name__}.{module}" for module in ("cpu", "cuda", "warm"))
# Otherwise asking whether there is a GPU starts CUDA, and forked children cannot use it.
PRELOAD_ENV = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def keeping_forkable() -> AbstractContextManager[None]:
    from bench.backends.torch import forking

    return forking.keeping_forkable()


def start_driver(device_kind: str) -> None:
    from bench.backends.torch.forking import cuda_driver

    if device_kind == "gpu" and (driver := cuda_driver()):
        driver.cuInit(0)  # a failure shows again when the backend is opened


def open_backend(hardware: HardwareConfig) -> Backend:
    import torch

    from bench.backends.torch.cpu import CpuBackend
    from bench.backends.torch.cuda import CudaBackend

    if hardware.device != "cpu" and torch.cuda.is_available():
        return CudaBackend()
    if hardware.device == "gpu":
        raise InputError(
            f"hardware={hardware.name}: torch {torch.__version__} finds no CUDA GPU; "
            "use hardware=cpu or hardware=auto"
        )
    return CpuBackend()
