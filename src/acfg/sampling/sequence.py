"""One answer being denoised: it runs the sampler, turns its requests into queries, and sends it the predictions."""

from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import dataclass, field
from inspect import isgenerator
from itertools import product
from math import isnan
from typing import Any

import torch

from acfg.errors import NanError, SettingError
from acfg.method import user_code
from acfg.method.guidance import Guidance
from acfg.method.mixing import Cost, GuidedPasses
from acfg.method.passes import Query
from acfg.models.model import Model
from acfg.models.runner import Noise, Pool
from acfg.sampling.answer import Settled
from acfg.sampling.caches import SequenceCaches
from acfg.sampling.canvas import Canvas, Request, SharedState
from acfg.sampling.choosing import DEFAULT, sampler_of
from acfg.sampling.plan import Plan, plan_answer
from acfg.sampling.prediction import DOUBT, LOGITS, Prediction
from acfg.sampling.prompts import Layout
from acfg.sampling.samplers import speculative
from acfg.sampling.trace import GIVEN, History, Trace
from acfg.settings import Settings
from acfg.util import seeds
from acfg.util.batching import tensor_of
from acfg.util.reasoning import opens_reasoning

# The step limit of a user's sampler is STEPS_PER_TOKEN * (the answer's initial length) + EXTRA_STEPS + `steps`.
STEPS_PER_TOKEN, EXTRA_STEPS = 32, 1000
MAX_REQUESTS = 1024  # in one step


