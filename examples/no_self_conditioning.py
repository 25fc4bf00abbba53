"""A guidance for DiffusionGemma: steer away from the prediction that does not read the last step's."""

import acfg


class NoSelfConditioning(acfg.Guidance):
    def weaken(self, view):
        return acfg.Weak(view.ids, self_conditioning=False)
