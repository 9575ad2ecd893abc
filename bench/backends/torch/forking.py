"""What an import must leave alone for workers to be forked after it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def keeping_forkable() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a fork of a process with OpenMP's pool hangs when it needs one
    yield
    if torch.get_num_threads() == 1:  # else the module has chosen
        torch.set_num_threads(threads)
    if _has_started_cuda():
        raise RuntimeError("it starts CUDA, which a fork cannot use")


def cuda_driver() -> ctypes.CDLL | None:
    """Loading it does not start it."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _has_started_cuda() -> bool:
    """Asked of the driver, since Triton and others start it without PyTorch's knowledge."""
    driver = cuda_driver()
    return driver is not None and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
