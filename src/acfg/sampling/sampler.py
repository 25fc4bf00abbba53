"""The one sampling loop. Sequences with any lengths and settings join and leave between its steps."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import TypeVar

import torch

from acfg.method.cost import Cost, tokens_run
from acfg.method.planner import predict_each
from acfg.models import Model, runner_of
from acfg.models.memory import can_halve, free_bytes
from acfg.models.pool import Pool
from acfg.sampling import reveal, tracing
from acfg.sampling.sequence import Denoising
from acfg.settings import BATCH_TOKENS, CPU_BATCH_SIZE, GPU_BATCH_SIZE, check_batch

Tag = TypeVar("Tag")
CACHE_SHARE = 0.5  # of the free memory. A pool is rounded up by as much as half, and the passes need room too
CALM_STEPS = 256  # a batch that memory forced down grows by one after this many steps


def default_batch_size(model: Model) -> int:
    return CPU_BATCH_SIZE if model.device.type == "cpu" else GPU_BATCH_SIZE


class Sampler:
    def __init__(self, model: Model, batch_size: int | None = None, batch_tokens: int = BATCH_TOKENS) -> None:
        check_batch(batch_size, batch_tokens)
        self.runner = runner_of(model)
        self.model, self.batch_tokens = model, batch_tokens
        self.full_size = batch_size or default_batch_size(model)
        self.batch_size, self.calm_steps = self.full_size, 0
        self.waiting: deque[Denoising] = deque()  # append a sequence here, and it joins when there is room
        self.running: list[Denoising] = []
        self.batch: list[Denoising] = []  # those that took the last step, or failed in it
        self.pool = self.runner.lasting_pool or Pool()
        self.cache_limit: float | None = None  # in rows; measured when first needed after the sampler was idle

    def run(self, work: Iterable[tuple[Tag, Denoising]]) -> Iterator[tuple[Tag, Denoising]]:
        """Yield each sequence, with its tag, after each of its steps. `work` is read only a batch ahead."""
        queue = iter(work)
        tags: dict[Denoising, Tag] = {}
        try:
            while True:
                for tag, sequence in islice(queue, max(2 * self.batch_size - len(tags), 0)):
                    tags[sequence] = tag
                    self.waiting.append(sequence)
                if not tags:
                    return
                for sequence in self.step():
                    if sequence.error:
                        raise sequence.error
                    yield tags[sequence], sequence
                tags = {sequence: tags[sequence] for sequence in (*self.running, *self.waiting)}
        finally:  # a stream may be dropped halfway, and the pool may outlive it
            for sequence in tags:
                self.leave(sequence)

    def step(self) -> list[Denoising]:
        """Let sequences join, advance them by one step, and return them. Those with a result or an error leave."""
        self.calm_steps += 1
        if self.calm_steps % CALM_STEPS == 0:
            self.batch_size = min(self.batch_size + 1, self.full_size)
        while True:
            self._admit()
            self.batch = self._next_batch()
            try:
                return self._advance(self.batch)
            except (RuntimeError, MemoryError) as error:
                if not can_halve(error, self.model.device, len(self.running)):
                    raise
            self.restart(min(len(self.running), self.batch_size) // 2)

    def restart(self, batch_size: int) -> None:
        """Free the caches' memory. Running sequences keep their tokens, and rebuild their caches as they rejoin."""
        for sequence in reversed(list(self.running)):
            self.leave(sequence)
            self.waiting.appendleft(sequence)
        self.pool.free()
        self.batch_size, self.calm_steps = batch_size, 0

    def leave(self, sequence: Denoising) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            sequence.pause()
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _admit(self) -> None:
        if not self.running:
            self.cache_limit = None
        while self.waiting:
            # One prompt under several guidances starts together, and shares passes until its answers diverge.
            twins = list(takewhile(lambda s: s.seed == self.waiting[0].seed, islice(self.waiting, self.batch_size)))
            if not self._has_room(twins):
                return
            for sequence in takewhile(lambda twin: self._has_room([twin]), twins):
                sequence.begin(self.pool)
                self.running.append(self.waiting.popleft())

    def _next_batch(self) -> list[Denoising]:
        return list(self.running)

    def _has_room(self, newcomers: list[Denoising]) -> bool:
        """A sequence that exceeds a budget by itself runs alone."""
        return not self.running or (self._fits_a_step([*self.running, *newcomers]) and self._fits_the_cache(newcomers))

    def _fits_a_step(self, batch: list[Denoising]) -> bool:
        return len(batch) <= self.batch_size and sum(len(sequence.ids) for sequence in batch) <= self.batch_tokens

    def _fits_the_cache(self, newcomers: list[Denoising]) -> bool:
        if not any(sequence.cache_rows for sequence in newcomers):
            return True
        return sum(sequence.cache_rows for sequence in (*self.running, *newcomers)) <= self._cache_limit()

    def _cache_limit(self) -> float:
        if self.cache_limit is None:
            free = free_bytes(self.model.device)
            room = math.inf if free is None else CACHE_SHARE * (free + self.pool.bytes_held())
            self.cache_limit = room / self.runner.cache_row_bytes
        return self.cache_limit

    @torch.inference_mode()
    def _advance(self, batch: list[Denoising]) -> list[Denoising]:
        started = time.perf_counter()
        queries = [sequence.next_query() for sequence in batch]
        predictions = [
            sequence.shortcuts.complete(query, prediction)
            for sequence, query, prediction in zip(batch, queries, predict_each(self.runner, queries), strict=True)
        ]
        proposed = reveal.candidates_for(self.runner, batch, predictions, [query.seed for query in queries])
        unguided = [
            tracing.observe(self.runner, *each) if each[0].trace else None
            for each in zip(batch, queries, predictions, strict=True)
        ]
        seconds_a_token = (time.perf_counter() - started) / tokens_run(predictions)

        # Nothing from here on runs on the device, so a step that ran out of memory has changed no sequence.
        for sequence, prediction, candidates, seen in zip(batch, predictions, proposed, unguided, strict=True):
            try:
                tokens = reveal.written(sequence, candidates)
                if seen:
                    tracing.record(sequence, seen, candidates, tokens)
                if sequence.logprobs:
                    sequence.logprobs.keep(sequence.targets, [each.logprobs for each in candidates], tokens)
                sequence.reveal(tokens, Cost.of(prediction, seconds_a_token))
            except ValueError as error:
                sequence.error = error
            if sequence.result or sequence.error:
                self.leave(sequence)
        return batch
