"""PyTorch's variable-length FlashAttention operators for the CPU, written from their definition."""

from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from unittest import mock

import torch

from rlsweep.trl import attention, private


def spans_of(query, key, starts, most, is_causal, scale, window_size_left, window_size_right):
    """Yields each span's queries, keys, and scores `[heads, queries, keys]`."""
    assert is_causal and not window_size_right
    assert all(part.dtype == torch.int32 and part.is_contiguous() for part in starts)
    assert [part[-1] for part in starts] == [len(query), len(key)]
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    for q, k in zip(*(pairwise(part.tolist()) for part in starts), strict=True):
        assert 0 < q[1] - q[0] <= most[0] and k[1] - k[0] <= most[1]
        q, k = slice(*q), slice(*k)
        scores = torch.einsum("qhd,khd->hqk", query[q].float(), key[k].float()) * scale
        _, queries, keys = scores.shape
        back = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        hidden = (back < 0) | (back > (keys if window_size_left is None else window_size_left))
        yield q, k, scores.masked_fill(hidden, -torch.inf)


def forward(
    query, key, value, query_starts, key_starts, most_queries, most_keys, dropout, is_causal,
    debug, *, scale, window_size_left=None, window_size_right=None,
):  # fmt: skip
    value = value.repeat_interleave(query.shape[1] // key.shape[1], 1).float()
    out, log_sums = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for q, k, scores in spans_of(
        query, key, (query_starts, key_starts), (most_queries, most_keys), is_causal, scale,
        window_size_left, window_size_right,
    ):  # fmt: skip
        out[q] = torch.einsum("hqk,khd->qhd", scores.softmax(2), value[k])
        log_sums[:, q] = scores.logsumexp(2)
    return out, log_sums, *(torch.empty(0) for _ in range(3))


def backward(
    grad, query, key, value, out, log_sums, query_starts, key_starts, most_queries, most_keys,
    dropout, is_causal, state, unused, *, scale, window_size_left=None, window_size_right=None,
):  # fmt: skip
    repeats = query.shape[1] // key.shape[1]
    keys, values = (part.repeat_interleave(repeats, 1).float() for part in (key, value))
    grads = [torch.empty(part.shape) for part in (query, keys, values)]
    for q, k, scores in spans_of(
        query, key, (query_starts, key_starts), (most_queries, most_keys), is_causal, scale,
        window_size_left, window_size_right,
    ):  # fmt: skip
        shares, up = (scores - log_sums[:, q, None]).exp(), grad[q].float()
        mean = (up * out[q]).sum(2).T[..., None]
        score_grad = shares * (torch.einsum("qhd,khd->hqk", up, values[k]) - mean) * scale
        grads[0][q] = torch.einsum("hqk,khd->qhd", score_grad, keys[k])
        grads[1][k] = torch.einsum("hqk,qhd->khd", score_grad, query[q].float())
        grads[2][k] = torch.einsum("hqk,qhd->khd", shares, up)
    grads[1:] = (part.unflatten(1, (-1, repeats)).sum(2) for part in grads[1:])
    return tuple(part.to(query.dtype) for part in grads)


@contextmanager
def flash_on_cpu(backend="eager"):
    """The trainer takes its GPU path, but compiles with `backend`, since Inductor takes minutes."""
    trace = partial(torch.compile, backend=backend, dynamic=False, fullgraph=True)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    private.compiled.cache_clear()
    try:
        with (
            mock.patch.object(attention, "has_flash", return_value=True),
            mock.patch("torch.compile", lambda forward, **unused: trace(forward)),
        ):
            yield
    finally:
        library._destroy()
        private.compiled.cache_clear()
