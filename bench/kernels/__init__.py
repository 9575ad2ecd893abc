"""Tuned code for training loops. It needs PyTorch, and nothing of the harness."""

from bench.kernels.grpo.loss import GrpoOutput, fused_grpo_loss

__all__ = ["GrpoOutput", "fused_grpo_loss"]
