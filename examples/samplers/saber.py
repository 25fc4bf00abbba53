"""Saber (Dong et al., arXiv 2510.18165): reveal many tokens a step, and take back those that new context weakens.

acfg generate "The history of the city begins" --sampler examples/samplers/saber.py:saber
"""

import torch


def saber(x, least=2, ratio=8):
    """A step reveals at least `least` tokens, and masks one token again for each `ratio` that it reveals."""
    for block in x.blocks:
        positions = block.positions
        at_reveal = torch.zeros(len(positions))  # each token's confidence when it was revealed
        last = torch.zeros(len(positions))  # its probability at the last step

        while len(x.masks_in(positions)) and not x.is_finished:
            p = yield x.predict(positions)  # the revealed positions too
            is_mask = x.ids[positions] == x.mask_id
            tokens = torch.where(is_mask, p.tokens, x.ids[positions])
            now = p.logits.softmax(-1)[range(len(tokens)), tokens.tolist()].cpu()

            # Adaptive acceleration: reveal every mask that is surer than the revealed tokens were on average.
            threshold = 1.0 if is_mask.all() else at_reveal[~is_mask].mean()
            masks = is_mask.nonzero()[:, 0]
            count = max(least, int((now[masks] > threshold).sum()))
            drafted = masks[now[masks].argsort(descending=True, stable=True)[:count]]
            x.write(positions[drafted], tokens[drafted])
            at_reveal[drafted] = now[drafted]

            # Backtracking: mask the earlier tokens whose probability fell most. Fewer than were revealed, so it ends.
            if len(drafted) < len(masks):
                earlier = (~is_mask).nonzero()[:, 0]
                count = min(max(1, len(drafted) // ratio), len(drafted) - 1)
                weakened = earlier[(last - now)[earlier].argsort(descending=True, stable=True)[:count]]
                x.write(positions[weakened], x.mask_id)
            last = now
