"""What every HTTP request passes first: the key, the limits, the log and a watch on its client."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections.abc import Collection

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lcattn.server.errors import Refusal, logger
from lcattn.server.metrics import Metrics
from lcattn.server.preprocessor import Sender
from lcattn.server.quota import Quota

_CLIENT_CLOSED = 499  # as nginx logs it
_BODY_SECONDS = 300


@dataclasses.dataclass(kw_only=True)
class Guard:
    """An ASGI middleware. A handler finds `request.state.body` and `.sender`.

    What it enters on `request.state.cleanup` ends with the response, or when the client leaves.
    """

    app: ASGIApp
    routes: Collection[str]
    metrics: Metrics
    api_keys: Collection[str] = dataclasses.field(repr=False)
    max_body_bytes: int
    open_requests: Quota
    open_bytes: Quota

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request, started, status = Request(scope, receive), time.perf_counter(), None

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            with contextlib.ExitStack() as cleanup:
                self._admit(request, cleanup)
                request.state.body = await self._read(request, cleanup)
                request.state.cleanup = cleanup
                await self._answer(scope, receive, send_noting_status)
        except ClientDisconnect:
            status = _CLIENT_CLOSED
        except Exception as error:
            if status is None:  # FastAPI answers its handlers' errors, and then raises them again.
                await Refusal.of(error).response()(scope, receive, send_noting_status)
        # Any other path, and the query, may hold a client's secrets.
        route = scope["path"] if scope["path"] in self.routes else "other"
        self.metrics.requests.labels(route, status).inc()
        if route not in ("/health", "/metrics"):
            logger.info("%s %s in %.2f s", route, status, time.perf_counter() - started)

    def _admit(self, request: Request, cleanup: contextlib.ExitStack) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        # A key that the server does not check still keeps its holder's cached pages apart.
        request.state.sender = Sender(key.strip(), request.client.host if request.client else None)
        if self.api_keys and request.scope["path"] != "/health":
            given = key.strip().encode("latin-1")
            is_right = sum(secrets.compare_digest(given, own.encode()) for own in self.api_keys)
            if scheme.lower() != "bearer" or not is_right:
                message = "the API key is wrong or missing; send it as 'Authorization: Bearer KEY'"
                raise Refusal(401, message, "invalid_api_key")
        if request.method == "POST":
            cleanup.enter_context(self.open_requests.holding(1))

    async def _read(self, request: Request, cleanup: contextlib.ExitStack) -> bytes:
        body = bytearray()
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
                    cleanup.enter_context(self.open_bytes.holding(len(chunk)))
        except TimeoutError:
            raise Refusal(408, f"the body took over {_BODY_SECONDS} s; send it again") from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            raise Refusal(
                413,
                f"the body has {size:,} bytes or more, and may have {self.max_body_bytes:,}; send "
                "less, or raise the server's --max-model-len",
            )

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises ClientDisconnect if the client leaves first."""
        is_sent = False

        async def send_noting_end(message: Message) -> None:
            nonlocal is_sent
            is_sent = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def never() -> Message:
            return await asyncio.Future()

        answering = asyncio.ensure_future(self.app(scope, never, send_noting_end))
        leaving = asyncio.ensure_future(receive())  # The body has been read, so only that is left.
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not is_sent and not answering.done():
                raise ClientDisconnect
            await answering
        finally:
            answering.cancel()
            leaving.cancel()
            await asyncio.wait([answering])  # It would take its request's abort for a failure.
