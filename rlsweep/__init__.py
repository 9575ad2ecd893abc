"""Tuned kernels for training loops. Each name imports only its own framework, and no Hydra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlsweep.version import __version__ as __version__

if TYPE_CHECKING:
    from rlsweep.kernels.decode.decoder import Generated, GraphDecoder
    from rlsweep.kernels.errors import UnsupportedModel
    from rlsweep.kernels.grpo.loss import GrpoOutput, fused_grpo_loss
    from rlsweep.kernels.packing.packer import pack_lengths
    from rlsweep.kernels.packing.packs import Packs, TrainSequence, pack_sequences
    from rlsweep.kernels.packing.step import PackedStep, StepReport
    from rlsweep.kernels.qknorm.norm import FusedQKNorm

__all__ = [
    "FusedQKNorm",
    "Generated",
    "GraphDecoder",
    "GrpoOutput",
    "PackedStep",
    "Packs",
    "StepReport",
    "TrainSequence",
    "UnsupportedModel",
    "fused_grpo_loss",
    "pack_lengths",
    "pack_sequences",
]
_MODULES = {
    "decode.decoder": ("Generated", "GraphDecoder"),
    "errors": ("UnsupportedModel",),
    "grpo.loss": ("GrpoOutput", "fused_grpo_loss"),
    "packing.packer": ("pack_lengths",),
    "packing.packs": ("Packs", "TrainSequence", "pack_sequences"),
    "packing.step": ("PackedStep", "StepReport"),
    "qknorm.norm": ("FusedQKNorm",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.kernels.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
