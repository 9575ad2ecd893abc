"""The operations of `torch_ops` as Triton kernels."""

from rlsweep.kernels.decode.triton_attention import attend, attend_stored
from rlsweep.kernels.decode.triton_draw import draw
from rlsweep.kernels.decode.triton_heads import store
from rlsweep.kernels.decode.triton_linear import contract, expand, head, linear, project
from rlsweep.kernels.decode.triton_norm import add_norm

__all__ = [
    "add_norm", "attend", "attend_stored", "contract", "draw", "expand", "head", "linear",
    "project", "store",
]  # fmt: skip
