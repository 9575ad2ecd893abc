"""Where the trainer meets the private methods and attributes of TRL's."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from math import nan
from types import MethodType
from typing import Any

import torch
import trl
from torch import Tensor
from transformers import Trainer

from rlsweep.trl.scoring import Scores

TESTED_RELEASES = ("1.20", "1.21")
# A subclass that overrides one of these may compute a loss that depends on how rows are batched.
LOSS_METHODS = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")

Batch = dict[str, Any]


class _BeneathTrl(Trainer):
    """Comes after TRL's trainer in the method order, so TRL still counts and times each step."""

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        loss = self._take_micro_step(model, lambda: self._prepare_inputs(inputs))
        return super().training_step(model, inputs, num_items_in_batch) if loss is None else loss

    def _take_micro_step(self, model: Any, next_batch: Callable[[], Batch]) -> Tensor | None:
        raise NotImplementedError


class HookedTrainer(trl.GRPOTrainer, _BeneathTrl):  # type: ignore[misc]
    """TRL's trainer, with hooks. Where one returns None, TRL's own code runs."""

    args: Any
    model: Any
    _metrics: dict[str, Any]

    def _complete(self, prompts: list[list[int]]) -> list[list[int]] | None:
        raise NotImplementedError

    def _after_generation(self) -> None:
        raise NotImplementedError

    def _score(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, completion_width: int,
        batch_size: int, entropy: bool,
    ) -> Scores | None:  # fmt: skip
        raise NotImplementedError

    def loss_of(self, scores: Scores, batch: Batch) -> Tensor:
        """TRL's loss of a batch whose log-probs are known. It logs the batch's metrics."""
        loss: Tensor = self._compute_loss(scores, batch)
        return loss

    @contextmanager
    def without_metrics(self) -> Iterator[None]:
        """Collectives give NaN on the host, so the loss waits for no device or rank."""
        metrics = self._metrics
        accelerator: Any = self.accelerator
        self._metrics = {mode: defaultdict(list) for mode in metrics}
        self.accelerator = alone = copy(accelerator)
        alone.gather = alone.reduce = lambda tensor, **_: torch.full(
            tensor.shape, nan, device="cpu"
        )
        try:
            yield
        finally:
            self._metrics, self.accelerator = metrics, accelerator

    def _overridden_loss_methods(self, base: type) -> list[str]:
        bound = {name: MethodType(getattr(base, name), self) for name in LOSS_METHODS}
        return [name for name, method in bound.items() if getattr(self, name) != method]

    @property
    def _is_multimodal(self) -> bool:
        return bool(self._is_vlm)

    def _generate(self, prompts: list[Any]) -> Any:
        try:
            return super()._generate(prompts)
        finally:
            self._after_generation()

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        if (completions := self._complete(prompt_ids)) is None:
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        # As with transformers' generation, the sampler's log-probs play no part in the loss.
        return completions, None, None

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int,
        batch_size: int | None = None, compute_entropy: bool = False, *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        if isinstance(model, Scores):
            return *model, None
        batch = (model, input_ids, attention_mask, logits_to_keep, batch_size or len(input_ids))
        is_plain = all(value is None or value is False for value in (*args, *kwargs.values()))
        if is_plain and (scores := self._score(*batch, compute_entropy)):
            return *scores, None
        return super()._get_per_token_logps_and_entropies(*batch, compute_entropy, *args, **kwargs)
