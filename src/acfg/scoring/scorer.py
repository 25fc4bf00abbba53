"""Scores a stream of pairs under several guidances, which share their draws and their conditional passes."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, product
from typing import Any

import torch

from acfg.errors import NanError, SettingError, check_batch, check_flag, check_seed
from acfg.method.algorithm import count_passes, predict
from acfg.method.cache import BatchCaches
from acfg.method.guidance import Guidance, overrides
from acfg.method.mixing import Cost, GuidedPasses, logit_chunks, valid_logits
from acfg.method.options import name_of
from acfg.method.passes import Query
from acfg.models.model import Model, check_model
from acfg.sampling.plan import plan_as_scored
from acfg.sampling.prompts import Layout
from acfg.sampling.scheduler import Scheduler
from acfg.sampling.sequence import Denoising
from acfg.scoring.draws import Draw, estimate, plan_block_draws, plan_draws
from acfg.scoring.pairs import Pair
from acfg.settings import BATCH_TOKENS, SAMPLES, Settings, check_samples
from acfg.util import group_by, seeds
from acfg.util.batching import join, pack, upload

MAX_SHARING_PAIRS = 64  # the most pairs whose inputs are compared at once, to run equal inputs only once


@dataclass(frozen=True)
class Likelihood:
    """The bound on one answer's log-probability."""

    value: float  # natural log
    stderr: float | None  # 0 if the value is exact; None from a single draw
    tokens: int  # how many were scored
    passes: int  # function evaluations; a shared input counts only for the first pair that uses it


@dataclass(eq=False)
class PairScores:
    """Collects the results of one pair's draws as they are scored."""

    tag: Any
    answer: list[int]
    draws: list[Draw]
    log_probs: dict[tuple[int, ...], list[float]] = field(default_factory=dict)  # masking -> one per guidance
    costs: list[list[Cost]] = field(default_factory=list)  # for each input charged to this pair, one per guidance
    is_greedy: list[bool] | None = None  # one per guidance; only with `greedy`, if that takes no extra pass
    waiting: int = 0  # inputs that are not scored yet

    def likelihood(self, g: int = 0) -> Likelihood:
        value, stderr = estimate(self.draws, [self.log_probs[draw.hidden][g] for draw in self.draws])
        return Likelihood(value, stderr, len(self.answer), self.cost(g).passes)

    def cost(self, g: int) -> Cost:
        return sum((costs[g] for costs in self.costs), Cost())


@dataclass
class _Input:
    """One noisy sequence, and the pairs that read their log-probabilities from it."""

    pair: Pair  # the first reader's pair
    hidden: tuple[int, ...]
    size: int  # in tokens. A block diffusion model's input ends with the noisy block, padded with masks
    readers: list[PairScores]
    is_causal: bool = False  # then each hidden token is predicted from those before it, and needs no mask

    def __len__(self) -> int:
        return self.size

    @property
    def progress(self) -> float:
        shown = min(self.size - len(self.pair.context), len(self.pair.answer))
        return (shown - len(self.hidden)) / len(self.pair.answer)

    def ids(self, mask_id: int) -> list[int]:
        context, answer, suffix, *_ = self.pair
        ids = [*context, *answer, *suffix][: self.size]
        for i in () if self.is_causal else self.hidden:
            ids[len(context) + i] = mask_id
        return ids + [mask_id] * (self.size - len(ids))


