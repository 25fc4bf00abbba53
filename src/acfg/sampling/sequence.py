"""One answer being denoised: it runs the sampler, turns its requests into queries, and sends it the predictions."""

from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from inspect import isgenerator
from math import isnan
from typing import Any

import torch
from torch import Tensor

from acfg.errors import NanError
from acfg.method import user_code
from acfg.method.cost import Cost
from acfg.method.guidance import Guidance
from acfg.method.mixing import GuidedPasses
from acfg.method.query import Query
from acfg.models import Model, runner_of
from acfg.models.pool import Pool
from acfg.sampling.answer import Settled
from acfg.sampling.caches import SequenceCaches
from acfg.sampling.candidates import Wanted
from acfg.sampling.canvas import Canvas, Request, Shared
from acfg.sampling.choosing import DEFAULT, sampler_of
from acfg.sampling.history import History
from acfg.sampling.plan import Plan, plan_answer
from acfg.sampling.prediction import Prediction
from acfg.sampling.prompts import Layout, framing_of
from acfg.sampling.trace import Trace, make_trace
from acfg.settings import Settings
from acfg.util import seeds
from acfg.util.batching import tensor_of

# A user's sampler may take this many steps for each token that its answer began with, the spare ones, and `steps`.
STEPS_A_TOKEN, SPARE_STEPS = 32, 1000
MAX_REQUESTS = 1024  # in one step


@dataclass(frozen=True)
class Generation:
    """One finished answer."""

    text: str
    ids: list[int]
    finish_reason: str  # "stop" or "length"
    passes: int  # runs of the network: two for a guided step
    trace: Trace | None = field(default=None, repr=False, compare=False)  # with trace=True


