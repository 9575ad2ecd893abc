"""transformers' continuous batching."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig

from bench.core.errors import Unavailable
from bench.workloads.decoding.implementations.engine import (
    block_bytes,
    padded,
    pool_blocks,
    unpadded,
)
from bench.workloads.decoding.implementations.hf import with_attention
from bench.workloads.decoding.interface import Completions, Request

FLASH = "flash_attention_2"
NO_EOS = -1
MAX_BATCH_TOKENS = 8192
POLL_S = 1.0  # how soon a dead engine is noticed
# transformers 5.18 renamed this setting.
BLOCK_KEY = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
BLOCK_TOKENS: int = getattr(ContinuousBatchingConfig, BLOCK_KEY)
# transformers replaces SDPA by flash-attn, unless a setting forbids it or, before 5.19, a prefix.
HAS_SWITCH = hasattr(ContinuousBatchingConfig, "auto_switch_to_flash")


class ContinuousBatching:
    """Further keywords go to `ContinuousBatchingConfig`."""

    gives_logits = False

    def __init__(
        self, attention: str | None = None, pool_gib: float | None = None, **options: Any
    ) -> None:
        self._attention, self._pool_gib, self._options = attention, pool_gib, options
        self._manager: Any = None

    def setup(self, model: Any, request: Request) -> None:
        if request.is_filtered:
            raise Unavailable("its log-probs are taken after top-k and top-p, and not before")
        # Only with flash-attn does it use CUDA graphs, and prepare a step during the last.
        can_flash = model.device.type == "cuda" and model.dtype != torch.float32
        attention = self._attention or (FLASH if can_flash else "sdpa")
        if attention == FLASH and not find_spec("flash_attn"):
            raise Unavailable(
                "flash-attn is not installed: pip install --no-build-isolation flash-attn, "
                "or give the entry attention=sdpa"
            )
        own = with_attention(model, attention if HAS_SWITCH else f"paged|{attention}")
        block_tokens = self._options.get(BLOCK_KEY, BLOCK_TOKENS)
        row_blocks = (request.prompt_tokens + request.new_tokens) // block_tokens + 2
        row_blocks += row_blocks % 2  # as transformers rounds it for flash-attn's block table
        settings: dict[str, Any] = {
            "num_blocks": pool_blocks(model, request, block_tokens, self._pool_gib),
            "max_batch_tokens": min(MAX_BATCH_TOKENS, request.batch_size * request.prompt_tokens),
            "max_blocks_per_request": row_blocks if "flash" in attention else 0,
            "return_logprobs": True,
            "seed": request.seed,
            **({"auto_switch_to_flash": False} if HAS_SWITCH else {}),
        } | self._options
        self.pool_bytes = settings["num_blocks"] * block_bytes(model, block_tokens)
        generation = GenerationConfig(
            max_new_tokens=request.new_tokens,
            eos_token_id=NO_EOS,
            do_sample=bool(request.temperature),
            **(request.sampling if request.temperature else {}),
        )
        manager = own.init_continuous_batching(generation, ContinuousBatchingConfig(**settings))
        manager.warmup()  # makes the pool and the graphs
        manager.start()
        self._manager = manager

    def __call__(self, prompts: Tensor, mask: Tensor, request: Request) -> Completions:
        rows = zip(unpadded(prompts, mask), request.row_lengths, strict=True)
        names = [self._manager.add_request(row, max_new_tokens=length) for row, length in rows]
        results = {result.request_id: result for result in (self._next_result() for _ in names)}
        found = [results[name] for name in names]
        return padded([out.generated_tokens for out in found], [out.logprobs for out in found])

    def close(self) -> None:
        if self._manager is not None:
            self._manager.destroy()
            self._manager = None

    def _next_result(self) -> Any:
        while (result := self._manager.get_result(timeout=POLL_S)) is None:
            if not self._manager.is_running():
                raise RuntimeError("transformers' generation thread has ended; the log says why")
        if result.error:
            raise RuntimeError(result.error)
        return result
