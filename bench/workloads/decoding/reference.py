"""transformers' own logits for given tokens: one row alone, with no padding and no cache."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from bench.backends.torch.compare import exact_fp32, named_errors
from bench.core.check import PLAIN_ERROR_MULTIPLE, error_bound
from bench.workloads.decoding.interface import Request

REMEMBERED_BYTES = 2**31  # of host memory; rows and decoders often agree on their tokens
LIKELY_TOKENS = 32
BLOCK_STEPS = 64


class Expected(NamedTuple):
    # [new_tokens, vocabulary]. As NumPy's, so that the CPU's memory meter does not count it.
    logits: np.typing.NDArray[np.float32]
    bounds: dict[str, float]  # of the logits' relative errors
    slack: float  # how far a log-prob may err, and how close two must be to count as tied


class Reference:
    def __init__(self, model: Any, request: Request, vocab_size: int, floor: float) -> None:
        self._model, self._request, self._floor = model, request, floor
        rows = max(1, REMEMBERED_BYTES // (4 * request.new_tokens * vocab_size))
        self.expect = lru_cache(maxsize=rows)(self._expect)

    @torch.no_grad()
    def _expect(self, prompt: tuple[int, ...], tokens: tuple[int, ...]) -> Expected:
        ids = torch.tensor([*prompt, *tokens], device=self._model.device)
        with exact_fp32():
            plain = self._logits(ids[:-1], len(tokens))
            with _Upcasting():
                exact = self._logits(ids[:-1], len(tokens))
        errors = named_errors("logits", plain, exact, exact.device)
        bounds = {name: error_bound(error, self._floor) for name, error in errors.items()}
        blocks = (part.split(BLOCK_STEPS) for part in (plain, exact, ids[len(prompt) :]))
        slack = max(map(self._slack, *blocks))
        return Expected(exact.cpu().numpy().copy(), bounds, slack)

    def _logits(self, ids: Tensor, count: int) -> Tensor:
        logits: Tensor = self._model(ids[None], use_cache=False, logits_to_keep=count).logits
        return logits[0, -count:]

    def _slack(self, plain: Tensor, exact: Tensor, tokens: Tensor) -> float:
        """From many tokens' errors, since that of a single one can be small by chance."""
        scale = self._request.logit_scale
        likely = exact.topk(min(LIKELY_TOKENS, exact.shape[1]))
        errors = (plain.float() * scale).log_softmax(1) - (exact * scale).log_softmax(1)
        largest = errors.gather(1, torch.cat([likely.indices, tokens[:, None]], 1)).abs().max()
        rounding = self._floor * scale * likely.values.abs().max()
        return max(PLAIN_ERROR_MULTIPLE * largest.item(), rounding.item())


class _Upcasting(TorchFunctionMode):
    """Each operation gets its weights in fp32, so that no copy of the model is needed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(nn.Parameter, Tensor.float, (args, kwargs or {}))
        return func(*args, **kwargs)
