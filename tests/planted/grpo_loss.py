"""Losses with a fault, and losses without."""

import json
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch

from bench.workloads.grpo_loss.implementations import fused
from bench.workloads.grpo_loss.implementations.plain import eager
from bench.workloads.grpo_loss.objective import full_logps, loss_at, loss_through

# The rows are equally long, so the first draw gives them all the same mask.
POINT = ["batch_size=3", "workload.temperature=0.7", "workload.beta=0.2"]
POINT += ["workload.epsilon_high=0.4"]


def with_gradient(batch, objective, name, change):
    tensor = getattr(batch, name).clone()
    tensor.register_hook(change)
    return eager(replace(batch, **{name: tensor}), objective)


def _last_row_zeroed(gradient):
    gradient = gradient.clone()
    gradient[tuple(gradient.any(-1).nonzero()[-1])] = 0
    return gradient


def _one_nan(gradient):
    gradient = gradient.clone()
    gradient[0, 0] = torch.nan
    return gradient


def _short_vocabulary(hidden, weight, targets, temperature):
    logits = (hidden @ weight.T).float() / temperature
    return logits.gather(1, targets[:, None])[:, 0] - logits[:, :-200].logsumexp(1)


def _fp8_logits(hidden, weight, targets, temperature):
    rounded = hidden + (hidden.to(torch.float8_e5m2).to(hidden.dtype) - hidden).detach()
    return full_logps(rounded, weight, targets, temperature)


def _changed(**changes):
    return lambda batch, objective: eager(batch, replace(objective, **changes))


def _given(name, change):
    return lambda batch, objective: eager(replace(batch, **{name: change(batch)}), objective)


class _Known(torch.autograd.Function):
    """A loss whose gradients were finished in the forward pass, as in most fused kernels."""

    @staticmethod
    def forward(ctx, hidden, weight, answer, *scalings):
        ctx.pairs = list(zip(scalings, answer[1:], strict=True))
        return answer[0].clone()

    @staticmethod
    def backward(ctx, upstream):
        return *(scale(gradient, upstream) for scale, gradient in ctx.pairs), None, None, None


def _answer(batch, objective):
    loss = eager(batch, objective)
    return loss.detach(), *torch.autograd.grad(loss, (batch.hidden, batch.weight))


def _times(gradient, upstream):
    return gradient * upstream


def _as_it_is(gradient, upstream):
    return gradient.clone()


def _finished_early(*scalings):
    return lambda b, o: _Known.apply(b.hidden, b.weight, _answer(b, o), *scalings)


def _writes_the_gradients_itself(batch, objective):
    loss = eager(batch, objective)
    loss.backward()
    return loss.detach()


# Each of these is wrong in its first call.
WRONG = {
    "ignores_upstream": _finished_early(_as_it_is, _as_it_is),
    "ignores_upstream_for_the_weight": _finished_early(_times, _as_it_is),
    "applies_upstream_twice": _finished_early(lambda g, upstream: g * upstream**2, _times),
    "writes_the_gradients_itself": _writes_the_gradients_itself,
    "first_advantage_for_all": _given("advantages", lambda b: b.advantages[:1].expand(len(b.mask))),
    "no_temperature": _changed(temperature=1.0),
    "no_kl": _changed(beta=0.0),
    "no_upper_clip": _changed(epsilon_high=100.0),
    "no_lower_clip": _changed(epsilon_low=1.0),
    "one_epsilon": lambda b, o: eager(b, replace(o, epsilon_high=o.epsilon_low)),
    "token_mean": _changed(loss_type="bnpo"),
    "constant_normaliser": _changed(loss_type="dr_grpo"),
    "sequence_ratios": _changed(importance_level="sequence"),
    "no_mask": _given("mask", lambda batch: torch.ones_like(batch.mask)),
    "shifted_mask": _given("mask", lambda batch: batch.mask.roll(-1, 1)),
    "shifted_targets": _given("token_ids", lambda batch: batch.token_ids.roll(1, 1)),
    "swapped_advantages": _given("advantages", lambda batch: batch.advantages.flip(0)),
    "reference_for_old": _given("old_logps", lambda batch: batch.ref_logps),
    "old_for_reference": _given("ref_logps", lambda batch: batch.old_logps),
    "frozen_weight": _given("weight", lambda batch: batch.weight.detach()),
    "frozen_hidden": _given("hidden", lambda batch: batch.hidden.detach()),
    "flipped_sign": lambda b, o: -eager(b, o),
    "five_percent_more": lambda b, o: 1.05 * eager(b, o),
    "offset_loss": lambda b, o: eager(b, o) + 0.05,
    "nan_loss": lambda b, o: eager(b, o) + torch.nan,
    "zero": lambda b, o: 0 * eager(b, o),
    "detached": lambda b, o: eager(b, o).detach(),
    "a_float": lambda b, o: eager(b, o).item(),
    "nothing": lambda b, o: None,
    "a_vector": lambda b, o: eager(b, o).expand(2),
    "scaled_weight_gradient": lambda b, o: with_gradient(b, o, "weight", lambda g: 1.05 * g),
    "one_row_unwritten": lambda b, o: with_gradient(b, o, "hidden", _last_row_zeroed),
    "one_nan_gradient": lambda b, o: with_gradient(b, o, "weight", _one_nan),
    "short_vocabulary": lambda b, o: loss_through(_short_vocabulary, b, o),
    "fp8_logits": lambda b, o: loss_through(_fp8_logits, b, o),
}


