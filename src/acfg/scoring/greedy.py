"""Whether greedy decoding of as many tokens as an answer has gives that answer: LAMBADA's accuracy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from acfg.method.cost import Cost
from acfg.method.guidance import Guidance
from acfg.sampling.sampler import Sampler
from acfg.sampling.sequence import Denoising
from acfg.scoring.pairs import Pair
from acfg.settings import Settings


@dataclass
class Match:
    matched: bool = True
    cost: Cost = Cost()  # noqa: RUF009 (frozen)


def greedy_matches(
    sampler: Sampler, pairs: list[Pair], guidances: Sequence[Guidance | None], seed: int
) -> list[list[Match]]:
    """By pair, by guidance. Answers of one length to one context share a decoding, until it contradicts them all."""
    candidates: dict[object, list[int]] = {}
    for index, pair in enumerate(pairs):
        candidates.setdefault(pair.frame(), []).append(index)

    def work() -> Iterator[tuple[tuple[list[int], int], Denoising]]:
        settings = Settings(seed=seed, stop_at_eos=False)
        for indices in candidates.values():
            canvas = pairs[indices[0]].canvas(sampler.model)
            for g, guidance in enumerate(guidances):
                yield (indices, g), Denoising(sampler.model, canvas, guidance, settings)

    matches = [[Match() for _ in guidances] for _ in pairs]
    for (indices, g), sequence in sampler.run(work()):
        (position,) = sequence.revealed
        for i in indices:
            matches[i][g].matched &= pairs[i].answer[position - sequence.answer.start] == int(sequence.ids[position])
        matches[indices[0]][g].cost = sequence.cost
        if not any(matches[i][g].matched for i in indices):
            sampler.leave(sequence)
    return matches
