"""Prometheus metrics, and a log line for each request. Neither holds anything that a client wrote."""

import time
from asyncio import CancelledError

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acfg.server.engine import Engine
from acfg.server.errors import ApiError
from acfg.util.logs import log

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
POLLED = ("/health", "/metrics")  # counted, and logged only when they fail
GONE = 499  # nginx's status for a client that left
COUNTED = ("prompt_tokens", "completion_tokens", "passes")
request_log = log.getChild("requests")


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("acfg_requests", "Finished requests.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "acfg_request_seconds", "To the last byte.", ["route"], registry=registry, buckets=SECONDS
        )
        self.usage = {name: Counter(f"acfg_{name}", f"As in usage.{name}.", registry=registry) for name in COUNTED}
        Gauge("acfg_queue", "Answers in progress or waiting.", registry=registry).set_function(lambda: engine.load)
        running = Gauge("acfg_running", "Answers being denoised.", registry=registry)
        running.set_function(lambda: len(engine.scheduler.running))


class Monitor:
    """A route may leave in its request's state a function `usage`, and the `failure` of a reply that had begun."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: list[str]) -> None:
        self.app, self.metrics, self.routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, status, is_whole, state = time.perf_counter(), GONE, False, scope.setdefault("state", {})

        async def watched(message: Message) -> None:
            nonlocal status, is_whole
            status = message.get("status", status)
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self.app(scope, receive, watched)
        except CancelledError:  # the time to drain is up
            if status == GONE:
                await ApiError(503, "the server is shutting down").response()(scope, receive, watched)
            raise
        except Exception:
            state["failure"] = 500
            raise
        finally:
            self._record(scope, state.get("failure", status if is_whole else GONE), time.perf_counter() - started)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        route = scope["path"] if scope["path"] in self.routes else "other"
        usage = scope["state"].get("usage", dict)()
        counts = {name: usage[name] for name in COUNTED if name in usage}
        self.metrics.requests.labels(route, status).inc()
        self.metrics.seconds.labels(route).observe(seconds)
        for name, count in counts.items():
            self.metrics.usage[name].inc(count)
        if route not in POLLED or status != 200:
            client, details = scope.get("client") or ["-"], "".join(f" {name}={n}" for name, n in counts.items())
            request_log.info("client=%s route=%s status=%d seconds=%.3f%s", client[0], route, status, seconds, details)
