"""The right outputs for a batch, and how far from them an implementation may be."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from bench.backends.torch.compare import deviations, exact_fp32, find_defect, named_errors
from bench.core.check import ERROR_CEILING, ERROR_FLOORS, Deviation, error_bound, judged
from bench.workloads.grpo_loss.objective import Batch, Objective, loss_terms
from bench.workloads.grpo_loss.reference import Solution, chunked_logps, solve

LOSS_SIGMAS = 5
MATRICES = ("grad_hidden", "grad_weight")
PROJECTIONS = 16  # of each row of a gradient, in a spot check
PROJECTION_SLACK = 2  # they only estimate an error, and are rounded once more


class Expected:
    def __init__(self, batch: Batch, objective: Objective, logps: Tensor, dtype: str) -> None:
        self._device = batch.weight.device
        exact = solve(batch, objective, logps, torch.float32)
        self._values = {name: value.cpu() for name, value in _outputs_of(exact).items()}
        self._directions = random_signs((batch.weight.shape[1], PROJECTIONS), 0).to(self._device)
        self._projections = {
            name: _project(getattr(exact, name), self._directions).to(self._device)
            for name in MATRICES
        }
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

    def check(self, outputs: Mapping[str, object], upstream: float) -> dict[str, Deviation]:
        """`upstream` is the gradient that `backward` was given."""
        checked = {"loss": self._check_loss(outputs["loss"])}
        for name in (name for name in self._values if name != "loss"):
            kinds = self._kinds if name == "grad_hidden" else None
            arguments = name, outputs[name], self._values[name], self._device, self._bounds, kinds
            checked |= deviations(*arguments, upstream)
            if not checked[name].passes and deviations(*arguments)[name].passes:
                checked[name].defect = f"ignores backward's upstream gradient of {upstream:g}"
        return checked

    def spot_check(self, outputs: Mapping[str, object], signs: Tensor) -> dict[str, Deviation]:
        """Judges a call in which the hidden dimensions were multiplied by `signs` [H].

        Each row of a gradient is reduced to a few sums with random signs. Every element counts,
        and no reference has to come from the host.
        """
        checked = {"loss": self._check_loss(outputs["loss"])}
        directions = signs[:, None] * self._directions
        bounds = {key: min(PROJECTION_SLACK * b, ERROR_CEILING) for key, b in self._bounds.items()}
        for name, expected in self._projections.items():
            gradient = outputs[name]
            found = _project(gradient, directions) if isinstance(gradient, Tensor) else gradient
            checked |= deviations(name, found, expected, self._device, bounds)
        if "grad_bias" in self._values:  # It is small, and no sign changes it.
            pair = outputs["grad_bias"], self._values["grad_bias"]
            checked |= deviations("grad_bias", *pair, self._device, self._bounds)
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


def random_signs(shape: tuple[int, ...], seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return 2.0 * torch.randint(2, shape, generator=generator, device="cpu") - 1


def _project(gradient: Tensor, directions: Tensor) -> Tensor:
    with exact_fp32():
        return gradient.to_dense() @ directions.to(gradient)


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
    } | ({} if solution.grad_bias is None else {"grad_bias": solution.grad_bias})
