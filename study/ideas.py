"""Guidances that might beat A-CFG. Each has at most the twelve settings that the built-in ones get."""

from math import ceil

import torch

import acfg


def _without(view, dropped):
    """The sequence without these positions, all of which lie before the answer."""
    if not len(dropped):
        return None
    kept = torch.ones_like(view.ids, dtype=torch.bool).index_fill(0, dropped, False)
    return acfg.Weak(view.ids[kept], offset=-len(dropped))


def _far(view, keep):
    """The positions more than `keep` before the answer, but for a leading CLS."""
    return torch.arange(view.lead, max(view.start - keep, view.lead), device=view.ids.device)


def _least_sure(view, among, rho):
    is_among = torch.isin(view.visible, among)
    order = view.doubt[is_among].argsort(descending=True, stable=True)
    return view.visible[is_among][order[: ceil(rho * len(order))]]


class MaskFarAndUnsure(acfg.Guidance):
    """A-CFG that spares the tokens next to the answer."""

    measure = "max"

    def __init__(self, scale=0.5, keep=4, rho=0.7):
        self.scale, self.keep, self.rho = scale, keep, rho

    def hide(self, view):
        return _least_sure(view, _far(view, self.keep), self.rho)


class DropFarAndUnsure(MaskFarAndUnsure):
    """The same tokens are cut out, not masked, so the weak pass is shorter and has no long runs of masks."""

    def weaken(self, view):
        return _without(view, self.hide(view))


class ShortAndRemasked(acfg.Guidance):
    """A short context, in which the least confident tokens are masked."""

    measure = "max"

    def __init__(self, scale=0.5, keep=12, rho=0.3):
        self.scale, self.keep, self.rho = scale, keep, rho

    def weaken(self, view):
        near = torch.arange(max(view.start - self.keep, view.lead), view.start, device=view.ids.device)
        view.ids[_least_sure(view, near, self.rho)] = view.mask_id
        return _without(view, _far(view, self.keep)) or acfg.Weak(view.ids)


class ShortByShare(acfg.Guidance):
    """The weak pass keeps a share of the prompt, so that one setting may fit prompts of any length."""

    def __init__(self, scale=0.5, share=0.25):
        self.scale, self.share = scale, share

    def weaken(self, view):
        return _without(view, _far(view, ceil(self.share * (view.start - view.lead))))


class _Short(acfg.Guidance):
    def __init__(self, scale=0.5, keep=8):
        self.scale, self.keep = scale, keep

    def weaken(self, view):
        return _without(view, _far(view, self.keep))


class ShortPlausible(_Short):
    """A short context, with contrastive decoding's cut: a token needs a twentieth of the best one's probability."""

    plausibility = 0.05


class ShortByEntropy(_Short):
    """A short context, with a scale that is 0 where the model is sure and whole from two nats of entropy on."""

    def mix(self, cond, weak, scale):
        entropy = torch.special.entr(cond.softmax(-1)).sum(-1, keepdim=True)
        return cond + scale * (entropy / 2).clamp(max=1) * (cond - weak)


class ShortWithFloor(_Short):
    """A short context, whose probabilities count as at least 1e-4.

    Plain guidance rewards a token without limit for being unlikely in the weak pass, and so favours rare ones.
    """

    def mix(self, cond, weak, scale):
        cond = cond.log_softmax(-1)
        return cond + scale * (cond - (weak.softmax(-1) + 1e-4).log())
