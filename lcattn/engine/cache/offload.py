"""Decides when a replica's pages and snapshots are copied to the host and disk tiers, and back.

An evicted page keeps its content until it is written again. So copies are spread over the steps,
where they overlap with compute, and only a page that a step is about to write cannot wait. The
device runs copies and steps in the order in which they are asked for.
"""

import functools
import itertools
from collections.abc import Container, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy as np

from lcattn.engine.cache.page_pool import Origin
from lcattn.engine.cache.tiers import Entry, Group, Key, Loaded, Tiers

BYTES_IN_A_STEP = 2**28
"""The most that is loaded between two steps, so that other requests go on meanwhile."""

type Place = tuple[Group, int]
"""A page's number in its pool, or a snapshot's slot."""


class Device(Protocol):
    def size(self, group: Group) -> int:
        """The bytes of one page of all the group's layers."""

    def room_to_read(self) -> int:
        """The bytes that `read` can take without waiting for earlier copies."""

    def read(self, group: Group, numbers: Sequence[int]) -> list[Future[np.ndarray]]: ...

    def send(self, group: Group, row: np.ndarray) -> Any:
        """Makes a row ready for `write`. It is called from other threads."""

    def write(self, group: Group, numbers: Sequence[int], rows: Sequence[Any]) -> None: ...


class _Unsaved(NamedTuple):
    entry: Entry
    to_host: bool
    to_disk: bool


class Offloader:
    def __init__(self, tiers: Tiers, device: Device) -> None:
        self.tiers, self.device = tiers, device
        self.bytes_to_load = BYTES_IN_A_STEP  # what is left for this step
        self._unsaved: dict[Place, _Unsaved] = {}
        self._written_in: dict[Place, int] = {}
        self._fetched: dict[Key, Future[Loaded | None]] = {}  # prefetched for the next step
        self._left_out: dict[Place, Key] = {}
        self._step = 0

    @property
    def is_saving(self) -> bool:
        """Whether some pages have yet to start for the disk."""
        return any(x.to_disk for x in self._unsaved.values())

    def begin_step(self) -> None:
        if self.bytes_to_load == BYTES_IN_A_STEP:  # The last step loaded nothing.
            self._fetched = {}
        self._step, self.bytes_to_load = self._step + 1, BYTES_IN_A_STEP

    def filled(self, number: int, key: Key, origin: Origin | None, last_use: int) -> None:
        """For one that belongs on disk."""
        if self.tiers.has_on_disk(key):
            self.tiers.touch(key.page_hash, [(key, last_use)])
        else:
            entry = Entry(key, origin, last_use, self.device.size(key.group))
            self._unsaved[key.group, number] = _Unsaved(entry, to_host=False, to_disk=True)

    def leave_out(self, number: int, key: Key) -> None:
        """For a page that belongs on disk only once a document takes it over."""
        self._left_out[key.group, number] = key

    def was_left_out(self, number: int, key: Key) -> bool:
        """Also forgets it, so that only the first document to take it over writes it."""
        return self._left_out.pop((key.group, number), None) == key

    def evicted(self, number: int, key: Key, origin: Origin | None, last_use: int) -> None:
        if self.tiers.max_host_bytes:
            place, size = (key.group, number), self.device.size(key.group)
            to_disk = place in self._unsaved and self._unsaved[place].to_disk
            self._unsaved[place] = _Unsaved(Entry(key, origin, last_use, size), True, to_disk)

    def before_writing(self, places: Sequence[Place]) -> None:
        """For those that the step being scheduled writes."""
        self._save(places)
        self._written_in.update(dict.fromkeys(places, self._step))

    def save_some(self, *, is_idle: bool) -> None:
        """Starts the copies that there is room for. Only an idle engine waits for room."""
        if not self._unsaved or self.bytes_to_load < BYTES_IN_A_STEP:
            return  # Loading first leaves room on the host.
        room = BYTES_IN_A_STEP if is_idle else self.device.room_to_read()
        disk_room, places = self.tiers.room_to_write(wait=is_idle), []
        for place, (entry, _, to_disk) in self._unsaved.items():
            if room <= 0:
                break
            if not to_disk or (disk_room > 0 and self._has_counts(place)):
                places.append(place)
                room, disk_room = room - entry.size, disk_room - to_disk * entry.size
        self._save(places)

    def save_evicted(self, hashes: Container[bytes] | None = None) -> None:
        """Those with `hashes`, or all, so that they are found in the host tier."""
        evicted = ((place, x.entry.key) for place, x in self._unsaved.items() if x.to_host)
        self._save([place for place, key in evicted if hashes is None or key.page_hash in hashes])

    def forget_evicted(self) -> None:
        unsaved, self._fetched = self._unsaved.items(), {}
        self._unsaved = {place: x._replace(to_host=False) for place, x in unsaved if x.to_disk}

    def take(self, group: Group, keys: Sequence[Key], later: Sequence[Key]) -> list[Loaded | None]:
        """Takes `keys` out of their tiers. The `later` ones start on their way meanwhile."""
        size, send = self.device.size(group), functools.partial(self.device.send, group)
        futures = {
            x: self._fetched.get(x) or self.tiers.fetch(x, size, send) for x in (*keys, *later)
        }
        self._fetched = {key: futures[key] for key in later}
        self.bytes_to_load -= size * len(keys)
        self.tiers.remove_from_host(keys)
        return [futures[key].result() for key in keys]

    def load(self, group: Group, numbers: Sequence[int], found: Sequence[Loaded]) -> None:
        self._save([(group, number) for number in numbers])
        self.device.write(group, numbers, [x.content for x in found])

    def _has_counts(self, place: Place) -> bool:
        """Whether the results of the step that wrote it have come, which a file's header needs."""
        return self._written_in.get(place, -2) <= self._step - 2

    def _save(self, places: Iterable[Place]) -> None:
        unsaved = {x: self._unsaved.pop(x) for x in places if x in self._unsaved}
        # What this step was to put there is not there yet.
        unsaved = {x: y for x, y in unsaved.items() if self._written_in.get(x) != self._step}
        if not unsaved:
            return
        to_host = self.tiers.make_room_on_host(x.entry for x in unsaved.values() if x.to_host)
        room, to_disk = self.tiers.room_to_write(wait=False), set()
        for place, (entry, _, is_wanted) in unsaved.items():
            if is_wanted and room > 0 and self._has_counts(place):
                room -= entry.size
                to_disk.add(entry.key)

        wanted = to_host | to_disk
        kept = [(x.entry, number) for (_, number), x in unsaved.items() if x.entry.key in wanted]
        entries = []
        for group in {entry.key.group for entry, _ in kept}:
            own, numbers = zip(*(x for x in kept if x[0].key.group == group), strict=True)
            contents = self.device.read(group, numbers)
            entries += [x._replace(content=y) for x, y in zip(own, contents, strict=True)]
        self.tiers.add_to_host(x for x in entries if x.key in to_host)
        at_once = max(BYTES_IN_A_STEP // max((x.size for x in entries), default=1), 1)
        for some in itertools.batched((x for x in entries if x.key in to_disk), at_once):
            self.tiers.write(some)
