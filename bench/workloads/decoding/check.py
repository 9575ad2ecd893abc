"""A decoder's outputs against the reference for its own tokens, row by row."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from bench.backends.torch.compare import deviations, find_defect
from bench.core.check import NOT_FINITE, Deviation, explain_failures, judged, worst_of
from bench.workloads.decoding.calls import DecodingCalls, Outputs, find_token_defect
from bench.workloads.decoding.draws import Draws, could_repeat, judge_draws, rank_deviation
from bench.workloads.decoding.reference import Reference, step_errors
from bench.workloads.decoding.routing import excused_steps

Row = tuple[tuple[int, ...], tuple[int, ...]]  # a prompt without its padding, and its completion
Findings = list[tuple[str, Deviation]]


class _Errors(NamedTuple):
    """Each is [steps]."""

    sizes: Tensor
    bounds: Tensor


def check_outputs(
    outputs: Outputs, calls: DecodingCalls, reference: Reference
) -> dict[str, Deviation]:
    """Of each kind, the worst row."""
    if defects := _find_defects(outputs, calls):
        return defects
    return _Check(outputs, calls, reference).exactly(range(len(outputs.tokens)))


def spot_check_outputs(
    outputs: Outputs, calls: DecodingCalls, reference: Reference, turn: int
) -> dict[str, Deviation]:
    """Of one row: the one that is furthest from the scorer if any is far, or else each in turn.

    A pass in the model's own data type may let the row go. Only the reference can refuse it.
    """
    if defects := _find_defects(outputs, calls):
        return defects
    check = _Check(outputs, calls, reference)
    index = check.furthest_from_scorer(default=turn % len(outputs.tokens))
    found = check.roughly(index)
    return check.exactly([index], is_spot_check=True) if explain_failures(found) else found


class _Check:
    def __init__(self, outputs: Outputs, calls: DecodingCalls, reference: Reference) -> None:
        self._outputs, self._request, self._reference = outputs, calls.request, reference
        self._draws: dict[int, Draws] = {}  # of the rows that have been judged at every step
        self._device = calls.prompts.device
        self._tokens = outputs.tokens.to(calls.prompts)
        self._scored = calls.completion_mask(self._tokens).cpu()
        prompts = (
            ids[real] for ids, real in zip(calls.prompts.cpu(), calls.mask.cpu() > 0, strict=True)
        )
        self._rows: list[Row] = [
            (tuple(prompt.tolist()), tuple(tokens))
            for prompt, tokens in zip(prompts, self._tokens.tolist(), strict=True)
        ]

    def furthest_from_scorer(self, default: int) -> int:
        if self._outputs.scores is None:
            return default
        gaps = (self._outputs.logprobs.cpu() * self._scored - self._outputs.scores.cpu()).abs()
        return int(gaps.amax(1).argmax()) if gaps.max() > self._reference.latest_slack else default

    def roughly(self, index: int) -> dict[str, Deviation]:
        """Against plain code, with the slack of the row that the reference saw last."""
        logits = self._reference.plain_logits(*self._rows[index])
        found = self._every_step(index, logits, self._reference.latest_slack)
        return _by_name(found + self._sampling())

    def exactly(self, indices: Iterable[int], is_spot_check: bool = False) -> dict[str, Deviation]:
        self._draws.clear()
        found: Findings = []
        tied: dict[str, dict[Row, _Errors]] = defaultdict(dict)
        for index in indices:
            row = self._rows[index]
            expected = self._reference.expect(*row)
            logits, own = torch.from_numpy(expected.logits), self._own_logits(index)
            if not expected.has_ties:
                found += self._every_step(index, logits, expected.slack)
                if own is not None:
                    found += deviations(
                        "logits", own, logits, self._device, expected.bounds
                    ).items()
                continue
            draws = judge_draws(logits, self._tokens[index], self._request, expected.slack)
            errors = self._errors(index, draws, expected.slack)
            if own is not None:
                sizes = step_errors(own, logits, self._device)
                errors["logits"] = _bounded(sizes, expected.bounds["logits"])
                # Whichever experts it took, its tokens must follow from its own logits.
                found += [
                    f for f in self._every_step(index, own, expected.slack) if f[0] != "scores"
                ]
            for name, steps in errors.items():
                found.append((name, _most(steps)))
                tied[name][row] = steps  # equal rows have equal ties, so they count once
        for name, rows in tied.items():
            steps = _Errors(*map(torch.cat, zip(*rows.values(), strict=True)))
            found.append((name, _most(steps, needs_one=not is_spot_check)))
        return _by_name(found + self._sampling())

    def _own_logits(self, index: int) -> Tensor | None:
        return self._outputs.logits[index] if self._outputs.asked_for_logits else None

    def _every_step(self, index: int, logits: Tensor, slack: float) -> Findings:
        draws = self._draws[index] = judge_draws(logits, self._tokens[index], self._request, slack)
        return [(name, _worst(steps)) for name, steps in self._errors(index, draws, slack).items()]

    def _errors(self, index: int, draws: Draws, slack: float) -> dict[str, _Errors]:
        errors = {
            "tokens": draws.shortfalls,
            "logprobs": self._outputs.logprobs[index].cpu() - draws.logprobs,
        }
        if self._outputs.scores is not None:
            errors["scores"] = (self._outputs.scores[index].cpu() - draws.logprobs)[
                self._scored[index]
            ]
        return {name: _bounded(sizes, slack) for name, sizes in errors.items()}

    def _sampling(self) -> Findings:
        if not (self._request.temperature and self._draws):
            return []
        found, repeats = [rank_deviation(list(self._draws.values()))], Counter(self._rows)
        times = ((draws, repeats[self._rows[index]]) for index, draws in self._draws.items())
        if not all(could_repeat(*pair, len(self._rows)) for pair in times):
            found.append(Deviation(None, 0.0, "gives rows the same unlikely tokens"))
        return [("sampling", deviation) for deviation in found if deviation]


def _find_defects(outputs: Outputs, calls: DecodingCalls) -> dict[str, Deviation]:
    if defect := find_token_defect(outputs.tokens, calls.request):
        return {"tokens": Deviation(None, 0.0, defect)}
    shape = outputs.tokens.shape
    defects = {"logprobs": find_defect(outputs.logprobs, shape)}
    if not (defects["logprobs"] or outputs.logprobs.isfinite().all()):
        defects["logprobs"] = NOT_FINITE
    if outputs.tokens.min() < 0 or outputs.tokens.max() >= calls.vocab_size:
        defects["tokens"] = "has an id outside the vocabulary"
    if outputs.asked_for_logits:
        defects["logits"] = find_defect(outputs.logits, torch.Size([*shape, calls.vocab_size]))
    return {name: Deviation(None, 0.0, defect) for name, defect in defects.items() if defect}


def _bounded(errors: Tensor, bound: float) -> _Errors:
    return _Errors(errors.abs(), torch.full(errors.shape, bound, dtype=torch.float64))


def _worst(errors: _Errors, excused: int = 0) -> Deviation:
    order = (errors.sizes / errors.bounds).argsort(descending=True)  # NaN comes first
    step = order[excused if errors.sizes.isfinite().all() else 0]
    return judged(errors.sizes[step].item(), errors.bounds[step].item())


def _most(errors: _Errors, needs_one: bool = False) -> Deviation:
    """The worst step but for those that ties between experts excuse.

    They can excuse all of a few steps. With `needs_one`, the best must pass even then.
    """
    steps = len(errors.sizes)
    excused = min(excused_steps(steps), steps - needs_one)
    if excused == steps and errors.sizes.isfinite().all():
        return Deviation(0.0, errors.bounds.min().item())
    found = _worst(errors, excused)
    if not (found.passes or found.defect):
        misses = int((errors.sizes > errors.bounds).sum())
        found.defect = f"is off in {misses} of {steps} steps, too many for ties between experts"
    return found


def _by_name(found: Findings) -> dict[str, Deviation]:
    return worst_of([{name: deviation} for name, deviation in found])
