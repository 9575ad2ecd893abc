"""A decoder's outputs against the reference for its own tokens, row by row."""

from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from bench.backends.torch.compare import deviations, find_defect
from bench.core.check import NOT_FINITE, Deviation, judged, worst_of
from bench.workloads.decoding.calls import DecodingCalls, Outputs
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
    check = _Check(outputs, calls, reference)
    # The longest comes last, since the other rows borrow its slack.
    for index in sorted(calls.exact_rows, key=calls.request.row_lengths.__getitem__):
        check.exactly(index)
    for index in sorted(set(range(len(outputs.tokens))) - set(calls.exact_rows)):
        check.cheaply(index)
    return check.conclude()


def spot_check_outputs(
    outputs: Outputs, calls: DecodingCalls, reference: Reference, turn: int
) -> dict[str, Deviation]:
    """Of one row: the one that is furthest from the scorer if any is far, or else each in turn."""
    if defects := _find_defects(outputs, calls):
        return defects
    check = _Check(outputs, calls, reference)
    check.cheaply(check.furthest_from_scorer(default=turn % len(outputs.tokens)))
    return check.conclude(is_spot_check=True)


class _Check:
    """Gathers the findings of the rows that it is given."""

    def __init__(self, outputs: Outputs, calls: DecodingCalls, reference: Reference) -> None:
        self._outputs, self._request, self._reference = outputs, calls.request, reference
        self._device, tokens = calls.prompts.device, outputs.tokens.to(calls.prompts)
        self._scored = calls.completion_mask(tokens).cpu()
        self._logprobs = outputs.logprobs.cpu()
        self._scores = None if outputs.scores is None else outputs.scores.cpu()
        ends = zip(calls.mask.sum(1).tolist(), calls.request.row_lengths, strict=True)
        rows = zip(calls.prompts.tolist(), tokens.tolist(), ends, strict=True)
        self._rows: list[Row] = [
            (tuple(prompt[-real:]), tuple(drawn[:length])) for prompt, drawn, (real, length) in rows
        ]
        self._found: Findings = []
        self._draws: dict[int, Draws] = {}  # of the rows that have been judged at every step
        self._tied: dict[str, dict[Row, _Errors]] = defaultdict(dict)  # equal rows count once

    def furthest_from_scorer(self, default: int) -> int:
        if self._scores is None:
            return default
        gaps = (self._logprobs - self._scores).abs().where(self._scored, 0).amax(1)
        return int(gaps.argmax()) if gaps.max() > self._reference.latest_slack else default

    def cheaply(self, index: int) -> None:
        """Plain code may pass the row, with another row's slack. Only the reference refuses it."""
        if not self._tied:  # the share of missed steps needs the good rows too
            slack = self._reference.latest_slack
            draws = self._judge(index, self._reference.plain_logits(*self._rows[index]), slack)
            found = _at_every_step(self._errors(index, draws, slack))
            if all(deviation.passes for _, deviation in found):
                self._found += found
                self._draws[index] = draws
                return
        self.exactly(index)

    def exactly(self, index: int) -> None:
        expected = self._reference.expect(*self._rows[index])
        logits, own = expected.logits, self._own_logits(index)
        draws = self._judge(index, logits, expected.slack)
        errors = self._errors(index, draws, expected.slack)
        if not expected.has_ties:
            self._draws[index] = draws
            self._found += _at_every_step(errors)
            if own is not None:
                self._found += deviations(
                    "logits", own, logits, self._device, expected.bounds
                ).items()
            return
        if own is not None:
            sizes = step_errors(own, logits, self._device)
            errors["logits"] = _bounded(sizes, expected.bounds["logits"])
            # Whichever experts it took, its tokens must follow from its own logits.
            self._draws[index] = self._judge(index, own, expected.slack)
            strict = self._errors(index, self._draws[index], expected.slack)
            self._found += _at_every_step({name: strict[name] for name in ("tokens", "logprobs")})
        for name, steps in errors.items():
            self._found.append((name, _at_most_steps(steps)))
            self._tied[name][self._rows[index]] = steps

    def conclude(self, is_spot_check: bool = False) -> dict[str, Deviation]:
        """Of each kind, the worst finding, with those that take all rows together."""
        found = self._found + self._sampling()
        for name, rows in self._tied.items():
            steps = _Errors(*map(torch.cat, zip(*rows.values(), strict=True)))
            found.append((name, _at_most_steps(steps, needs_one=not is_spot_check)))
        return worst_of([{name: deviation} for name, deviation in found])

    def _own_logits(self, index: int) -> Tensor | None:
        if index not in (rows := self._outputs.logit_rows):
            return None
        logits: Tensor = self._outputs.logits[rows.index(index)]
        return logits[: len(self._rows[index][1])]

    def _judge(self, index: int, logits: Tensor, slack: float) -> Draws:
        tokens = torch.tensor(self._rows[index][1], device=self._device)
        return judge_draws(logits, tokens, self._request, slack)

    def _errors(self, index: int, draws: Draws, slack: float) -> dict[str, _Errors]:
        row = index, slice(len(draws.logprobs))
        errors = {"tokens": draws.shortfalls, "logprobs": self._logprobs[row] - draws.logprobs}
        if self._scores is not None:
            errors["scores"] = (self._scores[row] - draws.logprobs)[self._scored[row]]
        return {name: _bounded(sizes, slack) for name, sizes in errors.items()}

    def _sampling(self) -> Findings:
        if not (self._request.temperature and self._draws):
            return []
        found = [rank_deviation(list(self._draws.values()))]
        rows = sorted(self._rows)
        for index, draws in self._draws.items():
            if not could_repeat(draws, _count_starting_with(self._rows[index], rows), len(rows)):
                found.append(Deviation(None, 0.0, "gives rows the same unlikely tokens"))
                break
        return [("sampling", deviation) for deviation in found if deviation]


