"""Whether greedy decoding of as many tokens as an answer has gives that answer: LAMBADA's accuracy."""

from collections.abc import Iterator
from dataclasses import dataclass

from acfg.method.cost import Cost
from acfg.sampling.plan import plan_as_scored
from acfg.sampling.sampler import Sampler
from acfg.sampling.sequence import Denoising
from acfg.scoring.pairs import Pair
from acfg.scoring.scorer import Scorer
from acfg.settings import Settings


@dataclass
class Match:
    matched: bool = True
    cost: Cost = Cost()  # noqa: RUF009 (frozen)


def greedy_matches(sampler: Sampler, pairs: list[Pair], scorer: Scorer) -> list[list[Match]]:
    """By pair, by guidance. Answers of one length to one context share a decoding, until it contradicts them all."""
    guidances = scorer.guidances
    candidates: dict[object, list[int]] = {}
    for index, pair in enumerate(pairs):
        candidates.setdefault(pair.frame(), []).append(index)

    def work() -> Iterator[tuple[tuple[list[int], int], Denoising]]:
        settings = Settings(seed=scorer.seed, stop_at_eos=False, exact_cache=scorer.exact_cache)
        for indices in candidates.values():
            canvas = pairs[indices[0]].canvas(sampler.model)
            plan = plan_as_scored(sampler.model, canvas, settings, scorer.grid)
            for g, guidance in enumerate(guidances):
                yield (indices, g), Denoising(sampler.model, canvas, guidance, settings, plan=plan)

    matches = [[Match() for _ in guidances] for _ in pairs]
    for (indices, g), sequence in sampler.run(work()):
        (position,) = sequence.revealed
        for i in indices:
            matches[i][g].matched &= pairs[i].answer[position - sequence.answer.start] == int(sequence.ids[position])
        matches[indices[0]][g].cost = sequence.cost
        if not any(matches[i][g].matched for i in indices):
            sampler.leave(sequence)
    return matches
