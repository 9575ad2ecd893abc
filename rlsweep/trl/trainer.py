"""`GRPOTrainer`: which parts of a step are ours, and how each of them runs."""

import logging
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import trl
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from trl.extras.profiling import profiling_context

from rlsweep.kernels.decode.decoder import GraphDecoder
from rlsweep.kernels.decode.models import read_weights
from rlsweep.kernels.errors import UnsupportedModel
from rlsweep.trl import generation, regrouping
from rlsweep.trl.forward import accept_packs, breaks_graphs, require_packable
from rlsweep.trl.scoring import PackedRows, Scores
from rlsweep.trl.trl_private import TESTED_RELEASES, Batch, HookedTrainer

logger = logging.getLogger("rlsweep.trl")

MIXED_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


class GRPOTrainer(HookedTrainer):
    """Takes the arguments of TRL's `GRPOTrainer`, and trains the same model faster.

    Attributes:
        decoder: the `GraphDecoder`, or None where generation is TRL's own.
        fallbacks: for each of "generation", "scoring" and "batching" that is TRL's own, why.
    """

    @wraps(trl.GRPOTrainer.__init__, assigned=())  # type: ignore[misc]  # for its signature
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if ".".join(trl.__version__.split(".")[:2]) not in TESTED_RELEASES:
            warnings.warn(
                f"rlsweep.trl is tested with TRL {' and '.join(TESTED_RELEASES)}, not "
                f"{trl.__version__}. It overrides private methods, which may have changed.",
                stacklevel=2,
            )
        super().__init__(*args, **kwargs)
        self.decoder: GraphDecoder | None = None
        self.fallbacks: dict[str, str] = {}
        self._waiting: list[Batch] = []  # the micro-batches of this optimizer step, not yet run
        self._set_up(
            generation=self._set_up_generation,
            scoring=self._set_up_scoring,
            batching=self._check_regrouping,
        )

    def _set_up(self, **parts: Callable[[], None]) -> None:
        """Says in one line which of the parts cannot be ours."""
        for part, set_up in parts.items():
            try:
                set_up()
            except UnsupportedModel as error:
                self.fallbacks[part] = str(error)
        left = "; ".join(f"{part} ({why})" for part, why in self.fallbacks.items() if part in parts)
        if left and self.accelerator.is_main_process:
            logger.warning("rlsweep leaves these parts to TRL: %s.", left)

    def _set_up_generation(self) -> None:
        _refuse(
            (self.rollout_func is not None, "rollout_func is given"),
            (self.use_vllm, "use_vllm is set"),
            (self.use_transformers_continuous_batching, "continuous batching is set"),
            (self._is_multimodal, "the model is multimodal"),
            (self.is_fsdp_enabled or self._is_sharded_otherwise(), "the weights are sharded"),
        )
        self._generation_options()
        # Accelerate's autocast covers only the model's forward pass, which the decoder skips.
        mixed_precision = self.accelerator.native_amp and self.accelerator.mixed_precision
        self.decoder = GraphDecoder(self.model, dtype=MIXED_PRECISIONS.get(mixed_precision))
        self._max_positions = read_weights(self.model).max_positions

    def _set_up_scoring(self) -> None:
        has_sampling_mask = self.use_vllm and self.vllm_generation.return_sampling_mask
        _refuse(
            (self._is_multimodal, "the model is multimodal"),
            (self._is_sharded_otherwise(), "of the ways to shard weights, only FSDP2 is packed"),
            (has_sampling_mask, "log-probs are normalised over vLLM's candidates"),
            (self.args.torch_compile, "torch_compile compiles the whole model"),
            (bool(self.args.neftune_noise_alpha), "NEFTune's noise depends on the padded length"),
        )
        wrapped = [model for model in (self.model, self.ref_model) if model is not None]
        models = [self.accelerator.unwrap_model(model) for model in wrapped]
        for model in models:
            require_packable(model)
        has_own_kernels = self.args.use_liger_kernel or any(
            getattr(self.model, name, False) for name in ("is_quantized", "use_kernels")
        )
        for model in models:
            accept_packs(
                model,
                self.temperature,
                fp32_head=self.args.cast_lm_head_to_fp32,
                may_compile=not (has_own_kernels or breaks_graphs(model)),
                is_sharded=self.is_fsdp_enabled,  # FSDP may checkpoint the layers from outside
            )

    def _check_regrouping(self) -> None:
        why = regrouping.why_rows_must_stay(self.args)
        overridden = self._overridden_loss_methods(GRPOTrainer)
        _refuse(
            ("scoring" in self.fallbacks, "it needs our scoring"),
            (why is not None, str(why)),
            (self.is_deepspeed_enabled, "DeepSpeed counts the backward passes"),
            (bool(overridden), f"{type(self).__name__} overrides {', '.join(overridden)}"),
        )

    def _is_sharded_otherwise(self) -> bool:
        """By FSDP1, ZeRO stage 3 or tensor parallelism."""
        state, parallelism = self.accelerator.state, self.accelerator.parallelism_config
        return bool(
            (self.is_fsdp_enabled and state.fsdp_plugin.fsdp_version != 2)
            or (self.is_deepspeed_enabled and state.deepspeed_plugin.zero_stage == 3)
            or (parallelism and parallelism.tp_enabled)
        )

    def _generation_options(self) -> dict[str, Any]:
        configs = self.generation_config, self.model.generation_config
        return generation.read_options(*configs, self.eos_token_ids)

    def _complete(self, prompts: list[list[int]]) -> list[list[int]] | None:
        if self.decoder is None:
            return None
        try:  # The settings and the adapters may have changed since the start.
            options = self._generation_options()
            longest = max(map(len, prompts)) + options["max_new_tokens"]
            if self._max_positions and longest > self._max_positions:
                raise UnsupportedModel(
                    "a prompt and max_completion_length together pass the model's "
                    f"{self._max_positions} positions"
                )
            with profiling_context(self, "GraphDecoder.generate"):
                return generation.complete(self.decoder, prompts, options, self.accelerator.device)
        except UnsupportedModel as error:
            warnings.warn(f"rlsweep leaves a batch's generation to TRL: {error}.", stacklevel=1)
            return None

    def _after_generation(self) -> None:
        if self.decoder is not None:
            self.decoder.release()

    def _score(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, completion_width: int,
        batch_size: int, entropy: bool,
    ) -> Scores | None:  # fmt: skip
        if "scoring" in self.fallbacks:
            return None
        packed = PackedRows(
            self.accelerator, input_ids, attention_mask, completion_width, batch_size
        )
        return packed.in_order([packed.score(model, pack, entropy) for pack in packed.packs])

    def _take_micro_step(self, model: Any, next_batch: Callable[[], Batch]) -> Tensor | None:
        """The micro-batches of an optimizer step wait for its last one, and then run together."""
        if "batching" in self.fallbacks:
            return None
        if not (self._waiting and self.model.training):
            model.train()  # it walks the whole model, so later micro-steps skip it
            getattr(self.optimizer, "train", lambda: None)()
        self._waiting.append(next_batch())
        # A stream that runs out can leave a step with fewer micro-batches and no update.
        is_last = len(self._waiting) == self.current_gradient_accumulation_steps
        if not (is_last or self.accelerator.sync_gradients):
            return torch.zeros((), device=self.accelerator.device)
        batches, self._waiting = self._waiting, []
        if (period := self.args.torch_empty_cache_steps) and self.state.global_step % period == 0:
            clear_device_cache()
        with profiling_context(self, "compute_loss"), self.compute_loss_context_manager():
            return regrouping.train_on(self, model, batches)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._waiting = []  # an interrupted run may have left some
        if "batching" not in self.fallbacks:  # The loss may have been replaced since the start.
            self._set_up(batching=self._check_regrouping)
        return super().train(*args, **kwargs)


def _refuse(*cases: tuple[bool, str]) -> None:
    for holds, why in cases:
        if holds:
            raise UnsupportedModel(why)
