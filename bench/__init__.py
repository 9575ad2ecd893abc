"""rlsweep: benchmark sweeps for the hot paths of LLM reinforcement learning."""

from bench.core.errors import Unavailable
from bench.core.phases import note_memory, phase

__all__ = ["Unavailable", "note_memory", "phase"]
