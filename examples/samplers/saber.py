"""Saber (Dong et al., arXiv 2510.18165): unmask many tokens per step, and re-mask those that become less likely.

acfg generate "The history of the city begins" --sampler examples/samplers/saber.py:saber
"""

import torch


def saber(x, least=2, ratio=8):
    """Each step unmasks at least `least` tokens, and re-masks one token for every `ratio` that it unmasks."""
    for block in x.blocks:
        positions = block.positions
        at_reveal = torch.zeros(len(positions))  # each token's confidence when it was unmasked
        last = torch.zeros(len(positions))  # its probability at the last step

        while len(x.masks_in(positions)) and not x.is_finished:
            p = yield x.predict(positions)  # the unmasked positions too
            is_mask = x.ids[positions] == x.mask_id
            tokens = torch.where(is_mask, p.tokens, x.ids[positions])
            now = p.logits.softmax(-1)[range(len(tokens)), tokens.tolist()].cpu()

            # Adaptive acceleration: fill every mask whose confidence is above the mean of the unmasked tokens.
            threshold = 1.0 if is_mask.all() else at_reveal[~is_mask].mean()
            masks = is_mask.nonzero()[:, 0]
            count = max(least, int((now[masks] > threshold).sum()))
            drafted = masks[now[masks].argsort(descending=True, stable=True)[:count]]
            x.write(positions[drafted], tokens[drafted])
            at_reveal[drafted] = now[drafted]

            # Backtracking: re-mask the earlier tokens whose probability fell most. To guarantee progress, re-mask
            # fewer than this step unmasked.
            if len(drafted) < len(masks):
                earlier = (~is_mask).nonzero()[:, 0]
                count = min(max(1, len(drafted) // ratio), len(drafted) - 1)
                weakened = earlier[(last - now)[earlier].argsort(descending=True, stable=True)[:count]]
                x.write(positions[weakened], x.mask_id)
            last = now
