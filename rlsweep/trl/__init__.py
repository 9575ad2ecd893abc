"""TRL's GRPO trainer, with our decoder and head, no padding, and each prompt computed once."""

from importlib.util import find_spec

if not find_spec("trl"):
    raise ModuleNotFoundError("rlsweep.trl needs TRL: pip install 'trl>=1.20'", name="trl")

from trl import GRPOConfig

from rlsweep.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