@dataclass(eq=False)
class Scorer:
    model: Model
    guidances: Sequence[Guidance | None]
    samples: int = SAMPLES
    seed: int = 0
    batch_size: int | None = None
    batch_tokens: int = BATCH_TOKENS
    greedy: bool = False  # also record whether greedy decoding writes each answer, if that needs no extra pass
    block: int | None = None
    exact_cache: bool = True

    def __post_init__(self) -> None:
        check_model(model := self.model)
        check_samples(self.samples)
        check_seed(self.seed)
        check_batch(self.batch_size, self.batch_tokens)
        check_flag("exact_cache", self.exact_cache)
        self.runner, self.samples, self.seed = model.runner, int(self.samples), int(self.seed)
        for guidance in filter(None, self.guidances) if self.runner.is_causal else ():
            has_no_tokens = guidance.scope == "answer" or (guidance.scope == "all" and self.runner.has_noise)
            if has_no_tokens and overrides(guidance, "hide"):
                cause = f"{model.name}'s likelihood is the next-token one, in which only the prompt can change"
                raise SettingError(f"guidance {name_of(guidance)!r} has nothing to act on: {cause}", "guidance")
        self.grid = model.grid(self.block)
        self.caches = BatchCaches() if self.grid and self.exact_cache and self.runner.can_cache else None
        if self.caches:  # then the limit is the caches' memory: each pass stores all its tokens but computes few
            self.batch_tokens = max(self.batch_tokens // count_passes(self.guidances), 1)
        else:  # a batch larger than one call of the network would only delay the results
            self.batch_tokens = min(self.batch_tokens, self.runner.call_tokens)

    def score_batches(self, work: Iterable[tuple[Any, Pair]]) -> Iterator[list[PairScores]]:
        """After every batch, yield the pairs that it finished. Adjacent pairs with one context share inputs."""
        for planned in pack(self.inputs(work), len, self.batch_tokens, self.batch_size):
            rest = deque(planned)
            while rest:
                batch = next(pack(rest, len, self.batch_tokens))
                try:
                    self._score(batch)
                except (RuntimeError, MemoryError) as error:
                    if not self.runner.should_retry_smaller(error, len(batch)):
                        raise
                    self.batch_tokens = sum(map(len, batch)) // 2
                    self.caches = self.caches and BatchCaches()  # the old caches may be half written
                    continue
                finished = []
                for scores in (scores for _ in batch for scores in rest.popleft().readers):
                    scores.waiting -= 1
                    if not scores.waiting:
                        finished.append(scores)
                yield finished

    def inputs(self, work: Iterable[tuple[Any, Pair]]) -> Iterator[_Input]:
        groups = (group for _, group in groupby(work, lambda tagged: tagged[1].context))
        for candidates in (run for group in groups for run in pack(group, lambda _: 1, MAX_SHARING_PAIRS)):
            inputs: dict[object, _Input] = {}
            for tag, pair in candidates:
                scores = PairScores(tag, pair.answer, [])
                for block, size, draws in self._blocks(pair):
                    scores.draws += draws
                    frame = len(pair.answer), tuple(pair.answer[: block.start]), pair.frame()[2:], pair.chat
                    for hidden in dict.fromkeys(draw.hidden for draw in draws):
                        noisy = pair.answer[block.start : block.stop]
                        for i in hidden[-1:] if self.runner.is_causal else hidden:  # no causal row reads the last
                            noisy[i - block.start] = self.runner.mask_id
                        new = _Input(pair, hidden, size, [], self.runner.is_causal)
                        inputs.setdefault((frame, *noisy), new).readers.append(scores)
                        scores.waiting += 1
            yield from inputs.values()

    def _blocks(self, pair: Pair) -> Iterator[tuple[range, int, list[Draw]]]:
        """For each separately scored block of the answer: its indices, the size of its inputs, and its draws."""
        # An item's answer choices share a salt, so most of the noise cancels when they are compared. Different items
        # have different salts, so their errors are independent, as a paired test assumes.
        seed, start = seeds.derive(self.seed, pair.salt), len(pair.context)
        if self.runner.is_causal:
            yield (whole := range(len(pair.answer))), pair.size, [Draw(tuple(whole), 1, None)]
            return
        if self.grid is None:
            yield range(len(pair.answer)), pair.size, plan_draws(len(pair.answer), self.samples, seed)
            return
        for span in self.grid.spans(start, pair.size):
            block = range(span.start - start, span.stop - start)
            size = min(self.grid.stop_of(span.start), self.model.max_length)
            yield block, size, plan_block_draws(block, self.samples, seed)

    def _query(self, noisy: _Input) -> Query:
        context, ids = noisy.pair.context, noisy.ids(self.runner.mask_id)
        given = torch.ones(len(ids), dtype=torch.bool)
        given[len(context) : len(ids) - len(noisy.pair.suffix)] = False
        targets = len(context) + torch.tensor(noisy.hidden)
        # The seed leaves out the answer's tokens, so that an item's answer choices get the same random re-masking.
        seed = seeds.derive(self.seed, context, noisy.hidden)
        pair = noisy.pair
        source = Layout(ids, slice(0), pair.chat, pair.prompt, pair.row).source(self.model, scored=True)
        grid = self.grid._replace(answer_start=len(ids)) if self.grid and self.grid.is_causal else self.grid
        return Query(torch.tensor(ids), given, targets, seed, noisy.progress, source, grid)

    @torch.inference_mode()
    def _score(self, batch: list[_Input]) -> None:
        started = time.perf_counter()
        queries = [self._query(noisy) for noisy in batch]
        found, count = predict(self.runner, list(product(queries, self.guidances)), self.caches), len(self.guidances)
        predictions = [found[start : start + count] for start in range(0, len(found), count)]
        if self.caches:
            self.caches.release(keep=queries[-1])
        log_probs = self._log_probs(batch, predictions)
        if self.greedy:
            self._record_greedy_matches(batch, predictions)

        seconds_per_token = (time.perf_counter() - started) / Cost.of(found).tokens
        for noisy, each, by_reader in zip(batch, predictions, log_probs, strict=True):
            for scores, by_guidance in zip(noisy.readers, by_reader, strict=True):
                scores.log_probs[noisy.hidden] = by_guidance
            noisy.readers[0].costs.append([Cost.of([prediction], seconds_per_token) for prediction in each])

    def _log_probs(self, batch: list[_Input], predictions: list[list[GuidedPasses]]) -> list[list[list[float]]]:
        """By input, reader and guidance: the true tokens' log-probabilities, summed over the masks."""
        count = len(self.guidances)
        places, values = [], []  # for each true token: its (input, reader, guidance), and its log-probability
        # Keep an input's guidances adjacent, since they share passes.
        for chunk, logits in logit_chunks(self.runner, list(chain(*predictions))):
            masks = [(*divmod(piece.group, count), mask) for piece in chunk for mask in range(piece.start, piece.stop)]
            read = []
            for row, (i, g, mask) in enumerate(masks):
                for reader, scores in enumerate(batch[i].readers):
                    places.append((i, reader, g))
                    read.append((row, scores.answer[batch[i].hidden[mask]]))
            rows, tokens = upload(torch.tensor(read), logits.device).T
            values.append(logits[rows, tokens] - logits.logsumexp(-1)[rows])

        sums = [[[0.0] * count for _ in noisy.readers] for noisy in batch]
        for (i, reader, g), value in zip(places, join(values).cpu().tolist(), strict=True):
            if math.isnan(value):
                raise NanError
            sums[i][reader][g] += value
        return sums

    def _record_greedy_matches(self, batch: list[_Input], predictions: list[list[GuidedPasses]]) -> None:
        single = [i for i, noisy in enumerate(batch) if len(noisy.pair.answer) == 1 or noisy.is_causal]
        if not single:
            return
        steps, tokenizer_size = [each for i in single for each in predictions[i]], len(self.model.tokenizer)
        owners, best = [], []  # for each row: its step, and its best token
        for chunk, logits in logit_chunks(self.runner, steps, tokenizer_size):
            owners += [steps[piece.group] for piece in chunk for _ in range(piece.size)]
            best.append(valid_logits(logits, self.runner.mask_id, tokenizer_size).argmax(-1))
        written: dict[GuidedPasses, list[int]] = {step: [] for step in steps}
        for step, token in zip(owners, join(best).cpu().tolist(), strict=True):
            written[step].append(token)
        for i in single:
            for scores in batch[i].readers:
                scores.is_greedy = [written[step] == scores.answer for step in predictions[i]]


def total(parts: Sequence[Likelihood]) -> Likelihood:
    """The sum of independent estimates."""
    errors = [part.stderr for part in parts if part.stderr is not None]
    value, stderr = math.fsum(part.value for part in parts), math.hypot(*errors) if len(errors) == len(parts) else None
    return Likelihood(value, stderr, sum(part.tokens for part in parts), sum(part.passes for part in parts))


@dataclass
class Match:
    matched: bool = True
    cost: Cost = Cost()  # noqa: RUF009 (frozen)


def greedy_matches(scheduler: Scheduler, pairs: list[Pair], scorer: Scorer) -> list[list[Match]]:
    """For each pair and guidance, whether greedy decoding writes the answer. This is LAMBADA's accuracy.

    Pairs with the same context and answer length share one decoding, which stops once it matches none of them.
    """
    guidances = scorer.guidances
    if scorer.runner.is_causal:  # one pass tells
        one_pass = Scorer(scorer.model, guidances, 1, scorer.seed, greedy=True, exact_cache=scorer.exact_cache)
        found = sorted(chain(*one_pass.score_batches(enumerate(pairs))), key=lambda scores: scores.tag)
        return [[Match(matched, each.cost(g)) for g, matched in enumerate(each.is_greedy or ())] for each in found]

    def work() -> Iterator[tuple[tuple[list[int], int], Denoising]]:
        settings = Settings(seed=scorer.seed, stop_at_eos=False, exact_cache=scorer.exact_cache)
        for indices in group_by(range(len(pairs)), lambda index: pairs[index].frame()).values():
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
