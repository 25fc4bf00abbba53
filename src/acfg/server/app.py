"""The server's HTTP layer: its routes, and the checks, metrics and log line around each request."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from hmac import compare_digest
from typing import Any
from weakref import WeakValueDictionary

import prometheus_client
from anyio import CapacityLimiter, to_thread
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acfg.errors import GuidanceError, TooLongError, log
from acfg.method.options import name_of
from acfg.sampling.sequence import Denoising
from acfg.server.bodies import ChatBody, CompletionBody, GenerationBody, GuidanceBody, ScoreBody
from acfg.server.config import Config
from acfg.server.engine import Engine, Job, Update
from acfg.server.intake import Intake, prompts_of
from acfg.server.replies import ApiError, Reply, json_response
from acfg.settings import VERSION
from acfg.util.reasoning import opens_reasoning, split_reasoning

ERROR_RESPONSE = {"description": "An `error` with a `message`, and the `param` that caused it."}
CLIENT_DISCONNECTED = 499  # the status code that nginx uses for this
ERROR_STATUSES = {MemoryError: 400, TooLongError: 400, ConnectionError: CLIENT_DISCONNECTED}
SCORING_BATCH_TOKENS = 2048  # kept small, because every stream may wait for one scoring batch between its steps
COMPILERS = 4  # how many schemas or patterns compile at once
in_thread = partial(to_thread.run_sync, abandon_on_cancel=True)  # shutdown must not wait for a hanging constructor
_watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
BODY_TIMEOUT_SECONDS = 60
LATENCY_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
POLLED_ROUTES = ("/health", "/metrics")  # counted, and logged only when they fail
USAGE_KEYS = ("prompt_tokens", "completion_tokens", "passes")
request_log = log.getChild("requests")


def create_app(engine: Engine, config: Config) -> FastAPI:
    # The documentation pages are off, because they load scripts from other sites.
    app = FastAPI(title="acfg", version=VERSION, docs_url=None, redoc_url=None, responses={"4XX": ERROR_RESPONSE})
    intake, tokenizer, registry = Intake(engine.model, config), engine.model.tokenizer, CollectorRegistry()
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    model_card = {"id": intake.name, "object": "model", "created": int(time.time()), "owned_by": "acfg"}

    compilers, compiling = CapacityLimiter(COMPILERS), WeakValueDictionary[object, asyncio.Lock]()

    async def admit(read: Callable[[Any], list[Denoising]], body: GenerationBody) -> list[Denoising]:
        """A request with a new schema or pattern waits for a thread of its own, so that it holds up no other."""
        if (source := intake.uncompiled(body)) is None:
            return await in_thread(read, body)
        async with compiling.setdefault(source, asyncio.Lock()):  # requests with the same one take turns
            return await in_thread(read, body, limiter=compilers)

    async def answer(request: Request, body: GenerationBody, sequences: list[Denoising], echoes: list[str]) -> Response:
        prompt_tokens = sum(sequence.prompt_tokens for sequence in sequences[:: body.n])
        split = _reasoning_splitter(body, sequences[0])
        reply = Reply(intake.name, tokenizer, isinstance(body, ChatBody), prompt_tokens, echoes, split)
        updates = _submit(engine, request, body, len(sequences), sequences=sequences, stream=body.stream)
        request.state.usage = lambda: {  # counts the work done, even if the client did not read the reply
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
        sequences = await admit(intake.chat, body)
        return await answer(request, body, sequences, [""] * body.n)

    @app.post("/v1/completions")
    async def complete(request: Request, body: CompletionBody) -> Response:
        sequences = await admit(intake.completion, body)
        texts = [p if isinstance(p, str) else tokenizer.decode(p) for p in prompts_of(body)]
        echoes = [text if body.echo else "" for text in texts for _ in range(body.n)]
        return await answer(request, body, sequences, echoes)

    @app.post("/v1/score")
    async def score(request: Request, body: ScoreBody) -> Response:
        batch_tokens = min(engine.scheduler.batch_tokens, SCORING_BATCH_TOKENS)
        guidance, batches = await in_thread(intake.score, body, batch_tokens)
        updates = _submit(engine, request, body, len(body.choices), batches=batches)
        results = {update.answer: update.result async for update in updates}
        request.state.usage = lambda: {"passes": sum(result.passes for result in results.values())}
        data = []
        for i, choice in enumerate(body.choices):
            value = results[i].value if math.isfinite(results[i].value) else None  # JSON has no infinity or NaN
            data.append({"index": i, "choice": choice} | asdict(results[i]) | {"value": value})
        return json_response({"object": "list", "model": intake.name, "guidance": name_of(guidance), "data": data})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        intake.check_name(name)
        return json_response(model_card)

    @app.get("/health")
    async def health() -> Response:
        state = {"status": engine.status, "queue": engine.load, "steps": engine.steps}
        return json_response(state, 200 if state["status"] == "ok" else 503)

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(prometheus_client.generate_latest(registry), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    app.add_middleware(Guard, config=config)
    routes = [route.path for route in app.routes if isinstance(route, Route)]
    app.add_middleware(Monitor, engine=engine, registry=registry, routes=routes)
    return app


def _reasoning_splitter(body: GenerationBody, sequence: Denoising) -> Callable[[str, bool], tuple[str, str]]:
    if not isinstance(body, ChatBody) or (body.include_reasoning and not body.separate_reasoning):
        return lambda text, _: ("", text)
    prompt = sequence.root.ids[: sequence.first_span.start].tolist()
    is_open = opens_reasoning(prompt, sequence.model.tokenizer.decode)

    def split(text: str, is_final: bool) -> tuple[str, str]:
        reasoning, content = split_reasoning(text, is_open, is_final)
        return reasoning if body.include_reasoning else "", content

    return split


def _submit(engine: Engine, request: Request, body: GuidanceBody, answers: int, **work: Any) -> AsyncIterator[Update]:
    """Queue the work now, and return an iterator over its updates. The work is cancelled if the client disconnects."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue[Update | Exception]()

    def deliver(update: Update | Exception) -> None:
        with suppress(RuntimeError):  # a forced exit has closed the loop
            loop.call_soon_threadsafe(queue.put_nowait, update)

    if (status := engine.status) != "ok":
        raise ApiError(503, f"the server cannot take requests: its status is {status!r}")
    if not engine.submit(job := Job(answers, deliver, **work)):
        raise ApiError(429, f"the queue is full ({engine.max_queue} answers): try again shortly", code="queue_full")

    async def cancel_on_disconnect() -> None:
        # The ASGI server also sends http.disconnect after a complete reply, so this task always ends.
        while (await request.receive())["type"] != "http.disconnect":
            continue
        job.is_cancelled = True
        queue.put_nowait(ConnectionError("the client disconnected"))

    _watchers.add(watcher := asyncio.create_task(cancel_on_disconnect()))
    watcher.add_done_callback(_watchers.discard)

    async def updates(remaining: int) -> AsyncIterator[Update]:
        while remaining:
            if isinstance(update := await queue.get(), Exception):
                # A user's guidance class rarely validates its options, so a bad option usually fails only here.
                is_bad_option = isinstance(update, GuidanceError) and bool(body.options)
                request.state.failure = 400 if is_bad_option else ERROR_STATUSES.get(type(update), 500)
                raise ApiError(request.state.failure, str(update), "options" if is_bad_option else None)
            remaining -= bool(update.result)
            yield update

    return updates(answers)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = _to_api_error(error)
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    return (error if isinstance(error, ApiError) else ApiError(500, "the server failed: see its log")).response()


