"""TRL with transformers' continuous batching."""

from typing import Any
from unittest.mock import patch

from transformers.generation.continuous_batching import ContinuousBatchingManager

from bench.workloads.decoding.implementations.hf_continuous import BLOCK_TOKENS, MAX_BATCH_TOKENS
from bench.workloads.grpo_step.implementations import private
from bench.workloads.grpo_step.implementations.pool import pool_blocks
from bench.workloads.grpo_step.implementations.trl_trainer import Trl
from bench.workloads.grpo_step.interface import Stepped


class TrlContinuous(Trl):
    def __init__(self, pool_gib: float | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._pool_gib = pool_gib

    def settings(self, model: Any) -> dict[str, Any]:
        step = self.step
        return super().settings(model) | {
            "use_transformers_continuous_batching": True,
            "transformers_continuous_batching_config": {
                "num_blocks": pool_blocks(model, step, BLOCK_TOKENS, self._pool_gib, copies=0),
                "max_batch_tokens": min(MAX_BATCH_TOKENS, step.rows * step.prompt_len),
                "max_memory_percent": 1.0,  # the two sizes decide
            },
        }

    def adapt(self) -> None:
        """Before it generates, TRL casts the model. That is done here, and to the weights alone.

        TRL's own cast also rounds RoPE's frequencies, which makes it another model.
        """
        for weight in self.model.parameters():
            weight.data = weight.data.to(self.model.dtype)
        self.model.to = lambda *_, **__: self.model

    def __call__(self, prompts: list[list[int]], rewards: list[float]) -> Stepped:
        add_request, lengths = ContinuousBatchingManager.add_request, self.step.lengths

        def add_with_length(manager: Any, *, request_id: str, **options: Any) -> Any:
            options["max_new_tokens"] = lengths[int(request_id.removeprefix("req_"))]
            return add_request(manager, request_id=request_id, **options)

        with (
            patch.object(ContinuousBatchingManager, "add_request", add_with_length),
            private.raising_batching_errors(),
        ):
            return super().__call__(prompts, rewards)
