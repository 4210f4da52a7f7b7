"""What a running request holds, and how it takes up the pages that others have filled."""

import numpy as np

from lcattn.attn.cache import PAGE_SIZE
from lcattn.generation import pages
from lcattn.generation.memory import Layout
from lcattn.generation.request import Request


class Seat:
    def __init__(self, request: Request, pool: pages.PagePool, layout: Layout) -> None:
        self.request, self.schedule, self._pool = request, request.schedule, pool
        self._step, window = layout.prefill_step, layout.policy.window
        self.table = pages.PageTable(pool, window, self.schedule.keys, request.max_length)
        self.seen = np.zeros(layout.policy.config.vocab_size, bool)
        self.seen[request.prompt] = True

    @property
    def span(self) -> tuple[int, int]:
        """The tokens of the next prefill step."""
        return self.request.position, self.schedule.step_end(self.request.position, self._step)

    def catch_up(self) -> None:
        """Skips to the furthest point for which the pool has every page that is still read."""
        request, keys = self.request, self.schedule.keys
        position, last_missing = request.position, -1
        for place in range(position // PAGE_SIZE, len(keys)):
            end = (place + 1) * PAGE_SIZE
            if self._pool.origin(keys[place]) is None:
                # Only a request that has not begun looks past the pages that a window has freed.
                if request.position or place not in self.table.forgotten(self.schedule.last_page):
                    break
                last_missing = place
            elif end in self.schedule.resume_points and (
                last_missing < 0 or last_missing in self.table.forgotten(end)
            ):
                position = end
        if position > request.position and last_missing < 0:
            position = max(request.position, self._start_of_evicted_step(position))
        if position > request.position:
            origin = self._pool.origin(keys[position // PAGE_SIZE - 1])
            assert origin is not None
            request.cached_tokens += position - request.position
            request.position, request.pairs = position, origin.pairs
            self.table.prepare(position, position)

    def finish_step(self, pairs: np.ndarray) -> None:
        """Records the step of `span`, and offers its pages to other requests."""
        (start, end), request, keys = self.span, self.request, self.schedule.keys
        places = range(start // PAGE_SIZE, min(end // PAGE_SIZE, len(keys)))
        for place in places:
            so_far = request.pairs + pairs * ((place + 1) * PAGE_SIZE - start) / (end - start)
            origin = pages.Origin(start, places[-1], keys[places[-1]], so_far)
            self._pool.mark_filled(keys[place], origin)
        request.position, request.pairs = end, request.pairs + pairs

    def _start_of_evicted_step(self, position: int) -> int:
        """A step that has lost some of its pages is run again whole, to round as it did before."""
        keys, place = self.schedule.keys, position // PAGE_SIZE - 1
        origin = self._pool.origin(keys[place])
        assert origin is not None
        lost = place < origin.last_place < len(keys) and keys[origin.last_place] == origin.last_key
        can_start = origin.start == 0 or origin.start in self.schedule.resume_points
        return origin.start if lost and can_start else position
