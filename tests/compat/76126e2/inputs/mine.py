from dataclasses import dataclass

from helper import every_nth

import acfg
from acfg import Weak


class FarAndUnsure(acfg.Guidance):
    measure = "max"

    def __init__(self, scale=0.5, near=4):
        self.scale, self.near = scale, near

    def hide(self, view):
        is_far = view.visible < view.start - self.near
        return view.visible[is_far & (view.doubt >= view.doubt.median())]


class LastFour(acfg.Guidance):
    def weaken(self, view):
        cut = view.start - 4
        return Weak(view.ids[cut:], offset=-cut) if cut > 0 else None


class Clipped(acfg.Adaptive):
    def mix(self, cond, weak, scale):
        cond, weak = cond.log_softmax(-1), weak.log_softmax(-1)
        return cond + scale * (cond - weak).clamp(-1, 1)


class SkipsLast(acfg.Guidance):
    def weaken(self, view):
        return acfg.Weak(view.ids, skip_layers=[view.layers - 1])


class MixOnly(acfg.Guidance):
    def mix(self, cond, weak, scale, view):
        return cond * (1 + scale * (view.positions[:, None] % 2))


@dataclass(frozen=True)
class Strided(acfg.Guidance):
    stride: int = 2
    scale: float = 1.0

    def hide(self, view):
        return every_nth(view.visible, self.stride)
