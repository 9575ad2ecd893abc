"""An estimate of the memory that Tunix's model and loss take for a token, to size micro-batches."""

from bench.core.shape import Shape

# With these, the estimate is 1.2 to 1.9 times what XLA plans for the 1.5B model on an H100.
LOGIT_BYTES = 6
SCORE_BYTES = 12  # for each pair of tokens and head, where attention is not flash


def token_bytes(shape: Shape, row_tokens: int, value_bytes: int, remat: str, flash: bool) -> float:
    scores = 0 if flash else SCORE_BYTES * shape.heads * row_tokens
    attention = scores + 6 * value_bytes * shape.heads * shape.head_dim
    mlp = 4 * value_bytes * (shape.chosen_experts or 1) * (shape.mlp_width + shape.width)
    norms = 16 * shape.width
    kept = {
        "layer": value_bytes * shape.width,
        "block": norms + (mlp if shape.experts else 0),  # Tunix does not recompute experts
        "none": norms + mlp + attention,
    }[remat]
    return shape.layers * kept + attention + mlp + LOGIT_BYTES * shape.vocab_size
