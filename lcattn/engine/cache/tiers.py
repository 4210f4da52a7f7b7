"""Where pages and snapshots are kept off the device: host memory, and a folder on disk.

An engine's replicas share these. A page leaves the host tier when it returns to a device.
"""

import collections
import concurrent.futures
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from lcattn.checks import real_number
from lcattn.engine.cache import disk
from lcattn.engine.cache.page_pool import CountChain, Origin
from lcattn.engine.config import EngineArgs
from lcattn.files import local_path

DEVICE, HOST, DISK = TIERS = ("device", "host", "disk")
_SHARE_OF_FREE_MEMORY = 8
"""By default the host tier takes at most one part in this many, and so do the pages that wait to
be written."""
_MOST_DEFAULT_HOST_BYTES, _MOST_QUEUED_BYTES = 8 * 2**30, 2 * 2**30

_readers = ThreadPoolExecutor(12, "lcattn-read")
_writer = ThreadPoolExecutor(1, "lcattn-write")  # Python waits for it before it exits.

type Group = int | None
"""The number of a group of layers with pages, or None for the recurrent layers."""


class Key(NamedTuple):
    group: Group
    page_hash: bytes


class Entry(NamedTuple):
    key: Key
    origin: Origin | None  # None for a snapshot
    last_use: int
    size: int
    content: Any = None  # a Future of its bytes, once they have been asked of the device


class Loaded(NamedTuple):
    origin: Origin | None
    content: Any  # as it was sent to the device
    tier: str


