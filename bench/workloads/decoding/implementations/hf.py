"""transformers' `generate`."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, GenerationConfig, LogitsProcessorList, StaticCache

from bench.backends.torch.compiler import require_compiler
from bench.core.errors import Unavailable, first_line
from bench.workloads.decoding.interface import Completions, Request

CACHE_MULTIPLE = 64  # cuDNN's attention takes a third longer over a cache of odd length


class Generate:
    """`compile_mode` also selects the static cache. With no `attention`, transformers chooses."""

    def __init__(self, attention: str | None = None, compile_mode: str | None = None) -> None:
        self._attention, self._options = attention, {}
        if compile_mode:
            require_compiler()
            compilation: Any = CompileConfig(fullgraph=True, mode=compile_mode)
            compilation._compile_all_devices = True  # or a CPU would silently run it eagerly
            self._options = {"compile_config": compilation}

    def setup(self, model: Any, request: Request) -> None:
        if self._options and not model._can_compile_fullgraph:
            family = model.config.model_type
            raise Unavailable(f"transformers cannot compile {family} with a static cache")
        # Its choice is SDPA, or eager for a model that SDPA cannot compute, such as gpt-oss.
        attention = self._attention or model.get_correct_attn_implementation(None)
        self._model = with_attention(model, attention)
        # In place of the checkpoint's, whose EOS and penalties would change the work.
        self._model.generation_config = GenerationConfig(
            do_sample=bool(request.temperature),
            use_cache=True,
            **(request.sampling if request.temperature else {}),
            **self._options,
        )
        # From 5.17, `generate` would make one in every call, and its CUDA graphs anew for it.
        length = request.prompt_tokens + request.new_tokens - 1
        length += -length % CACHE_MULTIPLE
        self._cache = StaticCache(self._model.config, length) if self._options else None

    def __call__(self, prompts: Tensor, mask: Tensor, request: Request) -> Completions:
        recorder = _Recorder(request)
        # As with EOS, finished rows stay in the batch until the last has ended.
        inputs: dict[str, Any] = {
            "attention_mask": mask,
            "max_new_tokens": max(request.row_lengths),
        }
        if self._cache is not None:
            self._cache.reset()
            inputs["past_key_values"] = self._cache
        sequences = self._model.generate(
            prompts, logits_processor=LogitsProcessorList([recorder]), **inputs
        )
        recorder.pick(sequences)
        logits = torch.stack(recorder.logits, 1) if recorder.logits else None
        return Completions(
            sequences[:, prompts.shape[1] :], torch.cat(recorder.logprobs, 1), logits
        )


def with_attention(model: Any, attention: str) -> Any:
    """Modules of its own, for its attention and cache, around the same tensors."""
    family = model.config.model_type
    if "flash" in attention and model.dtype == torch.float32:
        raise Unavailable("flash-attn needs dtype=fp16 or bf16")
    own = deepcopy(
        model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    )
    try:
        own.set_attn_implementation(attention)
    except (ImportError, ValueError) as error:
        raise Unavailable(f"{family}: {first_line(error)}") from None
    if own.config._attn_implementation != attention:
        raise Unavailable(f"transformers does not run {family} with {attention}")
    return own


class _Recorder:
    """Runs before the temperature. `output_logits` would keep every step's on the device."""

    def __init__(self, request: Request) -> None:
        self._request, self._logit_rows = request, list(request.logit_rows)
        self._latest: Tensor | None = None
        self.logprobs: list[Tensor] = []
        self.logits: list[Tensor] = []

    def __call__(self, sequences: Tensor, logits: Tensor) -> Tensor:
        self._request.prefill_done()
        self.pick(sequences)
        scale = self._request.logit_scale
        self._latest = (logits if scale == 1 else logits * scale).log_softmax(1)
        if self._logit_rows:
            self.logits.append(logits[self._logit_rows].cpu())
        return logits

    def pick(self, sequences: Tensor) -> None:
        if self._latest is not None:
            self.logprobs.append(self._latest.gather(1, sequences[:, -1:]))
