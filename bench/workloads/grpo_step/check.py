"""A trainer's completions, gradient and update against those of a plain step."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.backends.torch.compare import find_defect
from bench.core.check import Deviation, error_bound, judged, worst_of
from bench.workloads.decoding.draws import Draws, could_repeat, judge_draws, rank_deviation
from bench.workloads.decoding.interface import Request
from bench.workloads.grpo_step.batch import Batch
from bench.workloads.grpo_step.interface import Step, Stepped
from bench.workloads.grpo_step.policy import Policies, trained_weights
from bench.workloads.grpo_step.reference import Gradients, PlainStep, updated

BOUND_ROWS = 16  # Plain code's error on this many rows stands for its error on all.
# A tensor is judged as if it had at least this share of the median one's norm. Some gradients are
# zero but for rounding, such as that of a key's bias where there is no RoPE.
SMALLEST_SHARE = 0.1
# Of the whole gradient's bound. Rounding moves the scale by about a twentieth of that bound.
SCALE_SHARE = 0.25


class Outputs(NamedTuple):
    stepped: Any  # unchecked, so it may be anything
    weights: dict[str, Tensor]  # the trainer's own, after the step
    batch: Batch


class _Gaps(NamedTuple):
    """Between found and expected tensors. Each has an item for each tensor."""

    squared: Tensor  # ‖found - expected‖²
    along: Tensor  # (found - expected) · expected
    sizes: Tensor  # ‖expected‖²

    @staticmethod
    def of(sums: Iterable[Tensor]) -> "_Gaps":
        return _Gaps(*torch.stack(list(sums)).double().cpu().T)

    @property
    def whole(self) -> float:
        return math.sqrt(self._share(self.squared.sum()))

    @property
    def by_tensor(self) -> Tensor:
        smallest = SMALLEST_SHARE**2 * self.sizes[self.sizes > 0].median()
        return (self.squared / self.sizes.clamp(min=smallest)).sqrt()

    @property
    def scale(self) -> float:
        """The factor, less 1, that best fits found to expected. Rounding averages out of it."""
        return self._share(self.along.sum())

    def _share(self, amount: Tensor) -> float:
        return float((amount / self.sizes.sum()).item()) if amount else 0.0


def _sums(found: Tensor, expected: Tensor) -> Tensor:
    """One tensor's items of `_Gaps`."""
    gap = found.to(expected) - expected
    return torch.stack([gap.square().sum(), (gap * expected).sum(), expected.square().sum()])


def check_step(
    outputs: Outputs, policies: Policies, step: Step, vocab_size: int, floor: float
) -> dict[str, Deviation]:
    if not isinstance(outputs.stepped, Stepped):
        return _defect("completions", f"come in a {type(outputs.stepped).__name__}, not a Stepped")
    if defect := _find_completion_defect(outputs.stepped.completions, step, vocab_size):
        return _defect("completions", defect)
    found = _check_update(outputs, policies, step, floor)
    if any(deviation.error is None for deviation in found.values()):
        return found
    return _check_gradient_and_sampling(outputs, policies, step, floor) | found


def _find_completion_defect(completions: list[list[int]], step: Step, vocab: int) -> str | None:
    if len(completions) != step.rows:
        return f"are {len(completions)}, not {step.rows}"
    for row, (tokens, length) in enumerate(zip(completions, step.lengths, strict=True)):
        if len(tokens) != length:
            return f"have {len(tokens)} tokens in row {row}, not {length}"
        if not all(isinstance(token, int) and 0 <= token < vocab for token in tokens):
            return f"have an id outside the vocabulary in row {row}"
    return None


