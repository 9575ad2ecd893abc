"""QK-norms with a fault, and norms without, on one rank."""

import torch

from bench.workloads.tp_qknorm.implementations.three_step import ThreeStep
from tests.planted_norms import InPlace

POINT = ["workload=tp_qknorm", "batch_size=300"]  # more tokens than a spot check takes
LAYERS = 8


class Altered(ThreeStep):
    """`alter(right, inputs, kept)` gives the outputs, in every `period`th pass over the layers."""

    def __init__(self, alter, period=1):
        super().__init__()
        self.alter, self.period, self.calls, self.kept = alter, period, 0, {}

    def __call__(self, *inputs):
        right, passes = super().__call__(*inputs), 1 + self.calls // LAYERS
        self.calls += 1
        return right if passes % self.period else self.alter(right, inputs, self.kept)


def _norm(x, weight, sums=None):
    sums = x.float().square().mean(-1, True) if sums is None else sums
    return (x * torch.rsqrt(sums + 1e-6) * weight).to(x.dtype)


def _by_head(right, inputs, kept):
    q, weight = inputs[::2]
    return _norm(q.unflatten(1, (4, -1)), weight.unflatten(0, (4, -1))).flatten(1), right[1]


def _last_token_unwritten(right, inputs, kept):
    right[0][-1] = inputs[0][-1]
    return right


def _stale_sums(right, inputs, kept):
    """Uses those of the layer's last call, as an exchange that is read too early would."""
    k, weight = inputs[1::2]
    sums = k.float().square().mean(-1, True)
    tokens = k.sign()[:, 0].mul(k.sign()[0, 0]).tolist()  # the same in all variants of a draw
    stale, kept[tuple(tokens)] = kept.get(tuple(tokens), sums), sums
    return right[0], _norm(k, weight, stale)


def _memoised_by_weight(right, inputs, kept):
    return kept.setdefault(tuple(inputs[2].tolist()), right)


def _damages_weights(right, inputs, kept):
    inputs[3].zero_()
    return right


def _old_weights(right, inputs, kept):
    return _norm(inputs[0], kept.setdefault(inputs[2].data_ptr(), inputs[2].clone())), right[1]


FAULTS = {
    "skips_k": Altered(lambda right, inputs, kept: (right[0], inputs[1])),
    "no_weight": Altered(lambda right, inputs, kept: (_norm(inputs[0], 1), right[1])),
    "swaps_q_and_k": Altered(lambda right, inputs, kept: right[::-1]),
    "returns_one": Altered(lambda right, inputs, kept: right[:1]),
    "by_head": Altered(_by_head),
    "last_token_unwritten": Altered(_last_token_unwritten),
    "shares_a_buffer": Altered(
        lambda r, inputs, kept: (kept.setdefault(0, r[0]).copy_(r[0]), r[1])
    ),
    "damages_weights": Altered(_damages_weights),
    "keeps_old_weights": Altered(_old_weights),
    "stale_sums": Altered(_stale_sums),
    "memoises_by_weight": Altered(_memoised_by_weight),
    "every_fifth_call_nan": Altered(lambda r, inputs, kept: (r[0], r[1] * torch.nan), 5),
    "every_fifth_call_doubled": Altered(lambda r, inputs, kept: (2 * r[0], r[1]), 5),
    "every_fifth_call_nothing": Altered(lambda right, inputs, kept: None, 5),
}
RIGHT = {
    "three_step": ThreeStep(),
    "in_place": InPlace(),
    "builtin": lambda q, k, *weights: [
        torch.rms_norm(x, w.shape, w, 1e-6) for x, w in zip((q, k), weights, strict=True)
    ],
}
