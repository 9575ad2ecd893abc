"""The right outputs for a batch, and how far from them an implementation may be."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from bench.backends.torch.compare import deviations, find_defect, named_errors
from bench.core.check import ERROR_FLOORS, Deviation, error_bound, judged
from bench.workloads.grpo_loss.objective import Batch, Objective, loss_terms
from bench.workloads.grpo_loss.reference import Solution, chunked_logps, solve

LOSS_SIGMAS = 5


class Expected:
    def __init__(self, batch: Batch, objective: Objective, logps: Tensor, dtype: str) -> None:
        self._device = batch.weight.device
        exact = solve(batch, objective, logps, torch.float32)
        self._values = {name: value.cpu() for name, value in _outputs_of(exact).items()}
        self._kinds = _token_kinds(batch, objective, logps)
        # Rows' losses of opposite sign can cancel; their errors do not shrink with that.
        self._loss_scale = max(abs(exact.terms.sum().item()), exact.terms.abs().sum().item() / 4)
        if not 0 < self._loss_scale < math.inf:
            raise ValueError("the reference loss is zero or not finite, so nothing can be checked")

        plain, plain_logps = exact, logps
        if dtype != "fp32":
            plain_logps = chunked_logps(batch, objective.temperature, batch.weight.dtype)
            plain = solve(batch, objective, plain_logps, batch.weight.dtype)
        # One scalar's error can be near zero by luck, so its floor is what luck could also give.
        loss_sigma = (exact.slopes * (plain_logps - logps)).norm().item() / self._loss_scale
        self._bounds = {}
        for name, value in _outputs_of(plain).items():
            floor = max(ERROR_FLOORS[dtype], LOSS_SIGMAS * loss_sigma if name == "loss" else 0)
            for key, error in self._errors(name, value).items():
                self._bounds[key] = error_bound(error, floor)

    def check(self, outputs: Mapping[str, object]) -> dict[str, Deviation]:
        checked = {"loss": self._check_loss(outputs["loss"])}
        for name, kinds in (("grad_hidden", self._kinds), ("grad_weight", None)):
            expected = self._values[name]
            checked |= deviations(name, outputs[name], expected, self._device, self._bounds, kinds)
        return checked

    def _check_loss(self, loss: object) -> Deviation:
        expected, bound = self._values["loss"], self._bounds["loss"]
        if defect := find_defect(loss, expected.shape):
            return Deviation(None, bound, defect)
        assert isinstance(loss, Tensor)
        found = judged(self._errors("loss", loss)["loss"], bound)
        if found.error and not found.passes:
            found.defect = f"is {loss.item():.4g}, not {expected.item():.4g}"
        return found

    def _errors(self, name: str, value: Tensor) -> dict[str, float]:
        if name == "loss":
            return {name: abs(value.item() - self._values[name].item()) / self._loss_scale}
        return named_errors(name, value, self._values[name], self._device)


def _token_kinds(batch: Batch, objective: Objective, logps: Tensor) -> dict[str, Tensor]:
    """[B, S] each. Which of them a gradient is wrong at says much about the fault."""
    with torch.enable_grad():
        logps = logps.detach().requires_grad_()
        surrogate = loss_terms(logps, batch, replace(objective, beta=0)).sum()
        (slopes,) = torch.autograd.grad(surrogate, logps)
    counted = batch.mask.bool()
    clipped = counted & (slopes == 0) & (batch.advantages != 0)[:, None]
    kinds = {"masked": ~counted, "clipped": clipped, "unclipped": counted & ~clipped}
    return {f"{name} tokens": places.cpu() for name, places in kinds.items()}


def _outputs_of(solution: Solution) -> dict[str, Tensor]:
    return {
        "loss": solution.terms.sum(),
        "grad_hidden": solution.grad_hidden,
        "grad_weight": solution.grad_weight,
    }
