"""The engine: takes requests, and advances them one dispatch at a time."""

import collections
from collections.abc import Sequence

import jax

from lcattn.attn.cache import PAGE_SIZE
from lcattn.generation import pages
from lcattn.generation.executor import Executor
from lcattn.generation.memory import Layout
from lcattn.generation.policy import is_sparse
from lcattn.generation.programs import MAX_DECODE_STEPS
from lcattn.generation.request import Request
from lcattn.generation.schedule import MAX_DENSE_END
from lcattn.generation.seat import Seat
from lcattn.models.decoder import Decoder
from lcattn.shapes import bucket


class Engine:
    """Continuous batching over a paged cache, with prompts sharing the pages they have in common.

    A request starts once every page that it can need is set aside, so none ever runs out. What is
    batched with what does not depend on cache hits, so a repeated call rounds as it did before.
    """

    def __init__(self, model: Decoder, layout: Layout, backend: str) -> None:
        self._executor = Executor(model, layout, backend)
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: dict[Request, Seat] = {}
        self.resize(layout, keep=False)

    @property
    def layout(self) -> Layout:
        return self._executor.layout

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def resize(self, layout: Layout, *, keep: bool) -> None:
        """Reallocates the cache. Running requests and kept prefixes need `keep`."""
        keep &= self._executor.cache is not None
        if not keep:
            for request in list(self._running):
                self.cancel(request)
            self.pool = pages.PagePool(0)
        self.pool.grow(layout.num_pages)
        with jax.set_mesh(layout.shards.mesh):
            self._executor.allocate(layout, keep)

    def add(self, request: Request) -> None:
        if request.max_length > self.layout.max_length:
            raise ValueError(
                f"{request.max_length:,} tokens are past this engine's {self.layout.max_length:,}"
            )
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Ends a request wherever it stands, and frees its pages."""
        if request.finish_reason is None:
            request.fail(RuntimeError("the request was interrupted"))
        if request in self._running:
            self._running.pop(request).table.release()

    def step(self, max_new_tokens: int = MAX_DECODE_STEPS) -> None:
        """Runs one prefill step if there is one to run, and otherwise one decode dispatch."""
        if self._executor.cache is None:  # An interrupted program took it along.
            self.resize(self.layout, keep=False)
        self._admit()
        seats, completed = list(self._running.values()), False
        try:
            with jax.set_mesh(self.layout.shards.mesh):
                if unfilled := [seat for seat in seats if not seat.request.prefilled]:
                    self._executor.prefill(*self._next_prefill(unfilled))
                elif seats:
                    self._executor.decode(seats, min(max_new_tokens, MAX_DECODE_STEPS))
            completed = True
        finally:
            for seat in seats:
                if seat.request.finish_reason is not None or not completed:
                    self.cancel(seat.request)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self.layout.max_running:
            request = self._waiting[0]
            if request.finish_reason is None:
                if not self._has_room(request):
                    return
                self._running[request] = Seat(request, self.pool, self.layout)
            self._waiting.popleft()

    def _has_room(self, request: Request) -> bool:
        layout = self.layout
        if layout.policy.window is not None:  # Its pages are taken as the window moves.
            return layout.pages_needed([*self._running, request]) <= layout.num_pages
        shared = sum(map(self.pool.in_use, request.schedule.keys))
        return pages.pages_for(request.max_length) - shared <= self.pool.available

    def _next_prefill(self, seats: Sequence[Seat]) -> tuple[list[Seat], int, int]:
        """The seats to run, and the rows and tokens that they are padded to.

        Long steps go first and alone. Single pages then go together, and last of all, last pages.
        """
        layout = self.layout
        for seat in seats:
            seat.catch_up()
            if size := self._size_if_long(seat):
                return [seat], 1, size

        def kind(seat: Seat) -> tuple:
            pattern = seat.schedule.pattern_at(seat.request.position)
            width = is_sparse(pattern) * seat.schedule.sparse_width
            return seat.request.position >= seat.schedule.last_page, width

        first = min(seats, key=lambda seat: kind(seat)[0])
        # Of the seats that are about to fill the same page, one is enough.
        alike: dict[object, Seat] = {}
        for seat in seats:
            if kind(seat) == kind(first):
                keys, place = seat.schedule.keys, seat.request.position // PAGE_SIZE
                alike.setdefault(keys[place] if place < len(keys) else seat, seat)
        pattern = first.schedule.pattern_at(first.request.position)
        num_rows = layout.page_rows(len(alike), pattern)
        return list(alike.values())[:num_rows], num_rows, PAGE_SIZE

    def _size_if_long(self, seat: Seat) -> int:
        """The padded size of the seat's next step, or 0 if it joins a batch of single pages."""
        (start, end), schedule, layout = seat.span, seat.schedule, self.layout
        most = bucket(layout.prefill_step)
        if seat.request.sampling is None:
            return bucket(end - start)
        if start >= schedule.last_page:
            return 0
        if layout.deterministic and not schedule.pattern_at(start).looks_ahead:
            # Another request may cut these pages differently, so they always run in one shape.
            return min(most, 2 * MAX_DENSE_END) if layout.policy.pattern.looks_ahead else most
        if end - start <= PAGE_SIZE and not layout.deterministic:
            return 0
        # Prompts between two powers of two then need one program for this step.
        return min(most, bucket(end - start + (end == schedule.last_page)))
