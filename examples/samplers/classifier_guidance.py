"""Classifier guidance for discrete diffusion (D-CBG; Schiff et al., arXiv 2412.10193), in its first-order form.

python examples/samplers/classifier_guidance.py
"""

from functools import partial

import torch
import torch.nn.functional as F

import acfg


def classifier_guided(x, classifier, gamma=1.0):
    """`classifier` maps the one-hot answer [length, V], including masks, to the target class's log-probability.

    One gradient estimates that log-probability for every token at every position.
    """
    while not x.is_finished:
        p = yield x.predict()
        one_hot = F.one_hot(x.ids[x.answer], p.logits.shape[1]).to(p.logits).requires_grad_()
        (gradient,) = torch.autograd.grad(classifier(one_hot), one_hot)
        logits = (p.logits + gamma * gradient[torch.isin(x.answer, p.positions)])[:, : len(x.tokenizer)].cpu()
        logits[:, x.mask_id] = -torch.inf

        confidence, tokens = logits.softmax(-1).max(-1)
        if x.settings.temperature:
            tokens = (logits / x.settings.temperature).softmax(-1).multinomial(1, generator=x.rng)[:, 0]
        best = confidence.argmax()
        x.write(p.positions[best], tokens[best])


def mentions(ids):
    """A toy classifier. Its class is likely once the answer holds two of these tokens."""
    return lambda one_hot: F.logsigmoid(3 * one_hot[:, ids].sum() - 4)


if __name__ == "__main__":
    model = acfg.load("answerdotai/ModernBERT-base")
    classifier = mentions(model.tokenizer.encode(" sea ships harbor fishing"))
    for gamma in (0, 2):
        sampler = partial(classifier_guided, classifier=classifier, gamma=gamma)
        print(repr(acfg.generate(model, "The town is known for", None, length=10, sampler=sampler)[0].text))
