"""The two workloads' settings, and the prompts that follow from them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

from bench.backends.torch import TORCH_DEVICES
from bench.core.backend import Device
from bench.core.errors import InputError, require_range
from bench.core.hub import load_tokenizer
from bench.core.model import PRETRAINED, ModelConfig
from bench.core.point import DTYPE_BYTES, MAX_BATCH_SIZE, MAX_SIZE, Point
from bench.core.shape import Shape
from bench.core.workload import Inputs, Problem, Work, Workload
from bench.workloads.decoding import text
from bench.workloads.decoding.lengths import FIXED, LONG_TAIL, from_file, long_tail, read_file
from bench.workloads.decoding.source import (
    require_positions,
    require_usable,
    weights_source,
    whole_model_keys,
)
from bench.workloads.decoding.work import decoding_work
from bench.workloads.lengths.file import LengthsFile

MAX_SIGMA = 10


@dataclass
class Decoding(Workload):
    """conf/workload has the defaults and their meanings."""

    check_sweep = "check_rollout"

    new_tokens: int = MISSING
    temperature: float = MISSING
    top_k: int = MISSING
    top_p: float = MISSING

    def prompt_lengths(self, point: Point) -> list[int]:
        """The first row is the longest."""
        raise NotImplementedError

    def prompt_rows(self, point: Point) -> list[Sequence[int]] | None:
        """Each as long as the first. None stands for random tokens."""
        raise NotImplementedError

    def completion_lengths(self, point: Point) -> list[int] | None:
        """None where every row draws `new_tokens`."""
        return None

    def group_size(self, point: Point) -> int:
        """How many consecutive rows share a prompt."""
        return 1

    def rows_scored_at_once(self, point: Point) -> int:
        """0 where there is no scoring pass."""
        return 0

    def model_keys(self, model: ModelConfig) -> dict[str, Any]:
        return whole_model_keys(model)

    def can_time_first_call(self, point: Point) -> bool:
        return point.hardware.device == "cpu"  # a GPU's records graphs, and copies out the logits

    def validate(self, point: Point) -> None:
        require_range("workload.new_tokens", self.new_tokens, 1, MAX_SIZE)
        require_range("workload.temperature", self.temperature, 0)
        require_range("workload.top_k", self.top_k, 0, MAX_SIZE)
        require_range("workload.top_p", self.top_p, 1e-6, 1)
        if not self.temperature and (self.top_k or self.top_p < 1):
            key = f"top_k={self.top_k}" if self.top_k else f"top_p={self.top_p}"
            raise InputError(
                f"workload.{key}: needs a workload.temperature above 0, which is greedy"
            )
        if self.show_text and point.model.weights != PRETRAINED:
            raise InputError("workload.show_text: needs model.weights=pretrained to write any text")
        require_usable(point.model)
        if source := weights_source(point.model):
            load_tokenizer(source)  # the completions are kept as text
        require_positions(point.model, self.prompt_lengths(point)[0], self.new_tokens)

    def work(self, point: Point) -> Work:
        assert point.dtype
        prompts = self.prompt_lengths(point)
        return decoding_work(
            Shape.of(point.model),
            DTYPE_BYTES[point.dtype],
            prompts,
            self.completion_lengths(point) or [self.new_tokens] * len(prompts),
            self.group_size(point),
            scored=bool(self.rows_scored_at_once(point)),
        )

    def build(self, point: Point, device: Device) -> Problem:
        from bench.workloads.decoding.problem import DecodingProblem

        return DecodingProblem(point, TORCH_DEVICES[device.kind])

    def build_inputs(self, point: Point, device: Device) -> Inputs:
        from bench.workloads.decoding.calls import DecodingCalls

        return DecodingCalls(point, TORCH_DEVICES[device.kind])


@dataclass
class Groups(Workload):
    """Each prompt has `batch_size` completions, which end at drawn lengths."""

    new_tokens: int = MISSING
    num_prompts: int = 1
    prompt_len: int | None = None
    lengths: str = FIXED
    lengths_column: str | None = None
    lengths_median: float = 205
    lengths_sigma: float = 0.9
    lengths_tokenizer: str | None = None

    def __post_init__(self) -> None:
        if self.lengths.lower() in (FIXED, LONG_TAIL):
            self.lengths = self.lengths.lower()

    def settings(self) -> dict[str, Any]:
        """A file that was edited is another point."""
        file = self._lengths_file()
        settings = super().settings() | {"lengths_digest": file and file.digest}
        if self.lengths_tokenizer is None:  # so that results match stored ones that lack the key
            del settings["lengths_tokenizer"]
        return settings

    def validate(self, point: Point) -> None:
        require_range(
            "workload.num_prompts", self.num_prompts, 1, MAX_BATCH_SIZE // self.group_size(point)
        )
        require_range("workload.new_tokens", self.new_tokens, 1, MAX_SIZE)
        require_range("workload.prompt_len", self.prompt_len, 1, MAX_SIZE)
        require_range("workload.lengths_median", self.lengths_median, 1, MAX_SIZE)
        require_range("workload.lengths_sigma", self.lengths_sigma, 0, MAX_SIGMA)
        super().validate(point)
        file = self._lengths_file()
        for name in ("lengths_column", "lengths_tokenizer"):
            if file is None and getattr(self, name) is not None:
                raise InputError(f"workload.{name}: is for a file, not for {self.lengths}")

    def group_size(self, point: Point) -> int:
        assert point.batch_size
        return point.batch_size

    def completion_lengths(self, point: Point) -> list[int] | None:
        assert point.seed is not None
        rows, limit = self.rows(point), self.new_tokens
        if self.lengths == LONG_TAIL:
            return long_tail(rows, self.lengths_median, self.lengths_sigma, limit, point.seed)
        file = self._lengths_file()
        return None if file is None else from_file(file, rows, limit, point.seed)

    def describe_inputs(self, point: Point) -> Sequence[str]:
        return file.notes if (file := self._lengths_file()) else ()

    def preview(self, point: Point) -> list[str]:
        if (drawn := self.completion_lengths(point)) is None:
            return super().preview(point)
        return [
            f"{len(drawn)} completions of {min(drawn)} to {max(drawn)} tokens, {sum(drawn)} in all",
            *super().preview(point),
        ]

    def rows(self, point: Point) -> int:
        return self.num_prompts * self.group_size(point)

    def _lengths_file(self) -> LengthsFile | None:
        if self.lengths in (FIXED, LONG_TAIL):
            return None
        return read_file(self.lengths, self.lengths_column, self.new_tokens, self.lengths_tokenizer)


@dataclass
class Rollout(Groups, Decoding):
    prompt: str = MISSING
    score_rows: int | None = None

    def validate(self, point: Point) -> None:
        require_range("workload.score_rows", self.score_rows, 0, MAX_BATCH_SIZE)
        super().validate(point)

    def rows_scored_at_once(self, point: Point) -> int:
        return self.rows(point) if self.score_rows is None else self.score_rows

    def prompt_lengths(self, point: Point) -> list[int]:
        return [self.prompt_len or len(self._text_tokens(point))] * self.rows(point)

    def prompt_rows(self, point: Point) -> list[Sequence[int]]:
        """The text where no length is set, and then prompts of random tokens."""
        prompts = [] if self.prompt_len else [self._text_tokens(point)]
        ids, length = range(point.model.vocab_size), self.prompt_lengths(point)[0]
        draw = random.Random(point.seed)
        prompts += [draw.choices(ids, k=length) for _ in range(self.num_prompts - len(prompts))]
        return [prompt for prompt in prompts for _ in range(self.group_size(point))]

    def _text_tokens(self, point: Point) -> Sequence[int]:
        return text.chat_tokens(self.prompt, text.vocabulary_of(point.model))


@dataclass
class Generation(Decoding):
    prompts: str = MISSING
    dataset: str = MISSING
    ragged: bool = MISSING

    def settings(self) -> dict[str, Any]:
        """A file that was edited is another point."""
        return super().settings() | {"prompts_digest": text.file_digest(self.prompts)}

    def validate(self, point: Point) -> None:
        super().validate(point)
        self._text_tokens(point)

    def prompt_lengths(self, point: Point) -> list[int]:
        assert point.batch_size and point.seq_len
        others, draw = range(point.batch_size - 1), random.Random(point.seed)
        if not self.ragged:
            return [point.seq_len] * point.batch_size
        return [point.seq_len, *(draw.randint(1, point.seq_len) for _ in others)]

    def prompt_rows(self, point: Point) -> list[Sequence[int]] | None:
        """Windows that follow one another, or overlap where the text is short."""
        assert point.batch_size and point.seq_len
        if (tokens := self._text_tokens(point)) is None:
            return None
        stride = min(point.seq_len, (len(tokens) - point.seq_len) / max(1, point.batch_size - 1))
        starts = (int(row * stride) for row in range(point.batch_size))
        return [tokens[start : start + point.seq_len] for start in starts]

    def _text_tokens(self, point: Point) -> Sequence[int] | None:
        assert point.batch_size and point.seq_len
        if self.prompts.lower() == text.RANDOM:
            return None
        corpus = text.open_corpus(self.prompts, self.dataset, text.vocabulary_of(point.model))
        tokens = corpus.at_least(point.batch_size * point.seq_len)
        if len(tokens) < point.seq_len:
            raise InputError(
                f"workload.prompts={self.prompts}: is too short, with {len(tokens)} tokens "
                f"for seq_len={point.seq_len}"
            )
        return tokens
