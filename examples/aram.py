"""ARAM: adaptive guidance for retrieval-augmented masked diffusion (Kim and Ye, arXiv 2603.17677)."""

import torch

import acfg


class ARAM(acfg.Context):
    """weak + a (cond - weak), with one a per position. The unconditional pass lacks the row's context.

    a = scale * tanh(beta * signal / noise). The signal is the symmetric KL divergence of the two predictions, and the
    noise is the entropy of the one with context. Unlike acfg's usual scale, a = 1 is no guidance, and a = 0 ignores
    the context. The defaults are ours.
    """

    def __init__(self, scale=2.0, beta=0.5):
        super().__init__(scale)
        self.beta = beta

    def mix(self, cond, weak, scale):
        log_p, log_q = cond.log_softmax(-1), weak.log_softmax(-1)
        signal = ((log_p.exp() - log_q.exp()) * (log_p - log_q)).nansum(-1, keepdim=True)
        noise = torch.special.entr(log_p.exp()).sum(-1, keepdim=True)
        return super().mix(cond, weak, scale * torch.tanh(self.beta * signal / (noise + 1e-6)) - 1)
