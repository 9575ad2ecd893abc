"""rlsweep: benchmark sweeps for the hot paths of LLM reinforcement learning."""

from bench.core.errors import Unavailable
from bench.core.phases import phase

__all__ = ["Unavailable", "phase"]
