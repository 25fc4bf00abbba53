"""The single thread that runs the model. Requests join and leave its scheduler between denoising steps."""

import ctypes
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Condition, Thread
from typing import Any, NamedTuple, Self

import torch

from acfg.errors import GuidanceError, SamplerError, TooLongError, log
from acfg.method import user_code
from acfg.models.memory import is_out_of_memory
from acfg.models.model import Model
from acfg.sampling.answer import ids_within
from acfg.sampling.scheduler import Scheduler
from acfg.sampling.sequence import Denoising
from acfg.sampling.trace import TokenLogprobs
from acfg.util import group_by

STUCK_CALL_SECONDS = 10  # the server reports "stuck" if one call of a user's code takes longer than this
STUCK_STEP_SECONDS = 900  # the same for one step, which may include compiling
STOP_SECONDS = 5  # how long shutdown waits for the last step


class Update(NamedTuple):
    answer: int  # the answer's index within its request
    text: str  # the text that is final so far
    result: Any  # a Generation or a Likelihood, once that answer is done
    logprobs: list[TokenLogprobs] | None = None  # for the tokens of `text`, if requested


@dataclass(eq=False)
class Job:
    """A request's work: sequences to denoise, or batches to score."""

    remaining: int  # the number of unfinished answers
    deliver: Callable[[Update | Exception], object]  # called in the engine's thread
    sequences: list[Denoising] = field(default_factory=list)
    batches: Iterator[list[Any]] | None = None  # from `Scorer.score_batches`
    stream: bool = False
    last_turn: int | None = None  # the step at which it started, or was last scored
    is_cancelled: bool = False  # any thread may set this


def _final_logprobs(sequence: Denoising) -> list[TokenLogprobs] | None:
    shared, (text, ids, _) = sequence.shared, sequence.shared.committed
    if shared.committed_logprobs is None:
        return None
    if not sequence.result:
        decode = sequence.model.tokenizer.decode
        ids = ids_within(text, ids, decode)
        while ids and not decode(ids[-1:]):  # a trailing special token may still turn out to begin a stop string
            ids.pop()
    return [shared.committed_logprobs[sequence.first_span.start + i] for i in range(len(ids))]


class Engine:
    def __init__(self, model: Model, max_queue: int, **batch: Any) -> None:
        self.model, self.max_queue = model, max_queue
        self.scheduler = FairScheduler(model, lambda sequence: self.owners[sequence][0], **batch)
        self.jobs: list[Job] = []
        self.owners: dict[Denoising, tuple[Job, int]] = {}
        self.steps, self.is_broken = 0, False
        self.step_started: float | None = None
        self.next_scoring = 0.0  # the time from which the next scoring batch may run
        self.changed, self.is_stopping = Condition(), False
        self.thread = Thread(target=self._run, name="engine", daemon=True)

    def __enter__(self) -> Self:
        # Pause the OpenMP threads that loaded the model. With more threads than cores, OpenMP is slow to wake them.
        with suppress(OSError, AttributeError):
            ctypes.CDLL("libgomp.so.1").omp_pause_resource_all(1)
        self.thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self.changed:
            self.is_stopping = True
            self.changed.notify()
        self.thread.join(STOP_SECONDS)

    @property
    def status(self) -> str:
        """One of "ok", "stuck" (a step is hanging) and "failed" (permanently)."""
        if self.is_broken or not self.thread.is_alive():
            return "failed"
        now = time.monotonic()
        call_started = min(user_code.calls_in_progress.copy().values(), default=now)
        is_stuck = now - call_started > STUCK_CALL_SECONDS or now - (self.step_started or now) > STUCK_STEP_SECONDS
        return "stuck" if is_stuck else "ok"

    @property
    def load(self) -> int:
        """The number of answers that are in progress or waiting."""
        with self.changed:
            return sum(job.remaining for job in self.jobs)

    def submit(self, job: Job) -> bool:
        """Queue a job. Return False if the queue has no room for it."""
        with self.changed:
            if self.load + job.remaining > self.max_queue:
                return False
            self.jobs.append(job)
            self.changed.notify()
        return True

    def _run(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.jobs or self.is_stopping)
                if self.is_stopping:
                    return
            self.step_started = time.monotonic()
            self._run_once()
            self.step_started = None

    def _run_once(self) -> None:
        """Run one denoising step, and one scoring batch if it is scoring's turn. Both get about equal time."""
        for job in list(self.jobs):
            if job.is_cancelled:
                self._remove_job(job)
            elif job.last_turn is None:
                job.last_turn = self.steps
                self.owners |= {sequence: (job, i) for i, sequence in enumerate(job.sequences)}
                self.scheduler.waiting.extend(job.sequences)
        if self.owners:
            self._denoise()
        scoring, now = [job for job in list(self.jobs) if job.batches], time.monotonic()
        if scoring and (now >= self.next_scoring or not self.owners):
            self._score(min(scoring, key=lambda job: job.last_turn or 0))
            self.next_scoring = 2 * time.monotonic() - now  # denoising now gets as much time as that batch took
        self.steps += 1
        # An idle server frees its KV cache, unless CUDA graphs were recorded with the cache's addresses.
        if not self.jobs and not self.scheduler.runner.persistent_pool:
            self.scheduler.restart(self.scheduler.full_size)

    def _denoise(self) -> None:
        texts = {sequence: sequence.shared.committed.text for sequence in self.scheduler.running}
        try:
            stepped = self.scheduler.step()
        except BaseException as error:  # a single sequence ran out of memory, or a bug. The server keeps running
            failed = [sequence for sequence in self.scheduler.batch if sequence in self.owners] or list(self.owners)
            for job in {self.owners[sequence][0] for sequence in failed}:
                self._fail(job, error)
            self.scheduler.restart(self.scheduler.full_size)
            return
        for sequence in (sequence for sequence in stepped if sequence in self.owners):
            (job, index), text = self.owners[sequence], sequence.shared.committed.text
            if sequence.error:
                self._fail(job, sequence.error)
            elif sequence.result or (job.stream and text != texts.get(sequence, "")):
                self._deliver(job, Update(index, text, sequence.result, _final_logprobs(sequence)))

    def _score(self, job: Job) -> None:
        job.last_turn = self.steps + 1
        try:
            for scores in next(job.batches or iter(())):
                self._deliver(job, Update(scores.tag, "", scores.likelihood()))
        except BaseException as error:
            self._fail(job, error)

    def _deliver(self, job: Job, update: Update) -> None:
        if update.result:
            job.remaining -= 1
            if job.sequences:
                del self.owners[job.sequences[update.answer]]
        if not job.remaining:
            self._remove_job(job)
        job.deliver(update)

    def _fail(self, job: Job, error: BaseException) -> None:
        log.error("a request failed: %s", error, exc_info=error.__cause__ if isinstance(error, ValueError) else error)
        self._remove_job(job)
        # Deliver new exceptions, because the original's traceback keeps tensors alive.
        if is_out_of_memory(error):
            job.deliver(MemoryError("the request does not fit in memory"))
        elif isinstance(error, GuidanceError):
            error_type = TooLongError if isinstance(error.__cause__, TooLongError) else GuidanceError
            job.deliver(error_type(str(error)))
        else:
            cause = str(error) if isinstance(error, Exception) else f"its code raised {error!r}"
            # A sampler's error ends with a file and line on the server. Those go to the log, not to the client.
            job.deliver(RuntimeError(cause.partition("\n  ")[0] if isinstance(error, SamplerError) else cause))
        if self.model.device.type == "cuda":
            try:
                torch.cuda.synchronize(self.model.device)
            except RuntimeError:  # some CUDA errors last until the process ends
                self.is_broken = True

    def _remove_job(self, job: Job) -> None:
        for sequence in job.sequences:
            if self.owners.pop(sequence, None):
                self.scheduler.leave(sequence)
        with self.changed:
            self.jobs.remove(job)


