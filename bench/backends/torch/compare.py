"""Tensors against their references.

References stay in host memory and visit the device in blocks, so that they never decide whether
an implementation fits.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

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


def relative_errors(actual: Tensor, reference: Tensor) -> tuple[float, float]:
    """The error's norm over the reference's: of the whole, and of the worst row over the largest.

    The second sees one bad row among thousands, which the first averages away.
    """
    errors, sizes = [], []
    for found, expected in _paired_blocks(actual.detach().to_dense(), reference):
        errors.append(torch.linalg.vector_norm(found.double() - expected, dim=1))
        sizes.append(torch.linalg.vector_norm(expected, dim=1, dtype=torch.float64))
    error, size = torch.cat(errors), torch.cat(sizes)
    if not 0 < size.max().item() < math.inf:
        raise ValueError("the reference is all zeros or not finite, so nothing can be checked")
    return (error.norm() / size.norm()).item(), (error.max() / size.max()).item()


class Snapshot:
    """Host copies of tensors that must not change."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._pairs = {name: (live, live.to("cpu", copy=True)) for name, live in tensors.items()}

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


def _paired_blocks(live: Tensor, saved: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    width = saved.shape[-1]
    rows = max(1, BLOCK_ELEMENTS // width)
    blocks = (tensor.reshape(-1, width).split(rows) for tensor in (live, saved))
    for live_block, saved_block in zip(*blocks, strict=True):
        yield live_block, saved_block.to(live.device)