def _check_update(
    outputs: Outputs, policies: Policies, step: Step, floor: float
) -> dict[str, Deviation]:
    """From the trainer's own gradient, since Adam's first step magnifies any error near zero."""
    model = policies.at_start(policies.base(), outputs.batch.draw)
    weights, gradients = outputs.weights, outputs.stepped.gradients
    for name, start in model.named_parameters():
        if defect := find_defect(weights.get(name), start.shape):
            return _defect("update", f"of {name} {defect}")
        if not start.requires_grad:
            if not torch.equal(weights[name], start):
                return _defect("update", f"changes {name}, which is frozen")
        elif defect := find_defect(gradients.get(name), start.shape):
            return _defect("gradient", f"of {name} {defect}")

    own, plain = [], []
    for name, start in trained_weights(model).items():
        after = weights[name]
        exact, rough = (
            updated(start, gradients[name], step.optimizer, dtype).to(after).float()
            - start.detach()
            for dtype in (torch.float32, after.dtype)
        )
        own.append(_sums(after.float() - start.detach(), exact))
        plain.append(_sums(rough, exact))
    return {"update": judged(_Gaps.of(own).whole, error_bound(_Gaps.of(plain).whole, floor))}


def _check_gradient_and_sampling(
    outputs: Outputs, policies: Policies, step: Step, floor: float
) -> dict[str, Deviation]:
    (completions, gradients), batch, size = outputs.stepped, outputs.batch, step.group_size
    rows = range(batch.groups.start * size, batch.groups.stop * size)
    request = Request(step.rows, step.prompt_len, False, step.new_tokens, temperature=1.0)
    draws: dict[int, Draws] = {}

    def see_logits(row: int, logits: Tensor) -> None:
        tokens = torch.tensor(completions[row], device=logits.device)
        draws[row] = judge_draws(logits, tokens, request, slack=0.0)

    plain_step = PlainStep(policies, step, batch, completions)
    first = rows[: size * math.ceil(BOUND_ROWS / size)]
    exact = plain_step.gradients(first, torch.float32, see_logits=see_logits)
    is_exact = policies.dtype == torch.float32
    plain = _gaps(exact if is_exact else plain_step.gradients(first, policies.dtype), exact)
    if others := rows[len(first) :]:
        exact = plain_step.gradients(others, torch.float32, exact, see_logits)
    found = _judge_sampling(draws, completions)
    # Where a group's rows are all alike, their gradients cancel and leave only rounding.
    if any(completions[row] != completions[row - row % size] for row in rows):
        found |= _judge_gradient(_gaps(gradients, exact), plain, list(exact), floor)
    return found


def _gaps(found: Mapping[str, Tensor], expected: Gradients) -> _Gaps:
    return _Gaps.of(_sums(found[name], tensor) for name, tensor in expected.items())


def _judge_gradient(
    own: _Gaps, plain: _Gaps, names: list[str], floor: float
) -> dict[str, Deviation]:
    bound = error_bound(plain.whole, floor)
    worst = judged(own.by_tensor.max().item(), error_bound(plain.by_tensor.max().item(), floor))
    # In an ill-conditioned model, rounding moves even plain code's scale.
    scale = judged(abs(own.scale), max(SCALE_SHARE * bound, error_bound(abs(plain.scale), floor)))
    if not (worst.passes or worst.defect):
        worst.defect = f"is worst in {names[int(own.by_tensor.argmax())]}"
    if not (scale.passes or scale.defect):
        scale.defect = f"is {1 + own.scale:.4g} times the reference's"
    whole = judged(own.whole, bound)
    return {"gradient": whole, "gradient_scale": scale, "gradient_tensor": worst}


def _judge_sampling(draws: dict[int, Draws], completions: list[list[int]]) -> dict[str, Deviation]:
    """Of each row alone, and of all together."""
    found = [*(rank_deviation([row]) for row in draws.values()), rank_deviation([*draws.values()])]
    copies = Counter(map(tuple, completions))
    for row, drawn in draws.items():
        if not could_repeat(drawn, copies[tuple(completions[row])], len(completions)):
            found.append(Deviation(None, 0.0, "gives rows the same unlikely tokens"))
    return worst_of([{"sampling": deviation} for deviation in found if deviation])


def _defect(name: str, text: str) -> dict[str, Deviation]:
    return {name: Deviation(None, 0.0, text)}
