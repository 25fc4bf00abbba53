"""DAEDAL (Li et al., arXiv 2508.00819): start with a short answer, and add masks while the model needs more room.

acfg generate "Explain tides." --model GSAI-ML/LLaDA-8B-Instruct --length 64 \\
    --sampler examples/samplers/daedal.py:daedal
"""

import torch


def daedal(x, max_length=2048, expansion=8, window=32, block=32, sure=0.9, unsure=0.1):
    def end_confidence(p):
        """The mean confidence of the last `window` predicted end tokens. Missing ones count as 0."""
        is_end = torch.isin(p.tokens, torch.tensor(sorted(x.tokenizer.end_ids)))
        return p.confidence[is_end][-window:].sum() / window

    def grow(position, count):
        x.insert(position, max(min(count, max_length - len(x.answer)), 0))

    # Stage 1: lengthen the empty answer until the model predicts end tokens at its end.
    while len(x.answer) < max_length and end_confidence((yield x.predict())) < 0.5:
        grow(x.answer[-1] + 1, expansion)
    end = x.answer[-1] + 1
    grow(end, window // 2)
    x.write(x.answer[x.answer >= end], min(x.tokenizer.end_ids))

    # Stage 2: in the first unfinished block, fill the confident masks, and expand the least confident into several.
    while not x.is_finished:
        p = yield x.predict(x.answer)
        masks = next(masks for part in x.answer.split(block) if len(masks := x.masks_in(part)))
        rows = torch.isin(p.positions, masks).nonzero()[:, 0]
        rows = rows[p.confidence[rows].argsort(descending=True, stable=True)]
        count = max(1, int((p.confidence[rows] > sure).sum()))
        x.write(p.positions[rows[:count]], p.tokens[rows[:count]])
        if count < len(rows) and p.confidence[rows[-1]] < unsure and end_confidence(p) < 0.9:
            grow(p.positions[rows[-1]], expansion - 1)
