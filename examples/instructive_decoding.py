"""Instructive Decoding: Kim, Kim, Lee and Yun, "Distort, Distract, Decode", arXiv 2311.00233.

The formula follows github.com/joonkeekim/Instructive-Decoding.
"""

import torch

import acfg


class InstructiveDecoding(acfg.Guidance):
    """cond - scale * weak, where the unconditional pass reads a truncated and shuffled instruction (their Trunc-Shuf).

    Adapted for masked diffusion: the rule applies at every position that a step predicts. The authors drop and shuffle
    the words of a task's definition. Here the instruction is the prompt without its last `keep` tokens, and the
    fraction `share` of it stays. The authors shuffle once per answer, so this uses the fixed seed `shuffle` and not
    `view.rng`, which changes at each step. The two weights do not sum to 1, which also changes the temperature.
    """

    scope = "prompt"

    def __init__(self, scale=0.3, share=0.6, keep=16, shuffle=0):
        self.scale, self.share, self.keep, self.shuffle = scale, share, keep, shuffle

    def weaken(self, view):
        stop = max(view.start - self.keep, view.lead)
        instruction = view.ids[view.lead : stop]
        order = torch.randperm(len(instruction), generator=torch.Generator().manual_seed(self.shuffle))
        noisy = instruction[order[: int(self.share * len(order))].to(instruction.device)]
        ids = torch.cat([view.ids[: view.lead], noisy, view.ids[stop:]])
        return acfg.Weak(ids, offset=len(ids) - len(view.ids))

    def mix(self, cond, weak, scale):
        return cond.where(weak.isneginf(), cond - scale * weak)  # a token with logit -inf stays unguided
