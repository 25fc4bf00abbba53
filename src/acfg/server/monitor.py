"""Prometheus metrics, and a log line for each request. Neither contains any text from a client."""

import time
from asyncio import CancelledError

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acfg.server.engine import Engine
from acfg.server.errors import ApiError
from acfg.util.logs import log

LATENCY_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
POLLED_ROUTES = ("/health", "/metrics")  # counted, and logged only when they fail
CLIENT_DISCONNECTED = 499  # the status code that nginx uses for this
USAGE_KEYS = ("prompt_tokens", "completion_tokens", "passes")
request_log = log.getChild("requests")


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("acfg_requests", "Finished requests.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "acfg_request_seconds",
            "Time until the last byte of the reply.",
            ["route"],
            registry=registry,
            buckets=LATENCY_BUCKETS,
        )
        self.usage = {
            name: Counter(f"acfg_{name}", f"The sum of usage.{name}.", registry=registry) for name in USAGE_KEYS
        }
        Gauge("acfg_queue", "Answers in progress or waiting.", registry=registry).set_function(lambda: engine.load)
        running = Gauge("acfg_running", "Answers being denoised.", registry=registry)
        running.set_function(lambda: len(engine.scheduler.running))


class Monitor:
    """Middleware that records each request.

    A route may set `request.state.usage` to a function that returns its counts, and `request.state.failure` to the
    status of an error that occurred after the reply had started.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: list[str]) -> None:
        self.app, self.metrics, self.routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, status, is_complete, state = (
            time.perf_counter(),
            CLIENT_DISCONNECTED,
            False,
            scope.setdefault("state", {}),
        )

        async def send_and_track(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self.app(scope, receive, send_and_track)
        except CancelledError:  # the grace period for shutdown has ended
            if status == CLIENT_DISCONNECTED:
                await ApiError(503, "the server is shutting down").response()(scope, receive, send_and_track)
            raise
        except Exception:
            state["failure"] = 500
            raise
        finally:
            self._record(
                scope,
                state.get("failure", status if is_complete else CLIENT_DISCONNECTED),
                time.perf_counter() - started,
            )

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        route = scope["path"] if scope["path"] in self.routes else "other"
        usage = scope["state"].get("usage", dict)()
        counts = {name: usage[name] for name in USAGE_KEYS if name in usage}
        self.metrics.requests.labels(route, status).inc()
        self.metrics.seconds.labels(route).observe(seconds)
        for name, count in counts.items():
            self.metrics.usage[name].inc(count)
        if route not in POLLED_ROUTES or status != 200:
            client, details = scope.get("client") or ["-"], "".join(f" {name}={n}" for name, n in counts.items())
            request_log.info("client=%s route=%s status=%d seconds=%.3f%s", client[0], route, status, seconds, details)
