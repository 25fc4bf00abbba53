"""AdaCAD: Wang, Prasad, Stengel-Eskin and Bansal, arXiv 2409.07394. The formula follows github.com/HanNight/AdaCAD."""

import torch

import acfg


class AdaCAD(acfg.Context):
    """(1 + a) cond - a weak, where a is the Jensen-Shannon divergence, in nats, of the passes with and without context.

    A masked diffusion step predicts many positions, and each gets its own a. `scale` multiplies a, and is 1 in the
    authors' method.
    """

    def __init__(self, scale=1.0):
        super().__init__(scale)

    def mix(self, cond, weak, scale):
        p, q, entr = cond.softmax(-1), weak.softmax(-1), torch.special.entr
        divergence = (entr((p + q) / 2) - (entr(p) + entr(q)) / 2).sum(-1, keepdim=True)
        return super().mix(cond, weak, scale * divergence)
