"""The weights that the kernels cannot read in place: LoRA adapters, and layers of another type."""

from collections.abc import Hashable
from itertools import accumulate

import torch
from torch import Tensor

from rlsweep.kernels.decode.weights import Linear, Lora, Projection, Weights

RANK_STEP = 16  # the least depth of a GEMM on tensor cores
LAYER_PROJECTIONS = ("qkv", "out", "up", "down")


class Copies:
    """Each copy keeps its address from call to call, so that the CUDA graphs stay valid."""

    def __init__(self) -> None:
        self._casts: dict[Hashable, Tensor] = {}
        self._adapters: dict[Hashable, Tensor] = {}

    def refresh(self, weights: Weights, dtype: torch.dtype) -> Weights:
        """The weights as they are now, for GEMMs in `dtype`. An fp32 head stays in fp32."""

        def ready(key: Hashable, projection: Projection, stored: torch.dtype = dtype) -> Projection:
            linears = tuple(
                Linear(
                    self._cast((key, index, "weight"), weight, stored),
                    None if bias is None else self._cast((key, index, "bias"), bias, stored),
                )
                for index, (weight, bias, _) in enumerate(projection.linears)
            )
            return Projection(linears, self._stack(key, projection, dtype))

        layers = tuple(
            layer._replace(
                **{name: ready((index, name), getattr(layer, name)) for name in LAYER_PROJECTIONS}  # type: ignore[arg-type]
            )
            for index, layer in enumerate(weights.layers)
        )
        is_fp32 = weights.head.linears[0].weight.dtype == torch.float32
        return weights._replace(
            layers=layers,
            head=ready("head", weights.head, torch.float32 if is_fp32 else dtype),
            project_in=weights.project_in and ready("in", weights.project_in),
            project_out=weights.project_out and ready("out", weights.project_out),
        )

    def release(self) -> None:
        """The adapters' copies are small, and keeping them keeps the graphs."""
        self._casts.clear()

    def _cast(self, key: Hashable, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        return _buffer(self._casts, key, tensor.shape, dtype, tensor.device).copy_(tensor)

    def _stack(self, key: Hashable, projection: Projection, dtype: torch.dtype) -> Lora | None:
        """One pair of matrices for all adapters: the A's in a column, and the B's on a diagonal."""
        starts = accumulate(projection.widths, initial=0)
        placed = [
            (start, lora)
            for start, linear in zip(starts, projection.linears, strict=False)
            for lora in linear.loras
        ]
        if not placed:
            return None
        like = projection.linears[0].weight
        rank = -(-sum(len(lora.a) for _, lora in placed) // RANK_STEP) * RANK_STEP
        a, b = (
            _buffer(self._adapters, (key, name), shape, dtype, like.device).zero_()
            for name, shape in (("a", (rank, like.shape[1])), ("b", (sum(projection.widths), rank)))
        )
        first = 0
        for start, lora in placed:
            ranks = slice(first, first + len(lora.a))
            a[ranks] = lora.a
            torch.mul(lora.b, lora.scale, out=b[start : start + len(lora.b), ranks])
            first = ranks.stop
        return Lora(a, b)


def _buffer(
    kept: dict[Hashable, Tensor],
    key: Hashable,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    old = kept.get(key)
    if old is None or (old.shape, old.dtype, old.device) != (shape, dtype, device):
        kept[key] = torch.empty(shape, dtype=dtype, device=device)
    return kept[key]
