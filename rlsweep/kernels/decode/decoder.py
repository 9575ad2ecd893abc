"""`GraphDecoder`, and the loop that draws a batch of completions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlsweep.kernels.decode.forward import Forward, select_ops
from rlsweep.kernels.decode.padding import completion_mask, pack_prompts
from rlsweep.kernels.decode.sampling import Sampling
from rlsweep.kernels.decode.state import State
from rlsweep.kernels.decode.stepper import Stepper
from rlsweep.kernels.decode.weights import Weights, read_weights

CAPACITY_STEP = 64  # so that slightly longer prompts need no new cache
EOS_CHECK_STEPS = 16  # each check waits for the device


class Generated(NamedTuple):
    """Each is [rows, steps], as long as the longest completion."""

    tokens: Tensor  # padded after EOS
    logprobs: Tensor  # fp32, at the temperature and before top-k and top-p; 0 after EOS
    mask: Tensor  # true up to and including the first EOS
    logits: Tensor | None = None  # [rows, steps, vocabulary], on the CPU


class GraphDecoder:
    """Generates from a transformers Qwen2, Qwen3, Llama or OPT model, reading its own weights.

    Raises UnsupportedModel for others. The cache and the graph are made by the first call, and
    again when the rows, the sampling settings or the weights' addresses change, or lengths grow.
    """

    def __init__(self, model: Any) -> None:
        read_weights(model)
        self._model = model
        self._stepper: Stepper | None = None
        self._addresses: list[tuple[int, torch.dtype]] = []

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        max_new_tokens: int | Sequence[int],
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        pad_token_id: int | None = None,
        return_logits: bool | Sequence[int] = False,
        on_first_token: Callable[[], None] | None = None,
    ) -> Generated:
        """Temperature 0 is greedy. EOS and PAD default to the model's; `[]` means no EOS."""
        sampling = Sampling(temperature, top_k, top_p)
        weights = read_weights(self._model)
        device = weights.embedding.device
        with _plain_inference(device):
            prompts, lengths = pack_prompts(
                input_ids.to(device), attention_mask, len(weights.embedding)
            )
            limits = torch.as_tensor(max_new_tokens, device=device).expand(len(prompts))
            _require_room(0, int(limits.min()), weights.max_positions)
            max_new_tokens = int(limits.max())
            wanted = slice(None) if isinstance(return_logits, bool) else list(return_logits)
            _require_room(prompts.shape[1], max_new_tokens, weights.max_positions)
            eos, pad = self._special_tokens(eos_token_id, pad_token_id)
            eos_ids = torch.tensor(eos, dtype=torch.int64, device=device)
            step = self._ready(weights, len(prompts), prompts.shape[1] + max_new_tokens, sampling)
            state = step.forward.state
            if temperature:
                source = None if seed is None else torch.Generator(device).manual_seed(seed)
                shape = (len(prompts), max_new_tokens)  # so that the capacity changes no draw
                state.uniforms[:, :max_new_tokens] = torch.rand(
                    shape, generator=source, dtype=torch.float32, device=device
                )

            logits = step.forward.prefill(prompts, lengths, sampling)
            if on_first_token:
                on_first_token()
            kept = []
            for drawn in range(1, max_new_tokens + 1):
                if return_logits:
                    kept.append(logits[wanted].cpu())
                is_due = eos and drawn % EOS_CHECK_STEPS == 0
                if drawn == max_new_tokens or (is_due and _all_ended(state, drawn, eos_ids)):
                    break
                logits = step()

            mask = completion_mask(state.tokens[:, :drawn], eos_ids)
            mask &= torch.arange(drawn, device=device) < limits[:, None]
            longest = int(mask.sum(1).max())
            mask = mask[:, :longest]
            return Generated(
                state.tokens[:, :longest].where(mask, pad),
                state.logprobs[:, :longest].where(mask, 0),
                mask,
                torch.stack(kept[:longest], 1) if return_logits else None,
            )

    def prepare(
        self,
        rows: int,
        max_length: int,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
    ) -> None:
        """Makes the cache and the graph now, for up to `max_length` prompt and new tokens."""
        if min(rows, max_length) < 1:
            raise ValueError(f"rows={rows}, max_length={max_length}: must be at least 1")
        weights = read_weights(self._model)
        with _plain_inference(weights.embedding.device):
            self._ready(weights, rows, max_length, Sampling(temperature, top_k, top_p))

    def release(self) -> None:
        """Frees the cache and the graph, as before a training step. The next call remakes them."""
        self._stepper = None

    def _special_tokens(
        self, eos: int | Sequence[int] | None, pad: int | None
    ) -> tuple[list[int], int]:
        config = self._model.generation_config
        eos = config.eos_token_id if eos is None else eos
        ends = [eos] if isinstance(eos, int) else list(eos or ())
        return ends, next(i for i in (pad, config.pad_token_id, *ends, 0) if i is not None)

    def _ready(self, weights: Weights, rows: int, length: int, sampling: Sampling) -> Stepper:
        addresses = [(tensor.data_ptr(), tensor.dtype) for tensor in self._model.parameters()]
        if addresses != self._addresses or not self._has_room(rows, length):
            self.release()  # first, so that two caches are never held
        if self._stepper is None:
            state = State(weights, rows, -(-length // CAPACITY_STEP) * CAPACITY_STEP)
            forward = Forward(weights, state, select_ops(weights.embedding.device))
            self._stepper, self._addresses = Stepper(forward, sampling), addresses
        elif self._stepper.sampling != sampling:
            self._stepper = Stepper(self._stepper.forward, sampling)
        return self._stepper

    def _has_room(self, rows: int, length: int) -> bool:
        state = self._stepper.forward.state if self._stepper else None
        return state is not None and state.rows == rows and state.capacity >= length


def _require_room(prompt_tokens: int, new_tokens: int, max_positions: int) -> None:
    if new_tokens < 1:
        raise ValueError(f"max_new_tokens={new_tokens}: must be at least 1")
    if prompt_tokens + new_tokens > max_positions:
        raise ValueError(
            f"max_new_tokens={new_tokens}: with a prompt of {prompt_tokens} tokens, that is "
            f"beyond the model's {max_positions} positions"
        )


def _all_ended(state: State, drawn: int, eos_ids: Tensor) -> bool:
    return bool(torch.isin(state.tokens[:, :drawn], eos_ids).any(1).all())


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
