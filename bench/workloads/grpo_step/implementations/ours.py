"""Our own trainer."""

from typing import Any

from bench.workloads.grpo_step.implementations.trl_trainer import Trl
from rlsweep.trl import GRPOTrainer


class Rlsweep(Trl):
    def __init__(self, **options: Any) -> None:
        super().__init__(GRPOTrainer, **options)

    def adapt(self) -> None:
        if (decoder := self.trainer.decoder) is None:  # It generates as TRL does, and logs why.
            return super().adapt()
        generate, lengths = decoder.generate, self.step.lengths

        def generate_to_lengths(*arguments: Any, **options: Any) -> Any:
            return generate(*arguments, **options | {"max_new_tokens": lengths})

        decoder.generate = generate_to_lengths
