"""Copies pages and recurrent states between a replica's cache and the host, as rows of bytes.

A row has one page of every layer of a group, for each device of tensor parallelism in turn.
"""

import collections
import concurrent.futures
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from lcattn import distributed
from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.parallel.context_parallel import CONTEXT_AXIS
from lcattn.attn.parallel.shard_map_rules import HEAD_AXIS, on_mesh
from lcattn.engine.cache.tiers import Group
from lcattn.engine.runner import programs
from lcattn.engine.runner.model_runner import ModelRunner
from lcattn.models.sharding import Shards
from lcattn.shapes import UNBOUNDED

_READ_BYTES, _WRITE_BYTES, _MOST_IN_A_BLOCK = 2**26, 2**28, 16
"""A program moves one page, or a block of them.

Blocks leave one at a time. Each passes through pinned memory, and the device stalls while XLA
allocates more of that.
"""

_copier = ThreadPoolExecutor(1, "lcattn-copy")


class _Layout(NamedTuple):
    shards: Shards
    num_places: int  # the pages or state slots of a device

    @property
    def specs(self) -> tuple[jax.P, jax.P]:
        """Of places [context devices, n], and of their rows [context devices, n, bytes]."""
        context = CONTEXT_AXIS if self.shards.context_count > 1 else None
        return jax.P(context), jax.P(context, None, HEAD_AXIS)

    @property
    def of_row(self) -> NamedSharding:
        """For one row of each device: [context devices, bytes]."""
        return self.shards.sharding().update(spec=jax.P(*self.specs[0], HEAD_AXIS))


