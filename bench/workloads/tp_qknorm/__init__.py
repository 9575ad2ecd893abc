"""RMSNorm of the queries and keys over widths that tensor parallelism has split."""

from bench.workloads.tp_qknorm.config import TpQkNorm

__all__ = ["TpQkNorm"]
