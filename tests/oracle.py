"""The GRPO loss written a row at a time in fp64, sharing no code with the product."""

import math

import torch


def make_inputs(lengths, seq_len=8, hidden=32, vocab=300, dtype=torch.float32, device="cpu", std=2):
    """Completions of these lengths end each row. Ratios lie on both sides of both clip edges."""
    generator = torch.Generator().manual_seed(0)
    rows = len(lengths)
    inputs = {
        "hidden": torch.randn(rows, seq_len, hidden, generator=generator).to(dtype),
        "weight": (torch.randn(vocab, hidden, generator=generator) * std / hidden**0.5).to(dtype),
        "token_ids": torch.randint(vocab, (rows, seq_len), generator=generator),
        "mask": (torch.arange(seq_len) >= seq_len - torch.tensor(lengths)[:, None]).float(),
        "advantages": torch.tensor([(1.0 + row / 4) * (-0.6) ** (row % 2) for row in range(rows)]),
    }
    return with_policies({name: tensor.to(device) for name, tensor in inputs.items()})


def with_policies(inputs, temperature=1.0):
    logps = true_logps(inputs, temperature).detach().float()
    offsets = torch.tensor([0.05, -0.5, 0.0, 0.5, -0.08], device=logps.device)
    cycle = torch.arange(logps.numel(), device=logps.device).view_as(logps)
    return inputs | {
        "old_logps": logps - offsets[cycle % 5],
        "ref_logps": logps + 0.2 + 0.5 * cycle.sin(),
    }


def true_logps(inputs, temperature=1.0):
    logits = inputs["hidden"].double() @ inputs["weight"].double().T / temperature
    return logits.log_softmax(-1).gather(-1, inputs["token_ids"].long()[..., None])[..., 0]


def true_loss(
    temperature=1.0,
    epsilon_low=0.2,
    epsilon_high=0.2,
    beta=0.0,
    loss_type="grpo",
    importance_level="token",
    max_completion_length=None,
    num_items_in_batch=None,
    **inputs,
):
    logps = true_logps(inputs, temperature)
    mask = inputs["mask"].bool()
    rows, tokens = len(mask), int(mask.sum())
    old = logps.detach() if inputs.get("old_logps") is None else inputs["old_logps"]
    total = 0 * logps.sum()
    for row, kept in enumerate(mask):
        if not (count := int(kept.sum())):
            continue
        log_ratio = logps[row, kept] - old[row, kept]
        if importance_level == "sequence":
            log_ratio = log_ratio.mean().expand(count)
        ratio, advantage = log_ratio.exp(), float(inputs["advantages"][row])
        if advantage > 0:
            terms = -advantage * ratio.clamp(max=1 + epsilon_high)
        else:
            terms = -advantage * ratio.clamp(min=1 - epsilon_low)
        if beta:
            gap = inputs["ref_logps"][row, kept] - logps[row, kept]
            terms = terms + beta * (gap.exp() - gap - 1)
        normaliser = {
            "grpo": rows * count,
            "bnpo": tokens,
            "dr_grpo": rows * (max_completion_length or mask.shape[1]),
            "dapo": num_items_in_batch or tokens,
        }[loss_type]
        total = total + terms.sum() / normaliser
    return total


def run(loss_of, inputs, dtype=None):
    """The loss and both gradients of `loss_of(inputs)`."""
    leaves = {
        name: inputs[name].detach().to(dtype or inputs[name].dtype).requires_grad_()
        for name in ("hidden", "weight")
    }
    loss = loss_of(inputs | leaves)
    loss.backward()
    return loss.detach(), leaves["hidden"].grad, leaves["weight"].grad


def truth(inputs, **settings):
    return run(lambda given: true_loss(**given, **settings), inputs, torch.float64)


def error(actual, expected):
    difference = (actual.double() - expected).norm().item()
    size = expected.norm().item()
    return difference / size if size else (0.0 if difference == 0 else math.inf)


def assert_close(actual, expected, tolerance):
    errors = [error(found, wanted) for found, wanted in zip(actual, expected, strict=True)]
    assert all(found <= tolerance for found in errors), errors
