"""The walk over a tile plan, as seen from one thread block.

A block serves one query tile, of one head or of several in turn. Its loader warpgroup and its
compute warpgroups all run `Walk.run`, so they meet the same tiles in the same order, and differ
only in what they do there.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from lcattn.pallas_kernels.hopper.primitives import Ref
from lcattn.pallas_kernels.plan import PagedKV, Segment, TilePlan, shared_index


class Ring(NamedTuple):
    """Tile buffers in shared memory that the loader fills and the compute warpgroups drain."""

    tiles: Ref  # [stages, rows, D]
    full: Ref  # [stages]: the tile has landed and may be read
    free: Ref  # [stages]: every compute warpgroup has finished reading it


class Scratch(NamedTuple):
    """A block's shared memory."""

    q: Ring  # a stage has a tile for each compute warpgroup
    k: Ring
    v: Ring
    pieces: Ref  # all pieces of an irregular key tile and its values have landed
    turn: Ref  # [compute warpgroups]: this one may issue its products
    out: Ref | None  # absent where the output can reuse the queries' buffer
    lse: Ref


NO_ROTATION = -1

type Rotate = Callable[[jax.Array, jax.Array], None]
"""Called with the rotation of q that is in shared memory, and the one that is needed."""

type Visit[C] = Callable[[Segment, jax.Array, jax.Array, C], C]
"""Called with the segment, the tile's first key or column, its stage, and the carry."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Walk:
    """One block's place in the grid, with references to the inputs in global memory."""

    q: Ref
    kv: PagedKV
    plan: TilePlan
    smem: Scratch
    row: jax.Array
    head: jax.Array
    kv_head: jax.Array
    q_tile: jax.Array
    q_start: jax.Array
    num_heads: int  # from `head` on; they have one KV head and one plan

    @property
    def stages(self) -> int:
        return self.smem.k.tiles.shape[0]

    @property
    def q_stages(self) -> int:
        return self.smem.q.tiles.shape[0]

    def q_stage(self, head: jax.Array) -> jax.Array | int:
        """Heads take the queries' buffers in turn."""
        return 0 if self.q_stages == 1 else lax.rem(head, jnp.int32(self.q_stages))

    def each_head(self, walk_head: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        """Calls `walk_head(head, stage)`, which returns the stage that the rings have reached."""
        if self.num_heads == 1:
            return walk_head(self.head, jnp.int32(0))
        return lax.fori_loop(self.head, self.head + self.num_heads, walk_head, jnp.int32(0))

    def run[C](
        self, stage: jax.Array, carry: C, *, rotate: Rotate, keys: Visit[C], columns: Visit[C]
    ) -> tuple[jax.Array, jax.Array, C]:
        """Visits every tile, calling `rotate` first wherever another rotation of q is needed.

        Returns the last rotation, the next stage and the carry.
        """
        plan = self.plan
        here = (self.row, self.head, self.q_tile)

        def visit_segment(n: jax.Array, state: tuple) -> tuple:
            rotation, stage, carry = state
            at = shared_index(plan.segments, *here, n)
            segment = Segment.read(lambda field: plan.segments[*at, field])
            wanted = jnp.where(segment.is_empty(), rotation, segment.rotation)
            pl.when(wanted != rotation)(lambda: rotate(rotation, wanted))

            def key_start(tile: jax.Array) -> jax.Array:
                if plan.starts is None:
                    return segment.base + tile * plan.block_kv
                return segment.base + plan.starts[*shared_index(plan.starts, *here), tile]

            def loop(visit: Visit[C], start: Callable, tiles: tuple, state: tuple) -> tuple:
                def step(tile: jax.Array, state: tuple) -> tuple:
                    stage, carry = state
                    carry = visit(segment, start(tile), stage, carry)
                    return jnp.where(stage == self.stages - 1, 0, stage + 1), carry

                return lax.fori_loop(tiles[0], tiles[1], step, state)

            state = loop(keys, key_start, (segment.first, segment.last), (stage, carry))
            if plan.columns is not None:
                tiles = segment.column_tiles(plan.block_kv)
                state = loop(columns, lambda tile: tile * plan.block_kv, tiles, state)
            return wanted, *state

        state = (jnp.int32(NO_ROTATION), stage, carry)
        if plan.segments.shape[3] == 1:
            return visit_segment(jnp.int32(0), state)
        return lax.fori_loop(0, plan.segments.shape[3], visit_segment, state)
