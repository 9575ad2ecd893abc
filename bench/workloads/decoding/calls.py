"""The model and the prompts, and one call: generation, and for a rollout the scoring pass."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.backends.torch.common import DTYPES
from bench.backends.torch.compare import find_defect
from bench.core.phases import note_memory, phase, start_phase
from bench.core.point import Point
from bench.workloads.decoding.config import Decoding
from bench.workloads.decoding.interface import Request
from bench.workloads.decoding.model import build_model
from rlsweep.kernels.decode.padding import completion_mask


class Outputs(NamedTuple):
    """Unchecked, so each may be anything."""

    tokens: Any
    logprobs: Any
    logits: Any
    scores: Tensor | None  # the scorer's log-probs
    asked_for_logits: bool


class DecodingCalls:
    def __init__(self, point: Point, device: str) -> None:
        assert point.dtype and point.seed is not None
        workload: Decoding = point.workload
        self._new_model = partial(build_model, point.model, DTYPES[point.dtype], device, point.seed)
        self.model = self._new_model()
        self.vocab_size, self.is_scored = point.model.vocab_size, workload.is_scored
        lengths, rows = workload.prompt_lengths(point), workload.prompt_rows(point)
        shape, source = (len(lengths), lengths[0]), torch.Generator().manual_seed(point.seed)
        prompts = (
            torch.tensor(rows) if rows else torch.randint(self.vocab_size, shape, generator=source)
        )
        mask = torch.arange(shape[1], 0, -1) <= torch.tensor(lengths)[:, None]
        self.prompts, self.mask = (prompts * mask).to(device), mask.long().to(device)
        self.request = Request(
            *shape,
            ragged=min(lengths) < lengths[0],
            new_tokens=workload.new_tokens,
            temperature=workload.temperature,
            top_k=workload.top_k,
            top_p=workload.top_p,
            seed=point.seed,
        )

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.model.parameters())

    @property
    def input_bytes(self) -> int:
        return self.weight_bytes + self.prompts.nbytes + self.mask.nbytes

    def setup_arguments(self) -> tuple[Any, Request]:
        return self.model, self.request

    def prepare(self, implementation: Callable[..., Any]) -> Callable[[], Outputs]:
        torch.manual_seed(self.request.seed)
        return partial(self._call, implementation, self.request)

    def prepare_probe(self, implementation: Callable[..., Any]) -> Callable[[], Outputs]:
        torch.manual_seed(self.request.seed)
        return partial(self._call, implementation, replace(self.request, wants_logits=True))

    def _call(self, decoder: Callable[..., Any], request: Request) -> Outputs:
        note_memory("before_generating")
        with phase("generate"), torch.no_grad():
            clock = _PrefillClock()
            found = decoder(self.prompts, self.mask, replace(request, prefill_done=clock.switch))
            clock.stop()
        note_memory("after_generating")
        parts: list[Any] = list(found) if isinstance(found, tuple) else [found]
        tokens, logprobs, logits = (parts + [None] * 3)[:3]
        scores = None
        if self.is_scored and not find_token_defect(tokens, request):
            with phase("score"):
                scores = self._score(tokens.to(self.prompts).clamp(0, self.vocab_size - 1))
            note_memory("after_forward")
            scores = scores.detach()
        return Outputs(tokens, logprobs, logits, scores, request.wants_logits)

    def _score(self, tokens: Tensor) -> Tensor:
        """Each token's log-prob, with its graph; 0 after a row's first EOS."""
        scored = self.completion_mask(tokens)
        mask = torch.cat([self.mask, scored[:, :-1]], 1)
        logits = self.model(
            torch.cat([self.prompts, tokens[:, :-1]], 1),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            use_cache=False,
            logits_to_keep=tokens.shape[1],
        ).logits[:, -tokens.shape[1] :]
        scaled = logits.flatten(0, 1).float().mul_(self.request.logit_scale)
        return -F.cross_entropy(scaled, tokens.flatten(), reduction="none").view_as(tokens) * scored

    def completion_mask(self, tokens: Tensor) -> Tensor:
        eos = self.model.generation_config.eos_token_id
        return completion_mask(tokens, tokens.new_tensor([] if eos is None else eos))


def find_token_defect(tokens: Any, request: Request) -> str | None:
    defect = find_defect(tokens, torch.Size([request.batch_size, request.new_tokens]))
    return defect or ("is not of an integer type" if tokens.is_floating_point() else None)


class _PrefillClock:
    """A decoder that never says when its prefill ends gets neither column."""

    def __init__(self) -> None:
        self._end_prefill = start_phase("prefill")
        self._end_decode: Callable[[], None] | None = None

    def switch(self) -> None:
        if self._end_decode is None:
            self._end_prefill()
            self._end_decode = start_phase("decode")

    def stop(self) -> None:
        if self._end_decode:
            self._end_decode()
