"""From hidden states and the LM head's weight to the GRPO loss and both gradients."""

from bench.workloads.grpo_loss.config import GrpoLoss

__all__ = ["GrpoLoss"]
