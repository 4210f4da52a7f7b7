"""The routes, and the HTTP server around them."""

import asyncio
import contextlib
import dataclasses
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from types import FrameType
from typing import Any

import prometheus_client
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from lcattn.checkpoints.text.chat_template import ChatOptions
from lcattn.engine.engine import Engine
from lcattn.protocol.encoder import ChatEncoder, Parsers
from lcattn.protocol.requests import CHAT_URL, COMPLETION_URL, Object
from lcattn.server.errors import Refusal
from lcattn.server.guard import Guard
from lcattn.server.metrics import Metrics
from lcattn.server.preprocessor import PreparedRequest, Preprocessor, Sender
from lcattn.server.quota import Quota
from lcattn.server.replies import Reply
from lcattn.server.worker import Worker

MAX_OPEN_REQUESTS, MAX_OPEN_BYTES = 4096, 2**32
_MIN_BODY_BYTES, _BODY_BYTES_PER_TOKEN = 2**23, 64
_SWITCH_SECONDS = 0.0005
_IDLE_SECONDS = 75  # Longer than clients and proxies keep a connection, so that they close first.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    names: Sequence[str]
    api_keys: Sequence[str] = dataclasses.field(default=(), repr=False)
    share_cache_across_users: bool = False
    shutdown_timeout: int = 60
    chat: ChatOptions = dataclasses.field(default_factory=ChatOptions)
    reasoning_parser: str | None = None
    tool_call_parser: str = "auto"


class Server(uvicorn.Server):
    """It answers at once, and requests wait until `engine`, which has a `max_model_len`, loads."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        assert engine.config.max_model_len is not None and engine.checkpoint is not None
        prompts, metrics = engine.processor.prompts, Metrics()
        prompts.tokenizer("the server")
        parsers = Parsers.choose(prompts, settings.reasoning_parser, settings.tool_call_parser)
        self.preprocessor = preprocessor = Preprocessor(
            processor=engine.processor,
            encoder=ChatEncoder(prompts=prompts, chat=settings.chat, parsers=parsers),
            names=settings.names,
            max_model_len=engine.config.max_model_len,
            chat_max_tokens=engine.checkpoint.generation_config.get("max_new_tokens"),
            shares_across_users=settings.share_cache_across_users,
        )
        self.worker = Worker(engine, metrics, self._stop)
        app = _make_app(preprocessor, self.worker, metrics)
        guard = Guard(
            app=app,
            routes=[getattr(route, "path", "") for route in app.routes],
            metrics=metrics,
            api_keys=settings.api_keys,
            max_body_bytes=max(_MIN_BODY_BYTES, _BODY_BYTES_PER_TOKEN * preprocessor.max_model_len),
            open_requests=Quota(MAX_OPEN_REQUESTS, "open requests"),
            open_bytes=Quota(MAX_OPEN_BYTES, "bytes in open requests"),
        )
        options: dict[str, Any] = {"log_config": None, "access_log": False, "ws": "none"}
        options["timeout_graceful_shutdown"] = settings.shutdown_timeout
        super().__init__(uvicorn.Config(guard, timeout_keep_alive=_IDLE_SECONDS, **options))

    def run_on(self, listener: socket.socket) -> None:
        """Serves until a signal comes. Raises the error of a model that fails to load."""
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each token goes at once.
        # The engine's thread gives up Python's lock at each dispatch, and must soon get it back.
        interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            self.run([listener])
        finally:
            sys.setswitchinterval(interval)
        if self.worker.error is not None and not self.worker.is_ready:
            raise self.worker.error

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:  # A second signal ends the process at once.
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)
        super().handle_exit(sig, frame)

    def _stop(self) -> None:
        self.should_exit = True


def _make_app(preprocessor: Preprocessor, worker: Worker, metrics: Metrics) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker.start()
        yield
        await asyncio.to_thread(worker.close)

    app, started = FastAPI(lifespan=lifespan, openapi_url=None), int(time.time())

    async def answer(
        request: Request, take: Callable[[bytes, Sender], PreparedRequest]
    ) -> Response:
        prepared = await run_in_threadpool(take, request.state.body, request.state.sender)
        request.state.body = None
        return await Reply(prepared, worker, metrics).send(request.state.cleanup)

    def describe(name: str) -> Object:
        own = {"owned_by": "lcattn", "max_model_len": preprocessor.max_model_len}
        return {"id": name, "object": "model", "created": started} | own

    @app.post(CHAT_URL)
    async def chat(request: Request) -> Response:
        return await answer(request, preprocessor.chat)

    @app.post(COMPLETION_URL)
    async def complete(request: Request) -> Response:
        return await answer(request, preprocessor.completion)

    @app.post("/tokenize")
    def tokenize(request: Request) -> Response:
        return JSONResponse(preprocessor.tokenize(request.state.body))

    @app.post("/detokenize")
    def detokenize(request: Request) -> Response:
        return JSONResponse(preprocessor.detokenize(request.state.body))

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(describe, preprocessor.names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(describe(preprocessor.model_named(name)))

    @app.get("/health")
    async def health() -> Response:
        worker.check_alive()
        if not worker.is_ready:
            raise Refusal(503, "the model is loading; requests will wait for it")
        return Response()

    @app.get("/metrics")
    async def report() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            routes = f"POST {CHAT_URL}, POST {COMPLETION_URL} or GET /v1/models"
            error = Refusal(error.status_code, f"there is no such route; try {routes}")
        return Refusal.of(error).response()

    for kind in (HTTPException, Refusal, ValueError, FloatingPointError, Exception):
        app.add_exception_handler(kind, refuse)
    return app
