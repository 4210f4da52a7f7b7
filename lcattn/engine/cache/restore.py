"""Brings a request's prefix back from the host and disk tiers, a part before each step.

It only fills the device's cache. The request then takes over there, as after any other hit.
"""

import bisect
import itertools

import numpy as np

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.engine.cache.manager import SequenceCache
from lcattn.engine.cache.offload import Offloader
from lcattn.engine.cache.tiers import DEVICE, Group, Key, Loaded


class Restore:
    def __init__(self, cache: SequenceCache, offloader: Offloader) -> None:
        self._cache, self._offloader, self._tiers = cache, offloader, offloader.tiers
        self._hashes = cache.request.plan.page_hashes
        self._missing: dict[Group, list[int]] | None = None  # the places to load, in order
        self._sources: dict[int, str] = {}  # the tier of each place that was loaded
        self.is_done = False

    def advance(self) -> bool:
        """Loads what this step has room for. Returns whether that has completed a prefix."""
        while not self.is_done:
            if self._missing is None:
                self._missing = self._find_missing()
            if not self._missing:
                self.is_done = True
                return bool(self._sources)
            if self._offloader.bytes_to_load <= 0:
                break
            self._load_some(self._missing)
        return False

    def count_hit(self, start: int, end: int) -> None:
        """Notes that the request has taken over the tokens `[start, end)`."""
        cache, hashes, hits = self._cache, self._hashes, self._tiers.hit_tokens
        places = range(start // PAGE_SIZE, end // PAGE_SIZE)
        hits[DEVICE] += end - start
        if loaded := sorted(self._sources):
            for place in places:  # A page outside every window counts with those that follow.
                is_read = any(place not in x.pages_outside_window(end) for x in cache.tables)
                following = loaded[min(bisect.bisect_left(loaded, place), len(loaded) - 1)]
                tier = self._sources.get(place, DEVICE) if is_read else self._sources[following]
                hits[DEVICE] -= PAGE_SIZE
                hits[tier] += PAGE_SIZE
            self._sources = {}
        if cache.is_for_disk:
            used = [(None, places[-1])] if cache.snapshots else []
            pages = itertools.product(range(len(cache.tables)), places)
            use, pairs = cache.use, itertools.chain(pages, used)
            last_uses = ((Key(group, hashes[place]), use.of(place)) for group, place in pairs)
            self._tiers.touch(hashes[places[-1]], last_uses)

    def _find_missing(self) -> dict[Group, list[int]]:
        """Windows and the snapshot come last, since the request does not hold those."""
        cache, hashes, snapshots = self._cache, self._hashes, self._cache.snapshots
        if not hashes:
            return {}
        self._offloader.save_evicted(set(hashes))
        if self._tiers.is_empty:
            return {}

        def has(group: Group, place: int) -> bool:
            key = Key(group, hashes[place])
            return self._is_loaded(group, place) or self._tiers.has(key, on_disk=cache.is_for_disk)

        points = list(cache.resume_points(0, has))
        if snapshots is not None and points:
            snapshots.want(points[-1])
        usable = (x for x in reversed(points) if not snapshots or has(None, x // PAGE_SIZE - 1))
        if not (end := next(usable, 0)):
            return {}
        wanted: dict[Group, list[int]] = {}
        for group, table in sorted(enumerate(cache.tables), key=lambda x: x[1].window is not None):
            gap = table.pages_outside_window(end)
            wanted[group] = [place for place in range(end // PAGE_SIZE) if place not in gap]
        wanted[None] = [end // PAGE_SIZE - 1] if snapshots else []
        missing = {x: [n for n in wanted[x] if not self._is_loaded(x, n)] for x in wanted}
        self._tiers.keep_on_host(
            (Key(group, hashes[n]), cache.use.of(n)) for group in missing for n in missing[group]
        )
        return {group: places for group, places in missing.items() if places}

    def _is_loaded(self, group: Group, place: int) -> bool:
        if group is not None:
            return self._cache.is_on_device(group, place)
        assert self._cache.snapshots is not None
        return self._cache.snapshots.has((place + 1) * PAGE_SIZE)

    def _load_some(self, missing: dict[Group, list[int]]) -> None:
        group, offloader = next(iter(missing)), self._offloader
        count = -(-offloader.bytes_to_load // offloader.device.size(group))
        places, later = (
            [x for x in missing[group][first : first + count] if not self._is_loaded(group, x)]
            for first in (0, count)
        )
        missing[group] = missing[group][count:]
        if not missing[group]:
            del missing[group]
        keys = ([Key(group, self._hashes[x]) for x in some] for some in (places, later))
        taken = offloader.take(group, *keys)
        found = {x: loaded for x, loaded in zip(places, taken, strict=True) if loaded}
        if len(found) < len(places):
            self._missing = None  # A shorter prefix may still be whole.
        if found and not self._put_on_device(group, found):
            self._missing = {}

    def _put_on_device(self, group: Group, found: dict[int, Loaded]) -> bool:
        """False if there is no room."""
        cache, contents = self._cache, list(found.values())
        if group is None:
            (place,), snapshots = found, cache.snapshots
            assert snapshots is not None
            if (slot := snapshots.add((place + 1) * PAGE_SIZE)) is None:
                return False
            self._offloader.load(None, [slot], contents)
        else:
            table = cache.tables[group]
            if not table.pool.has_room(wanted := table.wanted(np.array(list(found)))):
                return False
            self._offloader.load(group, pages := table.pool.acquire(wanted), contents)
            for page, (place, loaded) in zip(pages, found.items(), strict=True):
                assert loaded.origin is not None
                table.pool.mark_filled(page, self._hashes[place], loaded.origin)
                table.pool.release(page, cache.use.for_host(place))
        self._sources.update((place, loaded.tier) for place, loaded in found.items())
        return True
