"""A decoder's outputs against the reference for its own tokens, row by row."""

from collections import Counter

import torch
from torch import Tensor

from bench.backends.torch.compare import deviations, find_defect
from bench.core.check import Deviation, judged, worst_of
from bench.workloads.decoding.calls import DecodingCalls, Outputs, find_token_defect
from bench.workloads.decoding.draws import Draws, could_repeat, judge_draws, rank_deviation
from bench.workloads.decoding.reference import Reference


def check_outputs(
    outputs: Outputs, calls: DecodingCalls, reference: Reference
) -> dict[str, Deviation]:
    """Of each kind, the worst row."""
    if defects := _find_defects(outputs, calls):
        return {name: Deviation(None, 0.0, defect) for name, defect in defects.items()}
    request, device = calls.request, calls.prompts.device
    tokens = outputs.tokens.to(calls.prompts)
    scored = calls.completion_mask(tokens).cpu()
    found: list[tuple[str, Deviation]] = []
    seen: dict[object, Draws] = {}
    repeats: Counter[object] = Counter()
    for row, (ids, mask) in enumerate(zip(calls.prompts, calls.mask, strict=True)):
        key = tuple(ids[mask.bool()].tolist()), tuple(tokens[row].tolist())
        expected = reference.expect(*key)
        logits, slack = torch.from_numpy(expected.logits), expected.slack
        if key not in seen:
            seen[key] = judge_draws(logits, tokens[row], request, slack)
        draws = seen[key]
        repeats[key] += 1
        found.append(("tokens", _largest(draws.shortfalls, slack)))
        found.append(("logprobs", _largest(outputs.logprobs[row].cpu() - draws.logprobs, slack)))
        if outputs.scores is not None:
            errors = outputs.scores[row].cpu() - draws.logprobs * scored[row]
            found.append(("scores", _largest(errors, slack)))
        if outputs.asked_for_logits:
            own = outputs.logits[row]
            found += deviations("logits", own, logits, device, expected.bounds).items()
    if request.temperature:
        if deviation := rank_deviation([seen[key] for key in repeats.elements()]):
            found.append(("sampling", deviation))
        if not all(could_repeat(seen[key], times, len(tokens)) for key, times in repeats.items()):
            found.append(("sampling", Deviation(None, 0.0, "gives rows the same unlikely tokens")))
    return worst_of([{name: deviation} for name, deviation in found])


def _find_defects(outputs: Outputs, calls: DecodingCalls) -> dict[str, str]:
    if defect := find_token_defect(outputs.tokens, calls.request):
        return {"tokens": defect}
    shape = outputs.tokens.shape
    defects = {"logprobs": find_defect(outputs.logprobs, shape)}
    if outputs.tokens.min() < 0 or outputs.tokens.max() >= calls.vocab_size:
        defects["tokens"] = "has an id outside the vocabulary"
    if outputs.asked_for_logits:
        defects["logits"] = find_defect(outputs.logits, torch.Size([*shape, calls.vocab_size]))
    return {name: defect for name, defect in defects.items() if defect}


def _largest(errors: Tensor, bound: float) -> Deviation:
    return judged(errors.abs().max().item(), bound)
