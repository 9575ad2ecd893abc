"""vLLM's offline engine, in the worker's own process, as trainers colocate it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from bench.backends.torch.compare import exact_fp32
from bench.core.errors import Unavailable
from bench.core.files import short_digest, write_atomically
from bench.workloads.decoding.implementations.engine import (
    LOOPBACK_ONLY,
    block_bytes,
    padded,
    pool_blocks,
    unpadded,
    weight_bytes,
)
from bench.workloads.decoding.implementations.vllm_private import shut_down
from bench.workloads.decoding.interface import Completions, Request

BLOCK_TOKENS = 16  # vLLM's default on a GPU
MAX_RUNNING_ROWS = 1024  # likewise
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # in another process, its memory would not be metered
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


class Vllm:
    """Further keywords go to `vllm.LLM`."""

    gives_logits = False

    def __init__(self, pool_gib: float | None = None, **options: Any) -> None:
        self._pool_gib, self._options = pool_gib, options
        self._llm: Any = None

    def setup(self, model: Any, request: Request) -> None:
        mode = _logprobs_mode(request)
        blocks = pool_blocks(model, request, BLOCK_TOKENS, self._pool_gib, weight_bytes(model))
        self.pool_bytes = blocks * block_bytes(model, BLOCK_TOKENS)
        settings = {
            "load_format": "dummy",  # the model's own weights follow
            "dtype": str(model.dtype).removeprefix("torch."),
            "skip_tokenizer_init": True,
            "generation_config": "vllm",  # a checkpoint's penalties would change the work
            "max_model_len": request.prompt_tokens + request.new_tokens,
            "max_num_seqs": min(request.batch_size, MAX_RUNNING_ROWS),
            "enable_prefix_caching": True,
            "logprobs_mode": mode,
            # Without a size, vLLM 0.34 and later map the pool outside PyTorch's metered allocator.
            "kv_cache_memory_bytes": self.pool_bytes,
            "gpu_memory_utilization": 0.01,  # with a pool's size, the share that must be free
            "seed": request.seed,
        }
        with contained():
            self._vllm = import_module("vllm")
            if type(model).__name__ not in self._vllm.ModelRegistry.get_supported_archs():
                raise Unavailable(f"vLLM has no model of its own for {model.config.model_type}")
            self._llm = self._vllm.LLM(str(config_folder(model)), **settings | self._options)
            weights = iter(model.state_dict().items())
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})

    def reset(self) -> None:
        """A trainer's new weights void the prefix cache before each rollout."""
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM did not empty its prefix cache")

    def __call__(self, prompts: Tensor, mask: Tensor, request: Request) -> Completions:
        parameters = [
            self._vllm.SamplingParams(
                max_tokens=length,
                ignore_eos=True,
                detokenize=False,
                logprobs=0,  # the drawn token's alone
                flat_logprobs=True,  # a list of floats, and not a dict for each token
                **request.sampling,
            )
            for length in request.row_lengths
        ]
        rows = [{"prompt_token_ids": row} for row in unpadded(prompts, mask)]
        found = [out.outputs[0] for out in self._llm.generate(rows, parameters, use_tqdm=False)]
        return padded([out.token_ids for out in found], [out.logprobs.logprobs for out in found])

    def close(self) -> None:
        if self._llm is not None:
            shut_down(self._llm)
            self._llm = None


def config_folder(model: Any) -> Path:
    """Named by its contents, since the path is part of the key of vLLM's compilation cache."""
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__]
    text, cache = config.to_json_string(), Path(import_module("vllm.envs").VLLM_CACHE_ROOT)
    folder = cache / "rlsweep" / short_digest(text.encode())
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "config.json", text)
    return folder


def _logprobs_mode(request: Request) -> str:
    """Raw log-probs ignore the temperature and cost a copy. Processed ones follow the filters."""
    if not request.is_filtered:
        return "processed_logprobs"
    if request.temperature != 1:
        raise Unavailable(
            "with top-k or top-p, vLLM has unfiltered log-probs only at temperature 1"
        )
    return "raw_logprobs"


@contextmanager
def contained() -> Iterator[None]:
    """vLLM's import turns cuDNN's attention off, and its start sets variables and TF32."""
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        with patch.dict(os.environ, LOOPBACK_ONLY | ENVIRONMENT), exact_fp32():
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
