"""The least work of generating and scoring."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.core.shape import Shape
from bench.core.workload import PhaseWork, Work

Counts = NDArray[np.float64]  # of tokens; their products would overflow integers


def decoding_work(
    shape: Shape,
    value_bytes: int,
    prompt_lengths: Sequence[int],
    lengths: Sequence[int],
    group_size: int,
    scored: bool,
) -> Work:
    """Both lists have an item for each row, and each `group_size` rows share a prompt.

    A shared prompt is computed, stored and read once, and a finished row costs nothing. A pass
    reads the fewest experts if all its tokens choose the same ones. A model whose counts are not
    known has no floor.
    """
    counts: dict[str, float] = {"tokens": sum(lengths)}
    if not shape.is_exact:
        resident = shape.counted.parameters * value_bytes if shape.counted else 0
        return Work(0, 0, resident, counts, {"decode": PhaseWork(0, 0, max(lengths) - 1)})
    prompts = np.array(prompt_lengths[::group_size], float)  # [groups]
    steps = np.array(lengths, float).reshape(-1, group_size) - 1  # [groups, group_size]
    weight_bytes = (shape.active_parameters + shape.head_parameters) * value_bytes
    state_bytes = shape.counts.state_values * value_bytes
    prompted, stepped, longest = int(prompts.sum()), int(steps.sum()), int(steps.max())

    def cache_bytes(tokens: Callable[[float], Any]) -> Any:
        """`tokens` counts them for a layer with a given window."""
        return sum(tokens(a.window) * a.cached_values for a in shape.counts.attention) * value_bytes

    prefill_flops = shape.forward_flops(prompted, len(prompts), partial(causal_pairs, prompts))
    decode_flops = shape.forward_flops(stepped, stepped, partial(_step_pairs, prompts, steps))
    written = cache_bytes(lambda window: float(np.minimum(prompts, window).sum()))
    written += len(prompts) * state_bytes
    phases = {"prefill": PhaseWork(prefill_flops, weight_bytes + written)}
    if longest:
        read = cache_bytes(partial(_tokens_read, prompts, steps)) + stepped * state_bytes
        phases["decode"] = PhaseWork(decode_flops, longest * weight_bytes + read, longest)
    if scored:  # a trainer's pass gives every row its own copy of the prompt
        phases["score"] = PhaseWork(group_size * prefill_flops + decode_flops, weight_bytes)
    held = cache_bytes(partial(_tokens_held, prompts, steps))
    held += np.arange(steps.size, 0, -1) * state_bytes
    return Work(
        flops=sum(phase.flops for phase in phases.values()),
        bytes_moved=sum(phase.bytes_moved for phase in phases.values()),
        bytes_resident=shape.parameters * value_bytes + float(held.max()),
        counts=counts,
        phases=phases,
    )


def causal_pairs(lengths: Counts, window: float) -> float:
    """Of a query and a key, where a query sees the last `window` keys up to its own."""
    beyond = np.maximum(lengths - window, 0)
    return float((lengths * (lengths + 1) / 2 - beyond * (beyond + 1) / 2).sum())


def _step_pairs(prompts: Counts, steps: Counts, window: float) -> float:
    before: float = steps.shape[1] * causal_pairs(prompts, window)
    return causal_pairs(prompts[:, None] + steps, window) - before


def _tokens_read(prompts: Counts, steps: Counts, window: float) -> float:
    """A group's longest row reads the prompt for all, and each row reads its own tokens."""
    longest = steps.max(1, keepdims=True)
    others = causal_pairs(steps, window) - causal_pairs(longest, window)
    return _step_pairs(prompts, longest, window) + others


def _tokens_held(prompts: Counts, steps: Counts, window: float) -> Counts:
    """At each row's last step, from the first row to end. The fullest step is among these."""
    ends, order = np.sort(steps, axis=None), steps.max(1).argsort()
    ended = steps.max(1)[order].searchsorted(ends)  # groups
    prompts_from = np.minimum(prompts, window)[order][::-1].cumsum()[::-1]
    in_view = (len(prompts) - ended) * np.maximum(window - ends, 0)
    own = np.minimum(ends, window) * np.arange(len(ends), 0, -1)
    held: Counts = own + np.minimum(prompts_from[ended], in_view)
    return held
