"""A plain GRPO step on given completions: one row at a time, with no padding and no cache."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers.optimization import Adafactor

from bench.backends.torch.compare import exact_fp32
from bench.workloads.decoding.reference import ATTENTION
from bench.workloads.grpo_step.batch import Batch
from bench.workloads.grpo_step.interface import LEARNING_RATE, Step
from bench.workloads.grpo_step.policy import Policies, trained_weights

Gradients = dict[str, Tensor]

# Of layers, width and tokens. Beyond it, a row's activations in fp32 would take over 8 GiB.
CHECKPOINT_BEYOND = 2**26
OPTIMIZERS: dict[str, Callable[[list[Tensor]], torch.optim.Optimizer]] = {
    "adamw": lambda weights: torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=0),
    "adafactor": lambda weights: Adafactor(
        weights, LEARNING_RATE, scale_parameter=False, relative_step=False
    ),
    "sgd": lambda weights: torch.optim.SGD(weights, LEARNING_RATE),
}


class PlainStep:
    def __init__(
        self, policies: Policies, step: Step, batch: Batch, completions: Sequence[Sequence[int]]
    ) -> None:
        self._policies, self._step = policies, step
        self._batch, self._completions = batch, completions

    def gradients(
        self,
        rows: Sequence[int],
        dtype: torch.dtype,
        onto: Gradients | None = None,
        see_logits: Callable[[int, Tensor], None] = lambda row, logits: None,
    ) -> Gradients:
        """These rows' share of the step's gradient, added to `onto` where that is given."""
        with exact_fp32(), sdpa_kernel(ATTENTION):
            model = self._base(dtype)
            with torch.no_grad():
                scored = rows if self._step.beta else ()
                references = {row: self._forward(model, row, dtype)[1] for row in scored}
            model = self._policies.at_start(model, self._batch.draw)
            weights = trained_weights(model)
            for name, weight in weights.items():
                weight.grad = onto[name] if onto else torch.zeros_like(weight)
            for row in rows:
                logits, logprobs = self._forward(model, row, dtype)
                see_logits(row, logits.detach())
                del logits
                self._loss(row, logprobs, references.get(row)).backward()
        return {name: weight.grad for name, weight in weights.items() if weight.grad is not None}

    def _loss(self, row: int, logprobs: Tensor, reference: Tensor | None) -> Tensor:
        """The old policy is this one, so the ratio is 1 and nothing is clipped."""
        size, rewards = self._step.group_size, self._batch.rewards
        advantage = rewards[row] - fmean(rewards[row - row % size :][:size])
        losses: Tensor | float = -advantage
        if reference is not None:
            gap = reference - logprobs
            losses = losses + self._step.beta * (gap.exp() - gap - 1)
        return ((logprobs - logprobs.detach()).exp() * losses).sum() / sum(self._step.lengths)

    def _forward(self, model: Any, row: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The logits before each of the completion's tokens, and those tokens' log-probs."""
        prompt, tokens = self._batch.prompts[row // self._step.group_size], self._completions[row]
        ids = torch.tensor([[*prompt, *tokens]], device=self._policies.device)
        with torch.autocast(self._policies.device, torch.bfloat16, dtype != torch.float32):
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=len(tokens)).logits
        logits = logits[0, -len(tokens) :].float()
        return logits, logits.log_softmax(1).gather(1, ids[0, -len(tokens) :, None])[:, 0]

    def _base(self, dtype: torch.dtype) -> Any:
        model = self._policies.base()
        config, tokens = model.config, self._step.prompt_len + max(self._step.lengths)
        if config.num_hidden_layers * config.hidden_size * tokens > CHECKPOINT_BEYOND:
            model.train().gradient_checkpointing_enable({"use_reentrant": False})
        return model.float() if dtype == torch.float32 else model


def updated(weight: Tensor, gradient: Tensor, optimizer: str, dtype: torch.dtype) -> Tensor:
    """The weight after a new optimizer's first step, which is computed in `dtype`."""
    own = weight.detach().to(dtype, copy=True)
    own.grad = gradient.to(dtype)
    OPTIMIZERS[optimizer]([own]).step()
    return own.detach()
