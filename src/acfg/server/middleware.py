"""What happens around every request: the checks before its body is parsed, and its metrics and log line."""

import asyncio
import time
from dataclasses import dataclass
from hmac import compare_digest

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acfg.errors import log
from acfg.server.config import Config
from acfg.server.engine import Engine
from acfg.server.replies import ApiError

BODY_TIMEOUT_SECONDS = 60
LATENCY_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
POLLED_ROUTES = ("/health", "/metrics")  # counted, and logged only when they fail
CLIENT_DISCONNECTED = 499  # the status code that nginx uses for this
USAGE_KEYS = ("prompt_tokens", "completion_tokens", "passes")
request_log = log.getChild("requests")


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
