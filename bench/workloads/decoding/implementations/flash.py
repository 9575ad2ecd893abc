"""flash-attn's own GPT model and its `generate`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bench.core.errors import Unavailable
from bench.workloads.decoding.implementations.flash_model import convert, require_supported
from bench.workloads.decoding.interface import Completions, Request

BLOCK_STEPS = 32  # whose log-probs are taken together


class FlashGpt:
    def __init__(self, cuda_graph: bool) -> None:
        self._cuda_graph = cuda_graph

    def setup(self, model: Any, request: Request) -> None:
        require_supported(model)
        if model.dtype == torch.float32:
            raise Unavailable("flash-attn needs dtype=fp16 or bf16")
        if request.ragged:
            raise Unavailable("flash-attn's generate takes no padded prompts")
        self._model = convert(model, fused=True)
        if self._cuda_graph:
            from flash_attn.utils.generation import update_graph_cache

            length = request.prompt_tokens + request.new_tokens
            self._model._decoding_cache = update_graph_cache(
                self._model, None, request.batch_size, request.prompt_tokens, length
            )

    def __call__(self, prompts: Tensor, mask: Tensor, request: Request) -> Completions:
        with self._model.register_forward_hook(lambda *_: request.prefill_done()):
            out = self._model.generate(
                prompts,
                prompts.shape[1] + max(request.row_lengths),
                top_k=request.top_k if request.temperature else 1,
                top_p=request.top_p,
                temperature=request.temperature or 1.0,
                cg=self._cuda_graph,
                return_dict_in_generate=True,
                output_scores=True,  # the unscaled logits; it fails without this on transformers 5
            )
        tokens = out.sequences[:, prompts.shape[1] :]
        logprobs = torch.cat([*_logprobs(out.scores, tokens, request.logit_scale)], 1)
        rows = list(request.logit_rows)
        logits = torch.stack([step[rows].cpu() for step in out.scores], 1) if rows else None
        return Completions(tokens, logprobs, logits)


def _logprobs(steps: tuple[Tensor, ...], tokens: Tensor, scale: float) -> Iterator[Tensor]:
    for start in range(0, len(steps), BLOCK_STEPS):
        block = slice(start, start + BLOCK_STEPS)
        logprobs = torch.stack(steps[block], 1).float().mul_(scale).log_softmax(2)
        yield logprobs.gather(2, tokens[:, block, None])[..., 0]
