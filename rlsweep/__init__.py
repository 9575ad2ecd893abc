"""Tuned kernels for training loops, and `measure`. A kernel imports only its own framework."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlsweep.version import __version__ as __version__

if TYPE_CHECKING:
    from rlsweep.kernels.decode.decoder import Generated, GraphDecoder
    from rlsweep.kernels.errors import UnsupportedModel
    from rlsweep.kernels.grpo.logprobs import Logprobs, fused_logprobs
    from rlsweep.kernels.grpo.loss import GrpoOutput, fused_grpo_loss
    from rlsweep.kernels.grpo.model_head import ModelHead, read_head
    from rlsweep.kernels.packing.packer import pack_lengths
    from rlsweep.kernels.packing.packs import Packs, TrainSequence, pack_sequences
    from rlsweep.kernels.packing.step import PackedStep, StepReport
    from rlsweep.kernels.qknorm.norm import FusedQKNorm
    from rlsweep.measuring import measure
    from rlsweep.report import Report, load

__all__ = [
    "FusedQKNorm",
    "Generated",
    "GraphDecoder",
    "GrpoOutput",
    "Logprobs",
    "ModelHead",
    "PackedStep",
    "Packs",
    "Report",
    "StepReport",
    "TrainSequence",
    "UnsupportedModel",
    "fused_grpo_loss",
    "fused_logprobs",
    "load",
    "measure",
    "pack_lengths",
    "pack_sequences",
    "read_head",
]
_MODULES = {
    "kernels.decode.decoder": ("Generated", "GraphDecoder"),
    "kernels.errors": ("UnsupportedModel",),
    "kernels.grpo.logprobs": ("Logprobs", "fused_logprobs"),
    "kernels.grpo.loss": ("GrpoOutput", "fused_grpo_loss"),
    "kernels.grpo.model_head": ("ModelHead", "read_head"),
    "kernels.packing.packer": ("pack_lengths",),
    "kernels.packing.packs": ("Packs", "TrainSequence", "pack_sequences"),
    "kernels.packing.step": ("PackedStep", "StepReport"),
    "kernels.qknorm.norm": ("FusedQKNorm",),
    "measuring": ("measure",),
    "report": ("Report", "load"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
