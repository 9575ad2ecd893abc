"""Tuned code for training loops. It needs PyTorch, and nothing of the harness."""

from bench.kernels.decode.decoder import Generated, GraphDecoder
from bench.kernels.decode.weights import UnsupportedModel
from bench.kernels.grpo.loss import GrpoOutput, fused_grpo_loss
from bench.kernels.qknorm.norm import FusedQKNorm

__all__ = [
    "FusedQKNorm",
    "Generated",
    "GraphDecoder",
    "GrpoOutput",
    "UnsupportedModel",
    "fused_grpo_loss",
]
