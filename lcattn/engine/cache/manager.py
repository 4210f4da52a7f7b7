"""The KV cache manager: a pool for each group of layers, and each request's pages in all of them.

The scheduler speaks of tokens. Which pages those take is decided here, from the layers' specs,
and which snapshots if some layers are recurrent.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.engine.cache.offload import Offloader
from lcattn.engine.cache.page_pool import (
    DOCUMENT_TOKENS,
    CountChain,
    OnEvict,
    Origin,
    PagePool,
    PageTable,
    Use,
    pages_for,
)
from lcattn.engine.cache.snapshots import SequenceSnapshots, SnapshotPool, StateMoves
from lcattn.engine.cache.tiers import Group, Key
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.request import Request

_STEPS_TO_LOOK_AHEAD = 8
"""How far a request that has begun searches past pages that a window has freed."""


class CacheManager:
    def __init__(self, memory: MemoryPlan, offloader: Offloader) -> None:
        self.memory, self.offloader = memory, offloader

        def on_evict(group: Group) -> OnEvict:
            return lambda n, page_hash, *rest: offloader.evicted(n, Key(group, page_hash), *rest)

        sizes, cp = enumerate(memory.num_pages), memory.config.cp
        self.pools = [PagePool(count, cp, on_evict(group)) for group, count in sizes]
        self.snapshots = SnapshotPool(memory.config.num_snapshots, on_evict(None))

    @property
    def usage(self) -> float:
        """The share of the fullest pool that requests hold."""
        return max(1 - pool.available / pool.num_pages for pool in self.pools)

    def grow(self, memory: MemoryPlan) -> None:
        self.memory = memory
        for pool, count in zip(self.pools, memory.num_pages, strict=True):
            pool.grow(count)

    def evict_idle(self) -> None:
        self.snapshots.evict_idle()
        for pool in self.pools:
            pool.evict_idle()

    def has_page(self, page_hash: bytes) -> bool:
        return any(pool.origin(page_hash) is not None for pool in self.pools)

    def pages_to_keep(self, new: Sequence[Request]) -> list[int]:
        """If `new` brings a document, the cached pages in each group that it might evict."""
        plans = {request.plan for request in new}
        before_end = (x.page_hashes[: 1 - DOCUMENT_TOKENS // PAGE_SIZE] for x in plans)
        if all(self.has_page(hashes[-1]) for hashes in before_end if hashes):
            return [0] * len(self.pools)
        own = set().union(*(plan.page_hashes for plan in plans))
        windows = map(new[0].plan.policy.window, self.memory.config.cache_groups)
        return [0 if x else pool.num_idle(own) for pool, x in zip(self.pools, windows, strict=True)]

    def admit(
        self, running: Iterable["SequenceCache"], waiting: Iterable[tuple[Request, int]]
    ) -> Iterator["SequenceCache"]:
        """Gives requests their pages, in order, until one does not fit.

        `waiting` has each with the tokens to prefill. A window takes its pages as it moves, so
        those are only kept free.
        """
        claims = None
        for request, prefill_end in waiting:
            if claims is None:
                nothing = [[0] * len(self.pools)] * 2
                claims = np.sum([nothing, *(x.claims() for x in running)], axis=0)
            new = SequenceCache(request, self)
            ends = [0 if table.window else prefill_end for table in new.tables]
            costs = [table.cost(end) for table, end in zip(new.tables, ends, strict=True)]
            own, in_step = claims + new.claims(prefill_end)
            needed = costs + own + np.minimum(in_step, self.memory.pages_of_step(request))
            if (needed > [pool.available for pool in self.pools]).any():
                return
            for table, end in zip(new.tables, ends, strict=True):
                table.hold(0, end)
            claims += new.claims()
            yield new


class SequenceCache:
    """A request's page table in each group, and the pages that it can take over from others."""

    def __init__(self, request: Request, manager: CacheManager) -> None:
        self._plan, memory = request.plan, manager.memory
        self.request, self._cp = request, memory.config.cp
        between_steps = memory.most_pages(request, step=1)
        self._between_steps = between_steps.tolist()
        self._in_step = (memory.most_pages(request) - between_steps).tolist()
        self._offloader = manager.offloader
        self.use = Use(time.time_ns(), self._plan.last_page >= DOCUMENT_TOKENS)
        self.is_for_disk = self._offloader.tiers.disk is not None and self._plan.is_portable
        self._writes_to_disk = self.is_for_disk and self.use.is_document
        self._answer_hashes: list[bytes] = []  # from the prompt's last page on
        self.tables = [
            PageTable(pool, window, self._plan.page_hashes, request.max_length, self.use)
            for pool, window in zip(manager.pools, memory.windows(request), strict=True)
        ]
        pool = manager.snapshots
        self.snapshots = SequenceSnapshots(self._plan, pool, self.use) if pool.size else None

    def claims(self, prefill_end: int = 0) -> list[list[int]]:
        """The pages to keep free in each group: for it alone, and for a chunk while it runs.

        For it alone that is its next page, or all of a window.
        """
        own = []
        for table, most in zip(self.tables, self._between_steps, strict=True):
            held = max(table.num_held, 0 if table.window else pages_for(prefill_end))
            more = max(most - self._cp.most_held(held, PAGE_SIZE), 0)
            own.append(more if table.window else min(more, 1))
        return [own, self._in_step]

    def holds(self, token: int) -> bool:
        return all(table.pages[token // PAGE_SIZE] for table in self.tables)

    def hold(self, start: int, end: int) -> bool:
        """Takes what tokens `[start, end)` read and write, unless some pool has too little."""
        self.release_outside_windows(start)
        if not all(table.has_room(start, end) for table in self.tables):
            return False
        for table in self.tables:
            table.hold(start, end)
        return True

    def release_outside_windows(self, start: int) -> None:
        for table in self.tables:
            table.release_outside_window(start)

    def release(self) -> None:
        if self.snapshots is not None:
            self.snapshots.release()
        for table in self.tables:
            table.release()

    def mark_filled(self, start: int, end: int, counts: CountChain) -> None:
        """Offers the pages of a scheduled chunk to other requests.

        They may be read from this step on, because the device runs its steps in order.
        """
        hashes = self._plan.page_hashes
        places = range(start // PAGE_SIZE, min(end // PAGE_SIZE, len(hashes)))
        for place in places:
            share = ((place + 1) * PAGE_SIZE - start) / (end - start)
            origin = Origin(start, places[-1], hashes[places[-1]], counts._replace(share=share))
            self._offer(place, hashes[place], origin)

    def before_writing(self, start: int, end: int) -> None:
        """For scheduled tokens, whose pages may still have the content of evicted ones."""
        places = slice(start // PAGE_SIZE, pages_for(end))
        self._offloader.before_writing(
            [(n, page) for n, x in enumerate(self.tables) for page in x.pages[places].tolist()]
        )

    def move_states(self, start: int, end: int) -> StateMoves | None:
        """For a scheduled chunk."""
        if self.snapshots is None:
            return None
        moves = self.snapshots.advance(start, end)
        for position, slot in moves.snapshots.items():
            self._offloader.before_writing([(None, slot)])
            if self._writes_to_disk:
                place = position // PAGE_SIZE - 1
                key = Key(None, self._plan.page_hashes[place])
                self._offloader.filled(slot, key, None, self.use.of(place))
        return moves

    def offer_answer(self, end: int, counts: CountChain) -> int | None:
        """Offers the pages up to a decode that starts a new one, for the next turn of a chat.

        Returns the slot that the recurrent state is to be copied to before that decode, if any.
        """
        plan, hashes = self._plan, self._answer_hashes
        if not plan.shares_answer:
            return None
        for place in range(len(plan.page_hashes) + len(hashes), end // PAGE_SIZE):
            start, before = place * PAGE_SIZE, hashes or plan.page_hashes
            tokens = self.request.token_ids(start, start + PAGE_SIZE)
            hashes.append(plan.hash_after(before[-1] if before else None, tokens))
            self._offer(place, hashes[-1], Origin(start, place, hashes[-1], counts))
        if self.snapshots is None:
            return None
        if (slot := self.snapshots.add_in_answer(end, hashes[-1])) is not None:
            self._offloader.before_writing([(None, slot)])
        return slot

    def skip_cached(self, position: int) -> tuple[int, CountChain] | None:
        """Takes over at the furthest token for which every group has all that is still read."""
        points = [position, *self.resume_points(position, self.is_on_device)]
        if self.snapshots is not None and points[1:]:
            self.snapshots.want(points[-1])  # The prompts part here, and later ones may too.
            points[1:] = filter(self.snapshots.has, points[1:])
        end = points[-1]
        if end > position and (start := self._start_of_evicted_chunk(end)) in points:
            end = start
        # `hold` frees what lies behind, which only a request that is sure to move can spare.
        if end == position or not all(table.has_room(end, end) for table in self.tables):
            return None
        self.hold(end, end)
        if self.snapshots is not None:
            self.snapshots.take_over(end)
        if self._writes_to_disk:
            self._store_left_out(range(position // PAGE_SIZE, end // PAGE_SIZE))
        return end, self._origin_before(end).counts

    def is_on_device(self, group: int, place: int) -> bool:
        return self.tables[group].pool.origin(self._plan.page_hashes[place]) is not None

    def resume_points(self, position: int, has: Callable[[int, int], bool]) -> Iterator[int]:
        """Those past `position`. `has` is given a group and a place."""
        plan = self._plan
        horizon = plan.last_page
        if position > 0:
            horizon = min(horizon, position + _STEPS_TO_LOOK_AHEAD * plan.step)
        may_miss = [table.pages_outside_window(horizon) for table in self.tables]
        last_missing: dict[PageTable, int] = {}
        for place in range(position // PAGE_SIZE, len(plan.page_hashes)):
            for group, (table, gap) in enumerate(zip(self.tables, may_miss, strict=True)):
                if not has(group, place):
                    if place not in gap:
                        return
                    last_missing[table] = place
            end = (place + 1) * PAGE_SIZE
            if end in plan.resume_points and all(
                missing in table.pages_outside_window(end)
                for table, missing in last_missing.items()
            ):
                yield end

    def _offer(self, place: int, page_hash: bytes, origin: Origin) -> None:
        for group, table in enumerate(self.tables):
            page = int(table.pages[place])
            is_offered = page and table.pool.mark_filled(page, page_hash, origin)
            if is_offered and self.is_for_disk and place not in table.pages_of_no_question():
                if self._writes_to_disk:
                    self._offloader.filled(page, Key(group, page_hash), origin, self.use.of(place))
                else:
                    self._offloader.leave_out(page, Key(group, page_hash))

    def _store_left_out(self, places: range) -> None:
        """Shorter prompts may have computed a document's start, such as a chat's first turns."""
        for (group, table), place in itertools.product(enumerate(self.tables), places):
            page, key = int(table.pages[place]), Key(group, self._plan.page_hashes[place])
            if self._offloader.was_left_out(page, key):
                origin = table.pool.origin(key.page_hash)
                self._offloader.filled(page, key, origin, self.use.of(place))

    def _start_of_evicted_chunk(self, position: int) -> int:
        """A chunk that has lost some of its pages is run again whole, to round as it did before."""
        hashes, origin = self._plan.page_hashes, self._origin_before(position)
        went_further = position // PAGE_SIZE <= origin.last_place < len(hashes)
        lost = went_further and hashes[origin.last_place] == origin.last_hash
        return origin.start if lost else position

    def _origin_before(self, position: int) -> Origin:
        origin = self.tables[0].pool.origin(self._plan.page_hashes[position // PAGE_SIZE - 1])
        assert origin is not None
        return origin
