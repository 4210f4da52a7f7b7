"""A sequence's pages in one group of layers. Under a window it frees those that it has passed."""

from collections.abc import Sequence

import numpy as np

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.parallel.context_parallel import ContextParallel
from lcattn.attn.patterns.base import Window
from lcattn.engine.cache.page_pool import PagePool, Wanted
from lcattn.pallas_kernels.plan import MAX_OVERHANG

_QUESTION_TOKENS = 4096
"""Prompts about one document are taken to differ within this many tokens of their ends."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def most_pages(length: int, window: Window | None, step: int, cp: ContextParallel) -> int:
    """The most pages that a sequence of `length` tokens holds at once on one device."""
    whole = cp.most_held(pages_for(length), PAGE_SIZE)
    if window is None:
        return whole
    # The slots that a tile overhangs must stay the sequence's own, or another sequence's NaN could
    # reach it through a weight of zero.
    recent = pages_for(MAX_OVERHANG + window.size + step) + 1
    return min(whole, sum(cp.most_held(n, PAGE_SIZE) for n in (_sink_pages(window), recent)))


def _sink_pages(window: Window) -> int:
    return pages_for(window.sinks + MAX_OVERHANG) if window.sinks else 0


class PageTable:
    """The pages of one sequence, by their place in it. The first of them have `hashes`."""

    def __init__(
        self, pool: PagePool, window: Window | None, hashes: Sequence[bytes], length: int
    ) -> None:
        self.pool, self.window, self._hashes = pool, window, hashes
        self.pages = np.zeros(pages_for(length), np.int32)
        self.num_held = 0

    def on_devices(self, width: int) -> np.ndarray:
        """The first `width` pages, each by its number on the device that holds it."""
        count = self.pool.cp.count
        return self.pages[:width] if count == 1 else self.pages[:width] // count

    def pages_outside_window(self, start: int) -> range:
        """The places that no token from `start` on reads."""
        if self.window is None:
            return range(0)
        first = _sink_pages(self.window)
        return range(first, max(first, (start - self.window.size - MAX_OVERHANG) // PAGE_SIZE))

    def cost(self, end: int) -> int:
        """What it would take from a device, at most, to hold every page up to token `end`."""
        return max(self.pool.costs(self._wanted(self._missing(0, end))))

    def has_room(self, start: int, end: int) -> bool:
        return self.pool.has_room(self._wanted(self._missing(start, end)))

    def hold(self, start: int, end: int) -> None:
        """Takes the pages that tokens `[start, end)` read and write."""
        places = self._missing(start, end)
        self.pages[places] = self.pool.acquire(self._wanted(places))
        self.num_held += len(places)

    def release_outside_window(self, start: int) -> None:
        """Another prompt can only take over with a whole window before it, so the pages that the
        next question would need outlast the rest."""
        gap = self.pages_outside_window(start)
        places = gap.start + np.flatnonzero(self.pages[gap.start : gap.stop])
        if len(places):
            needed = self.pages_outside_window(
                len(self._hashes) * PAGE_SIZE - _QUESTION_TOKENS
            ).stop
            self._drop(places[places < needed], evict_first=True)
            self._drop(places[places >= needed])

    def release(self) -> None:
        # Pages are evicted in this order, so a document loses its end before its start.
        self._drop(np.flatnonzero(self.pages)[::-1])

    def _missing(self, start: int, end: int) -> np.ndarray:
        places, gap = (
            np.flatnonzero(self.pages[: pages_for(end)] == 0),
            self.pages_outside_window(start),
        )
        return places[(places < gap.start) | (places >= gap.stop)]

    def _wanted(self, places: np.ndarray) -> Wanted:
        hashes = [self._hashes[n] if n < len(self._hashes) else None for n in places.tolist()]
        return list(zip(self.pool.cp.owner(places * PAGE_SIZE).tolist(), hashes, strict=True))

    def _drop(self, places: np.ndarray, *, evict_first: bool = False) -> None:
        for page in self.pages[places].tolist():
            self.pool.release(page, evict_first=evict_first)
        self.pages[places] = 0
        self.num_held -= len(places)
