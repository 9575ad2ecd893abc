"""The model and the prompts, and one call: generation, and for a rollout the scoring pass."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.backends.torch.common import DTYPES
from bench.backends.torch.compare import find_defect
from bench.core.phases import note_memory, phase, start_phase
from bench.core.point import Point
from bench.workloads.decoding.config import Decoding
from bench.workloads.decoding.interface import Request
from bench.workloads.decoding.model import build_model
from bench.workloads.decoding.scoring import score

# Beyond both of these sizes, only a sample of the rows returns logits and meets the fp32 reference.
MAX_FULL_ROWS, MAX_FULL_LOGITS = 32, 2**30
SAMPLED_ROWS = 8


class Outputs(NamedTuple):
    """Unchecked, so each may be anything."""

    tokens: Any
    logprobs: Any
    logits: Any
    scores: Tensor | None  # the scorer's log-probs
    logit_rows: tuple[int, ...]  # those that `logits` must hold
    pool_bytes: int | None  # of an engine that reserves its cache in advance


class DecodingCalls:
    def __init__(self, point: Point, device: str) -> None:
        assert point.dtype and point.seed is not None
        workload: Decoding = point.workload
        self._new_model = partial(build_model, point.model, DTYPES[point.dtype], device, point.seed)
        self.model = self._new_model()
        self.vocab_size, self._score_rows = (
            point.model.vocab_size,
            workload.rows_scored_at_once(point),
        )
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
            lengths=tuple(workload.completion_lengths(point) or ()) or None,
        )
        ends = torch.tensor(self.request.row_lengths, device=device)
        self.useful = torch.arange(int(ends.max()), device=device) < ends[:, None]  # [rows, steps]
        self.exact_rows = _choose_exact_rows(self.request, self.vocab_size)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.model.parameters())

    @property
    def input_bytes(self) -> int:
        return self.weight_bytes + self.prompts.nbytes + self.mask.nbytes

    def setup_arguments(self) -> tuple[Any, Request]:
        return self.model, replace(self.request, lengths=None)

    def prepare(self, implementation: Callable[..., Any]) -> Callable[[], Outputs]:
        torch.manual_seed(self.request.seed)
        return partial(self._call, implementation, self.request)

    def prepare_probe(self, implementation: Callable[..., Any]) -> Callable[[], Outputs]:
        torch.manual_seed(self.request.seed)
        request = self.request
        if getattr(implementation, "gives_logits", True):
            if len(self.exact_rows) == request.batch_size:
                request = replace(request, wants_logits=True)
            else:
                request = replace(request, logit_sample=self.exact_rows)
        return partial(self._call, implementation, request)

    def _call(self, decoder: Callable[..., Any], request: Request) -> Outputs:
        note_memory("before_generating")
        with phase("generate"), torch.no_grad():
            clock = _PrefillClock()
            found = decoder(self.prompts, self.mask, replace(request, prefill_done=clock.switch))
            clock.stop()
        note_memory("after_generating")
        parts: list[Any] = list(found) if isinstance(found, tuple) else [found]
        tokens, logprobs, logits = map(self._up_to_the_longest, (parts + [None] * 3)[:3])
        scores = None
        if self._score_rows and not self.find_token_defect(tokens):
            with phase("score"):
                scores = self._score(tokens.to(self.prompts).clamp(0, self.vocab_size - 1))
        logit_rows = request.logit_rows if request.wants_logits or logits is not None else ()
        return Outputs(
            tokens, logprobs, logits, scores, logit_rows, getattr(decoder, "pool_bytes", None)
        )

    def _up_to_the_longest(self, output: Any) -> Any:
        """A decoder that ignores the lengths goes on to the limit."""
        is_usual = isinstance(output, Tensor) and output.dim() > 1
        if is_usual and output.shape[1] <= self.request.new_tokens:
            return output[:, : self.useful.shape[1]]
        return output

    def _score(self, tokens: Tensor) -> Tensor:
        """Each chunk of rows is as wide as its longest, and its graph lives until it is done."""
        scored, scale = self.completion_mask(tokens), self.request.logit_scale
        scores, lengths = torch.zeros_like(tokens, dtype=torch.float32), self.request.row_lengths
        for start in range(0, len(tokens), self._score_rows):
            rows = slice(start, start + self._score_rows)
            part = rows, slice(max(lengths[rows]))
            chunk = score(
                self.model, self.prompts[rows], self.mask[rows], tokens[part], scored[part], scale
            )
            note_memory("after_forward")
            scores[part] = chunk.detach()
            del chunk
        return scores

    def completion_mask(self, tokens: Tensor) -> Tensor:
        """True up to a row's length, and up to and including its first EOS."""
        eos = self.model.generation_config.eos_token_id
        is_eos = torch.isin(tokens, tokens.new_tensor([] if eos is None else eos)).long()
        return (is_eos.cumsum(1) == is_eos) & self.useful.to(tokens.device)

    def find_token_defect(self, tokens: Any) -> str | None:
        defect = find_defect(tokens, self.useful.shape)
        return defect or ("is not of an integer type" if tokens.is_floating_point() else None)


def _choose_exact_rows(request: Request, vocab_size: int) -> tuple[int, ...]:
    """All, or a sample that is evenly spaced from the shortest to the longest."""
    rows = range(request.batch_size)
    if len(rows) <= MAX_FULL_ROWS or len(rows) * request.new_tokens * vocab_size <= MAX_FULL_LOGITS:
        return tuple(rows)
    by_length = sorted(rows, key=request.row_lengths.__getitem__)
    places = (place * (len(rows) - 1) // (SAMPLED_ROWS - 1) for place in range(SAMPLED_ROWS))
    return tuple(sorted(by_length[place] for place in places))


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
