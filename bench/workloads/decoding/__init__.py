"""Two workloads on one set of decoders."""

from bench.workloads.decoding.config import Generation, Rollout

__all__ = ["Generation", "Rollout"]
