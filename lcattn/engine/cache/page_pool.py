"""The pages of one group of layers, on the host: who uses each, and its hash for prefix reuse."""

import collections
import dataclasses
import heapq
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lcattn.attn.parallel.context_parallel import ONE_DEVICE, ContextParallel
from lcattn.attn.planning.planner import NUM_COUNTS, Counts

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


class PagePool:
    """Counts each page's users. A filled page with none is kept until its room is needed.

    Each of N devices has `num_pages`, and a page's place in its sequence says which one holds it.
    The pool's page `n` is page `n // N` of device `n % N`.
    """

    def __init__(self, num_pages: int, cp: ContextParallel = ONE_DEVICE) -> None:
        self.num_pages, self.cp = 0, cp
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

    def mark_filled(self, page_hash: bytes, origin: Origin) -> None:
        self._pages[self._by_hash[page_hash]].origin = origin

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

    def release(self, page: int, *, evict_first: bool = False) -> None:
        self._pages[page].users -= 1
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
        self._by_hash.pop(self._pages.pop(page).hash, None)
        heapq.heappush(self._free[page % self.cp.count], page)
