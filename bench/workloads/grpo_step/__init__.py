"""A whole GRPO step of a real trainer: generation, scoring, the gradient and the update."""

from bench.workloads.grpo_step.config import GrpoStep

__all__ = ["GrpoStep"]
