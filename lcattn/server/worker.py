"""The thread that drives the engine, and the calls that the event loop gives it."""

import asyncio
import collections
import contextlib
import gc
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.engine.engine import Engine
from lcattn.engine.frontend.params import SamplingParams
from lcattn.engine.request import Request
from lcattn.server.errors import Refusal, logger
from lcattn.server.metrics import Metrics
from lcattn.server.quota import Quota

MAX_OPEN_SEQUENCES = 2**16
_EVENTS_PER_SECOND = 1000
"""Writing events takes Python's lock from the engine, so many streams get several tokens each."""


class Call:
    """The engine's requests for one HTTP request. The event loop only reads them."""

    def __init__(self, requests: Sequence[Request], *, streams: bool) -> None:
        self.requests, self.streams = requests, streams
        self.arrived = time.perf_counter()
        self.changed = asyncio.Event()
        self.is_abandoned = False
        self.num_tokens = 0  # as of the last step
        self.num_announced = 0


class Worker:
    def __init__(
        self, engine: Engine, metrics: Metrics, on_failed_start: Callable[[], None]
    ) -> None:
        self._engine, self._metrics, self._on_failed_start = engine, metrics, on_failed_start
        self._queue: collections.deque[Call] = collections.deque()
        self._live: list[Call] = []
        self._sequences = Quota(MAX_OPEN_SEQUENCES, "open sequences")
        self._has_calls = threading.Event()
        self._is_closing, self._announced_at = False, 0.0
        self._thread = threading.Thread(target=self._run, name="lcattn-engine", daemon=True)
        self.is_ready = False
        self.error: BaseException | None = None
        metrics.watch(engine, lambda: sum(len(x.requests) for x in list(self._queue)))

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def close(self) -> None:
        """Waits for the calls that are left, but not for a model that is still loading."""
        self._is_closing = True
        self._has_calls.set()
        if self.is_ready:
            self._thread.join()
            self._engine.tiers.wait_for_writes()
            gc.unfreeze()

    def check_alive(self) -> None:
        if self.error is not None:
            raise Refusal(503, "the engine has failed, and the server must be restarted")

    @contextlib.contextmanager
    def running(self, call: Call) -> Iterator[None]:
        """Queues the call. Whatever has not ended when the block does is aborted."""
        with self._sequences.holding(len(call.requests)):
            self._queue.append(call)
            self._has_calls.set()
            try:
                self.check_alive()
                yield
            finally:
                call.is_abandoned = True
                with contextlib.suppress(ValueError):  # The thread has taken it.
                    self._queue.remove(call)

    def _run(self) -> None:
        try:
            self._warm_up()
            while not self._is_closing:
                self._has_calls.wait()
                self._has_calls.clear()
                for _ in self._engine.run(self._arrivals()):
                    self._after_step()
        except BaseException as error:
            self.error = error
            if self.is_ready:
                logger.exception("The engine failed, and the server must be restarted")
            else:
                self._on_failed_start()
            self._wake([*self._live, *self._queue])

    def _warm_up(self) -> None:
        engine, started = self._engine, time.perf_counter()
        engine.load_to_serve()
        params = SamplingParams(max_tokens=min(3, engine.memory.max_length - 1), ignore_eos=True)
        one_each = [np.zeros(1, np.int32) for _ in engine.replicas]
        for _ in engine.run(engine.processor.to_generate(x, params) for x in one_each):
            pass
        with contextlib.suppress(ValueError):  # A request for a constraint gets this error.
            engine.processor.grammars  # noqa: B018
        gc.freeze()  # A full collection would walk all that compiling left, and stall every stream.
        self.is_ready = True
        num_caches = len(engine.replicas) * engine.config.cp.count
        logger.info(
            "Ready after %.0f s: up to %s tokens a sequence, %s in all, and %d sequences",
            time.perf_counter() - started,
            f"{engine.memory.max_length:,}",
            f"{max(engine.memory.num_pages) * PAGE_SIZE * num_caches:,}",
            engine.memory.max_running * len(engine.replicas),
        )

    def _arrivals(self) -> Iterator[Sequence[Request] | None]:
        while True:
            try:
                call = self._queue.popleft()
            except IndexError:
                yield None
            else:
                self._live.append(call)
                yield call.requests

    def _after_step(self) -> None:
        changed, live, generated, now = [], [], 0, time.perf_counter()
        if streams_are_due := now >= self._announced_at + len(self._live) / _EVENTS_PER_SECOND:
            self._announced_at = now
        for call in self._live:
            requests, known = call.requests, call.num_tokens
            call.num_tokens = sum(len(request.tokens) for request in requests)
            generated += call.num_tokens - known
            if call.num_tokens and not known:
                self._metrics.first_token_seconds.observe(now - call.arrived)
            if call.is_abandoned:
                self._engine.abort(requests)
            has_ended = all(request.finished for request in requests)
            has_failed = any(request.error for request in requests)
            has_news = call.streams and call.num_tokens > call.num_announced
            if has_ended or has_failed or (has_news and (streams_are_due or not known)):
                call.num_announced = call.num_tokens
                changed.append(call)
            if not has_ended:
                live.append(call)
        self._live = live
        self._metrics.generated_tokens.inc(generated)
        self._wake(changed)

    def _wake(self, calls: list[Call]) -> None:
        def set_events() -> None:
            for call in calls:
                call.changed.set()

        if calls and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(set_events)