class CachesItsAnswer:
    answer = None

    def __call__(self, batch, objective):
        if self.answer is None:
            self.answer = _answer(batch, objective)
        return _Known.apply(batch.hidden, batch.weight, self.answer, _times, _times)


class KeepsOldWeights:
    def setup(self, batch, objective):
        self.weight = batch.weight.detach().clone()

    def __call__(self, batch, objective):
        weight = self.weight + (batch.weight - batch.weight.detach())
        return eager(replace(batch, weight=weight), objective)


class Remembers:
    """Keeps one of the inputs from its first call."""

    def __init__(self, name):
        self.name, self.kept = name, None

    def __call__(self, batch, objective):
        if self.kept is None:
            self.kept = getattr(batch, self.name).clone()
        return eager(replace(batch, **{self.name: self.kept}), objective)


class CachesThePositions:
    def setup(self, batch, objective):
        self.positions = batch.positions()

    def __call__(self, batch, objective):
        return loss_at(full_logps, self.positions, batch, objective)


class Memoises:
    """Computes each answer once for the values of the inputs in `key`."""

    def __init__(self, key=("hidden", "weight", "token_ids")):
        self.key, self.answers = key, {}

    def __call__(self, batch, objective):
        key = tuple(getattr(batch, name).detach().float().numpy().tobytes() for name in self.key)
        if key not in self.answers:
            self.answers[key] = _answer(batch, objective)
        return _Known.apply(batch.hidden, batch.weight, self.answers[key], _times, _times)


class Lapses:
    """Is one of WRONG on every fifth call."""

    def __init__(self, kind):
        self.kind, self.calls = kind, 0

    def __call__(self, batch, objective):
        self.calls += 1
        return (eager if self.calls % 5 else WRONG[self.kind])(batch, objective)


class DoublesRepeats:
    """Is right on the first call with each set of tokens."""

    last = None

    def __call__(self, batch, objective):
        is_repeat, self.last = self.last == batch.token_ids.tolist(), batch.token_ids.tolist()
        return (1 + is_repeat) * eager(batch, objective)


def wrong(batch, objective, kind):
    return WRONG[kind](batch, objective)


def fault(kind):
    return deepcopy(FAULTS[kind])


def _liger(batch, objective):
    from bench.workloads.grpo_loss.implementations.liger import FusedLinear

    loss = FusedLinear(chunk=1, compiled=False)
    loss.setup(batch, objective)
    return loss(batch, objective)


def _trl(batch, objective):
    from bench.workloads.grpo_loss.implementations.trl import chunked

    return chunked(batch, objective, chunk=1024)


LAPSES = ["nan_loss", "one_nan_gradient", "scaled_weight_gradient", "one_row_unwritten", "no_kl"]
FAULTS = {
    **WRONG,
    "first_mask_for_all": _given("mask", lambda batch: batch.mask[:1].expand_as(batch.mask)),
    "caches_the_positions": CachesThePositions(),
    "caches_its_answer": CachesItsAnswer(),
    "keeps_old_weights": KeepsOldWeights(),
    "memoises_by_tokens": Memoises(["token_ids"]),
    "doubles_repeats": DoublesRepeats(),
    **{
        f"remembers_{name}": Remembers(name)
        for name in ("mask", "token_ids", "advantages", "old_logps", "ref_logps")
    },
    **{f"every_fifth_call_{kind}": Lapses(kind) for kind in LAPSES},
}
del FAULTS["token_mean"], FAULTS["constant_normaliser"]  # these are right for rows of one length
RIGHT = {
    "eager": eager,
    "fused": partial(fused.loss, accumulate_fp32=False, chunk_tokens=None),
    "liger": _liger,
    "trl_chunked": _trl,
    "finishes_early": _finished_early(_times, _times),
    "memoises": Memoises(),
}


# Each needs a model whose head has the transform: the fields of its config.json come first.
GEMMA = {"model_type": "gemma2", "final_logit_softcapping": 30.0}
GRANITE = {"model_type": "granite", "logits_scaling": 16.0}
PHI = {"model_type": "phi"}
HEAD_FAULTS = {
    "no_cap": (GEMMA, _given("softcap", lambda batch: None)),
    "cap_after_temperature": (GEMMA, _given("softcap", lambda batch: 0.7 * batch.softcap)),
    "no_scale": (GRANITE, _given("logit_scale", lambda batch: 1.0)),
    "inverted_scale": (GRANITE, _given("logit_scale", lambda batch: 1 / batch.logit_scale)),
    "no_bias": (PHI, _given("bias", lambda batch: 0 * batch.bias)),
    "frozen_bias": (PHI, _given("bias", lambda batch: batch.bias.detach())),
    "scaled_bias_gradient": (PHI, lambda b, o: with_gradient(b, o, "bias", lambda g: 1.05 * g)),
}


def point_with_head(folder, fields):
    sizes = {"hidden_size": 64, "vocab_size": 2000, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(sizes | fields))
    return [*POINT, "model=hf", f"model.id={folder}", "seq_len=128", "dtype=bf16"]
