"""What a request must pass before any work is done for it."""

import asyncio
import ipaddress
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.datastructures import FormData, Headers, MutableHeaders
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ccr_runtime.recipe import MAX_RECIPE_BYTES
from ccr_runtime.serve.settings import Settings

_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """ASGI middleware that keeps other websites out, and bounds uploads and the queue."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._max_bytes = int(settings.max_upload_mb * 1e6)
        self._hosts = {"localhost", *(host.lower() for host in settings.allowed_hosts)}
        self._admitted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        if refusal := self._refusal(scope):
            response = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await response(scope, receive, send_with_headers)
        is_work = scope["method"] == "POST"
        self._admitted += is_work
        try:
            await self._app(scope, self._limited(receive), send_with_headers)
        finally:
            self._admitted -= is_work

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        # A site can point its own name at this address, and would then count as the same origin.
        if not self._is_known(host) and not scope["path"].endswith("/health"):
            return HTTPException(403, f"unknown host {host!r}; start the server with --allow-host NAME")
        if _is_from_another_site(scope["method"], headers):
            return HTTPException(403, "requests from other websites are refused")
        length = headers.get("content-length", "")
        if length.isdecimal() and float(length) > self._max_bytes:
            return self._too_large()
        if scope["method"] == "POST" and self._admitted >= self._settings.workers + self._settings.queue:
            return HTTPException(503, "the queue is full; try again shortly", {"Retry-After": "1"})
        return None

    def _is_known(self, host: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or bool(ipaddress.ip_address(name))
        return False

    def _too_large(self) -> HTTPException:
        return HTTPException(413, f"the upload is over the limit of {self._settings.max_upload_mb:g} MB")

    def _limited(self, receive: Receive) -> Receive:
        """A chunked upload states no length, and a stalled one would hold its place for ever."""
        received, deadline = 0, asyncio.get_running_loop().time() + self._settings.upload_timeout_s

        async def limited() -> Message:
            nonlocal received
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "the upload took too long") from None
            received += len(message.get("body", b""))
            if received > self._max_bytes:
                raise self._too_large()
            return message

        return limited


def _is_from_another_site(method: str, headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        follows_a_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not follows_a_link
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


class _InMemoryParser(MultiPartParser):
    spool_max_size = 0  # never; by default an upload over 1 MB goes into a temporary file


class _InMemoryRequest(Request):
    async def form(self, **limits: Any) -> FormData:  # type: ignore[override]
        if not self.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return await super().form(**limits)
        parser = _InMemoryParser(
            self.headers, self.stream(), max_files=2, max_fields=16, max_part_size=MAX_RECIPE_BYTES
        )
        try:
            return await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise HTTPException(422, f"the form cannot be read: {error}") from error


class InMemoryRoute(APIRoute):
    """A route whose uploads never touch the disk."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await handler(_InMemoryRequest(request.scope, request.receive))

        return handle
