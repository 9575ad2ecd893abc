"""One GRPO training step in JAX on Tunix's models, with completions padded or packed."""

from bench.workloads.sequence_packing.config import SequencePacking

__all__ = ["SequencePacking"]