def _count_starting_with(row: Row, sorted_rows: list[Row]) -> int:
    prompt, tokens = row
    after = prompt, (*tokens[:-1], tokens[-1] + 1)
    return bisect_left(sorted_rows, after) - bisect_left(sorted_rows, row)


def _find_defects(outputs: Outputs, calls: DecodingCalls) -> dict[str, Deviation]:
    if defect := calls.find_token_defect(outputs.tokens):
        return {"tokens": Deviation(None, 0.0, defect)}
    useful, tokens = calls.useful, outputs.tokens.to(calls.prompts)[calls.useful]
    defects = {"logprobs": find_defect(outputs.logprobs, useful.shape)}
    if not (defects["logprobs"] or outputs.logprobs.to(useful.device)[useful].isfinite().all()):
        defects["logprobs"] = NOT_FINITE
    if tokens.min() < 0 or tokens.max() >= calls.vocab_size:
        defects["tokens"] = "has an id outside the vocabulary"
    if outputs.logit_rows:
        shape = torch.Size([len(outputs.logit_rows), useful.shape[1], calls.vocab_size])
        defects["logits"] = find_defect(outputs.logits, shape)
    return {name: Deviation(None, 0.0, defect) for name, defect in defects.items() if defect}


def _bounded(errors: Tensor, bound: float) -> _Errors:
    return _Errors(errors.abs(), torch.full(errors.shape, bound, dtype=torch.float64))


def _worst(errors: _Errors, excused: int = 0) -> Deviation:
    order = (errors.sizes / errors.bounds).argsort(descending=True)  # NaN comes first
    step = order[excused if errors.sizes.isfinite().all() else 0]
    return judged(errors.sizes[step].item(), errors.bounds[step].item())


def _at_every_step(errors: dict[str, _Errors]) -> Findings:
    return [(name, _worst(steps)) for name, steps in errors.items()]


def _at_most_steps(errors: _Errors, needs_one: bool = False) -> Deviation:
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
