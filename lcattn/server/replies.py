"""Waits for the engine, and sends an answer whole or as server-sent events."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response, StreamingResponse

from lcattn.protocol import responses
from lcattn.protocol.requests import ChatRequest
from lcattn.server.choices import ChatWriter, CompletionWriter
from lcattn.server.errors import Refusal
from lcattn.server.metrics import Metrics
from lcattn.server.preprocessor import PreparedRequest
from lcattn.server.worker import Call, Worker

KEEP_ALIVE_SECONDS = 5.0

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Reply:
    def __init__(self, prepared: PreparedRequest, worker: Worker, metrics: Metrics) -> None:
        self._prepared, self._worker, self._metrics = prepared, worker, metrics
        self._call = Call(prepared.requests, streams=prepared.body.stream)
        self._created = int(time.time())

    async def send(self, cleanup: contextlib.ExitStack) -> Response:
        if self._call.requests:
            cleanup.enter_context(self._worker.running(self._call))
        if self._call.streams:
            return StreamingResponse(self._events(), 200, _UNBUFFERED, "text/event-stream")
        while not self._catch_up():
            await self._call.changed.wait()
        return Response(await run_in_threadpool(self._whole), media_type="application/json")

    def _catch_up(self) -> bool:
        """Returns whether all requests have ended. Raises the error of one, or of the engine."""
        self._call.changed.clear()
        has_ended = all(request.finished for request in self._call.requests)
        self._worker.check_alive()
        for request in self._call.requests:
            request.raise_if_failed()
        return has_ended

    def _whole(self) -> str:
        return self._json([writer.whole() for writer in self._prepared.writers], **self._totals())

    async def _events(self) -> AsyncIterator[str]:
        writers, last_sent = self._prepared.writers, time.monotonic()
        try:
            while True:
                self._catch_up()
                # Prompts and log-probabilities can take long to write.
                text = (
                    await run_in_threadpool(self._news, writers)
                    if self._prepared.is_bulky
                    else self._news(writers)
                )
                writers = [writer for writer in writers if not writer.has_ended]
                if text or time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                    last_sent = time.monotonic()
                    yield text or ": keep-alive\n\n"
                if not writers:
                    break
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(last_sent + KEEP_ALIVE_SECONDS - time.monotonic()):
                        await self._call.changed.wait()
            totals = self._totals()
            if self._prepared.body.stream_options.include_usage:
                yield _event(self._json([], **totals))
        except Exception as error:  # The status has been sent.
            yield _event(Refusal.of(error).body())
        yield _event("[DONE]")

    def _news(self, writers: list[ChatWriter | CompletionWriter]) -> str:
        news = [choice for writer in writers if (choice := writer.news()) is not None]
        options = self._prepared.body.stream_options
        counts = options.include_usage and options.continuous_usage_stats
        totals = {"usage": self._prepared.usage()} if news and counts else {}
        return "".join(_event(self._json([choice], **totals)) for choice in news)

    def _totals(self) -> dict[str, Any]:
        """What is known only at the end."""
        usage, recall = self._prepared.usage(), self._prepared.estimated_recall()
        self._metrics.prompt_tokens.inc(usage.prompt_tokens)
        self._metrics.cached_tokens.inc(usage.prompt_tokens_details.cached_tokens)
        return {"usage": usage} | ({} if recall is None else {"estimated_recall": recall})

    def _json(self, choices: list[Any], **totals: Any) -> str:
        prepared = self._prepared
        kind: Any = "text_completion"
        if isinstance(prepared.body, ChatRequest):
            kind = "chat.completion.chunk" if self._call.streams else "chat.completion"
        response = (
            responses.EstimatedResponse if "estimated_recall" in totals else responses.Response
        )
        return responses.to_json(
            response(
                id=prepared.id,
                object=kind,
                created=self._created,
                model=prepared.model,
                choices=choices,
                **totals,
            )
        )


def _event(data: str) -> str:
    return f"data: {data}\n\n"