class FairScheduler(Scheduler):
    """Shares the steps fairly between requests, however many answers each asks for.

    After a request with n sequences takes a step, it skips at least the next n - 1 if other requests can use them.
    No sequence is evicted, because rebuilding an approximate KV cache would change its tokens. So more sequences may
    hold a KV cache than fit in one step.
    """

    def __init__(self, model: Model, request_of: Callable[[Denoising], Hashable], **batch: Any) -> None:
        super().__init__(model, **batch)
        self.request_of = request_of
        self.clock = 0
        self.next_turn: dict[Hashable, int] = {}  # the clock time of each running request's next step

    def _admit(self) -> None:
        if not self.running:
            self.cache_limit = None
        while candidate := self._next_to_admit():
            # Move this request to the back of the queue, so that requests take turns at the free slots.
            request = self.request_of(candidate)
            self.waiting.remove(candidate)
            self.waiting = deque(sorted(self.waiting, key=lambda sequence: self.request_of(sequence) == request))
            self.running.append(candidate)

    def _next_to_admit(self) -> Denoising | None:
        """Choose a waiting sequence, preferring the request with the fewest running sequences.

        Each request gets its share of the slots, even when all are in use.
        """
        running, waiting = group_by(self.running, self.request_of), group_by(self.waiting, self.request_of)
        for request in sorted(waiting, key=lambda request: len(running.get(request, ()))):
            active, candidate = running.get(request, []), waiting[request][0]
            is_below_share = len(active) < self.batch_size // len({*running, request})
            deserves_slot = is_below_share and (not active or self._fits_a_step([*active, candidate]))
            if self._has_room([candidate]) or (deserves_slot and self._fits_the_cache([candidate])):
                return candidate
            if not active:
                break  # reserve the next free slot for this request
        return None

    def _next_batch(self) -> list[Denoising]:
        requests = group_by(self.running, self.request_of)
        self.next_turn = {request: self.next_turn.get(request, self.clock) for request in requests}
        first, *others = sorted(requests, key=self.next_turn.__getitem__)
        self.clock = max(self.clock, self.next_turn[first])
        chosen, batch = [first], list(requests[first])
        for request in others:  # add the requests whose turn comes before the first request's next turn
            is_due = self.next_turn[request] < self.clock + len(requests[first])
            if is_due and self._fits_a_step(batch + requests[request]):
                chosen.append(request)
                batch += requests[request]
        tokens = {request: sum(sequence.tokens for sequence in sequences) for request, sequences in requests.items()}
        for request in chosen:
            # A request with long sequences waits longer. A single sequence never does, so single ones stay batched.
            count, by_tokens = len(requests[request]), tokens[request] // min(tokens.values())
            wait = max(count, by_tokens) if count > 1 else 1
            self.next_turn[request] = max(self.next_turn[request], self.clock) + wait
        self.clock += 1
        return batch
