"""FoCore: "Focus on the Core" (Feng et al., arXiv 2605.01373), equations 3 to 8."""

import torch

import acfg


class FoCore(acfg.Guidance):
    """Re-mask the `count` answer tokens whose predictions have changed most from step to step.

    A position's change is the Jensen-Shannon divergence of its last two predictions, summed over the `top` likeliest
    tokens. Its instability is a moving average of that. The defaults are ours. The state holds the whole answer's last
    probabilities, which is 130 MB for 256 tokens of LLaDA.
    """

    scope = "answer"
    predicts_whole_answer = True

    def __init__(self, scale=0.5, count=4, top=256, decay=0.9):
        self.scale, self.count, self.top, self.decay = scale, count, top, decay

    def hide(self, view):
        now = view.logits.softmax(-1)  # [t, V]
        before, instability = view.state.get("last", (now[:0], now[:0, 0]))
        # On a block diffusion model, the answer grows by a block at a time.
        before = torch.cat([before, now[len(before) :]])
        instability = torch.cat([instability, now.new_zeros(len(now) - len(instability))])

        p, tokens = now.topk(min(self.top, now.shape[1]))
        q, entr = before.gather(1, tokens), torch.special.entr
        change = (entr((p + q) / 2) - (entr(p) + entr(q)) / 2).sum(-1)
        instability = self.decay * instability + (1 - self.decay) * change
        view.state["last"] = now, instability

        is_unmasked = torch.isin(view.positions, view.visible)
        tie_break = 1e-8 * torch.rand(len(now), generator=view.rng).to(now.device)
        order = (instability + tie_break)[is_unmasked].argsort(descending=True)
        return view.positions[is_unmasked][order[: self.count]]