class Transfers:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._copies = collections.deque[tuple[Future[np.ndarray], int]]()
        self._room: int | None = None

    def size(self, group: Group) -> int:
        config = self._runner.memory.config
        if group is None:
            return config.shards.count * config.state_bytes
        return config.shards.count * config.cache_bytes_per_token[group] * PAGE_SIZE

    def room_to_read(self) -> int:
        """A block stays on the device until it is copied, in memory that steps do not need."""
        while self._copies and self._copies[0][0].done():
            self._copies.popleft()
        if not self._copies or self._room is None:
            memory = self._runner.memory
            free = distributed.free_bytes(memory.config.shards.local_devices)
            self._room = max((free - memory.working_bytes) // 2, _READ_BYTES)
        return self._room - sum(size for _, size in self._copies)

    def read(self, group: Group, numbers: Sequence[int]) -> list[Future[np.ndarray]]:
        rows, runner = {}, self._runner
        for places, where in self._blocks(group, numbers, _READ_BYTES):
            while self.room_to_read() <= 0:
                concurrent.futures.wait([self._copies[0][0]])
            block = runner.compiler.run(read_rows, self._layout(group), self._of(group), places)
            for number, index in where.items():
                rows[number] = last = _copier.submit(_row, block, index)
            self._copies.append((last, block.nbytes))
        return [rows[number] for number in numbers]

    def send(self, group: Group, row: np.ndarray) -> Any:
        """Under context parallelism it stays on the host, since its page decides the device."""
        layout = self._layout(group)
        if layout.shards.context_count > 1:
            return row
        return jax.device_put(row[None], layout.of_row).block_until_ready()

    def write(self, group: Group, numbers: Sequence[int], rows: Sequence[Any]) -> None:
        runner, layout = self._runner, self._layout(group)
        by_number, count = dict(zip(numbers, rows, strict=True)), layout.shards.context_count
        jax.block_until_ready(self._of(group))  # The rows of the last call are then freed.

        def on_devices(numbers: dict[int, int]) -> jax.Array:
            """One for each device of context parallelism. Any row will do where none is written."""
            first = next(iter(numbers.values()))
            own = [by_number[numbers.get(n, first)] for n in range(count)]
            return own[0] if count == 1 else jax.device_put(np.stack(own), layout.of_row)

        for places, where in self._blocks(group, numbers, _WRITE_BYTES):
            by_row = collections.defaultdict[int, dict[int, int]](dict)
            for number, (device, row) in where.items():
                by_row[row][device] = number
            sent = itertools.cycle(map(on_devices, by_row.values()))
            block = list(itertools.islice(sent, places.shape[1]))
            caches = runner.compiler.run(write_rows, layout, self._of(group), places, block)
            for layer, cache in zip(runner.layers_of(group), caches, strict=True):
                runner.cache[layer] = cache

    def wait(self) -> None:
        concurrent.futures.wait([copy for copy, _ in self._copies])

    def compile_ahead(self) -> None:
        memory, compiler, futures = self._runner.memory, self._runner.compiler, []
        for group in [*range(len(memory.num_pages)), *[None] * bool(memory.config.state_bytes)]:
            layout, caches = self._layout(group), self._of(group)
            shape = (layout.shards.context_count, self.size(group))
            row = jax.ShapeDtypeStruct(shape, np.uint8, sharding=layout.of_row)
            for count in {1, self._block_size(group, _READ_BYTES)}:
                places = np.zeros((layout.shards.context_count, count), np.int32)
                futures.append(compiler.start(read_rows, layout, caches, places))
            for count in {1, self._block_size(group, _WRITE_BYTES)}:
                places = np.zeros((layout.shards.context_count, count), np.int32)
                futures.append(compiler.start(write_rows, layout, caches, places, [row] * count))
        compiler.wait(futures)

    def _blocks(
        self, group: Group, numbers: Sequence[int], most_bytes: int
    ) -> Iterator[tuple[np.ndarray, dict[int, tuple[int, int]]]]:
        """The places [context devices, n] of each block, and each number's index among them."""
        count = self._runner.memory.config.shards.context_count
        owners = 1 if group is None else count  # Every device has a copy of each state.
        by_device = [[x for x in numbers if x % owners == n] for n in range(owners)]
        most, longest = self._block_size(group, most_bytes), max(map(len, by_device))
        size = most if longest > most // 4 else 1
        for first in range(0, longest, size):
            places, where = np.full((count, size), UNBOUNDED, np.int32), {}
            for device, own in enumerate(by_device):
                for row, number in enumerate(own[first : first + size]):
                    places[slice(None) if group is None else device, row] = number // owners
                    where[number] = (device, row)
            yield places, where

    def _block_size(self, group: Group, most_bytes: int) -> int:
        fitting = min(max(most_bytes // self.size(group), 1), _MOST_IN_A_BLOCK)
        return 1 if group is None else fitting

    def _layout(self, group: Group) -> _Layout:
        memory = self._runner.memory
        count = memory.num_state_slots if group is None else memory.num_slots[group] // PAGE_SIZE
        return _Layout(memory.config.shards, count)

    def _of(self, group: Group) -> list[Any]:
        return [self._runner.cache[layer] for layer in self._runner.layers_of(group)]


def _row(block: jax.Array, index: tuple[int, int]) -> np.ndarray:
    return np.asarray(block)[index].copy()  # A view would keep the whole block.


def _by_place(slots: jax.Array, layout: _Layout) -> jax.Array:
    return slots.reshape(layout.num_places, -1, *slots.shape[1:])


@programs.program(static_argnums=0)
def read_rows(layout: _Layout, caches: Any, places: jax.Array) -> jax.Array:
    def local(arrays: list[jax.Array], places: jax.Array) -> jax.Array:
        pages = (_by_place(x, layout).at[places[0]].get(mode="clip") for x in arrays)
        return jnp.concatenate([x.reshape(1, len(x), -1).view(np.uint8) for x in pages], 2)

    shards, (of_places, of_rows) = layout.shards, layout.specs
    assert shards.mesh is not None
    read = on_mesh(shards.mesh, local, (shards.cache_partition, of_places), of_rows)
    return read(jax.tree.leaves(caches), places)


@programs.program(static_argnums=0, donate_argnums=1)
def write_rows(layout: _Layout, caches: Any, places: jax.Array, rows: list[jax.Array]) -> Any:
    def local(arrays: list[jax.Array], places: jax.Array, rows: jax.Array) -> list[jax.Array]:
        pages = [_by_place(x, layout) for x in arrays]
        ends = itertools.accumulate(math.prod(x.shape[1:]) * x.itemsize for x in pages[:-1])
        parts = jnp.split(rows[0], list(ends), axis=1)
        new = (y.view(x.dtype).reshape(-1, *x.shape[1:]) for x, y in zip(pages, parts, strict=True))
        stored = (x.at[places[0]].set(y, mode="drop") for x, y in zip(pages, new, strict=True))
        return [x.reshape(old.shape) for x, old in zip(stored, arrays, strict=True)]

    shards, (arrays, structure) = layout.shards, jax.tree.flatten(caches)
    assert shards.mesh is not None
    own = shards.cache_partition
    write = on_mesh(shards.mesh, local, (own, *layout.specs), own)
    return jax.tree.unflatten(structure, write(arrays, places, jnp.stack(rows, axis=1)))
