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


def with_bias(inputs):
    bias = torch.randn(len(inputs["weight"]), generator=torch.Generator().manual_seed(1))
    return inputs | {"bias": bias.to(inputs["weight"])}


def with_policies(inputs, temperature=1.0, **head):
    logps = true_logps(inputs, temperature, **head).detach().float()
    offsets = torch.tensor([0.05, -0.5, 0.0, 0.5, -0.08], device=logps.device)
    cycle = torch.arange(logps.numel(), device=logps.device).view_as(logps)
    return inputs | {
        "old_logps": logps - offsets[cycle % 5],
        "ref_logps": logps + 0.2 + 0.5 * cycle.sin(),
    }


def true_logits(inputs, temperature=1.0, logit_scale=1.0, softcap=None):
    logits = inputs["hidden"].double() @ inputs["weight"].double().T
    if inputs.get("bias") is not None:
        logits = logits + inputs["bias"].double()
    logits = logit_scale * logits
    return (softcap * torch.tanh(logits / softcap) if softcap else logits) / temperature


def true_logps(inputs, temperature=1.0, **head):
    logps = true_logits(inputs, temperature, **head).log_softmax(-1)
    return logps.gather(-1, inputs["token_ids"].long()[..., None])[..., 0]


def true_loss(
    temperature=1.0,
    epsilon_low=0.2,
    epsilon_high=0.2,
    beta=0.0,
    loss_type="grpo",
    importance_level="token",
    max_completion_length=None,
    num_items_in_batch=None,
    logit_scale=1.0,
    softcap=None,
    use_bias_correction_kl=False,
    **inputs,
):
    logps = true_logps(inputs, temperature, logit_scale=logit_scale, softcap=softcap)
    mask = inputs["mask"].bool()
    rows, tokens = len(mask), int(mask.sum())
    old = logps.detach() if inputs.get("old_logps") is None else inputs["old_logps"]
    total = 0 * logps.sum()
    for row, kept in enumerate(mask):
        if not (count := int(kept.sum())):
            continue
        log_ratio = logps[row, kept] - old[row, kept]
        ratio = (log_ratio.mean() if importance_level == "sequence" else log_ratio).exp()
        advantage = inputs["advantages"][row].expand(len(kept))[kept].double()
        above, below = ratio.clamp(max=1 + epsilon_high), ratio.clamp(min=1 - epsilon_low)
        terms = -advantage * torch.where(advantage > 0, above, below)
        if beta:
            gap = inputs["ref_logps"][row, kept] - logps[row, kept]
            correction = log_ratio.exp() if use_bias_correction_kl else 1
            terms = terms + beta * correction * (gap.exp() - gap - 1)
        normaliser = {
            "grpo": rows * count,
            "bnpo": tokens,
            "dr_grpo": rows * (max_completion_length or mask.shape[1]),
            "dapo": num_items_in_batch or tokens,
        }[loss_type]
        total = total + terms.sum() / normaliser
    return total


def run(loss_of, inputs, dtype=None):
    """The loss and the gradients of `loss_of(inputs)`: by hidden, by weight and by any bias."""
    leaves = {
        name: inputs[name].detach().to(dtype or inputs[name].dtype).requires_grad_()
        for name in ("hidden", "weight", "bias")
        if inputs.get(name) is not None
    }
    loss = loss_of(inputs | leaves)
    loss.backward()
    return loss.detach(), *(leaf.grad for leaf in leaves.values())


def truth(inputs, **settings):
    return run(lambda given: true_loss(**given, **settings), inputs, torch.float64)


def error(actual, expected):
    difference = (actual.double() - expected).norm().item()
    size = expected.norm().item()
    return difference / size if size else (0.0 if difference == 0 else math.inf)


def assert_close(actual, expected, tolerance):
    errors = [error(found, wanted) for found, wanted in zip(actual, expected, strict=True)]
    assert all(found <= tolerance for found in errors), errors
