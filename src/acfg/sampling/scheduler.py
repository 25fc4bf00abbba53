"""Batches the requests of all running samplers. Sequences with any settings join and leave between its steps."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import TypeVar

import torch

from acfg.errors import check_batch
from acfg.method.algorithm import predict
from acfg.method.mixing import Cost
from acfg.method.user_code import GuidanceErrors, collect_errors
from acfg.models.memory import free_bytes
from acfg.models.model import Model
from acfg.models.runner import Pool
from acfg.sampling.prediction import Prediction, draw_candidates
from acfg.sampling.sequence import Denoising
from acfg.settings import BATCH_TOKENS, CPU_BATCH_SIZE, GPU_BATCH_SIZE

Tag = TypeVar("Tag")
CACHE_SHARE = 0.5  # of the free memory. A pool's size is rounded up by up to 50%, and the passes need memory too
OOM_RECOVERY_STEPS = 256  # after an out-of-memory error, the batch size grows by one after every this many steps


def default_batch_size(model: Model) -> int:
    return CPU_BATCH_SIZE if model.device.type == "cpu" else GPU_BATCH_SIZE


class Scheduler:
    def __init__(self, model: Model, batch_size: int | None = None, batch_tokens: int = BATCH_TOKENS) -> None:
        check_batch(batch_size, batch_tokens)
        self.runner = model.runner
        self.model, self.batch_tokens = model, batch_tokens
        self.full_size = batch_size or default_batch_size(model)
        self.batch_size, self.steps_since_oom = self.full_size, 0
        self.waiting: deque[Denoising] = deque()  # append a sequence here, and it joins when there is room
        self.running: list[Denoising] = []
        self.batch: list[Denoising] = []  # the sequences of the last step, even if it failed
        self.pool = self.runner.persistent_pool or Pool()
        self.cache_limit: float | None = None  # in cached tokens; measured again after each idle period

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
        finally:  # a stream may be abandoned halfway, and its slots in the pool must still be freed
            for sequence in tags:
                self.leave(sequence)

    def step(self) -> list[Denoising]:
        """Admit waiting sequences, run one denoising step, and return its batch. Finished and failed ones leave."""
        self.steps_since_oom += 1
        if self.steps_since_oom % OOM_RECOVERY_STEPS == 0:
            self.batch_size = min(self.batch_size + 1, self.full_size)
        while True:
            self._admit()
            self.batch = self._next_batch()
            try:
                return self._advance(self.batch)
            except (RuntimeError, MemoryError) as error:
                if not self.runner.should_retry_smaller(error, len(self.running)):
                    raise
            self.restart(max(min(len(self.running), self.batch_size) // 2, 1))

    def restart(self, batch_size: int) -> None:
        """Free the caches' memory. Running sequences keep their tokens, and rebuild their caches as they rejoin."""
        for sequence in reversed(list(self.running)):
            self.leave(sequence)
            self.waiting.appendleft(sequence)
        self.pool.free()
        self.batch_size, self.steps_since_oom = batch_size, 0

    def leave(self, sequence: Denoising) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            sequence.caches.release()
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _admit(self) -> None:
        if not self.running:
            self.cache_limit = None
        while self.waiting:
            # One prompt under several guidances starts together, and shares passes until its answers diverge.
            group = list(takewhile(lambda s: s.seed == self.waiting[0].seed, islice(self.waiting, self.batch_size)))
            if not self._has_room(group):
                return
            for sequence in group:
                if not self._has_room([sequence]):
                    break
                self.running.append(self.waiting.popleft())

    def _next_batch(self) -> list[Denoising]:
        return list(self.running)

    def _has_room(self, newcomers: list[Denoising]) -> bool:
        """Whether these sequences may join. An empty batch admits anything, so an oversized sequence runs alone."""
        return not self.running or (self._fits_a_step([*self.running, *newcomers]) and self._fits_the_cache(newcomers))

    def _fits_a_step(self, batch: list[Denoising]) -> bool:
        return len(batch) <= self.batch_size and sum(sequence.tokens for sequence in batch) <= self.batch_tokens

    def _fits_the_cache(self, newcomers: list[Denoising]) -> bool:
        if not any(sequence.cache_rows for sequence in newcomers):
            return True
        if self.cache_limit is None:
            free = free_bytes(self.model.device)
            room = math.inf if free is None else CACHE_SHARE * (free + self.pool.bytes_held())
            self.cache_limit = room / self.runner.cache_row_bytes
        return sum(sequence.cache_rows for sequence in (*self.running, *newcomers)) <= self.cache_limit

    def _advance(self, batch: list[Denoising]) -> list[Denoising]:
        """One step: run the network for all requests, then resume each sampler until it yields again."""
        with torch.inference_mode(False):  # so that a sampler can take gradients
            for sequence in batch:
                if sequence.loop is None:
                    sequence.resume([])
            active = [sequence for sequence in batch if not (sequence.result or sequence.error)]
            predictions, seconds_per_token = self._predict(active)
            for sequence, own in predictions.items():
                sequence.finish_step(own, seconds_per_token)
        for sequence in batch:
            if sequence.result or sequence.error:
                self.leave(sequence)
        return batch

    @torch.inference_mode()
    def _predict(self, batch: list[Denoising]) -> tuple[dict[Denoising, list[Prediction]], float]:
        """Each sequence's predictions, and the seconds for one token. No canvas changes, so this can be tried again."""
        started, errors = time.perf_counter(), GuidanceErrors()
        work = {request: (x, each.guidance) for each in batch for request, x in each.queries(self.pool).items()}
        passes = dict(zip(work, predict(self.runner, list(work.values()), errors=errors), strict=True))
        while True:  # if a guidance fails, end its sequences and sample the others again, from the same passes
            for sequence in batch:
                sequence.error = errors.get(id(sequence.guidance))
            predictions = {sequence: sequence.predictions(passes) for sequence in batch if not sequence.error}
            with collect_errors(errors):
                draw_candidates(self.model, list(chain(*predictions.values())))
                return predictions, (time.perf_counter() - started) / max(Cost.of(passes.values()).tokens, 1)
