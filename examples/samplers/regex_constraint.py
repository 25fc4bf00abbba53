"""An answer that matches a regular expression. It is written from left to right, so that each prefix can be checked.

acfg generate "The war ended in" --sampler examples/samplers/regex_constraint.py:matching \\
    --sampler-option 'pattern= 1\\d{3}'
"""

import regex  # comes with transformers. Unlike `re`, it can tell whether a text may still become a match
import torch


def matching(x, pattern):
    """Each step writes the best token that keeps a match possible. An end token is allowed only after a full match."""
    compiled, written = regex.compile(pattern), []

    def is_allowed(token, is_last):
        if token in x.tokenizer.end_ids:
            return compiled.fullmatch(x.tokenizer.decode(written))
        text = x.tokenizer.decode([*written, token])
        # A special token, such as the mask, adds no text.
        return text != x.tokenizer.decode(written) and compiled.fullmatch(text, partial=not is_last)

    positions = x.answer[: x.length]
    for position in positions:
        p = yield x.predict(position)
        scores = p.logits[0, : len(x.tokenizer)].cpu()
        if x.settings.temperature:  # the best allowed token under Gumbel noise is a sample among the allowed ones
            scores = scores / x.settings.temperature - torch.empty_like(scores).exponential_(generator=x.rng).log()
        is_last = position == positions[-1]
        token = next((t for t in scores.argsort(descending=True).tolist() if is_allowed(t, is_last)), None)
        if token is None:
            raise ValueError(f"{x.text!r} cannot become a match of {pattern!r} within {x.length} tokens")

        written.append(token)
        x.write(position, token)
        x.commit()
        if x.is_finished:
            return
