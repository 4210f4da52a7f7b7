"""Host-side bookkeeping of the cache's pages."""

import heapq

import numpy as np

from lcattn.attn.cache import PAGE_SIZE
from lcattn.attn.patterns import SlidingWindow
from lcattn.generation.programs import MAX_DECODE_STEPS

RESERVED = 1
"""Page 0 is never written. Table entries with no page of their own point to it."""

_TILE_OVERHANG = 192
"""A tile may read this far past the keys that it needs. Those slots must stay the sequence's own,
or another sequence's NaN could reach it through a weight of zero."""


def needed(length: int, window: SlidingWindow | None, step: int) -> int:
    """The most pages that a sequence of `length` tokens holds at once."""
    if window is None:
        return pages_for(length)
    recent = _TILE_OVERHANG + window.window + max(step, MAX_DECODE_STEPS)
    return min(pages_for(length), _sink_pages(window) + pages_for(recent) + 1)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def _sink_pages(window: SlidingWindow) -> int:
    return pages_for(window.sinks + _TILE_OVERHANG) if window.sinks else 0


class PagePool:
    """Hands out the lowest free page first, which keeps a prompt's pages adjacent in memory."""

    def __init__(self, num_pages: int) -> None:
        self.free = list(range(RESERVED, RESERVED + num_pages))

    def take(self) -> int:
        return heapq.heappop(self.free)

    def give_back(self, page: int) -> None:
        heapq.heappush(self.free, page)


class PageTable:
    """The pages of one sequence, by their place in it."""

    def __init__(self, pool: PagePool, window: SlidingWindow | None) -> None:
        self._pool, self._window = pool, window
        self._pages: dict[int, int] = {}

    def prepare(self, start: int, end: int) -> None:
        """Makes room for tokens `[start, end)`, first freeing what has left the window."""
        if self._window is not None:
            oldest = (start - self._window.window - _TILE_OVERHANG) // PAGE_SIZE
            for place in [n for n in self._pages if _sink_pages(self._window) <= n < oldest]:
                self._pool.give_back(self._pages.pop(place))
        for place in range(start // PAGE_SIZE, pages_for(end)):
            if place not in self._pages:
                self._pages[place] = self._pool.take()

    def release(self) -> None:
        while self._pages:
            self._pool.give_back(self._pages.popitem()[1])

    def row(self, width: int) -> np.ndarray:
        row = np.zeros(width, np.int32)
        row[list(self._pages)] = list(self._pages.values())
        return row
