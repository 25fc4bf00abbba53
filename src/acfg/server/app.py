"""The routes."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from acfg.errors import GuidanceError, TooLongError
from acfg.sampling.sequence import Denoising
from acfg.server.bodies import ChatBody, CompletionBody, Guided, Sampled, ScoreBody
from acfg.server.config import Config
from acfg.server.engine import Engine, Job, Update
from acfg.server.errors import ApiError, json_response
from acfg.server.guard import Guard
from acfg.server.intake import Intake, prompts_of
from acfg.server.monitor import GONE, Metrics, Monitor
from acfg.server.replies import Reply
from acfg.settings import VERSION
from acfg.util.reasoning import opens_reasoning

REFUSED = {"description": "An `error` with a `message`, and the `param` at fault."}
STATUSES = {MemoryError: 400, TooLongError: 400, ConnectionError: GONE}
SCORING_TOKENS = 2048  # a batch: every stream waits for one between its steps
_watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly


def create_app(engine: Engine, config: Config) -> FastAPI:
    # No pages for the schema: they would load their scripts from elsewhere.
    app = FastAPI(title="acfg", version=VERSION, docs_url=None, redoc_url=None, responses={"4XX": REFUSED})
    intake, metrics = Intake(engine.model, config), Metrics(engine)
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    card = {"id": intake.name, "object": "model", "created": int(time.time()), "owned_by": "acfg"}

    async def answer(request: Request, body: Sampled, sequences: list[Denoising], leads: list[str]) -> Response:
        prompt_tokens = sum(sequence.prompt_tokens for sequence in sequences[:: body.n])
        reply = Reply(intake.name, engine.model.tokenizer, isinstance(body, ChatBody), prompt_tokens, leads)
        if isinstance(body, ChatBody) and body.separate_reasoning:
            prompt = sequences[0].root.ids[: sequences[0].first_span.start].tolist()
            reply.separate_reasoning(is_open=opens_reasoning(prompt, engine.model.tokenizer.decode))
        updates = _submit(engine, request, body, len(sequences), sequences=sequences, stream=body.stream)
        request.state.usage = lambda: {  # the work done, though the client may not have read it
            "prompt_tokens": prompt_tokens,
            "completion_tokens": sum(len(sequence.shared.committed.ids) for sequence in sequences),
            "passes": sum(sequence.cost.passes for sequence in sequences),
        }
        if not body.stream:
            return json_response(await reply.whole(updates))
        events = reply.events(updates, bool(body.stream_options and body.stream_options.include_usage))
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    @app.post("/v1/chat/completions")
    async def chat(request: Request, body: ChatBody) -> Response:
        return await answer(request, body, await run_in_threadpool(intake.for_request(body).chat, body), [""] * body.n)

    @app.post("/v1/completions")
    async def complete(request: Request, body: CompletionBody) -> Response:
        sequences = await run_in_threadpool(intake.completion, body)
        texts = [p if isinstance(p, str) else engine.model.tokenizer.decode(p) for p in prompts_of(body)]
        leads = [text if body.echo else "" for text in texts for _ in range(body.n)]
        return await answer(request, body, sequences, leads)

    @app.post("/v1/score")
    async def score(request: Request, body: ScoreBody) -> Response:
        own = intake.for_request(body)
        guidance = await run_in_threadpool(own.guidance, body)
        pairs = await run_in_threadpool(own.pairs, body, guidance)
        scorer = own.scorer(body, guidance, min(engine.scheduler.batch_tokens, SCORING_TOKENS))
        batches = scorer.batches(enumerate(pairs))
        updates = _submit(engine, request, body, len(pairs), batches=batches)
        found = {update.answer: update.result async for update in updates}
        request.state.usage = lambda: {"passes": sum(result.passes for result in found.values())}
        data = [
            {"index": i, "choice": choice}
            | asdict(found[i])
            | ({} if math.isfinite(found[i].value) else {"value": None})
            for i, choice in enumerate(body.choices)
        ]
        return json_response({"object": "list", "model": intake.name, "data": data})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        intake.check_name(name)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        state = {"status": engine.status, "queue": engine.load, "steps": engine.steps}
        return json_response(state, 200 if state["status"] == "ok" else 503)

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.add_middleware(Guard, config=config)
    app.add_middleware(
        Monitor, metrics=metrics, routes=[route.path for route in app.routes if isinstance(route, Route)]
    )
    return app


def _submit(engine: Engine, request: Request, body: Guided, answers: int, **work: Any) -> AsyncIterator[Update]:
    """Queue the work now, and return its updates. It is dropped as soon as the client is gone."""
    loop, arrived = asyncio.get_running_loop(), asyncio.Queue[Update | Exception]()

    def deliver(update: Update | Exception) -> None:
        with suppress(RuntimeError):  # a forced exit has closed the loop
            loop.call_soon_threadsafe(arrived.put_nowait, update)

    if (status := engine.status) != "ok":
        raise ApiError(503, f"the server cannot take requests: its status is {status!r}")
    if not engine.submit(job := Job(answers, deliver, **work)):
        raise ApiError(429, f"the queue is full ({engine.max_queue} answers): try again shortly", code="queue_full")

    async def watch() -> None:
        # The server also says this once the reply is complete, so every watcher ends.
        while (await request.receive())["type"] != "http.disconnect":
            continue
        job.is_cancelled = True
        arrived.put_nowait(ConnectionError("the client left"))

    _watchers.add(watcher := asyncio.create_task(watch()))
    watcher.add_done_callback(_watchers.discard)

    async def updates(remaining: int) -> AsyncIterator[Update]:
        while remaining:
            if isinstance(update := await arrived.get(), Exception):
                # A class seldom checks its options, and fails only when it uses them.
                is_of_options = isinstance(update, GuidanceError) and bool(body.options)
                request.state.failure = 400 if is_of_options else STATUSES.get(type(update), 500)
                raise ApiError(request.state.failure, str(update), "options" if is_of_options else None)
            remaining -= bool(update.result)
            yield update

    return updates(answers)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = _explain(error)
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    return (error if isinstance(error, ApiError) else ApiError(500, "the server failed: see its log")).response()


def _explain(error: RequestValidationError) -> ApiError:
    # A field of several types has a fault for each. The deepest is for the type that was meant.
    fault = max(error.errors(), key=lambda each: len(each["loc"]))
    if fault["type"] == "json_invalid" or len(fault["loc"]) < 2:
        return ApiError(400, "the body must be a JSON object")
    steps = [step for step in fault["loc"][1:] if not (isinstance(step, str) and (step == "str" or "[" in step))]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:201]
    cause = "acfg does not support this" if fault["type"] == "extra_forbidden" else fault["msg"]
    return ApiError(400, f"{param}: {cause}", param)
