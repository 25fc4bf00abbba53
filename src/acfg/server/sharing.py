"""A scheduler whose steps are shared between requests, however many answers each asks for."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from acfg.models import Model
from acfg.sampling.scheduler import Scheduler
from acfg.sampling.sequence import Denoising


class FairScheduler(Scheduler):
    """A request whose n sequences took a step sits out at least the next n - 1, as long as others have use for them.

    Nothing is evicted, since an approximate cache that is rebuilt gives other tokens. So more sequences may hold
    their caches than one step takes.
    """

    def __init__(self, model: Model, request_of: Callable[[Denoising], Hashable], **batch: Any) -> None:
        super().__init__(model, **batch)
        self.request_of = request_of
        self.clock = 0
        self.due: dict[Hashable, int] = {}  # when each running request may take its next step

    def _admit(self) -> None:
        if not self.running:
            self.cache_limit = None
        while newcomer := self._next_newcomer():
            # Its request goes to the back of the queue, so that requests take turns at the places that come free.
            request = self.request_of(newcomer)
            self.waiting.remove(newcomer)
            self.waiting = deque(sorted(self.waiting, key=lambda sequence: self.request_of(sequence) == request))
            self.running.append(newcomer)

    def _next_newcomer(self) -> Denoising | None:
        """Of the request that has the fewest running. Each is owed its share of the places, though they be taken."""
        running, waiting = self._by_request(self.running), self._by_request(self.waiting)
        for request in sorted(waiting, key=lambda request: len(running.get(request, ()))):
            own, newcomer = running.get(request, []), waiting[request][0]
            is_owed = len(own) < self.batch_size // len({*running, request})
            has_place = is_owed and (not own or self._fits_a_step([*own, newcomer]))
            if self._has_room([newcomer]) or (has_place and self._fits_the_cache([newcomer])):
                return newcomer
            if not own:
                break  # the next place that comes free is this one's
        return None

    def _by_request(self, sequences: Iterable[Denoising]) -> dict[Hashable, list[Denoising]]:
        requests: dict[Hashable, list[Denoising]] = {}
        for sequence in sequences:
            requests.setdefault(self.request_of(sequence), []).append(sequence)
        return requests

    def _next_batch(self) -> list[Denoising]:
        requests = self._by_request(self.running)
        self.due = {request: self.due.get(request, self.clock) for request in requests}
        first, *others = sorted(requests, key=self.due.__getitem__)
        self.clock = max(self.clock, self.due[first])
        taken, batch = [first], list(requests[first])
        for request in others:  # those that would be due before the first is again
            if self.due[request] < self.clock + len(requests[first]) and self._fits_a_step(batch + requests[request]):
                taken.append(request)
                batch += requests[request]
        tokens = {request: sum(sequence.tokens for sequence in own) for request, own in requests.items()}
        for request in taken:
            # Long answers count for more, but lone ones never do: those must step together to make a batch.
            count, by_tokens = len(requests[request]), tokens[request] // min(tokens.values())
            self.due[request] = max(self.due[request], self.clock) + (max(count, by_tokens) if count > 1 else 1)
        self.clock += 1
        return batch
