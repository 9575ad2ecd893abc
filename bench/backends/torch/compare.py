"""Tensors against their references.

References stay in host memory and visit the device in blocks, so that they never decide whether
an implementation fits.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

from bench.backends.torch.diagnose import diagnose
from bench.core.check import BY_ROW, NOT_FINITE, Deviation

BLOCK_ELEMENTS = 2**24


def find_defect(actual: object, shape: torch.Size) -> str | None:
    """Why `actual` cannot be compared with a reference of this shape."""
    if actual is None:
        return "is missing"
    if not isinstance(actual, Tensor):
        return f"is a {type(actual).__name__}, not a tensor"
    if actual.shape != shape:
        return f"has shape {list(actual.shape)}, not {list(shape)}"
    return None


def deviations(
    name: str,
    value: object,
    reference: Tensor,
    device: torch.device,
    bounds: Mapping[str, float],
    kinds: Mapping[str, Tensor] | None = None,
    factor: float = 1,
) -> dict[str, Deviation]:
    """How far one output is from `factor` times its reference, under the keys of `named_errors`.

    `kinds` names sets of its rows.
    """
    if defect := find_defect(value, reference.shape):
        return {name: Deviation(None, bounds[name], defect)}
    assert isinstance(value, Tensor)
    errors = named_errors(name, value, reference, device, factor)
    if not math.isfinite(errors[name]):
        return {name: Deviation(None, bounds[name], NOT_FINITE)}
    found = {key: Deviation(error, bounds[key]) for key, error in errors.items()}
    if failing := [deviation for deviation in found.values() if not deviation.passes]:
        blocks = _paired_blocks(value.detach().to_dense(), reference, device, factor)
        limits = bounds[name], bounds[name + BY_ROW]
        failing[0].defect = diagnose(blocks, reference.shape[:-1], *limits, kinds or {})
    return found


def named_errors(
    name: str, actual: Tensor, reference: Tensor, device: torch.device, factor: float = 1
) -> dict[str, float]:
    whole, worst_row = relative_errors(actual, reference, device, factor)
    return {name: whole, name + BY_ROW: worst_row}


def relative_errors(
    actual: Tensor, reference: Tensor, device: torch.device | None = None, factor: float = 1
) -> tuple[float, float]:
    """The error's norm over the reference's: of the whole, and of the worst row over the largest.

    The second sees one bad row among thousands, which the first averages away.
    """
    errors, sizes = [], []
    for found, expected in _paired_blocks(actual.detach().to_dense(), reference, device, factor):
        errors.append(torch.linalg.vector_norm(found.double() - expected, dim=1))
        sizes.append(torch.linalg.vector_norm(expected, dim=1, dtype=torch.float64))
    error, size = torch.cat(errors), torch.cat(sizes)
    if not 0 < size.max().item() < math.inf:
        raise ValueError("the reference is all zeros or not finite, so nothing can be checked")
    return (error.norm() / size.norm()).item(), (error.max() / size.max()).item()


class Snapshot:
    """Host copies of tensors that must not change."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._pairs = {name: (live, _host_copy(live)) for name, live in tensors.items()}

    def restore(self) -> list[str]:
        """Puts back the tensors that changed, and names them."""
        changed = [
            name
            for name, (live, saved) in self._pairs.items()
            if not all(torch.equal(*pair) for pair in _paired_blocks(live, saved))
        ]
        for name in changed:
            live, saved = self._pairs[name]
            live.copy_(saved)
        return changed


def host_zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    _require_host_memory(shape.numel() * dtype.itemsize)
    return torch.zeros(shape, dtype=dtype, device="cpu")


@contextmanager
def exact_fp32() -> Iterator[None]:
    """An implementation may have switched the process to TF32."""
    settings = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


def _host_copy(tensor: Tensor) -> Tensor:
    _require_host_memory(tensor.nbytes)
    return tensor.to("cpu", copy=True)


def _require_host_memory(size: int) -> None:
    """Linux would grant it, and then kill some process."""
    if size > psutil.virtual_memory().available:
        raise MemoryError(f"the check needs {size / 2**30:.1f} GiB more of host memory")


def _paired_blocks(
    live: Tensor, saved: Tensor, device: torch.device | None = None, factor: float = 1
) -> Iterator[tuple[Tensor, Tensor]]:
    width, device = saved.shape[-1] if saved.dim() else 1, device or live.device
    rows = max(1, BLOCK_ELEMENTS // width)
    blocks = (tensor.reshape(-1, width).split(rows) for tensor in (live, saved))
    for live_block, saved_block in zip(*blocks, strict=True):
        saved_block = saved_block.to(device)
        yield live_block.to(device), saved_block if factor == 1 else factor * saved_block