class Tiers:
    def __init__(self, args: EngineArgs) -> None:
        """Checks the settings, and makes the folder."""
        self._host_setting = _as_bytes("host_cache_gib", args.host_cache_gib, above=None)
        disk_bytes = _as_bytes("cache_dir_gib", args.cache_dir_gib, above=0)
        if args.cache_dir is None and disk_bytes is not None:
            raise ValueError(f"cache_dir_gib={args.cache_dir_gib} needs a folder; set cache_dir")
        self._is_possible = jax.process_count() == args.pipeline_parallel == 1
        if not self._is_possible and (self._host_setting or args.cache_dir is not None):
            raise ValueError(
                f"cache_dir and host_cache_gib are for one process and one stage, and there are "
                f"{jax.process_count()} and {args.pipeline_parallel}; leave them out"
            )
        self.disk = None
        if args.cache_dir is not None:
            self.disk = disk.DiskCache(local_path(args.cache_dir), disk_bytes)
        self.max_host_bytes = self._max_queued_bytes = 0
        self.hit_tokens = dict.fromkeys(TIERS, 0)
        self._host: dict[Key, Entry] = {}
        self._identity, self._label = b"", ""
        self._writes = collections.deque[tuple[Future[None], int]]()
        self._last_touched: bytes | None = None

    def set_sizes(self, *, keeps_documents: bool) -> None:
        """Once the model has loaded. A job never returns to a document, and needs no host tier."""
        share = psutil.virtual_memory().available // _SHARE_OF_FREE_MEMORY
        by_default = keeps_documents and self._is_possible
        self.max_host_bytes = min(share, _MOST_DEFAULT_HOST_BYTES) if by_default else 0
        if self._host_setting is not None:
            self.max_host_bytes = self._host_setting
        self._max_queued_bytes = min(share, _MOST_QUEUED_BYTES)

    def set_model(self, label: str, identity: Any) -> None:
        """`identity` is JSON with all that decides a page's bytes, apart from its hash."""
        self._label, self._identity = label, json.dumps(identity, sort_keys=True).encode()

    @property
    def is_empty(self) -> bool:
        return not self._host and self.disk is None

    def has(self, key: Key, *, on_disk: bool) -> bool:
        return key in self._host or (on_disk and self.has_on_disk(key))

    def has_on_disk(self, key: Key) -> bool:
        return self.disk is not None and self.disk.has(_name(self._identity, key))

    def fetch(
        self, key: Key, size: int, send: Callable[[np.ndarray], Any]
    ) -> Future[Loaded | None]:
        """Reads it and sends it, in another thread. None for one that is gone, or is damaged."""
        entry, name = self._host.get(key), _name(self._identity, key)

        def load() -> Loaded | None:
            if entry:
                return Loaded(entry.origin, send(entry.content.result()), HOST)
            found = None if self.disk is None else self.disk.read(name, size)
            return found and Loaded(_origin_from(found[0]), send(found[1]), DISK)

        return _readers.submit(load)

    def remove_from_host(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._host.pop(key, None)

    def keep_on_host(self, last_uses: Iterable[tuple[Key, int]]) -> None:
        for key, last_use in last_uses:
            if key in self._host:
                self._host[key] = self._host[key]._replace(last_use=last_use)

    def make_room_on_host(self, new: Iterable[Entry]) -> set[Key]:
        """Evicts the least recently used, `new` ones too, and returns the new that are left."""
        kept = {x.key: x for x in new}
        entries = (self._host | kept).values() if kept else ()
        excess = sum(x.size for x in entries) - self.max_host_bytes
        for entry in sorted(entries, key=lambda x: x.last_use) if excess > 0 else ():
            self._host.pop(entry.key, None)
            kept.pop(entry.key, None)
            if (excess := excess - entry.size) <= 0:
                break
        return set(kept)

    def add_to_host(self, entries: Iterable[Entry]) -> None:
        self._host.update((x.key, x) for x in entries)

    def clear_host(self) -> None:
        self._host = {}

    def room_to_write(self, *, wait: bool) -> int:
        """The bytes that may join the queue for the disk. With none, it may `wait` a little."""
        while self._writes and self._writes[0][0].done():
            self._writes.popleft()[0].result()
        room = self._max_queued_bytes - sum(size for _, size in self._writes)
        if room <= 0 and wait and self._writes:
            concurrent.futures.wait([self._writes[0][0]], timeout=0.01)
        return room

    def write(self, entries: Sequence[Entry]) -> None:
        """Queues them for the disk."""
        folder, identity = self.disk, self._identity
        assert folder is not None
        model = {"model": self._label, "settings": disk.name_of(identity)[:8]}
        headers = [model | {"group": x.key.group} | _to_json(x.origin) for x in entries]

        def write() -> None:
            folder.write(
                [
                    disk.Record(_name(identity, x.key), header, x.content.result(), x.last_use)
                    for x, header in zip(entries, headers, strict=True)
                ]
            )

        self._last_touched = None
        self._writes.append((_writer.submit(write), sum(x.size for x in entries)))

    def touch(self, last_hash: bytes, last_uses: Iterable[tuple[Key, int]]) -> None:
        """Notes on disk that a prefix was used. `last_uses` is read in another thread."""
        if self.disk is not None and last_hash != self._last_touched:
            self._last_touched, identity = last_hash, self._identity
            named = ((_name(identity, key), last_use) for key, last_use in last_uses)
            self._writes.append((_writer.submit(self.disk.touch, named), 0))

    def wait_for_writes(self) -> None:
        concurrent.futures.wait([future for future, _ in self._writes])


def _as_bytes(name: str, gib: float | None, above: float | None) -> int | None:
    return None if gib is None else int(real_number(name, gib, above=above) * 2**30)


def _name(identity: bytes, key: Key) -> str:
    return disk.name_of(identity, f" {key.group} ".encode(), key.page_hash)


def _to_json(origin: Origin | None) -> disk.Header:
    if origin is None:
        return {}
    fields = {"last_hash": origin.last_hash.hex(), "counts": list(origin.counts.total())}
    return {"origin": origin._asdict() | fields}


def _origin_from(header: disk.Header) -> Origin | None:
    if (fields := header.get("origin")) is None:
        return None
    counts = CountChain(None, np.array(fields["counts"]))
    return Origin(fields["start"], fields["last_place"], bytes.fromhex(fields["last_hash"]), counts)