class Denoising:
    @torch.inference_mode(False)  # a sampler may take gradients with the canvas's tensors
    def __init__(
        self,
        model: Model,
        layout: Layout,
        guidance: Guidance | None,
        settings: Settings,
        sample: int = 0,
        plan: Plan | None = None,
        top_logprobs: int | None = None,
    ) -> None:
        plan = plan or plan_answer(model, layout, settings)
        self.model, self.guidance, self.settings, self.grid = model, guidance, plan.settings, plan.grid
        self.sampler, self.framing = sampler_of(settings), framing_of(model, layout.ids, layout.chat)
        self.seed = seeds.derive(int(settings.seed), layout.ids, sample)
        self.prompt_tokens = len(plan.ids) - plan.ids.count(model.mask_id)
        self.max_steps = STEPS_A_TOKEN * plan.ids.count(model.mask_id) + SPARE_STEPS + (settings.steps or 0)

        is_recorded = settings.trace or top_logprobs is not None
        history = History(plan.ids, layout.answer, settings.trace, top_logprobs) if is_recorded else None
        self.shared = Shared(model, plan, [], Settled("", [], None))
        self.root = Canvas(self.shared, layout.answer, self.seed, history)
        self.canvas = self.root  # the fork that a stream shows
        self.first_span = layout.answer
        self.loop: Generator[Any, Any, Any] | None = None
        self.requests: list[Request] = []  # of the next step
        self.asked_for_list = False
        self.caches = SequenceCaches(guidance, self.settings, runner_of(model))
        self.steps, self.cost = 0, Cost()
        self.result: Generation | None = None
        self.error: BaseException | None = None  # what ended it instead

    @property
    def tokens(self) -> int:
        """In all the requests of its next step."""
        return sum(len(request._canvas._tokens) for request in self.requests) or len(self.canvas._tokens)

    @property
    def cache_rows(self) -> int:
        """A weak pass counts as long as the sequence."""
        return self.tokens * (self.caches.caches_cond + self.caches.caches_weak)

    @property
    def answer_ids(self) -> list[int]:
        """With its masks."""
        return self.canvas._tokens[self.canvas._span]

    def queries(self, pool: Pool) -> list[Query]:
        """One for each distinct sequence among the requests. `self.query_of` then tells whose is which."""
        groups: dict[object, list[Request]] = {}
        for request in (request for request in self.requests if len(request.positions)):
            key = (tuple(self._seen_by(request).tolist()), request._progress) if len(self.requests) > 1 else None
            groups.setdefault(key, []).append(request)
        self.query_of: dict[Request, Query] = {}
        for group in groups.values():
            first, ids = group[0], self._seen_by(group[0])
            wanted = sorted({at for request in group for at in request.positions.tolist()})
            targets = first.positions if first.positions.tolist() == wanted else tensor_of(wanted)
            given = first._given[: len(ids)] if self.grid else first._given
            query = Query(ids, given, targets, [self.guidance], first._seed, first._progress)
            query.framing, query.grid = self.framing, self.grid
            self.query_of |= dict.fromkeys(group, query)
        lengths = {query: len(request.ids) for request, query in self.query_of.items()}
        queries = list(lengths)
        self.caches.attach(lengths, pool)
        if self.settings.reused_work and queries:
            self.caches.approximate(queries[0], self._window())
        return queries

    def _seen_by(self, request: Request) -> Tensor:
        """A block diffusion model runs up to the end of the last block that is asked about."""
        return request.ids[: self.grid.stop_of(int(request.positions.max()))] if self.grid else request.ids

    def _window(self) -> slice:
        ((request, query),) = self.query_of.items()
        spans = [(int(block.positions[0]), int(block.positions[-1]) + 1) for block in request._canvas._blocks]
        first, last = int(query.targets[0]), int(query.targets[-1])
        return slice(max(a for a, _ in spans if a <= first), min(b for _, b in spans if b > last))

    def wanted(self, passes: dict[Query, GuidedPasses]) -> list[Wanted]:
        """After the queries have run: the candidates to draw, for each request that has positions."""
        if self.settings.reused_work and self.query_of:
            (query,) = self.query_of.values()
            passes[query] = self.caches.complete(query, passes[query])
        return [Wanted(passes[query], r.positions, self.settings, r._seed) for r, query in self.query_of.items()]

    def finish_step(self, wanted: list[Wanted], candidates: list[Tensor], cost: Cost) -> None:
        """Send the sampler its predictions. A fault ends this sequence alone, and is kept in `error`."""
        self.steps, self.cost = self.steps + 1, self.cost + cost
        found = {r: (each.passes, rows) for r, each, rows in zip(self.query_of, wanted, candidates, strict=True)}
        predictions = []
        for request in self.requests:
            passes, rows = found.get(request) or (None, torch.empty(0, 4))
            predictions.append(Prediction(self.model, self.settings, request.ids, request.positions, passes, rows))
        if any(isnan(doubt) for p in predictions for _, doubt, _, _ in p._rows):
            self.error = NanError()
        else:
            self.resume(predictions)

    def resume(self, predictions: list[Prediction]) -> None:
        """Run the sampler up to its next requests, or its end. The first call starts it."""
        self.shared.calls, root_ids = 0, self.root.ids
        try:
            self._record(predictions)
            with self._naming_the_sampler():
                try:
                    self._take(self._send(predictions))
                except StopIteration as end:
                    return self._end(end.value)
            self.canvas = self.requests[0]._canvas if self.requests and self.root.ids is root_ids else self.root
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.error = error

    def _naming_the_sampler(self) -> AbstractContextManager[None]:
        return nullcontext() if self.sampler is DEFAULT else user_code.running(self.sampler.function, lambda: self.loop)

    def _record(self, predictions: list[Prediction]) -> None:
        if self.root._history:
            self.root._history.last_step[:] = [(p, r._seed) for p, r in zip(predictions, self.requests, strict=True)]
            for request, each in zip(self.requests, self.root._history.last_step, strict=True):
                assert request._canvas._history
                request._canvas._history.begin_step(*each, request._canvas._number)

    def _send(self, predictions: list[Prediction]) -> Any:
        if self.loop:
            return self.loop.send(predictions if self.asked_for_list else predictions[0])
        if not isgenerator(loop := self.sampler.function(self.root, **self.sampler.options)):
            raise ValueError("a sampler must be a generator function: write `p = yield x.predict()`")
        self.loop = loop
        return next(loop)

    def _take(self, asked: Any) -> None:
        self.asked_for_list = isinstance(asked, list | tuple)
        self.requests = list(asked) if self.asked_for_list else [asked]
        if not all(isinstance(each, Request) and each._canvas._shared is self.shared for each in self.requests):
            raise ValueError(f"it must yield x.predict() of its canvas or a fork, or a list of them: {asked!r:.80}")
        if len(self.requests) > MAX_REQUESTS:
            raise ValueError(f"a step may hold {MAX_REQUESTS:,} requests, and this one has {len(self.requests):,}")
        for request in self.requests:
            request._canvas._check_unchanged()
        if len(self.requests) > 1 and (name := self.settings.reused_work):
            raise ValueError(f"{name} needs one request a step, and this step has {len(self.requests)}")
        if self.steps >= self.max_steps and not self.sampler.is_built_in:
            raise ValueError(f"it has not ended within this answer's limit of {self.max_steps:,} steps")

    def _end(self, returned: Any) -> None:
        canvas = self.root if returned is None else returned
        if not isinstance(canvas, Canvas) or canvas._shared is not self.shared:
            raise ValueError(f"it must return its canvas, a fork of it or nothing, not {returned!r:.80}")
        if not canvas.is_finished:
            raise ValueError(f"it left a mask at position {int(canvas.masks[0])}, before the answer's end")
        canvas.commit()
        self.canvas, self.requests, trace = canvas, [], None
        if (history := canvas._history) and history.is_traced:
            about = str(self.guidance or "no guidance"), str(self.sampler), canvas._number
            trace = make_trace(self.model, history.first_ids, canvas._span, list(history.steps), *about)
        text, ids, reason = self.shared.committed
        self.result = Generation(text, ids, str(reason), self.cost.passes, trace)
