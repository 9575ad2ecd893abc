"""SGLang's offline engine, which has processes of its own."""

import os
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from torch import Tensor

from bench.core.errors import Unavailable
from bench.workloads.decoding.implementations.engine import (
    LOOPBACK_ONLY,
    block_bytes,
    padded,
    pool_blocks,
    unpadded,
    weight_bytes,
)
from bench.workloads.decoding.interface import Completions, Request

BLOCK_TOKENS = 16  # only to size the pool as vLLM's is; SGLang's own pages hold one token
SPARE_POSITIONS = 8  # SGLang keeps the last few of its context free
FLUSH_TRIES, FLUSH_WAIT_S = 100, 0.02
ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # for the spare positions
}
ON_A_CPU = {
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "disable_overlap_schedule": True,
}


class Sglang:
    """Further keywords go to `sglang.Engine`.

    The engine is started from a process of its own. It changes its caller's environment and signal
    handlers, and its shutdown kills all of the caller's children, a peer's compilers among them.
    """

    gives_logits = False

    def __init__(self, pool_gib: float | None = None, **options: Any) -> None:
        self._pool_gib, self._options = pool_gib, options
        self._host = ProcessPoolExecutor(1, get_context("spawn"))

    def setup(self, model: Any, request: Request) -> None:
        if request.top_k and request.top_p < 1:
            raise Unavailable("SGLang takes top-p of the whole vocabulary, not of what top-k kept")
        self._device = model.device
        blocks = pool_blocks(model, request, BLOCK_TOKENS, self._pool_gib, weight_bytes(model))
        self.pool_bytes = blocks * block_bytes(model, BLOCK_TOKENS)
        settings = {
            "device": self._device.type,
            "dtype": str(model.dtype).removeprefix("torch."),
            "host": "127.0.0.1",
            "skip_tokenizer_init": True,
            "grammar_backend": "none",
            "sampling_defaults": "openai",  # a checkpoint's penalties would change the work
            "context_length": request.prompt_tokens + request.new_tokens + SPARE_POSITIONS,
            "max_running_requests": request.batch_size,
            "max_total_tokens": blocks * BLOCK_TOKENS,
            "stream_interval": request.new_tokens,  # a row is sent once, when it has ended
            "sleep_on_idle": True,  # or its scheduler keeps a core busy while the peers are timed
            "random_seed": request.seed,
        } | (ON_A_CPU if self._device.type == "cpu" else {})
        self._bytes_before = _gpu_bytes_outside_pytorch(self._device)
        with TemporaryDirectory(prefix="rlsweep-") as folder:
            model.save_pretrained(folder)
            settings |= {"model_path": folder} | self._options
            self.pids = self._host.submit(_start, settings).result()

    @property
    def process_bytes(self) -> int:
        if self._device.type == "cuda":  # In a container, NVML's process ids are not ours.
            return _gpu_bytes_outside_pytorch(self._device) - self._bytes_before
        return sum(psutil.Process(pid).memory_full_info().uss for pid in self.pids)

    def reset(self) -> None:
        """A trainer's new weights void the prefix cache before each rollout."""
        self._host.submit(_flush_cache).result()

    def __call__(self, prompts: Tensor, mask: Tensor, request: Request) -> Completions:
        sampling = request.sampling | {"top_k": request.top_k or -1, "ignore_eos": True}
        parameters = [sampling | {"max_new_tokens": length} for length in request.row_lengths]
        return padded(*self._host.submit(_generate, unpadded(prompts, mask), parameters).result())

    def close(self) -> None:
        with suppress(BrokenExecutor):  # SGLang kills its host when one of its processes fails
            self._host.submit(_stop).result()
        self._host.shutdown()


def _gpu_bytes_outside_pytorch(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device)


# The rest runs in the host process.
_engine: Any = None


def _start(settings: dict[str, Any]) -> list[int]:
    global _engine
    os.environ.update(LOOPBACK_ONLY | ENVIRONMENT)
    if settings["device"] == "cpu":
        os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    _engine = import_module("sglang").Engine(**settings)
    return [os.getpid(), *_engine.get_all_child_pids()]


def _stop() -> None:
    if _engine:
        _engine.shutdown()


def _flush_cache() -> None:
    """The scheduler refuses until it has cleared away the last call's requests."""
    for _ in range(FLUSH_TRIES):
        if _engine.flush_cache().success:
            return
        time.sleep(FLUSH_WAIT_S)
    raise RuntimeError("SGLang did not empty its prefix cache")


def _generate(
    rows: list[list[int]], parameters: list[dict[str, Any]]
) -> tuple[list[list[int]], list[list[float]]]:
    found = _engine.generate(input_ids=rows, sampling_params=parameters, return_logprob=True)
    drawn = [out["meta_info"]["output_token_logprobs"] for out in found]
    tokens = [[token for _, token, _ in row] for row in drawn]
    return tokens, [[logprob for logprob, _, _ in row] for row in drawn]