@dataclass(frozen=True)
class Generation:
    """One finished answer."""

    text: str
    ids: list[int]
    finish_reason: str  # "stop" or "length"
    passes: int  # function evaluations: two for a guided step
    trace: Trace | None = field(default=None, repr=False, compare=False)  # with trace=True
    logprobs: list[float] | None = None  # with logprobs=True: of each id, in the distribution that it was drawn from
    steps: list[int] | None = None  # and the step, from 0, that last wrote it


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
        self.sampler, self.source = sampler_of(settings), layout.source(model)
        self.seed = seeds.derive(int(settings.seed), layout.ids, sample)
        self.prompt_tokens = len(plan.ids) - plan.ids.count(model.mask_id)
        self.max_steps = STEPS_PER_TOKEN * plan.ids.count(model.mask_id) + EXTRA_STEPS + (settings.steps or 0)

        is_recorded = settings.trace or settings.logprobs or top_logprobs is not None
        history = History(plan.ids, layout.answer, settings, top_logprobs) if is_recorded else None
        in_reasoning = bool(settings.stop) and opens_reasoning(plan.ids[: layout.answer.start], model.tokenizer.decode)
        self.shared = SharedState(model, plan, [], Settled("", [], None), layout.row, in_reasoning)
        self.root = Canvas(self.shared, layout.answer, self.seed, history)
        self.canvas = self.root  # the fork that a stream shows
        self.first_span = layout.answer
        self.loop: Generator[Any, Any, Any] | None = None
        self.requests: list[Request] = []  # of the next step
        self.yielded_list = False
        self.caches = SequenceCaches(guidance, self.settings, model.runner)
        self.steps, self.cost = 0, Cost()
        self.result: Generation | None = None
        self.error: BaseException | None = None  # set instead of `result` if the sequence failed

    @property
    def tokens(self) -> int:
        """The total number of tokens in the requests of the next step."""
        return sum(len(request._canvas._tokens) for request in self.requests) or len(self.canvas._tokens)

    @property
    def cache_rows(self) -> int:
        """How many tokens its KV caches hold, if the unconditional input is as long as the sequence."""
        return self.tokens * (self.caches.caches_cond + self.caches.caches_weak)

    @property
    def answer_ids(self) -> list[int]:
        """The answer so far, with its masks."""
        return self.canvas._tokens[self.canvas._span]

    def queries(self, pool: Pool) -> dict[Request, Query]:
        """A query for each request that has positions."""
        queries, equal = {}, dict[tuple[Any, ...], list[Request]]()
        for request in (request for request in self.requests if len(request.positions)):
            stop = self.grid.stop_of(int(request.positions.max())) if self.grid else None  # the last requested block's
            equal.setdefault((stop, request.ids[:stop].numpy().tobytes(), request._progress), []).append(request)
        # Requests on equal tokens get the same targets and seed, so that they share their passes.
        for (stop, _, progress), group in equal.items():
            ids, given, targets, seed = group[0].ids[:stop], group[0]._given[:stop], group[0].positions, group[0]._seed
            if self.guidance and self.guidance.predicts_whole_answer:
                targets = (~given).nonzero()[:, 0]
            elif targets.tolist() != (wanted := sorted({at for each in group for at in each.positions.tolist()})):
                targets = tensor_of(wanted)
            for request in group:
                queries[request] = Query(ids, given, targets, seed, progress, self.source, self.grid, request._state)
        for index, (request, x) in enumerate(queries.items()):
            tokens = request.ids
            if self.grid and request._canvas.has_noise:
                start, signal = self.grid.final_tokens(len(x.ids)), request._after._signal() if request._after else None
                prefixes = self.caches.prefixes if self.settings.exact_cache else []
                x.noise = Noise(x.seed, x.ids[start:], signal, prefixes)
                tokens = tokens.index_fill(0, x.targets[x.targets >= start], self.model.mask_id)  # a step replaces all
            if constraint := self.shared.plan.constraint:
                x.constraint, x.forbidden = constraint, request._canvas._forbidden(tokens.tolist(), x.targets)
            self.caches.attach(index, x, len(request.ids), pool)
            if self.settings.reuse_setting:
                self.caches.apply_approximations(x, _window(request))
        return queries

    def predictions(self, passes: dict[Request, GuidedPasses]) -> list[Prediction]:
        """One for each request, still without candidates."""
        return [Prediction(self.model, r._settings, r.ids, r.positions, r._seed, passes.get(r)) for r in self.requests]

    def finish_step(self, predictions: list[Prediction], seconds_per_token: float) -> None:
        """Send the sampler its predictions. An error ends only this sequence, and is stored in `error`."""
        self.steps += 1
        self.cost += Cost.of({p._passes for p in predictions if p._passes}, seconds_per_token)
        for request, p in zip(self.requests, predictions, strict=True):
            if passes := p._passes:
                request._canvas._state = passes.state if passes.final_state is None else passes.final_state
                if self.settings.reuse_setting:
                    self.caches.finish_approximate_step(passes)
        if any(isnan(row[DOUBT]) for p in predictions for row in p._rows):
            self.error = NanError()
        elif self.root._state and self.sampler.function is speculative:
            cause = "sampler speculative predicts ahead, so a guidance cannot use view.state"
            self.error = SettingError(cause, "sampler")
        else:
            self.resume(predictions)

    def resume(self, predictions: list[Prediction]) -> None:
        """Run the sampler up to its next requests, or its end. The first call starts it."""
        self.shared.calls, self.shared.predictions, root_ids = 0, predictions, self.root.ids
        self.shared.step = max(self.steps - 1, 0)
        try:
            for request, p in zip(self.requests, predictions, strict=True):
                if request._canvas._history:
                    request._canvas._history.begin_step(p)
            is_default = self.sampler is DEFAULT
            with nullcontext() if is_default else user_code.running(self.sampler.function, lambda: self.loop):
                try:
                    self._accept_requests(self._send(predictions))
                except StopIteration as end:
                    return self._finish(end.value)
            # A stream shows the root canvas if the sampler just wrote to it, and otherwise the first request's fork.
            self.canvas = self.requests[0]._canvas if self.requests and self.root.ids is root_ids else self.root
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.error = error
        finally:  # a whole batch's logits might not fit in memory. They are computed again if they are read later
            for name, p in product(LOGITS, predictions):
                vars(p).pop(name, None)

    def _send(self, predictions: list[Prediction]) -> Any:
        if self.loop:
            return self.loop.send(predictions if self.yielded_list else predictions[0])
        if not isgenerator(loop := self.sampler.function(self.root, **self.sampler.options)):
            raise ValueError("a sampler must be a generator function: write `p = yield x.predict()`")
        self.loop = loop
        return next(loop)

    def _accept_requests(self, yielded: Any) -> None:
        self.yielded_list = isinstance(yielded, list | tuple)
        self.requests = list(yielded) if self.yielded_list else [yielded]
        if not all(isinstance(each, Request) and each._canvas._shared is self.shared for each in self.requests):
            raise ValueError(f"it must yield x.predict() of its canvas or a fork, or a list of them: {yielded!r:.80}")
        if len(self.requests) > MAX_REQUESTS:
            raise ValueError(f"a step may hold {MAX_REQUESTS:,} requests, and this one has {len(self.requests):,}")
        for request in self.requests:
            request._canvas._check_unchanged()
        if len(self.requests) > 1 and (name := self.settings.reuse_setting):
            raise ValueError(f"{name} needs one request a step, and this step has {len(self.requests)}")
        if self.steps >= self.max_steps and not self.sampler.is_built_in:
            raise ValueError(f"it did not finish within this answer's limit of {self.max_steps:,} steps")

    def _finish(self, returned: Any) -> None:
        canvas = self.root if returned is None else returned
        if not isinstance(canvas, Canvas) or canvas._shared is not self.shared:
            raise ValueError(f"it must return its canvas, a fork of it or nothing, not {returned!r:.80}")
        if not canvas.is_finished:
            raise ValueError(f"it left a mask at position {int(canvas.masks[0])}, before the answer's end")
        canvas.commit()
        self.canvas, self.requests, self.shared.predictions = canvas, [], ()
        (text, ids, reason), history = self.shared.committed, canvas._history
        trace = logprobs = steps = None
        if history and self.settings.trace:
            trace = history.trace(self.model, str(self.guidance or "no guidance"), str(self.sampler))
        if history and self.settings.logprobs:
            written = [history.logprobs.get(canvas._span.start + i, GIVEN) for i in range(len(ids))]
            logprobs, steps = [each.logprob for each in written], [each.step for each in written]
        self.result = Generation(text, ids, str(reason), self.cost.passes, trace, logprobs, steps)


def _window(request: Request) -> slice:
    """The span of the blocks that the request predicts."""
    spans = [(int(block.positions[0]), int(block.positions[-1]) + 1) for block in request._canvas._blocks]
    first, last = min(positions := request.positions.tolist()), max(positions)
    return slice(max(a for a, _ in spans if a <= first), min(b for _, b in spans if b > last))
