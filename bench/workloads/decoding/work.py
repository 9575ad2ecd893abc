"""The least work of generating and scoring."""

from collections.abc import Sequence

from bench.core.shape import Shape
from bench.core.workload import PhaseWork, Work


def decoding_work(
    shape: Shape, value_bytes: int, prompt_lengths: Sequence[int], new_tokens: int, scored: bool
) -> Work:
    """A pass reads the fewest experts if all its tokens choose the same ones."""
    rows, prompted, steps = len(prompt_lengths), sum(prompt_lengths), new_tokens - 1
    weight_bytes = (shape.active_parameters + shape.head_parameters) * value_bytes
    token_bytes = 2 * shape.layers * shape.kv_heads * shape.head_dim * value_bytes  # cached
    prompt_pairs = sum(length * (length + 1) // 2 for length in prompt_lengths)
    step_pairs = steps * prompted + rows * steps * (steps + 1) // 2
    prefill_flops = shape.forward_flops(prompted, rows, prompt_pairs)
    decode_flops = shape.forward_flops(rows * steps, rows * steps, step_pairs)
    phases = {"prefill": PhaseWork(prefill_flops, weight_bytes + prompted * token_bytes)}
    if steps:
        step_bytes = steps * weight_bytes + step_pairs * token_bytes
        phases["decode"] = PhaseWork(decode_flops, step_bytes, steps)
    if scored:
        phases["score"] = PhaseWork(prefill_flops + decode_flops, weight_bytes)
    cache_bytes = (prompted + rows * steps) * token_bytes
    return Work(
        flops=sum(phase.flops for phase in phases.values()),
        bytes_moved=sum(phase.bytes_moved for phase in phases.values()),
        bytes_resident=shape.parameters * value_bytes + cache_bytes,
        counts={"tokens": rows * new_tokens},
        phases=phases,
    )
