"""Confidence measures. Each maps float32 logits [rows, V] to a doubt [rows], which falls as confidence rises.

Ranking uses doubts because probabilities round to exactly 1 at most visible tokens, and would all tie.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def token_doubt(logits: Tensor, tokens: Tensor) -> Tensor:
    """log((1 - c) / c), for c the probability of `tokens` [rows]."""
    tokens = tokens[:, None]
    others = logits.scatter(-1, tokens, -torch.inf)
    # logsumexp, in place: this runs on a row of the whole vocabulary for every visible token.
    peak = others.amax(-1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)
    log_mass = others.sub_(peak).exp_().sum(-1, keepdim=True).log_()
    return (peak - logits.gather(-1, tokens) + log_mass).squeeze(-1)


def max_doubt(logits: Tensor) -> Tensor:
    """log((1 - c) / c), for c the largest probability."""
    return token_doubt(logits, logits.argmax(-1))


def margin_doubt(logits: Tensor) -> Tensor:
    """log(1 - (p1 - p2)), for the two largest probabilities."""
    values, tokens = logits.topk(2)
    odds = token_doubt(logits, tokens[:, 0])
    return torch.logaddexp(odds, values[:, 1] - values[:, 0]) - F.softplus(odds)


def entropy_doubt(logits: Tensor) -> Tensor:
    """The entropy, as a sum of positive terms so that it stays precise near 0."""
    peak, tokens = logits.max(-1)
    log_total = F.softplus(token_doubt(logits, tokens))
    gaps = (peak[:, None] - logits).clamp_(max=1e4)  # a filtered token adds 0 * 1e4, not 0 * inf
    return log_total + (gaps * (-gaps).exp_()).sum(-1) * (-log_total).exp()


def doubt(measure: str, logits: Tensor, tokens: Tensor) -> Tensor:
    if measure == "token":
        return token_doubt(logits, tokens)
    return {"max": max_doubt, "margin": margin_doubt, "entropy": entropy_doubt}[measure](logits)