def _to_api_error(error: RequestValidationError) -> ApiError:
    # A union field has one error for each of its types. The most deeply nested one is for the intended type.
    detail = max(error.errors(), key=lambda each: len(each["loc"]))
    if detail["type"] == "json_invalid" or len(detail["loc"]) < 2:
        return ApiError(400, "the body must be a JSON object")
    path = [part for part in detail["loc"][1:] if not (isinstance(part, str) and (part == "str" or "[" in part))]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:201]
    cause = "acfg does not support this" if detail["type"] == "extra_forbidden" else detail["msg"]
    return ApiError(400, f"{param}: {cause}", param)


@dataclass
class Guard:
    """Rejects a request with a wrong API key or too large a body."""

    app: ASGIApp
    config: Config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._check_headers(request)
            unread: list[Message] = [{"type": "http.request", "body": await self._read_body(request)}]
        except ApiError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self.app(scope, replay, send)

    def _check_headers(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self.config.api_key and request.scope["path"] != "/health":
            is_correct = compare_digest(key.strip().encode("latin-1"), self.config.api_key.strip().encode())
            if scheme.lower() != "bearer" or not is_correct:
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        # Any web page can post other content types to a local server. For JSON, the browser needs CORS permission.
        content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and content_type != "application/json":
            raise ApiError(400, "the Content-Type must be application/json")

    async def _read_body(self, request: Request) -> bytes:
        limit, body = self.config.max_body_bytes, bytearray()
        too_large = ApiError(413, f"the request is larger than this server's limit of {limit:,} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):  # a stalled upload must not block shutdown
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"the request's body took more than {BODY_TIMEOUT_SECONDS} seconds to arrive") from None
        return bytes(body)


class Monitor:
    """Records each request, without any text from the client.

    A route may set `request.state.usage` to a function that returns its counts, and `request.state.failure` to the
    status of an error that occurred after the reply had started.
    """

    def __init__(self, app: ASGIApp, engine: Engine, registry: CollectorRegistry, routes: list[str]) -> None:
        self.app, self.routes = app, routes
        self.requests = Counter("acfg_requests", "Finished requests.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "acfg_request_seconds", "Time until the reply ended.", ["route"], registry=registry, buckets=LATENCY_BUCKETS
        )
        self.usage = {key: Counter(f"acfg_{key}", f"The sum of usage.{key}.", registry=registry) for key in USAGE_KEYS}
        Gauge("acfg_queue", "Answers in progress or waiting.", registry=registry).set_function(lambda: engine.load)
        running = Gauge("acfg_running", "Answers being denoised.", registry=registry)
        running.set_function(lambda: len(engine.scheduler.running))
        ProcessCollector(registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, state = time.perf_counter(), scope.setdefault("state", {})
        status, is_complete = CLIENT_DISCONNECTED, False

        async def send_and_track(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self.app(scope, receive, send_and_track)
        except asyncio.CancelledError:  # the grace period for shutdown has ended
            if status == CLIENT_DISCONNECTED:
                await ApiError(503, "the server is shutting down").response()(scope, receive, send_and_track)
            raise
        except Exception:
            state["failure"] = 500
            raise
        finally:
            outcome = state.get("failure", status if is_complete else CLIENT_DISCONNECTED)
            self._record(scope, outcome, time.perf_counter() - started)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        route = scope["path"] if scope["path"] in self.routes else "other"
        counts = scope["state"].get("usage", dict)()
        self.requests.labels(route, status).inc()
        self.seconds.labels(route).observe(seconds)
        for name, count in counts.items():
            self.usage[name].inc(count)
        if route not in POLLED_ROUTES or status != 200:
            client, details = scope.get("client") or ["-"], "".join(f" {name}={n}" for name, n in counts.items())
            request_log.info("client=%s route=%s status=%d seconds=%.3f%s", client[0], route, status, seconds, details)
