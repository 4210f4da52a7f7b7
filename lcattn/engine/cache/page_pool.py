"""The pages of one group of layers, on the host: their pool, and each sequence's table of them."""

import collections
import dataclasses
import heapq
import operator
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.parallel.context_parallel import ContextParallel
from lcattn.attn.patterns.base import Window
from lcattn.attn.planning.planner import NUM_COUNTS, Counts
from lcattn.pallas_kernels.plan import MAX_OVERHANG

RESERVED = 1
"""A device's page 0 is never written. Table entries with no page of their own point to it."""

type Wanted = Sequence[tuple[int, bytes | None]]
"""The device and the hash of some pages. None asks for a private page."""


class CountChain(NamedTuple):
    """The `Counts` of a prompt so far, as a chain with a link for each chunk.

    A chunk's pages are offered to other requests before the device has sent its counts.
    """

    before: "CountChain | None"
    of_chunk: np.ndarray  # filled in when the step's results arrive
    share: float = 1.0  # how much of the chunk is meant

    def total(self) -> Counts:
        total = np.zeros(NUM_COUNTS)
        link: CountChain | None = self
        while link is not None:
            total += link.of_chunk * link.share
            link = link.before
        return Counts(*total.tolist())


class Origin(NamedTuple):
    """How a page was filled."""

    start: int  # the first token of that chunk
    last_place: int  # its last whole page
    last_hash: bytes
    counts: CountChain  # up to this page's end


@dataclasses.dataclass
class _Page:
    hash: bytes | None
    users: int = 1
    origin: Origin | None = None
    last_use: int | None = None  # if it is a document's


type OnEvict = Callable[[int, bytes, Origin | None, int], None]
"""Is given the number, the hash, the origin and the last use of a document's page or snapshot."""


class PagePool:
    """Counts each page's users. A filled page with none is kept until its room is needed.

    Each of N devices has `num_pages`, and a page's place in its sequence says which one holds it.
    The pool's page `n` is page `n // N` of device `n % N`.
    """

    def __init__(self, num_pages: int, cp: ContextParallel, on_evict: OnEvict) -> None:
        self.num_pages, self.cp, self._on_evict = 0, cp, on_evict
        self._pages: dict[int, _Page] = {}
        self._by_hash: dict[bytes | None, int] = {}
        self._free: list[list[int]] = [[] for _ in range(cp.count)]
        self._idle = [collections.OrderedDict[int, None]() for _ in range(cp.count)]
        self.grow(num_pages)

    @property
    def available(self) -> int:
        """On the fullest device."""
        return min(self._room())

    def grow(self, num_pages: int) -> None:
        numbers = range(RESERVED + self.num_pages, RESERVED + num_pages)
        for device, free in enumerate(self._free):
            free += [n * self.cp.count + device for n in numbers]
        self.num_pages = num_pages

    def costs(self, wanted: Wanted) -> list[int]:
        """What `acquire` would take from each device. Idle hits cost as much as misses."""
        costs = [0] * self.cp.count
        for device, page_hash in wanted:
            page = self._by_hash.get(page_hash)
            costs[device] += page is None or page in self._idle[device]
        return costs

    def has_room(self, wanted: Wanted) -> bool:
        return all(map(operator.le, self.costs(wanted), self._room()))

    def origin(self, page_hash: bytes) -> Origin | None:
        """None unless a step that fills the page with this hash has been scheduled."""
        page = self._by_hash.get(page_hash)
        return None if page is None else self._pages[page].origin

    def num_idle(self, apart_from: Container[bytes | None]) -> int:
        """On the device with the most."""
        return max(sum(self._pages[x].hash not in apart_from for x in idle) for idle in self._idle)

    def mark_filled(self, page: int, page_hash: bytes, origin: Origin) -> bool:
        """A private page takes the hash, unless another page has it."""
        if self._by_hash.setdefault(page_hash, page) != page:
            return False
        self._pages[page].hash, self._pages[page].origin = page_hash, origin
        return True

    def acquire(self, wanted: Wanted) -> list[int]:
        """The page with each hash, or a new one."""
        found = [self._by_hash.get(page_hash) for _, page_hash in wanted]
        missing = [0] * self.cp.count
        for page, (device, _) in zip(found, wanted, strict=True):
            if page is None:
                missing[device] += 1
            else:
                self._idle[device].pop(page, None)
                self._pages[page].users += 1
        for free, idle, count in zip(self._free, self._idle, missing, strict=True):
            while len(free) < count:
                self._evict(idle.popitem(last=False)[0])
        # The lowest first, which keeps a prompt's pages adjacent and its tiles in one piece.
        return [page or self._new(*x) for page, x in zip(found, wanted, strict=True)]

    def release(self, page: int, last_use: int | None, *, evict_first: bool = False) -> None:
        self._pages[page].users -= 1
        self._pages[page].last_use = last_use or self._pages[page].last_use
        if self._pages[page].users > 0:
            return
        if self._pages[page].origin is None:
            self._evict(page)
            return
        idle = self._idle[page % self.cp.count]
        idle[page] = None
        idle.move_to_end(page, last=not evict_first)

    def evict_idle(self) -> None:
        for idle in self._idle:
            while idle:
                self._evict(idle.popitem()[0])

    def _room(self) -> list[int]:
        return [len(free) + len(idle) for free, idle in zip(self._free, self._idle, strict=True)]

    def _new(self, device: int, page_hash: bytes | None) -> int:
        page = heapq.heappop(self._free[device])
        self._pages[page] = _Page(page_hash)
        if page_hash is not None:
            self._by_hash[page_hash] = page
        return page

    def _evict(self, page: int) -> None:
        evicted = self._pages.pop(page)
        self._by_hash.pop(evicted.hash, None)
        if evicted.hash and evicted.origin and evicted.last_use:
            self._on_evict(page, evicted.hash, evicted.origin, evicted.last_use)
        heapq.heappush(self._free[page % self.cp.count], page)


