"""`loglikelihood` and `rolling_loglikelihood`: two thin layers over the scorer."""

from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest

from acfg.errors import check_flag, check_text, naming_prompt
from acfg.method.builtin import DEFAULT
from acfg.method.guidance import Guidance, Prompt, check_guidance
from acfg.models.model import Model
from acfg.sampling.plan import check_layout
from acfg.scoring.pairs import encode_pair, rolling_pairs
from acfg.scoring.scorer import Likelihood, Scorer, total
from acfg.settings import BATCH_TOKENS, SAMPLES, Settings
from acfg.util.rows import pairs_in, texts_in


def loglikelihood(
    model: Model,
    pairs: Iterable[tuple[Prompt, str | Sequence[int]]],
    guidance: Guidance | None = DEFAULT,
    samples: int = SAMPLES,
    seed: int = 0,
    *,
    chat: bool = False,
    suffix: str = "",
    block: int | None = None,
    exact_cache: bool = True,
    batch_size: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
) -> list[Likelihood]:
    """For each (context, answer), the diffusion bound on log p(answer | context), under guidance.

    Each side is text or a list of ids (used as they are); a context may also be chat messages. The value is
    exact where an answer of L tokens has 2^L - 1 <= `samples`, and an unbiased estimate otherwise. `suffix` is text
    that follows every answer: the model sees it, and it is not scored. `pairs` may also be a table with an `answer`
    column. Its `prompt`, `messages` or `question` is the first side, or else its `context`.

    A block diffusion model is scored block by block, with `samples` for each. `block` defaults to its trained size.
    A model with a causal prefix gives the exact next-token log-likelihood, in one pass.
    """
    check_guidance(guidance)
    check_flag("chat", chat)
    check_text("suffix", suffix)
    scorer = Scorer(model, [guidance], samples, seed, batch_size, batch_tokens, block=block, exact_cache=exact_cache)
    encoded = []
    for index, (pair, row) in enumerate(zip_longest(*pairs_in(pairs))):
        with naming_prompt(index, "pair"):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ValueError(f"each pair is (context, answer), not {pair!r:.80}")
            encoded.append(encode_pair(model, pair[0], pair[1], chat, suffix, row))
            check_layout(model, encoded[-1].layout(model), [guidance], Settings(block=block))
    batches = scorer.score_batches(sorted(enumerate(encoded), key=lambda tagged: tagged[1].context))
    results = {scores.tag: scores.likelihood() for finished in batches for scores in finished}
    return [results[index] for index in range(len(encoded))]


def rolling_loglikelihood(
    model: Model,
    texts: str | Iterable[str | Sequence[int]],
    samples: int = SAMPLES,
    seed: int = 0,
    *,
    window: int | None = None,
    block: int | None = None,
    batch_size: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
) -> list[Likelihood]:
    """For each text, of any length, the unguided bound on log p(text): exp(-value / tokens) bounds its perplexity."""
    scorer = Scorer(model, [None], samples, seed, batch_size, batch_tokens, block=block)
    windows = [rolling_pairs(model, text, window) for text in ([texts] if isinstance(texts, str) else texts_in(texts))]
    parts: list[list[Likelihood]] = [[] for _ in windows]
    for scores in chain.from_iterable(scorer.score_batches((i, pair) for i, own in enumerate(windows) for pair in own)):
        parts[scores.tag].append(scores.likelihood())
    return [total(each) for each in parts]
