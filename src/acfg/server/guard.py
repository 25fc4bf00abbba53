"""Middleware that rejects a request with a wrong API key or too large a body, before the body is parsed."""

import asyncio
from hmac import compare_digest

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acfg.server.config import BODY_TIMEOUT_SECONDS, Config
from acfg.server.errors import ApiError


class Guard:
    def __init__(self, app: ASGIApp, config: Config) -> None:
        self.app, self.config = app, config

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
