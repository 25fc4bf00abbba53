"""The greedy match, which is LAMBADA's accuracy: does greedy decoding at the answer's length write that answer?"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from acfg.method.mixing import Cost
from acfg.sampling.plan import plan_as_scored
from acfg.sampling.scheduler import Scheduler
from acfg.sampling.sequence import Denoising
from acfg.scoring.pairs import Pair
from acfg.scoring.scorer import Scorer
from acfg.settings import Settings


@dataclass
class Match:
    matched: bool = True
    cost: Cost = Cost()  # noqa: RUF009 (frozen)


def greedy_matches(scheduler: Scheduler, pairs: list[Pair], scorer: Scorer) -> list[list[Match]]:
    """A `Match` for each pair and guidance.

    Pairs with the same context and answer length share one decoding, which stops once it matches none of them.
    """
    guidances = scorer.guidances
    if scorer.runner.is_causal:  # one pass tells
        one_pass = Scorer(scorer.model, guidances, 1, scorer.seed, greedy=True, exact_cache=scorer.exact_cache)
        found = sorted(chain(*one_pass.score_batches(enumerate(pairs))), key=lambda scores: scores.tag)
        return [[Match(matched, each.cost(g)) for g, matched in enumerate(each.is_greedy or ())] for each in found]
    candidates: dict[object, list[int]] = {}
    for index, pair in enumerate(pairs):
        candidates.setdefault(pair.frame(), []).append(index)

    def work() -> Iterator[tuple[tuple[list[int], int], Denoising]]:
        settings = Settings(seed=scorer.seed, stop_at_eos=False, exact_cache=scorer.exact_cache)
        for indices in candidates.values():
            layout = pairs[indices[0]].layout(scheduler.model)
            plan = plan_as_scored(scheduler.model, layout, settings, scorer.grid)
            for g, guidance in enumerate(guidances):
                yield (indices, g), Denoising(scheduler.model, layout, guidance, settings, plan=plan)

    matches = [[Match() for _ in guidances] for _ in pairs]
    for (indices, g), sequence in scheduler.run(work()):
        written, mask_id = sequence.answer_ids, sequence.model.mask_id
        for i in indices:
            tokens = zip(written, pairs[i].answer, strict=True)
            matches[i][g].matched &= all(own in (mask_id, true) for own, true in tokens)
        matches[indices[0]][g].cost = sequence.cost
        if not any(matches[i][g].matched for i in indices):
            scheduler.leave(sequence)
    return matches
