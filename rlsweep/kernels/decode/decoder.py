"""`GraphDecoder`, and the loop that draws a batch of completions."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlsweep.kernels.decode import torch_ops
from rlsweep.kernels.decode.cache import Cache
from rlsweep.kernels.decode.completions import Completions
from rlsweep.kernels.decode.copies import Copies
from rlsweep.kernels.decode.forward import Forward, select_ops
from rlsweep.kernels.decode.kept_logits import KeptLogits
from rlsweep.kernels.decode.models import read_weights
from rlsweep.kernels.decode.padding import read_integers, read_prompts
from rlsweep.kernels.decode.runner import Runner
from rlsweep.kernels.decode.sampling import Sampling
from rlsweep.kernels.decode.scheduler import Prompt, Scheduler
from rlsweep.kernels.decode.weights import Weights, fingerprint
from rlsweep.kernels.dependent_launch import allow_dependent_launch

ROUND_STEPS = 4  # between two looks at which rows have ended
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Integers = int | Sequence[int] | NDArray[np.integer] | Tensor


class Generated(NamedTuple):
    """Each is [rows, steps], as long as the longest completion."""

    tokens: Tensor  # padded after a row's end
    logprobs: Tensor  # fp32, at the temperature and before any other option; 0 after the end
    mask: Tensor  # true up to and including the first EOS, or up to the row's limit
    logits: Tensor | None = None  # [kept rows, steps, vocabulary], on the CPU; 0 after the end


class GraphDecoder:
    """Generates from a transformers model's own weights, with its PEFT LoRA adapters if it has any.

    It runs Qwen2, Qwen3, Llama, Mistral, Gemma 3's text model and OPT, and raises UnsupportedModel
    for others. `cache_gib` bounds the cache; the default is most of the free memory. `dtype` is
    that of the GEMMs and the cache; the default is the layers' own, or autocast's if they are fp32.
    `dependent_launch=False` runs the kernels one after another, as GPUs before Hopper always do.
    """

    def __init__(
        self,
        model: Any,
        *,
        cache_gib: float | None = None,
        dtype: torch.dtype | None = None,
        dependent_launch: bool = True,
    ) -> None:
        if cache_gib is not None and not 0 < cache_gib < math.inf:
            raise ValueError(f"cache_gib={cache_gib}: must be above 0, or None")
        if dtype is not None and dtype not in DTYPES:
            raise ValueError(f"dtype={dtype}: must be one of {', '.join(map(str, DTYPES))}")
        if dependent_launch not in (True, False):
            raise ValueError(f"dependent_launch={dependent_launch!r}: must be True or False")
        read_weights(model)
        self._model, self._cache_gib, self._dtype = model, cache_gib, dtype
        self._dependent_launch = dependent_launch
        self._copies = Copies()
        self._runner: Runner | None = None
        self._fingerprint: Any = None

    def generate(
        self,
        input_ids: Tensor | NDArray[np.integer],
        attention_mask: Tensor | NDArray[Any] | None = None,
        *,
        max_new_tokens: Integers,
        temperature: float | None = 0.0,
        top_k: int | None = 0,
        top_p: float | None = 1.0,
        min_p: float | None = 0.0,
        repetition_penalty: float | None = 1.0,
        seed: int | None = None,
        eos_token_id: Integers | None = None,
        pad_token_id: int | None = None,
        return_logits: bool | Integers | None = False,
        on_first_token: Callable[[], None] | None = None,
    ) -> Generated:
        """Temperature 0 is greedy. EOS and PAD default to the model's; `[]` means no EOS.

        `max_new_tokens` may have a limit for each row, and `return_logits` may list rows.
        """
        sampling = Sampling.of(
            temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p,
            repetition_penalty=repetition_penalty,
        )  # fmt: skip
        weights = read_weights(self._model)
        prompts = read_prompts(input_ids, attention_mask, len(weights.embedding))
        limits = _read_limits(max_new_tokens, prompts, weights.max_positions)
        kept = KeptLogits(return_logits, len(prompts))
        eos, pad = self._special_tokens(eos_token_id, pad_token_id)
        if seed is None and sampling.temperature:
            seed = int(torch.randint(2**62, (), device="cpu"))
        seed = int(seed or 0) if sampling.temperature else None

        dtype = self._compute_dtype(weights)
        with _plain_inference(weights.device), allow_dependent_launch(self._dependent_launch):
            completions = Completions(prompts, limits, eos, seed, weights.device)
            forward, runner = self._ready(weights, dtype, *completions.history.shape)
            scheduler = Scheduler(_share(prompts), max(limits), runner.max_slots, runner.cache)
            for logits in _run(scheduler, runner, forward, completions, sampling):
                if on_first_token:
                    on_first_token()
                    on_first_token = None
                kept.add(logits, scheduler.running)

            lengths = completions.lengths.tolist()
            longest = max(lengths)
            mask = torch.arange(longest, device=weights.device) < completions.lengths[:, None]
            return Generated(
                completions.tokens[:, :longest].where(mask, pad),
                completions.logprobs[:, :longest].contiguous(),
                mask,
                kept.gather(lengths),
            )

    def prepare(
        self,
        rows: int,
        max_length: int,
        *,
        temperature: float | None = 0.0,
        top_k: int | None = 0,
        top_p: float | None = 1.0,
        min_p: float | None = 0.0,
        repetition_penalty: float | None = 1.0,
    ) -> None:
        """Makes the usual graphs now, for up to `rows` of `max_length` prompt and new tokens.

        The sampling options are only checked, since the graphs do not depend on them.
        """
        if min(rows, max_length) < 1:
            raise ValueError(f"rows={rows}, max_length={max_length}: must be at least 1")
        Sampling.of(
            temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p,
            repetition_penalty=repetition_penalty,
        )  # fmt: skip
        weights = read_weights(self._model)
        dtype = self._compute_dtype(weights)
        with _plain_inference(weights.device), allow_dependent_launch(self._dependent_launch):
            forward, runner = self._ready(weights, dtype, int(rows), int(max_length))
            runner.warm_up(forward, int(rows))

    def release(self) -> None:
        """Frees the cache and any cast weights, as before a training step."""
        self._copies.release()
        if self._runner:
            self._runner.cache.release()

    def _special_tokens(self, eos: Integers | None, pad: int | None) -> tuple[list[int], int]:
        config = self._model.generation_config
        eos = config.eos_token_id if eos is None else eos
        ends = read_integers([] if eos is None else eos, "eos_token_id").ravel().tolist()
        pad = next(i for i in (pad, config.pad_token_id, *ends, 0) if i is not None)
        if (pads := read_integers(pad, "pad_token_id")).size != 1:
            raise ValueError(f"pad_token_id={pad}: must be one id")
        return ends, pads.item()

    def _compute_dtype(self, weights: Weights) -> torch.dtype:
        kind = weights.device.type
        is_cast = weights.dtype == torch.float32 and torch.is_autocast_enabled(kind)
        return self._dtype or (torch.get_autocast_dtype(kind) if is_cast else weights.dtype)

    def _ready(
        self, weights: Weights, dtype: torch.dtype, rows: int, length: int
    ) -> tuple[Forward, Runner]:
        weights = self._copies.refresh(weights, dtype)
        ops, found = select_ops(weights.device), fingerprint(weights)
        if not self._runner or found != self._fingerprint or not self._runner.fits(rows, length):
            self._runner = None  # first, so that two caches are never held
            has_graphs = weights.device.type == "cuda" and ops is not torch_ops
            runner = Runner(weights, rows, length, Cache(weights, self._cache_gib), has_graphs)
            self._runner, self._fingerprint = runner, found
        return Forward(weights, ops), self._runner


def _run(
    scheduler: Scheduler,
    runner: Runner,
    forward: Forward,
    completions: Completions,
    sampling: Sampling,
) -> Iterator[Tensor]:
    """Draws every token, and yields each step's logits.

    The host launches a round before it looks at the one before, so the device never waits for it.
    """
    report = completions.report()
    while scheduler.has_rows:
        runner.prefill(forward, scheduler.schedule(ROUND_STEPS), completions)
        if scheduler.has_changed:
            shape = runner.load(scheduler.running, completions)
        left = completions.max_steps - min(row.steps for row in scheduler.running)
        steps = min(ROUND_STEPS, left)
        for _ in range(steps):
            logits, slots = runner.step(forward, shape)
            forward.ops.draw(logits, slots, completions, sampling)
            yield logits
        scheduler.advance(steps)
        earlier, report = report, completions.report()
        scheduler.retire(earlier())
    report()


def _share(prompts: Sequence[NDArray[np.int64]]) -> list[Prompt]:
    """The same object for rows whose prompts are equal."""
    seen: dict[bytes, Prompt] = {}
    return [seen.setdefault(ids[:-1].tobytes(), Prompt(len(ids) - 1)) for ids in prompts]


def _read_limits(
    max_new_tokens: Integers, prompts: Sequence[NDArray[np.int64]], max_positions: int | None
) -> list[int]:
    given = read_integers(max_new_tokens, "max_new_tokens")
    if given.shape not in ((), (len(prompts),)):
        raise ValueError(
            f"max_new_tokens: must be one number, or one for each of {len(prompts)} rows"
        )
    limits: list[int] = np.broadcast_to(given, len(prompts)).tolist()
    for prompt, limit in zip(prompts, limits, strict=True):
        if limit < 1:
            raise ValueError(f"max_new_tokens={limit}: must be at least 1")
        if max_positions and len(prompt) + limit > max_positions:
            raise ValueError(
                f"max_new_tokens={limit}: with a prompt of {len(prompt)} tokens, that is "
                f"beyond the model's {max_positions} positions"
            )
    return limits


@contextmanager
def _plain_inference(device: torch.device) -> Iterator[None]:
    """Whatever the caller's modes: the buffers outlive the call, and a trainer uses the outputs."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
    ):
        yield
