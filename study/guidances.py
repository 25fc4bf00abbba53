"""The guidances of the study that are not built in: the built-in ones with a plausibility cut, and four ideas."""

from dataclasses import dataclass
from math import floor

import torch

import acfg

CUT = 0.05  # a token needs this share of the best token's unguided probability


# A class of its own is tuned and compared by itself. As an option, the cut would be one more setting of a grid.
@dataclass(frozen=True, kw_only=True)
class StaticCut(acfg.Static):
    plausibility: float = CUT


@dataclass(frozen=True, kw_only=True)
class AdaptiveCut(acfg.Adaptive):
    plausibility: float = CUT


@dataclass(frozen=True, kw_only=True)
class ShortCut(acfg.ShortContext):
    plausibility: float = CUT


@dataclass(frozen=True, kw_only=True)
class ShallowCut(acfg.Shallow):
    plausibility: float = CUT


def late_layers(view, depth):
    return range(floor(depth * view.layers), view.layers)


class ShortAndShallow(acfg.ShortContext):
    """Both weaknesses in one pass: a short context, and no attention in the last quarter of the layers."""

    def weaken(self, view):
        short = super().weaken(view) or acfg.Weak(view.ids)
        return acfg.Weak(short.ids, offset=short.offset, skip_attention=late_layers(view, 0.75))


class EarlyExit(acfg.Shallow):
    """The late layers are skipped whole, with their feed-forward parts. The last layer still runs."""

    def weaken(self, view):
        return acfg.Weak(view.ids, skip_layers=late_layers(view, self.depth)[:-1], skip_attention=[view.layers - 1])


class ShallowByEntropy(acfg.Shallow):
    """The scale is 0 where the model is sure, and whole from an entropy of two nats on."""

    def mix(self, cond, weak, scale):
        entropy = torch.special.entr(cond.softmax(-1)).sum(-1, keepdim=True)  # [t, 1]
        return cond + scale * (entropy / 2).clamp(max=1) * (cond - weak)


class ShallowClipped(acfg.Shallow):
    """The two passes' log-probabilities count as at most 3 nats apart, so that no rare token gains without limit."""

    def mix(self, cond, weak, scale):
        cond = cond.log_softmax(-1)
        return cond + scale * (cond - weak.log_softmax(-1)).clamp(-3, 3)
