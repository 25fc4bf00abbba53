"""A new guidance, and whether it beats A-CFG. docs/own-guidance.md walks through it."""

import acfg


class FarAndUnsure(acfg.Guidance):
    """Mask the prompt tokens that the model is unsure of, except the last `near` tokens before the answer."""

    measure = "max"  # asks for view.doubt

    def __init__(self, scale=0.5, near=4):
        self.scale, self.near = scale, near

    def hide(self, view):
        is_far = view.visible < view.start - self.near
        return view.visible[is_far & (view.doubt >= view.doubt.median())]
