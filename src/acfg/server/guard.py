"""Refuses a request with no key, or too large a body, before anything parses it."""

import asyncio
from hmac import compare_digest

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acfg.server.config import BODY_SECONDS, Config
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
            is_right = compare_digest(key.strip().encode("latin-1"), self.config.api_key.strip().encode())
            if scheme.lower() != "bearer" or not is_right:
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        # Any web page can post other types to a server on loopback. For this one, a browser must ask first.
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and kind != "application/json":
            raise ApiError(400, "the Content-Type must be application/json")

    async def _read_body(self, request: Request) -> bytes:
        limit, body = self.config.max_body_bytes, bytearray()
        too_large = ApiError(413, f"the request is larger than this server's limit of {limit:,} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(BODY_SECONDS):  # or a stalled upload would hold up the server's exit for ever
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"the request's body took more than {BODY_SECONDS} seconds to arrive") from None
        return bytes(body)