_QUESTION_TOKENS = 4096
"""Prompts about one document are taken to differ within this many tokens of their ends."""


DOCUMENT_TOKENS = 2048
"""A prompt this long is a document: the cache grows for it, and the other tiers take it."""


class Use(NamedTuple):
    """When a sequence was admitted. Its start counts as newer, since the rest needs it."""

    time: int  # in nanoseconds
    is_document: bool

    def of(self, place: int) -> int:
        return self.time - 1000 * place

    def for_host(self, place: int) -> int | None:
        return self.of(place) if self.is_document else None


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
        self, pool: PagePool, window: Window | None, hashes: Sequence[bytes], length: int, use: Use
    ) -> None:
        self.pool, self.window, self._hashes, self._use = pool, window, hashes, use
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

    def pages_of_no_question(self) -> range:
        """The places that no other question on this prompt's document would read."""
        return self.pages_outside_window(len(self._hashes) * PAGE_SIZE - _QUESTION_TOKENS)

    def cost(self, end: int) -> int:
        """What it would take from a device, at most, to hold every page up to token `end`."""
        return max(self.pool.costs(self.wanted(self._missing(0, end))))

    def has_room(self, start: int, end: int) -> bool:
        return self.pool.has_room(self.wanted(self._missing(start, end)))

    def hold(self, start: int, end: int) -> None:
        """Takes the pages that tokens `[start, end)` read and write."""
        places = self._missing(start, end)
        self.pages[places] = self.pool.acquire(self.wanted(places))
        self.num_held += len(places)

    def release_outside_window(self, start: int) -> None:
        """Another prompt can only take over with a whole window before it, so the pages that the
        next question would need outlast the rest."""
        gap = self.pages_outside_window(start)
        places = gap.start + np.flatnonzero(self.pages[gap.start : gap.stop])
        if len(places):
            needed = self.pages_of_no_question().stop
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

    def wanted(self, places: np.ndarray) -> Wanted:
        hashes = [self._hashes[n] if n < len(self._hashes) else None for n in places.tolist()]
        return list(zip(self.pool.cp.owner(places * PAGE_SIZE).tolist(), hashes, strict=True))

    def _drop(self, places: np.ndarray, *, evict_first: bool = False) -> None:
        for place, page in zip(places.tolist(), self.pages[places].tolist(), strict=True):
            last_use = None if evict_first else self._use.for_host(place)
            self.pool.release(page, last_use, evict_first=evict_first)
        self.pages[places] = 0
        self.num_held -= len(places)
