"""PyTorch's global switches, which change what every later operator computes or how fast."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from bench.backends.torch import private

Switch = tuple[Callable[[], Any], Callable[[Any], object]]  # a getter and a setter

# Under `torch.backends`. A setting comes before those that it overrides.
BACKEND_ATTRIBUTES = (
    "cudnn.allow_tf32", "fp32_precision", "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision", "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision", "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_reduced_precision_reduction", "cuda.matmul.allow_fp16_accumulation",
    "mkldnn.enabled", "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic",
)  # fmt: skip
INDUCTOR = "inductor."


def read_switches() -> dict[str, Any]:
    options = {INDUCTOR + name: value for name, value in private.inductor_options().items()}
    return {name: _value(get) for name, (get, _) in SWITCHES.items()} | options


def set_switch(name: str, value: Any) -> None:
    if name.startswith(INDUCTOR):
        private.set_inductor_option(name.removeprefix(INDUCTOR), value)
    elif value is not None:
        SWITCHES[name][1](value)


def _value(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # The older TF32 switches refuse to answer once the newer ones differ.
        return None


def _attribute(path: str) -> Switch:
    parent, _, name = f"backends.{path}".rpartition(".")
    holder = attrgetter(parent)(torch)
    return partial(getattr, holder, name), partial(setattr, holder, name)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    """Inside an autocast that was never left, the cache of cast weights is never cleared."""
    while _autocast_depth() < depth:
        torch.autocast_increment_nesting()
    while _autocast_depth() > depth:
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()


def _set_default_device(device: torch.device) -> None:
    # Any device but None installs a mode that slows every call.
    torch.set_default_device(None if device.type == "cpu" else device)


def _switches() -> dict[str, Switch]:
    cuda = torch.backends.cuda
    switches: dict[str, Switch] = {
        "grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
        # Only its own context can end this mode, so a worker that is left in it is replaced.
        "inference_mode": (torch.is_inference_mode_enabled, lambda enabled: None),
        "anomaly_detection": (torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly),
        "num_threads": (torch.get_num_threads, torch.set_num_threads),
        "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "default_device": (torch.get_default_device, _set_default_device),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled,
            torch.use_deterministic_algorithms,
        ),
        "matmul_precision": (
            torch.get_float32_matmul_precision,
            torch.set_float32_matmul_precision,
        ),
        "autocast.depth": (_autocast_depth, _set_autocast_depth),
        **{path: _attribute(path) for path in BACKEND_ATTRIBUTES},
    }
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        names = f"{kernel}_sdp_enabled", f"enable_{kernel}_sdp"
        switches[f"{kernel}_sdp"] = attrgetter(*names)(cuda)
    for device in ("cpu", "cuda"):
        switches[f"autocast.{device}"] = (
            partial(torch.is_autocast_enabled, device),
            partial(torch.set_autocast_enabled, device),
        )
        switches[f"autocast.{device}.dtype"] = (
            partial(torch.get_autocast_dtype, device),
            partial(torch.set_autocast_dtype, device),
        )
    return switches


SWITCHES = _switches()
