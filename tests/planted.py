"""Implementations of grpo_loss with a fault planted in them."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

import bench
from bench.workloads.grpo_loss.implementations.plain import eager
from bench.workloads.grpo_loss.objective import full_logps, loss_through


def entry(name, **settings):
    """The override that enters one of this module's functions or classes."""
    target = settings.pop("target", name)
    settings = {"_target_": f"tests.planted.{target}", "_partial_": target.islower(), **settings}
    fields = ",".join(f"{key}:{value}" for key, value in settings.items())
    return f"+workload.implementations.{name}={{{fields}}}"


def only(*names):
    return f"only=[{','.join(names)}]"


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


WRONG = {
    "no_temperature": _changed(temperature=1.0),
    "no_kl": _changed(beta=0.0),
    "no_upper_clip": _changed(epsilon_high=100.0),
    "no_lower_clip": _changed(epsilon_low=1.0),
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


def wrong(batch, objective, kind):
    return WRONG[kind](batch, objective)


class CachesItsAnswer:
    answer = None

    def __call__(self, batch, objective):
        if self.answer is None:
            loss = eager(batch, objective)
            self.answer = loss.detach(), *torch.autograd.grad(loss, (batch.hidden, batch.weight))
        loss, by_hidden, by_weight = self.answer
        linear = (batch.hidden * by_hidden).sum() + (batch.weight * by_weight).sum()
        return loss + (linear - linear.detach())


class KeepsOldWeights:
    def setup(self, batch, objective):
        self.weight = batch.weight.detach().clone()

    def __call__(self, batch, objective):
        weight = self.weight + (batch.weight - batch.weight.detach())
        return eager(replace(batch, weight=weight), objective)


class Misbehaves:
    """Is `eager` for `after` calls."""

    def __init__(self, how, after=0, factor=1, note=None):
        self.how, self.left, self.factor, self.note = how, after, factor, note

    def __call__(self, batch, objective):
        self.left -= 1
        loss = self.factor * eager(batch, objective)
        if self.left < 0:
            getattr(self, self.how)(batch)
        return loss

    def raises(self, batch):
        raise ValueError("planted [bold]fault")

    def segfaults(self, batch):
        ctypes.string_at(0)

    def is_killed(self, batch):
        os.kill(os.getpid(), signal.SIGKILL)

    def exits(self, batch):
        sys.exit(0)

    def hangs(self, batch):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        if self.note:
            Path(self.note).write_text(f"{os.getpid()} {child.pid}\n")
        time.sleep(600)

    def overallocates(self, batch):
        torch.empty(2**42, dtype=torch.uint8, device=batch.weight.device)

    def asserts_on_device(self, batch):
        batch.weight[batch.token_ids + len(batch.weight)]

    def damages_inputs(self, batch):
        batch.old_logps[0, 0] += 1

    def declines(self, batch):
        raise bench.Unavailable("only odd sizes: use seq_len=127")

    def lacks_a_library(self, batch):
        import a_library_that_is_not_there  # noqa: F401


class FitsOnlyAlone:
    alive = 0

    def setup(self, batch, objective):
        FitsOnlyAlone.alive += 1

    def close(self):
        FitsOnlyAlone.alive -= 1

    def __call__(self, batch, objective):
        if FitsOnlyAlone.alive > 1:
            raise torch.OutOfMemoryError("two do not fit")
        return eager(batch, objective)


class Stateful:
    """Notes each step in a file, and holds `held_mib` between them."""

    def __init__(self, note, held_mib):
        self.note, self.held_mib = Path(note), held_mib

    def _write(self, letter):
        with self.note.open("a") as file:
            file.write(letter)

    def setup(self, batch, objective):
        self.held = batch.weight.new_empty(self.held_mib * 2**20, dtype=torch.uint8)
        self._write("S")

    def reset(self):
        self._write("r")

    def close(self):
        self._write("C")

    def __call__(self, batch, objective):
        self._write("c")
        with bench.phase("own"):
            return eager(batch, objective)


def honest(batch, objective, unused=None):
    return eager(batch, objective)
