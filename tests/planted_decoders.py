"""A plain decoder with no cache, and faults to plant in it."""

from copy import deepcopy
from dataclasses import replace

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from bench.workloads.decoding.interface import Completions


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
        self.parts |= {"finish": lambda out, request: out} | FAULTS.get(fault, {})
        self.fault, self.first = fault, None

    def setup(self, model, request):
        self.model = self.parts["model"](model)

    def __call__(self, prompts, mask, request):
        ids, steps = prompts, []
        if self.fault == "remembers_its_prompts":
            ids = self.first = prompts.clone() if self.first is None else self.first
        for step in range(request.new_tokens):
            steps.append(self.parts["forward"](self.model, ids, mask, step))
            ids = torch.cat([ids, self.parts["choose"](steps[-1], request)[:, None]], 1)
            mask = torch.cat([mask, mask.new_ones(len(mask), 1)], 1)
        tokens, logits = ids[:, prompts.shape[1] :], torch.stack(steps, 1)
        logprobs = (logits * request.logit_scale).log_softmax(2).gather(2, tokens[..., None])
        out = Completions(tokens, logprobs[..., 0], logits if request.wants_logits else None)
        return self.parts["finish"](out, request)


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
    return choose(logits, request)[:1].expand(len(logits))


def _drawing_with(**changes):
    return {"choose": lambda logits, request: choose(logits, replace(request, **changes))}


def _returning(**changes):
    def finish(out, request):
        return out._replace(**{name: change(out) for name, change in changes.items()})

    return {"finish": finish}


def _right_only_when_probed(out, request):
    return out if request.wants_logits else out._replace(tokens=out.tokens.roll(1, 1))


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
LAUNCH_FAULTS = {
    "remembers_its_prompts": {},
    "right_only_when_probed": {"finish": _right_only_when_probed},
    "changes_the_weights": _changed("norm.weight", lambda gain: gain * 1.01, in_place=True),
}
FAULTS = GREEDY_FAULTS | SAMPLING_FAULTS | LAUNCH_FAULTS
