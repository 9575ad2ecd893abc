"""Our own decoder."""

from typing import Any

from torch import Tensor

from bench.core.errors import Unavailable
from bench.workloads.decoding.interface import Completions, Request
from rlsweep import GraphDecoder, UnsupportedModel


class Graph:
    def __init__(self, **options: Any) -> None:
        self._options = options  # GraphDecoder's keywords

    def setup(self, model: Any, request: Request) -> None:
        try:
            self._decoder = GraphDecoder(model, **self._options)
        except UnsupportedModel as error:
            raise Unavailable(str(error)) from None
        length = request.prompt_tokens + request.new_tokens
        self._decoder.prepare(request.batch_size, length, **request.sampling)

    def __call__(self, prompts: Tensor, mask: Tensor, request: Request) -> Completions:
        out = self._decoder.generate(
            prompts,
            mask,
            max_new_tokens=request.lengths or request.new_tokens,
            seed=request.seed,
            eos_token_id=[],
            return_logits=request.logit_rows or False,
            on_first_token=request.prefill_done,
            **request.sampling,
        )
        return Completions(out.tokens, out.logprobs, out.logits)
