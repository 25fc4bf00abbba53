"""A scheduler that shares the denoising steps fairly between requests, however many answers each asks for."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from acfg.models import Model
from acfg.sampling.scheduler import Scheduler
from acfg.sampling.sequence import Denoising


class FairScheduler(Scheduler):
    """After a request with n sequences takes a step, it skips at least the next n - 1 if other requests can use them.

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
        running, waiting = self._group_by_request(self.running), self._group_by_request(self.waiting)
        for request in sorted(waiting, key=lambda request: len(running.get(request, ()))):
            active, candidate = running.get(request, []), waiting[request][0]
            is_below_share = len(active) < self.batch_size // len({*running, request})
            deserves_slot = is_below_share and (not active or self._fits_a_step([*active, candidate]))
            if self._has_room([candidate]) or (deserves_slot and self._fits_the_cache([candidate])):
                return candidate
            if not active:
                break  # reserve the next free slot for this request
        return None

    def _group_by_request(self, sequences: Iterable[Denoising]) -> dict[Hashable, list[Denoising]]:
        requests: dict[Hashable, list[Denoising]] = {}
        for sequence in sequences:
            requests.setdefault(self.request_of(sequence), []).append(sequence)
        return requests

    def _next_batch(self) -> list[Denoising]:
        requests = self._group_by_request(self.running)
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
