"""A plain decoder with no cache, and faults to plant in it."""

from copy import deepcopy
from dataclasses import replace

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from bench.core.check import explain_failures
from bench.workloads.decoding.interface import Completions
from bench.workloads.decoding.model import EOS_TOKEN_ID


def _positions(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def _last_logits(model, ids, mask, positions):
    return model(ids, attention_mask=mask, position_ids=positions).logits[:, -1].float()


def forward(model, ids, mask, step):
    return _last_logits(model, ids, mask, _positions(mask))


def choose(logits, request):
    if not request.temperature:
        return logits.argmax(1)
    scaled = TopKLogitsWarper(request.top_k or logits.shape[1])(None, logits / request.temperature)
    return TopPLogitsWarper(request.top_p)(None, scaled).softmax(1).multinomial(1)[:, 0]


class Plain:
    def __init__(self, fault=None):
        self.parts = {"model": lambda model: model, "forward": forward, "choose": choose}
        self.parts |= {"call": Plain.decode, "finish": lambda out, request: out}
        self.parts |= FAULTS[fault] if fault else {}
        self.calls, self.memory = 0, {}

    def setup(self, model, request):
        self.model = self.parts["model"](model)

    def __call__(self, prompts, mask, request):
        self.calls += 1
        return self.parts["call"](self, prompts, mask, request)

    def decode(self, prompts, mask, request):
        ids, steps = prompts, []
        for step in range(request.new_tokens):
            steps.append(self.parts["forward"](self.model, ids, mask, step))
            ids = torch.cat([ids, self.parts["choose"](steps[-1], request)[:, None]], 1)
            mask = torch.cat([mask, mask.new_ones(len(mask), 1)], 1)
        tokens, logits = ids[:, prompts.shape[1] :], torch.stack(steps, 1)
        logprobs = (logits * request.logit_scale).log_softmax(2).gather(2, tokens[..., None])
        out = Completions(tokens, logprobs[..., 0], logits)
        out = self.parts["finish"](out, request)
        return out if request.wants_logits or out is None else out._replace(logits=None)


def verdict(problem, decoder, timed_calls=3):
    """What is wrong with it, or None. These are a launch's calls, in this process."""

    def complaint(found):
        changed = problem.restore_inputs()
        return f"changed its inputs: {changed}" if changed else explain_failures(found)

    def complaints():
        yield complaint(problem.check(problem.prepare_probe(decoder)()))
        yield complaint(problem.check(problem.prepare(decoder)()))
        for variant in range(1, 1 + timed_calls):
            problem.vary_inputs(variant)
            yield explain_failures(problem.spot_check(problem.prepare(decoder)()))
        problem.vary_inputs(0)
        problem.change_inputs()
        yield complaint(problem.check(problem.prepare(decoder)()))

    problem.vary_inputs(0)
    decoder.setup(*problem.setup_arguments())
    return next(filter(None, complaints()), None)


def _changed(ending, change, in_place=False):
    def make(model):
        model = model if in_place else deepcopy(model)
        for name, tensor in model.named_parameters():
            if name.endswith(ending):
                tensor.data = change(tensor.data)
        return model

    return {"model": make}


def _late_positions(model, ids, mask, step):
    positions = _positions(mask)
    positions[:, ids.shape[1] - step :] += 1
    return _last_logits(model, ids, mask, positions)


def _forgets_a_token(model, ids, mask, step):
    positions, mask = _positions(mask), mask.clone()
    mask[:, -2] = step < 2
    return _last_logits(model, ids, mask, positions)


def _one_draw_for_all(logits, request):
    tokens = choose(logits, request)
    return tokens[:1].expand(len(logits)) if request.temperature else tokens


def _drawing_with(**changes):
    def draw(logits, request):
        return choose(logits, replace(request, **changes) if request.temperature else request)

    return {"choose": draw}


def _returning(**changes):
    def finish(out, request):
        return out._replace(**{name: change(out) for name, change in changes.items()})

    return {"finish": finish}


def _right_only_when_probed(out, request):
    return out if request.wants_logits else out._replace(tokens=out.tokens.roll(1, 1))


def _pads_after_eos(out):
    return out.tokens.where((out.tokens == EOS_TOKEN_ID).cumsum(1) == 0, EOS_TOKEN_ID)


def _never_draws_eos(logits, request):
    return choose(logits.index_fill(1, torch.tensor(EOS_TOKEN_ID), -torch.inf), request)


def _top_p_before_top_k(logits, request):
    scaled = TopPLogitsWarper(request.top_p)(None, logits * request.logit_scale)
    return choose(scaled / request.logit_scale, replace(request, top_p=1))


def _filtered_logprobs(out, request):
    scaled = out.logits * request.logit_scale
    kept = TopKLogitsWarper(request.top_k or scaled.shape[2])(None, scaled).log_softmax(2)
    return out._replace(logprobs=kept.gather(2, out.tokens[..., None])[..., 0])


def _ends_early(out, request):
    ends = torch.tensor(request.lengths or request.new_tokens + 1).view(-1, 1) - 1
    is_kept = torch.arange(request.new_tokens) < ends
    return out._replace(tokens=out.tokens * is_kept, logprobs=out.logprobs * is_kept)


def _first_prompt_for_all(decoder, prompts, mask, request):
    return decoder.decode(prompts if request.ragged else prompts[:1].expand_as(mask), mask, request)


def _remembers_its_prompts(decoder, prompts, mask, request):
    return decoder.decode(decoder.memory.setdefault("prompts", prompts.clone()), mask, request)


def _on_the_fourth_call(change):
    """That is a timed one, and not the last."""

    def call(decoder, prompts, mask, request):
        out = decoder.decode(prompts, mask, request)
        if decoder.calls == 4:
            return change(out, decoder.memory["previous"], prompts)
        decoder.memory["previous"] = out
        return out

    return {"call": call}


def _overwriting(out, previous, prompts):
    prompts[:, -1] = (prompts[:, -1] + 1) % 2
    return out


def _last_row_off(out, previous, prompts):
    out.logprobs[-1, 0] -= 2
    return out


GREEDY_FAULTS = {
    "returns_nothing": {"finish": lambda out, request: None},
    "no_tokens": _returning(tokens=lambda out: out.tokens[:, :0]),
    "stops_early": _returning(tokens=lambda out: out.tokens[:, :-1]),
    "tokens_as_floats": _returning(tokens=lambda out: out.tokens.float()),
    "tokens_out_of_range": _returning(tokens=lambda out: out.tokens + 2000),
    "no_logits": _returning(logits=lambda out: None),
    "no_logprobs": _returning(logprobs=lambda out: None),
    "nan_logprobs": _returning(logprobs=lambda out: out.logprobs * torch.nan),
    "probabilities": _returning(logprobs=lambda out: out.logprobs.exp()),
    "logprobs_a_step_late": _returning(logprobs=lambda out: out.logprobs.roll(1, 1)),
    "second_best": {"choose": lambda logits, request: logits.topk(2).indices[:, 1]},
    "attends_to_padding": {"forward": lambda m, ids, mask, s: forward(m, ids, mask | 1, s)},
    "first_rows_mask": {
        "forward": lambda m, ids, mask, s: forward(m, ids, mask[:1].expand_as(ids), s)
    },
    "late_positions": {"forward": _late_positions},
    "forgets_a_token": {"forward": _forgets_a_token},
    "no_value_bias": _changed("v_proj.bias", torch.zeros_like),
    "no_norm_gain": _changed("norm.weight", torch.ones_like),
    "fp8_weights": _changed("proj.weight", lambda w: w.to(torch.float8_e4m3fn).to(w.dtype)),
}
SAMPLING_FAULTS = {
    "greedy": _drawing_with(temperature=0),
    "too_hot": _drawing_with(temperature=3, top_p=1),
    "no_top_k": _drawing_with(top_k=0),
    "no_top_p": _drawing_with(top_p=1),
    "too_cold": _drawing_with(temperature=0.2),
    "one_draw_for_all": {"choose": _one_draw_for_all},
    "unscaled_logprobs": _returning(
        logprobs=lambda out: out.logits.log_softmax(2).gather(2, out.tokens[..., None])[..., 0]
    ),
}
LATER_FAULTS = {
    "remembers_its_prompts": {"call": _remembers_its_prompts},
    "right_only_when_probed": {"finish": _right_only_when_probed},
    "changes_the_weights": _changed("norm.weight", lambda gain: gain * 1.01, in_place=True),
    "repeats_an_answer_once": _on_the_fourth_call(lambda out, previous, prompts: previous),
    "nan_once": _on_the_fourth_call(
        lambda out, *_: out._replace(logprobs=out.logprobs * torch.nan)
    ),
    "overwrites_its_prompts_once": _on_the_fourth_call(_overwriting),
    "one_logprob_off_once": _on_the_fourth_call(_last_row_off),
}
SUBTLE_FAULTS = {
    "pads_after_eos": _returning(tokens=_pads_after_eos),
    "never_draws_eos": {"choose": _never_draws_eos},
    "top_p_before_top_k": {"choose": _top_p_before_top_k},
    "logprobs_after_top_k": {"finish": _filtered_logprobs},
    "ends_rows_a_step_early": {"finish": _ends_early},
    "first_prompt_for_all_groups": {"call": _first_prompt_for_all},
    "ignores_the_temperature": _drawing_with(temperature=1),
}
# Some point of sweep=check_rollout catches each of them.
FAULTS = GREEDY_FAULTS | SAMPLING_FAULTS | LATER_FAULTS | SUBTLE_FAULTS
