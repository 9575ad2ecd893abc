"""TRL with vLLM colocated in its process."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from bench.core.errors import Unavailable
from bench.workloads.decoding.implementations.engine import block_bytes
from bench.workloads.decoding.implementations.vllm_engine import BLOCK_TOKENS, config_folder
from bench.workloads.decoding.implementations.vllm_private import shut_down
from bench.workloads.grpo_step.implementations.pool import pool_blocks
from bench.workloads.grpo_step.implementations.timeline import SYNC
from bench.workloads.grpo_step.implementations.trl_trainer import Trl


class TrlVllm(Trl):
    def __init__(self, pool_gib: float | None = None, **options: Any) -> None:
        if options.get("vllm_enable_sleep_mode"):
            raise Unavailable("the memory meter cannot see what vLLM's sleep mode frees")
        super().__init__(**options)
        self._pool_gib = pool_gib
        self._llm: Any = None

    def settings(self, model: Any) -> dict[str, Any]:
        return super().settings(model) | {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_max_model_length": self.step.prompt_len + self.step.new_tokens,
            "vllm_gpu_memory_utilization": 0.01,  # with a pool's size, the share that must be free
            # Its weights for each row come from rounding errors, so no reference could match them.
            "vllm_importance_sampling_correction": False,
        }

    @contextmanager
    def building(self, model: Any) -> Iterator[None]:
        """vLLM starts from a config alone, since TRL sends it the weights before every step."""
        vllm = import_module("vllm")
        if type(model).__name__ not in vllm.ModelRegistry.get_supported_archs():
            raise Unavailable(f"vLLM has no model of its own for {model.config.model_type}")
        model.name_or_path = str(config_folder(model))
        blocks = pool_blocks(model, self.step, BLOCK_TOKENS, self._pool_gib, copies=1)
        settings = {
            "load_format": "dummy",
            "dtype": str(model.dtype).removeprefix("torch."),
            "skip_tokenizer_init": True,
            "generation_config": "vllm",  # a checkpoint's penalties would change the work
            "kv_cache_memory_bytes": blocks * block_bytes(model, BLOCK_TOKENS),
        }

        def start(**options: Any) -> Any:
            if not dist.is_initialized():  # vLLM's own group would listen on a port
                store = dist.HashStore()  # type: ignore[attr-defined]
                dist.init_process_group("gloo", store=store, rank=0, world_size=1)
            self._llm = vllm.LLM(**options | settings)
            return self._llm

        with patch("trl.generation.vllm_generation.LLM", start):
            yield

    def adapt(self) -> None:
        generation, lengths = self.trainer.vllm_generation, self.step.lengths
        generate = self._llm.generate

        def generate_to_lengths(prompts: Any, sampling_params: Any, **options: Any) -> Any:
            each = [sampling_params.clone() for _ in lengths]
            for params, length in zip(each, lengths, strict=True):
                params.max_tokens = length
            return generate(prompts, sampling_params=each, **options)

        # TRL reads only the ids, so detokenising would be wasted.
        generation.generation_kwargs |= {
            "stop_token_ids": [],
            "ignore_eos": True,
            "detokenize": False,
        }
        self._llm.generate = generate_to_lengths
        self.timeline.mark(generation, "sync_weights", SYNC, after="generate")

    def close(self) -> None:
        if self._llm is not None:
            shut_down(self._llm)
            self._llm = None
        super().close()
