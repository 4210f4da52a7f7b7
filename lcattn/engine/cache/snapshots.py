"""Snapshots of recurrent states, for prefix reuse.

A state cannot be cut back, so a prompt takes over only where another one has left a copy. Each
leaves one at its last page, and at 1, 4, 16... pages before that. So a prompt that differs only in
its last n tokens computes at most about 4n, and then leaves a copy just where the two part. An
answer leaves one at the end of its last whole page, for the next turn.
"""

import bisect
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.engine.cache.page_pool import OnEvict, Use
from lcattn.engine.scheduler.prefill_plan import PrefillPlan

ZEROS = 0
"""The slot that a sequence starts from. Those of the snapshots follow, and then the requests'."""


@dataclasses.dataclass
class _Snapshot:
    slot: int
    priority: int = 0
    last_use: int | None = None  # if it is a document's
    readers: int = 0  # the requests that have taken over from it, and have not yet run


class SnapshotPool:
    """Evicts by GreedyDual: the least recently used goes first, unless it saves many more tokens.

    So a stream of short prompts does not push out a long document's snapshots.
    """

    def __init__(self, size: int, on_evict: OnEvict) -> None:
        self.size, self._free, self._on_evict = size, list(range(size, ZEROS, -1)), on_evict
        self.by_hash: dict[bytes, _Snapshot] = {}
        self._clock = 0  # the priority of the last one evicted

    def add(
        self, page_hash: bytes, num_tokens: int, last_use: int | None, *, ages: bool = True
    ) -> int | None:
        """The slot for a new snapshot; None if it is there already, or none can be spared."""
        if page_hash in self.by_hash:
            return None
        if not self._free and (idle := self._idle()):
            evicted = min(idle, key=lambda x: self.by_hash[x].priority)
            self._clock = self.by_hash[evicted].priority if ages else self._clock
            self.evict(evicted)
        if not self._free:
            return None
        self.by_hash[page_hash] = _Snapshot(self._free.pop(), self._clock + num_tokens, last_use)
        return self.by_hash[page_hash].slot

    def read(self, page_hash: bytes, num_tokens: int, last_use: int | None) -> _Snapshot:
        snapshot = self.by_hash[page_hash]
        snapshot.priority, snapshot.readers = self._clock + num_tokens, snapshot.readers + 1
        snapshot.last_use = last_use or snapshot.last_use
        return snapshot

    def evict(self, page_hash: bytes) -> None:
        """Unless it is gone, or a request is about to read it."""
        if (snapshot := self.by_hash.get(page_hash)) is not None and not snapshot.readers:
            self._free.append(self.by_hash.pop(page_hash).slot)
            if snapshot.last_use:
                self._on_evict(snapshot.slot, page_hash, None, snapshot.last_use)

    def evict_idle(self) -> None:
        for page_hash in self._idle():
            self.evict(page_hash)

    def _idle(self) -> list[bytes]:
        return [page_hash for page_hash, x in self.by_hash.items() if not x.readers]


class StateMoves(NamedTuple):
    """What a chunk does with states, besides leaving its last one in the request's own slot."""

    source: int | None  # the slot to start from, if not that one
    snapshots: Mapping[int, int]  # the slot to copy the state to, by the tokens before it


class SequenceSnapshots:
    """The snapshot that a request starts from, and those that it is to leave."""

    def __init__(self, plan: PrefillPlan, pool: SnapshotPool, use: Use) -> None:
        self._plan, self._pool, self._use = plan, pool, use
        self._in_answer = b""  # the hash of the last one that it left there
        self._source: _Snapshot | None = None
        self._wanted: set[int] = set()
        points, back = sorted(plan.resume_points), 0
        while found := bisect.bisect(points, plan.last_page - back * PAGE_SIZE):
            self._wanted.add(points[found - 1])
            back = max(1, 4 * back)

    def has(self, position: int) -> bool:
        return self._hash(position) in self._pool.by_hash

    def want(self, position: int) -> None:
        self._wanted.add(position)

    def take_over(self, position: int) -> None:
        self.release()
        self._source = self._pool.read(self._hash(position), position, self._last_use(position))

    def advance(self, start: int, end: int) -> StateMoves:
        """For a scheduled chunk. The device runs chunks in order, so slots change hands at once."""
        source = self._source.slot if self._source else ZEROS if start == 0 else None
        self.release()
        ends = sorted(x for x in self._wanted if start < x <= end)
        slots = {x: self.add(x) for x in ends}
        return StateMoves(source, {x: slot for x, slot in slots.items() if slot is not None})

    def add(self, position: int) -> int | None:
        return self._pool.add(self._hash(position), position, self._last_use(position))

    def add_in_answer(self, position: int, page_hash: bytes) -> int | None:
        """It replaces the one before. These come too often to age the prompts' snapshots."""
        self._pool.evict(self._in_answer)
        slot = self._pool.add(page_hash, position - self._plan.last_page, None, ages=False)
        self._in_answer = b"" if slot is None else page_hash
        return slot

    def release(self) -> None:
        if self._source is not None:
            self._source.readers -= 1
        self._source = None

    def _last_use(self, position: int) -> int | None:
        return self._use.for_host(position // PAGE_SIZE - 1)

    def _hash(self, position: int) -> bytes:
        return self._plan.page_hashes[position // PAGE_SIZE - 1]
