"""A sampler whose steps are shared between requests, however many answers each asks for."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from acfg.models import Model
from acfg.sampling.sampler import Sampler
from acfg.sampling.sequence import Denoising


class FairSampler(Sampler):
    """A request whose n sequences took a step sits out the next n - 1, as long as others have use for them.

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
        while self.waiting:
            held = Counter(map(self.request_of, self.running))
            newcomer = min(self.waiting, key=lambda sequence: held[self.request_of(sequence)])
            request = self.request_of(newcomer)
            own = [sequence for sequence in self.running if self.request_of(sequence) is request]
            is_owed = len(own) < self.batch_size // len({*held, request}) and self._fits_a_step([*own, newcomer])
            if not self._has_room([newcomer]) and not (is_owed and self._fits_the_cache([newcomer])):
                return
            self.waiting.remove(newcomer)
            newcomer.begin(self.pool)
            self.running.append(newcomer)

    def _next_batch(self) -> list[Denoising]:
        requests: dict[Hashable, list[Denoising]] = {}
        for sequence in self.running:
            requests.setdefault(self.request_of(sequence), []).append(sequence)
        self.due = {request: self.due.get(request, self.clock) for request in requests}
        first, *others = sorted(requests, key=self.due.__getitem__)
        self.clock = max(self.clock, self.due[first])
        taken, batch = [first], list(requests[first])
        for request in others:  # those that would be due before the first is again
            if self.due[request] < self.clock + len(requests[first]) and self._fits_a_step(batch + requests[request]):
                taken.append(request)
                batch += requests[request]
        for request in taken:
            self.due[request] = max(self.due[request], self.clock) + len(requests[request])
        self.clock += 1
        return batch
