"""Host-side bookkeeping of the cache's pages."""

import collections
import dataclasses
import heapq
from collections.abc import Sequence
from typing import NamedTuple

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


class Origin(NamedTuple):
    """How a page was filled."""

    start: int  # the first token of that step
    last_place: int  # its last whole page
    last_key: bytes
    pairs: np.ndarray  # [2]: the pairs computed and possible, in the prompt up to this page's end


@dataclasses.dataclass
class _Page:
    key: bytes | None
    users: int = 1
    origin: Origin | None = None


class PagePool:
    """Counts each page's users. A filled page with none is kept until its room is needed."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = 0
        self._free: list[int] = []
        self._pages: dict[int, _Page] = {}
        self._by_key: dict[bytes | None, int] = {}
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()
        self.grow(num_pages)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def grow(self, num_pages: int) -> None:
        self._free += range(RESERVED + self.num_pages, RESERVED + num_pages)
        self.num_pages = num_pages

    def in_use(self, key: bytes) -> bool:
        return key in self._by_key and self._by_key[key] not in self._idle

    def origin(self, key: bytes) -> Origin | None:
        """None unless the page with this key holds its keys and values."""
        return self._pages[self._by_key[key]].origin if key in self._by_key else None

    def mark_filled(self, key: bytes, origin: Origin) -> None:
        self._pages[self._by_key[key]].origin = origin

    def acquire(self, keys: Sequence[bytes | None]) -> list[int]:
        """The page with each key, or a new one. None asks for a private page."""
        found = [self._by_key.get(key) for key in keys]
        for page in filter(None, found):
            self._idle.pop(page, None)
            self._pages[page].users += 1
        while len(self._free) < found.count(None):
            self._forget(self._idle.popitem(last=False)[0])
        # The lowest first, which keeps a prompt's pages adjacent and its tiles in one piece.
        return [page or self._new(key) for page, key in zip(found, keys, strict=True)]

    def release(self, page: int) -> None:
        self._pages[page].users -= 1
        if self._pages[page].users == 0:
            if self._pages[page].origin is None:
                self._forget(page)
            else:
                self._idle[page] = None

    def forget_idle(self) -> None:
        while self._idle:
            self._forget(self._idle.popitem()[0])

    def _new(self, key: bytes | None) -> int:
        page = heapq.heappop(self._free)
        self._pages[page] = _Page(key)
        if key is not None:
            self._by_key[key] = page
        return page

    def _forget(self, page: int) -> None:
        self._by_key.pop(self._pages.pop(page).key, None)
        heapq.heappush(self._free, page)


class PageTable:
    """The pages of one sequence, by their place in it. The first of them have `keys`."""

    def __init__(
        self, pool: PagePool, window: SlidingWindow | None, keys: Sequence[bytes], length: int
    ) -> None:
        self._pool, self._window, self._keys = pool, window, keys
        self.pages = np.zeros(pages_for(length), np.int32)
        if window is None:
            self._hold(np.arange(len(self.pages)))

    def forgotten(self, start: int) -> range:
        """The places that no token from `start` on reads."""
        if self._window is None:
            return range(0)
        oldest = (start - self._window.window - _TILE_OVERHANG) // PAGE_SIZE
        return range(_sink_pages(self._window), oldest)

    def prepare(self, start: int, end: int) -> None:
        """Holds what tokens `[start, end)` read and write, first freeing what left the window."""
        if self._window is not None:
            gap = self.forgotten(start)
            self._drop(gap.start + np.flatnonzero(self.pages[gap.start : max(gap.stop, 0)]))
            last = pages_for(end)
            self._hold(np.r_[: min(gap.start, last), max(gap.start, gap.stop) : last])

    def release(self) -> None:
        # Pages are evicted in this order, so a document loses its end before its start.
        self._drop(np.flatnonzero(self.pages)[::-1])

    def _hold(self, places: np.ndarray) -> None:
        places = places[self.pages[places] == 0]
        keys = [self._keys[n] if n < len(self._keys) else None for n in places.tolist()]
        self.pages[places] = self._pool.acquire(keys)

    def _drop(self, places: np.ndarray) -> None:
        for page in self.pages[places].tolist():
            self._pool.release(page)
        self.pages[places] = 0
