"""The workload's settings, and what follows from them without a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from omegaconf import MISSING

from bench.core.backend import Device
from bench.core.errors import InputError, require_choice, require_positive, require_range
from bench.core.model import EXPERT_KEYS, SHAPE_KEYS, ModelConfig
from bench.core.point import DTYPE_ALIASES, DTYPE_BYTES, Point
from bench.core.shape import Shape
from bench.core.workload import Inputs, Problem, Solution, Work, Workload
from bench.workloads.lengths.draw import Lengths, draw_lengths, is_named
from bench.workloads.lengths.file import LengthsFile, read_lengths
from bench.workloads.sequence_packing.footprint import token_bytes
from bench.workloads.sequence_packing.implementations.buckets import choose_widths
from bench.workloads.sequence_packing.source import require_usable, weights_source
from rlsweep import pack_lengths

MAX_TOKENS = 2**20  # of a limit or a pack
MAX_SEQUENCES = 2**17
REMATS = ("block", "layer", "none")
GIB = 2**30
PREVIEW_BUCKETS, PREVIEW_WIDTHS = 6, 1024  # choosing among more widths would be slow


@dataclass
class SequencePacking(Workload):
    """conf/workload/sequence_packing.yaml has the defaults and their meanings."""

    sharded = True
    check_sweep = "check_sequence_packing"

    lengths: str = MISSING
    lengths_column: str | None = None
    prompt_lengths_column: str | None = None
    generations: int = MISSING
    prompt_len: int = MISSING
    prompt_limit: int = MISSING
    response_limit: int = MISSING
    pack_tokens: int = MISSING
    micro_batch: int = MISSING
    beta: float = MISSING
    epsilon: float = MISSING
    temperature: float = MISSING
    off_policy: bool = False
    param_dtype: str = MISSING
    remat: str = MISSING
    flash_attention: bool = MISSING
    flash_block: int = MISSING
    lengths_tokenizer: str | None = None

    def __post_init__(self) -> None:
        self.lengths = self.lengths.lower() if is_named(self.lengths) else self.lengths
        self.param_dtype = DTYPE_ALIASES.get(self.param_dtype.lower(), self.param_dtype.lower())

    def settings(self) -> dict[str, Any]:
        """A file that was edited is another point."""
        file = self._file()
        settings = super().settings() | {"lengths_digest": file and file.digest}
        for name in ("off_policy", "lengths_tokenizer"):
            if not settings[name]:  # so that results match stored ones that lack the key
                del settings[name]
        return settings

    def model_keys(self, model: ModelConfig) -> dict[str, Any]:
        shape = {name: getattr(model, name) for name in (*SHAPE_KEYS, *EXPERT_KEYS)}
        return {"weights": model.weights, "id": weights_source(model) or model.id, **shape}

    def can_time_first_call(self, point: Point) -> bool:
        return point.hardware.device == "cpu"  # an accelerator's loads its kernels

    def validate(self, point: Point) -> None:
        assert point.batch_size
        for name in ("prompt_limit", "response_limit", "pack_tokens", "micro_batch", "flash_block"):
            require_range(f"workload.{name}", getattr(self, name), 1, MAX_TOKENS)
        require_range("workload.prompt_len", self.prompt_len, 1, self.prompt_limit)
        require_range("workload.generations", self.generations, 2)
        require_range("workload.beta", self.beta, 0)
        require_range("workload.epsilon", self.epsilon, 0, 1)
        if self.off_policy:  # ratios need room on both sides of each clip edge
            require_range("workload.epsilon", self.epsilon, 0.1, 0.9)
        require_positive("workload.temperature", self.temperature)
        require_choice("workload.param_dtype", self.param_dtype, ["fp32", "bf16"])
        require_choice("workload.remat", self.remat, REMATS)
        if point.dtype == "fp16":
            raise InputError("dtype=fp16: Tunix's attention mask overflows in it; use bf16 or fp32")
        if point.batch_size * self.generations > MAX_SEQUENCES:
            raise InputError(
                f"batch_size={point.batch_size}: with workload.generations={self.generations}, "
                f"that is more than {MAX_SEQUENCES} sequences"
            )
        for name in ("lengths_column", "prompt_lengths_column", "lengths_tokenizer"):
            if getattr(self, name) is not None and is_named(self.lengths):
                raise InputError(f"workload.{name}: is for a file, not for {self.lengths}")
        require_usable(point.model)
        self._validate_flash(point)
        if (longest := self._longest(point)) > self.pack_tokens:
            raise InputError(
                f"workload.pack_tokens={self.pack_tokens}: a sequence has {longest} tokens with "
                "its prompt, and none is ever cut or dropped; raise it"
            )

    def _validate_flash(self, point: Point) -> None:
        if not self.flash_attention:
            return
        if point.hardware.device != "tpu":
            raise InputError("workload.flash_attention: Tunix's kernel needs hardware=tpu_mesh")
        padded = self.prompt_limit + self.response_limit
        if (
            self.flash_block % 128
            or padded % self.flash_block
            or self.pack_tokens % self.flash_block
        ):
            raise InputError(
                f"workload.flash_block={self.flash_block}: must be a multiple of 128 that divides "
                f"a pack's {self.pack_tokens} tokens and a padded row's {padded}"
            )

    def _longest(self, point: Point) -> int:
        """Of all in a file, so that no seed is refused where another is not."""
        file = self._file()
        if file is None:
            return int(self.step_lengths(point).totals.max())
        prompts = self.prompt_len if file.prompts is None else file.prompts
        return int((prompts + file.completions).max())

    def _file(self) -> LengthsFile | None:
        if is_named(self.lengths):
            return None
        columns = (self.lengths_column, self.prompt_lengths_column)
        limits = (self.response_limit, self.prompt_limit)
        return read_lengths(self.lengths, *columns, *limits, tokenizer=self.lengths_tokenizer)

    def step_lengths(self, point: Point) -> Lengths:
        assert point.batch_size and point.seed is not None
        count = point.batch_size * self.generations
        source = self._file() or self.lengths
        return draw_lengths(source, count, self.prompt_len, self.response_limit, point.seed)

    def state_bytes(self, point: Point) -> dict[str, float]:
        """On each device, before any activation."""
        parameters = Shape.of(point.model).parameters / point.hardware.mesh_devices
        weights = parameters * DTYPE_BYTES[self.param_dtype]
        return {
            "weights": weights,
            "reference": weights * bool(self.beta),
            "optimizer": 2 * weights,
            "gradients": 4 * parameters,
        }

    def work(self, point: Point) -> Work:
        lengths, state = self.step_lengths(point), self.state_bytes(point)
        passes = 3 + bool(self.beta)  # the backward pass is two
        totals = lengths.totals.astype(float)
        # Of real tokens: each sequence's causal pairs, and logits for the completions only.
        pass_flops = Shape.of(point.model).forward_flops(
            totals.sum(), float(lengths.completions.sum()), (totals * (totals + 1) / 2).sum()
        )
        flops = passes * float(pass_flops) / point.hardware.mesh_devices
        resident = sum(state.values())
        counts = {"tokens": float(lengths.totals.sum())}
        return Work(flops, 2 * resident, resident - state["gradients"], counts, has_mfu=True)

    def describe_inputs(self, point: Point) -> Sequence[str]:
        return file.notes if (file := self._file()) else ()

    def preview(self, point: Point) -> list[str]:
        lengths, state = self.step_lengths(point), self.state_bytes(point)
        parts = ", ".join(f"{name} {size / GIB:.3g}" for name, size in state.items())
        fsdp, tp = point.hardware.mesh_shape
        width, value_bytes = (
            self.prompt_limit + self.response_limit,
            4 if point.dtype == "fp32" else 2,
        )
        row = width * token_bytes(
            Shape.of(point.model), width, value_bytes, self.remat, self.flash_attention
        )
        return [
            f"{len(lengths.totals)} sequences of {lengths.totals.min()} to {lengths.totals.max()} "
            f"tokens, {lengths.totals.sum()} in all",
            self._describe_padding(lengths),
            f"memory per device on mesh [{fsdp},{tp}]: {sum(state.values()) / GIB:.3g} GiB "
            f"({parts})",
            f"and activations: about {row / tp / GIB:.3g} GiB for each padded row at once",
        ]

    def _describe_padding(self, lengths: Lengths) -> str:
        """What each layout wastes, which needs no device to tell."""
        totals = lengths.totals
        step = 1 + int(totals.max()) // PREVIEW_WIDTHS
        widths = np.array(choose_widths(-(-totals // step) * step, PREVIEW_BUCKETS))
        packs = pack_lengths(totals.tolist(), self.pack_tokens)
        positions = {
            "padded rows": len(totals) * (self.prompt_limit + self.response_limit),
            f"{len(widths)} buckets": widths[np.searchsorted(widths, totals)].sum(),
            f"{len(packs)} packs": len(packs) * max(totals[pack].sum() for pack in packs),
        }
        shares = (f"{totals.sum() / count:.0%} of {name}" for name, count in positions.items())
        return f"real tokens: about {', '.join(shares)}"

    def solve(self, point: Point, device: Device) -> Solution:
        from bench.workloads.sequence_packing.problem import solve

        return solve(point)

    def build(self, point: Point, device: Device) -> Problem:
        return self.solve(point, device).build(point, device)

    def build_inputs(self, point: Point, device: Device) -> Inputs:
        from bench.workloads.sequence_packing.calls import TrainingCalls

        return TrainingCalls(point, device)
