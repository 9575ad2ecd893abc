"""Whether tokens are ones that the reference's logits and the sampling settings could give."""

import math
from typing import NamedTuple

import torch
from scipy.special import expit, logit
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from bench.core.check import Deviation
from bench.workloads.decoding.interface import Request
from bench.workloads.decoding.reference import BLOCK_STEPS

FALSE_ALARM_RATE = 1e-9
RANK_ALLOWANCE = 0.05  # for a decoder's own rounding
LOWEST_LOG_CHANCE = -10.0  # of one token, which rounding may have let past top-k or top-p
IMPOSSIBLE_LOG_CHANCE = -35.0


class Draws(NamedTuple):
    """Of one row; each is [new_tokens]."""

    logprobs: Tensor
    shortfalls: Tensor  # of its log-prob, from the lowest that may be drawn
    ranks: Tensor  # the chance of a likelier token, and half its own: 0.5 on average
    log_chances: Tensor  # after top-k and top-p


def judge_draws(logits: Tensor, tokens: Tensor, request: Request, slack: float) -> Draws:
    blocks = zip(logits.split(BLOCK_STEPS), tokens[:, None].split(BLOCK_STEPS), strict=True)
    parts = [_judge(block.to(ids.device).float(), ids, request, slack) for block, ids in blocks]
    return Draws(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))


def rank_deviation(rows: list[Draws]) -> Deviation | None:
    """By Hoeffding's bound, which holds for any distributions. None for too few tokens to tell."""
    ranks = torch.cat([row.ranks for row in rows])
    bound = RANK_ALLOWANCE + math.sqrt(math.log(2 / FALSE_ALARM_RATE) / (2 * len(ranks)))
    return Deviation(abs(ranks.mean().item() - 0.5), bound) if bound < 0.5 else None


def could_repeat(row: Draws, times: int, rows: int) -> bool:
    """Whether so many of the rows could all draw these tokens by chance."""
    log_chance = row.log_chances.clamp(min=LOWEST_LOG_CHANCE).sum().item()
    return math.log(math.comb(rows, times)) + (times - 1) * log_chance > IMPOSSIBLE_LOG_CHANCE


def _judge(logits: Tensor, tokens: Tensor, request: Request, slack: float) -> Draws:
    logprobs = (logits * request.logit_scale).log_softmax(1)
    chosen = logprobs.gather(1, tokens)
    top_k = request.top_k if request.temperature else 1
    # Errors within the slack can move the odds of any set of tokens by this much.
    widest = _allowed(logprobs, top_k, float(expit(logit(request.top_p) + slack)))
    lowest = widest.nan_to_num(neginf=0.0).amin(1)
    chances = _allowed(logprobs, top_k, request.top_p).softmax(1)
    ranks = (chances * ((logprobs - chosen).sign() + 1) / 2).sum(1)
    shortfalls = (lowest - chosen[:, 0]).clamp(min=0)
    return Draws(chosen[:, 0], shortfalls, ranks, chances.gather(1, tokens)[:, 0].log())


def _allowed(logprobs: Tensor, top_k: int, top_p: float) -> Tensor:
    """By transformers' own filters, with -inf for the rest."""
    if top_k:
        logprobs = TopKLogitsWarper(top_k)(None, logprobs)
    return TopPLogitsWarper(top_p)(None, logprobs) if top_p < 1 else logprobs
