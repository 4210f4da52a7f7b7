"""The walk over a tile plan, as seen from one thread block."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from lcattn.pallas_kernels.plan import KEY_ALIGNMENT, KeyRun, PagedKV, TilePlan, shared_index
from lcattn.pallas_kernels.primitives.layouts import Ref, div_rem

NO_ROTATION = -1


class Run(NamedTuple):
    """The steps `[first, last)` through the keys of a key run, or through its gathered columns."""

    key_run: KeyRun
    first: jax.Array
    last: jax.Array
    start: Callable[[jax.Array], jax.Array]  # a step's first key or column
    read_again: Callable[[], KeyRun]  # for a kernel with no registers to keep the key run in


type Rotate = Callable[[jax.Array, jax.Array], None]
"""Called with the rotation of q that is in shared memory, and the one that is needed."""

type Visit[C] = Callable[[Run, C], C]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Walk:
    """One block's place in the grid, with references to the inputs in global memory."""

    q: Ref
    kv: PagedKV
    plan: TilePlan
    row: jax.Array
    head: jax.Array
    kv_head: jax.Array
    q_tile: jax.Array
    q_start: jax.Array
    step: int  # The keys held at once. A tile too large for the card takes several steps.

    def run[C](
        self, carry: C, *, rotate: Rotate, keys: Visit[C], columns: Visit[C]
    ) -> tuple[jax.Array, C]:
        """Visits every run, calling `rotate` first wherever another rotation of q is needed.

        Returns the last rotation and the carry.
        """
        plan = self.plan

        def visit_key_run(n: jax.Array, state: tuple[jax.Array, C]) -> tuple[jax.Array, C]:
            rotation, carry = state
            at = shared_index(plan.key_runs, self.row, self.head, self.q_tile, n)
            read = functools.partial(KeyRun.read, lambda field: plan.key_runs[*at, field])
            key_run = read()
            wanted = jnp.where(key_run.is_empty(), rotation, key_run.rotation)
            pl.when(wanted != rotation)(lambda: rotate(rotation, wanted))
            carry = keys(self._keys_of(key_run, read), carry)
            if plan.columns is not None:
                first, last = key_run.column_tiles(self.step)
                carry = columns(Run(key_run, first, last, lambda n: n * self.step, read), carry)
            return wanted, carry

        state = (jnp.int32(NO_ROTATION), carry)
        if plan.key_runs.shape[3] == 1:
            return visit_key_run(jnp.int32(0), state)
        return lax.fori_loop(0, plan.key_runs.shape[3], visit_key_run, state)

    @property
    def centre(self) -> Ref | None:
        """That of this KV head's keys, in an fp8 cache."""
        return None if self.kv.centres is None else self.kv.centres.at[self.kv_head]

    def _keys_of(self, key_run: KeyRun, read: Callable[[], KeyRun]) -> Run:
        starts, steps_per_tile = self.plan.starts, self.plan.block_kv // self.step

        def start(n: jax.Array) -> jax.Array:
            if starts is None:
                return key_run.base + n * self.step
            tile, part = div_rem(n, steps_per_tile)
            at = shared_index(starts, self.row, self.head, self.q_tile)
            return key_run.base + starts[*at, tile] + part * self.step

        first, last = key_run.first * steps_per_tile, key_run.last * steps_per_tile
        if self.plan.block_kv % self.step:  # See `TilePlan.allows_step`.
            count = lax.div(key_run.key_hi - key_run.base + self.step - 1, jnp.int32(self.step))
            last = jnp.where(key_run.first < key_run.last, count, 0)
        return Run(key_run, first, last, start, read)


class Pages:
    """Finds a sequence's keys in the cache."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self.kv_len = walk.kv.lens[walk.row]
        self._page_size = jnp.int32(walk.kv.page_size)

    def slot_of(self, key: jax.Array) -> jax.Array:
        """Keys outside the sequence are masked, so any piece inside it can stand in for them."""
        key = jnp.maximum(jnp.minimum(key, (self.kv_len - 1) & -KEY_ALIGNMENT), 0)
        page = self._walk.kv.page_table[self._walk.row, lax.div(key, self._page_size)]
        return page * self._page_size + lax.rem(key, self._page_size)

    def locate(self, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A step's first slot, and whether its keys are all real and in consecutive slots."""
        span = self._walk.step - KEY_ALIGNMENT
        slot = self.slot_of(start)
        regular = (start >= 0) & (start + self._walk.step <= self.kv_len)
        if self._walk.kv.page_table.shape[1] > 1:
            # Comparing the two ends proves the slots consecutive only if no page lies between.
            regular &= self.slot_of(start + span) == slot + span
            regular &= lax.rem(start, self._page_size) + span < 2 * self._page_size
        return slot, regular
