"""The private parts of PyTorch that the harness uses. A missing one costs as little as it can."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
import torch.distributed as dist
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only


def compile_ms() -> float | None:
    """Returns this process's time in `torch.compile`, or None if PyTorch no longer tells it."""
    try:
        return 1e3 * torch._dynamo.utils.calculate_time_spent()["total_wall_time"]
    except (AttributeError, KeyError):
        return None


def inductor_options() -> dict[str, Any]:
    """Returns the global options that change Inductor's code, or none if it no longer tells."""
    options: dict[str, Any] = getattr(torch._inductor.config, "save_config_portable", dict)()
    return options


def set_inductor_option(name: str, value: Any) -> None:
    setattr(torch._inductor.config, name, value)


def collectives_begun() -> int:
    """Returns 0 if PyTorch no longer tells it, which only makes a hang's culprit less certain."""
    world: Any = dist.group.WORLD
    try:
        backends = map(world._get_backend, world._device_types)
        return sum(backend._get_sequence_number_for_group() for backend in backends)
    except AttributeError:
        return 0


@contextmanager
def recording_operators(enabled: bool) -> Iterator[None]:
    """Switches the profiler's record of operators. Without the switch, metering is only slower."""
    switch = getattr(torch._C._autograd, "_enable_record_function", lambda enabled: None)
    switch(enabled)
    try:
        yield
    finally:
        switch(not enabled)


def spin(cycles: int) -> None:
    """Queues a kernel that keeps the GPU busy for this many clock cycles."""
    torch.cuda._sleep(cycles)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copies many tensors with few kernels."""
    torch._foreach_copy_(list(targets), list(sources))


def compile_arguments(compiled: Any) -> tuple[Any, dict[str, Any]] | None:
    """Returns what `torch.compile` was given to make this, or None if it did not make it."""
    if isinstance(compiled, torch._dynamo.OptimizedModule):
        original, context = compiled._orig_mod, compiled.dynamo_ctx
    elif inspect.isfunction(compiled) and compiled.__code__.co_name == "compile_wrapper":
        closure = inspect.getclosurevars(compiled).nonlocals
        original, context = closure["fn"], closure["self"]
    else:
        return None
    backend: Any = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        options = {"options": backend.config}  # A mode has become its options.
    else:
        options = {"backend": backend.compiler_fn, **backend.kwargs}
    return original, {"fullgraph": context.fullgraph, "dynamic": backend.dynamic, **options}
