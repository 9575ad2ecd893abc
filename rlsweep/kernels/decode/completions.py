"""What each row of a call has drawn so far. It lives on the device, where rows also end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlsweep.kernels.decode.batch import upload

RUNNING, ENDED, FAILED = range(3)


class Slots(NamedTuple):
    """The rows of a step. Drawing a token moves each slot on, or leaves it idle."""

    rows: Tensor
    tokens: Tensor  # to feed next
    positions: Tensor  # of those tokens; -1 where idle


class Completions:
    def __init__(
        self,
        prompts: Sequence[NDArray[np.int64]],
        limits: Sequence[int],
        eos_ids: Sequence[int],
        seed: int | None,
        device: torch.device,
    ) -> None:
        """Without a seed there are no random numbers, as for greedy decoding."""
        self.start, self.max_steps = max(map(len, prompts)), max(limits)
        # All prompts end at `start`. The filler is a token of the prompt, so it adds no penalty.
        padded = np.empty((len(prompts), self.start), np.int64)
        for row, prompt in zip(padded, prompts, strict=True):
            row[:], row[-len(prompt) :] = prompt[0], prompt
        given = upload(padded, device)
        self.history = torch.cat([given, given[:, :1].expand(-1, self.max_steps)], 1)
        self.tokens = self.history[:, self.start :]
        self.logprobs = torch.zeros(self.tokens.shape, dtype=torch.float32, device=device)
        self.limits = upload(limits, device)
        self.lengths, self.states = torch.zeros_like(self.limits), torch.zeros_like(self.limits)
        self.eos_ids = upload([*eos_ids, -1], device)  # never empty
        self.uniforms: Tensor | None = None
        if seed is not None:
            streams = (np.random.default_rng([row, seed % 2**64]) for row in range(len(prompts)))
            uniforms = [stream.random(self.max_steps, np.float32) for stream in streams]
            self.uniforms = upload(uniforms, device)

    def resume(self, slots: Slots, prompt_lengths: Tensor) -> None:
        """Sets each slot to where its row stands."""
        lengths = self.lengths[slots.rows]
        slots.tokens.copy_(self.history[slots.rows, lengths + (self.start - 1)])
        is_running = self.states[slots.rows] == RUNNING
        slots.positions.copy_((prompt_lengths + lengths).where(is_running, -1))

    def report(self) -> Callable[[], list[int]]:
        """Starts to copy the rows' states. The result waits for them, and for no later work."""
        is_async = self.states.is_cuda
        states = torch.empty_like(self.states, device="cpu", pin_memory=is_async)
        states.copy_(self.states, non_blocking=is_async)
        copied = torch.cuda.current_stream().record_event() if is_async else None

        def wait() -> list[int]:
            if copied:
                copied.synchronize()
            found: list[int] = states.tolist()
            if FAILED in found:
                raise FloatingPointError(
                    f"row {found.index(FAILED)}: its logits are NaN or infinite; "
                    "check the model's weights"
                )
            return found

        return wait
