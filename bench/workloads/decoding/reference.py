"""transformers' own logits for given tokens: one row alone, with no padding and no cache."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from bench.backends.torch.compare import exact_fp32, named_errors
from bench.backends.torch.private import tree_map_only
from bench.core.check import PLAIN_ERROR_MULTIPLE, error_bound
from bench.workloads.decoding.interface import Request
from bench.workloads.decoding.routing import REROUTED_SHARE, TieDetector

REMEMBERED_BYTES = 2**31  # of host memory; rows and decoders often agree on their tokens
LIKELY_TOKENS = 32
BLOCK_STEPS = 64
# cuDNN's attention would build a plan for each row's length.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Expected(NamedTuple):
    logits: Tensor  # [new_tokens, vocabulary], on the model's device
    bounds: dict[str, float]  # of the logits' relative errors
    slack: float  # how far a log-prob may err, and how close two must be to count as tied
    has_ties: bool  # between experts; the bounds and the slack then hold for most steps only


class Reference:
    def __init__(self, model: Any, request: Request, vocab_size: int, floor: float) -> None:
        self._model, self._request, self._floor = model, request, floor
        rows = max(1, REMEMBERED_BYTES // (4 * request.new_tokens * vocab_size))
        # A GPU computes a row again in less time than it takes to copy it to the host.
        self.expect = lru_cache(maxsize=rows if model.device.type == "cpu" else 0)(self._expect)
        self.latest_slack = 0.0

    @torch.no_grad()
    def plain_logits(self, prompt: tuple[int, ...], tokens: tuple[int, ...]) -> Tensor:
        """In the model's own data type, on its device."""
        ids = torch.tensor([[*prompt, *tokens[:-1]]], device=self._model.device)
        with sdpa_kernel(ATTENTION):
            logits: Tensor = self._model(ids, use_cache=False, logits_to_keep=len(tokens)).logits
        return logits[0, -len(tokens) :]

    def _expect(self, prompt: tuple[int, ...], tokens: tuple[int, ...]) -> Expected:
        with exact_fp32():
            plain = self.plain_logits(prompt, tokens)
            with _Upcasting(), TieDetector(plain.dtype) as detector:
                exact = self.plain_logits(prompt, tokens)
        ids = torch.tensor(tokens, device=exact.device)
        blocks = (part.split(BLOCK_STEPS) for part in (plain, exact, ids))
        slacks = torch.cat([*map(self._slacks, *blocks)])
        if detector.has_ties:
            errors = {"logits": _typical(step_errors(plain, exact, exact.device))}
            self.latest_slack = _typical(slacks)
        else:
            errors = named_errors("logits", plain, exact, exact.device)
            self.latest_slack = slacks.max().item()
        bounds = {name: error_bound(error, self._floor) for name, error in errors.items()}
        if exact.is_cpu:  # It is remembered in NumPy's memory, which the meter does not count.
            exact = torch.from_numpy(exact.numpy().copy())
        return Expected(exact, bounds, self.latest_slack, detector.has_ties)

    def _slacks(self, plain: Tensor, exact: Tensor, tokens: Tensor) -> Tensor:
        """Each step's, from many tokens' errors: that of a single one can be small by chance."""
        scale = self._request.logit_scale
        likely = exact.topk(min(LIKELY_TOKENS, exact.shape[1]))
        errors = (plain.float() * scale).log_softmax(1) - (exact * scale).log_softmax(1)
        largest = errors.gather(1, torch.cat([likely.indices, tokens[:, None]], 1)).abs().amax(1)
        rounding = self._floor * scale * likely.values.abs().amax(1)
        return torch.maximum(PLAIN_ERROR_MULTIPLE * largest, rounding)


def step_errors(logits: Tensor, exact: Tensor, device: torch.device) -> Tensor:
    """Each step's relative error."""
    pairs = zip(logits.split(BLOCK_STEPS), exact.split(BLOCK_STEPS), strict=True)
    blocks = ((own.to(device).float(), right.to(device)) for own, right in pairs)
    return torch.cat([(own - right).norm(dim=1) / right.norm(dim=1) for own, right in blocks]).cpu()


def _typical(errors: Tensor) -> float:
    """The largest of plain code's errors but for those of steps that took other experts."""
    return errors.quantile(1 - REROUTED_SHARE, interpolation="lower").item()


class _Upcasting(TorchFunctionMode):
    """Each operation gets its weights in fp32, so that no copy of the model is needed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(nn.Parameter, Tensor.float, (args, kwargs or {}))
        return func(*args, **kwargs)
