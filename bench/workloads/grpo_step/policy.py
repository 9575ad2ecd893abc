"""The model, as a trainer first gets it and as it is when a step begins."""

from typing import Any

import torch
from torch import Tensor

from bench.backends.torch.common import DTYPES
from bench.core.errors import Unavailable
from bench.core.point import Point
from bench.workloads.decoding.model import build_model

# How far a step's policy is from the first, relative to the weights. It gives the KL term a
# gradient, and shows a sampler whose own copy of the weights is stale.
DRIFT = 0.3


def lora_config(rank: int) -> Any:
    """None at rank 0."""
    if not rank:
        return None
    try:
        from peft import LoraConfig
    except ModuleNotFoundError:
        raise Unavailable("workload.lora_rank needs peft: pip install peft") from None
    return LoraConfig("CAUSAL_LM", r=rank, lora_alpha=rank, target_modules="all-linear")


def trained_weights(model: Any) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


class Policies:
    """Builds each model anew from the seed, so that no copy takes memory beside the trainers."""

    def __init__(self, point: Point, device: str) -> None:
        assert point.dtype and point.seed is not None
        self._model, self._seed, self._rank = point.model, point.seed, point.workload.lora_rank
        self.device, self.dtype = device, DTYPES[point.dtype]

    def base(self) -> Any:
        """The reference policy. It has no adapters, and no dropout, which no check could follow."""
        model = build_model(self._model, self.dtype, self.device, self._seed)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
            for name, value in list(vars(module).items()):
                if name.endswith("dropout") and isinstance(value, float):
                    setattr(module, name, 0.0)
        return model

    def at_start(self, model: Any, draw: int) -> Any:
        """Turns a base model into the policy that a call's step starts from."""
        if config := lora_config(self._rank):
            from peft import get_peft_model

            model = get_peft_model(model, config)
        self._drift(model, draw)
        return model

    def rewind(self, model: Any, draw: int) -> None:
        """Gives a trainer's model the weights of `at_start`, in place."""
        if not self._rank:
            model.load_state_dict(self.base().state_dict())
        self._drift(model, draw)

    @torch.no_grad()
    def _drift(self, model: Any, draw: int) -> None:
        """Draws the adapters, or else rescales the gains and biases."""
        source = torch.Generator(self.device).manual_seed(draw)
        for name, weight in trained_weights(model).items():
            if self._rank or weight.dim() == 1:
                noise = torch.randn(weight.shape, generator=source, device=self.device)
                if self._rank:
                    values = noise * weight.shape[1] ** -0.5 * (DRIFT if "lora_B" in name else 1)
                else:
                    values = weight * ((1 - DRIFT**2) ** 0.5 + DRIFT * noise)
                weight.copy_(values.to(self.dtype))  # A trainer may keep adapters in either type.
