"""The least work of a step."""

from bench.core.shape import Shape
from bench.core.workload import PhaseWork, Work
from bench.workloads.decoding.work import decoding_work
from bench.workloads.grpo_step.interface import OPTIMIZER_STATES, Step


def step_work(shape: Shape, value_bytes: int, step: Step) -> Work:
    """Nothing is padded or recomputed, and a group's prompt is computed once in each pass."""
    prompts = [step.prompt_len] * step.rows
    generation = decoding_work(shape, value_bytes, prompts, step.lengths, step.group_size, False)
    if not shape.is_exact:
        return Work(0, 0, generation.bytes_resident, generation.counts)
    forward_flops = generation.flops  # the same tokens, whether one at a time or all at once
    weight_bytes = shape.parameters * value_bytes
    trained_bytes = _adapter_parameters(shape, step.lora_rank) * value_bytes or weight_bytes
    states = OPTIMIZER_STATES[step.optimizer]

    phases = {"generate": PhaseWork(generation.flops, generation.bytes_moved)}
    if step.beta:
        phases["score"] = PhaseWork(forward_flops, weight_bytes)
    passes = 2 if step.lora_rank else 3  # A frozen matrix needs no gradient of its own.
    phases["train"] = PhaseWork(passes * forward_flops, weight_bytes + trained_bytes)
    # It reads the gradient, and reads and writes the weights and the states.
    phases["optimizer"] = PhaseWork(0, (3 + 2 * states) * trained_bytes)
    # Either the adapters or the reference policy come on top of the model.
    copies = 1 + states + bool(step.lora_rank or step.beta)
    return Work(
        flops=sum(phase.flops for phase in phases.values()),
        bytes_moved=sum(phase.bytes_moved for phase in phases.values()),
        bytes_resident=weight_bytes + copies * trained_bytes,
        counts=generation.counts,
        phases=phases,
    )


def _adapter_parameters(shape: Shape, rank: int) -> int:
    """A matrix's adapter has `rank` values for each of its rows and columns."""
    attention = 4 * shape.width + 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    return rank * shape.layers * (attention + shape.mlp_matrices * (shape.width + shape.mlp_width))
