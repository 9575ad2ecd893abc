"""Host-side shortcuts for the launches that the GPU waits for."""

import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

MAX_REMEMBERED = 1024
_compiled: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, grid: tuple[int, int], *args: Any, **options: Any) -> None:
    """`kernel[grid](...)`, skipping Triton's analysis of arguments that it has seen."""
    key = (id(kernel), *options.values(), *map(_fingerprint, args))
    if (compiled := _compiled.get(key)) is not None:
        compiled[*grid, 1](*args)
        return
    if len(_compiled) >= MAX_REMEMBERED:
        _compiled.clear()
    _compiled[key] = kernel[grid](*args, **options)  # None from the interpreter


def _fingerprint(argument: Any) -> Any:
    """At least all that Triton may specialise a kernel on."""
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, *argument.block_shape
    if isinstance(argument, Tensor):
        return argument.dtype, argument.get_device(), argument.data_ptr() % 16
    return argument


class Readback:
    """Two integers that a kernel writes to host memory. Reading waits for that kernel alone."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"  # Triton's interpreter runs on the CPU
        self.buffer = torch.empty(2, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self._written = torch.Event(device) if on_gpu else None

    def mark_written(self) -> None:
        if self._written is not None:
            self._written.record()

    def read(self) -> list[int]:
        if self._written is not None:
            self._written.synchronize()
        return self.buffer.tolist()


def own_readback(device: torch.device) -> Readback:
    """This thread's, made once."""
    return _readback_of(device, threading.get_ident())


@cache
def _readback_of(device: torch.device, thread: int) -> Readback:
    return Readback(device)
