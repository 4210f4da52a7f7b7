"""The loader warpgroup: copies queries and key tiles from global to shared memory."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.hopper.primitives import MATRIX, ROWS, Ref, filled, iota
from lcattn.pallas_kernels.hopper.walk import Walk
from lcattn.pallas_kernels.plan import KEY_ALIGNMENT, Segment


def load_tiles(walk: Walk) -> None:
    """Keeps the rings full for the whole walk."""
    kv, smem, block_kv = walk.kv, walk.smem, walk.plan.block_kv
    kv_len = kv.lens[walk.row]
    page_size = jnp.int32(kv.page_size)

    def slot_of(key: jax.Array) -> jax.Array:
        # Keys outside the sequence are masked later, so any piece inside it can stand in for them.
        key = jnp.maximum(jnp.minimum(key, (kv_len - 1) & -KEY_ALIGNMENT), 0)
        page = kv.page_table[walk.row, lax.div(key, page_size)]
        return page * page_size + lax.rem(key, page_size)

    def load_queries(head: jax.Array, _: jax.Array, rotation: jax.Array) -> None:
        stage = walk.q_stage(head)
        plgpu.barrier_wait(smem.q.free.at[stage])
        for group in range(smem.q.tiles.shape[1]):
            rows = _aligned(walk.q_start + group * ROWS, ROWS)
            source = walk.q.at[rotation, walk.row, rows, head]
            plgpu.copy_gmem_to_smem(source, smem.q.tiles.at[stage, group], smem.q.full.at[stage])

    def load_whole(k: Ref, v: Ref, stage: jax.Array) -> None:
        for source, ring in ((k, smem.k), (v, smem.v)):
            plgpu.barrier_wait(ring.free.at[stage])
            plgpu.copy_gmem_to_smem(source, ring.tiles.at[stage], ring.full.at[stage])

    def load_in_pieces(start: jax.Array, stage: jax.Array) -> None:
        plgpu.barrier_wait(smem.k.free.at[stage])
        plgpu.barrier_wait(smem.v.free.at[stage])

        @pl.loop(0, block_kv // KEY_ALIGNMENT)
        def _(piece: jax.Array) -> None:
            slots = _aligned(slot_of(start + piece * KEY_ALIGNMENT), KEY_ALIGNMENT)
            rows = _aligned(piece * KEY_ALIGNMENT, KEY_ALIGNMENT)
            source: Ref
            for source, ring in ((kv.k, smem.k), (kv.v, smem.v)):
                target = ring.tiles.at[stage, rows]
                plgpu.copy_gmem_to_smem(source.at[slots, walk.kv_head], target, smem.pieces)

        plgpu.barrier_wait(smem.pieces)
        plgpu.barrier_arrive(smem.k.full.at[stage])
        _clear_outside(smem.v.tiles.at[stage], -start, kv_len - start)
        plgpu.barrier_arrive(smem.v.full.at[stage])

    def load_keys(_: Segment, start: jax.Array, stage: jax.Array, carry: None) -> None:
        span = block_kv - KEY_ALIGNMENT
        slot = slot_of(start)
        regular = (start >= 0) & (start + block_kv <= kv_len)
        if kv.page_table.shape[1] > 1:
            # Comparing the two ends proves the slots consecutive only if no page lies between.
            regular &= slot_of(start + span) == slot + span
            regular &= lax.rem(start, page_size) + span < 2 * page_size
        source = (_aligned(slot, block_kv), walk.kv_head)
        lax.cond(
            regular,
            lambda: load_whole(kv.k.at[source], kv.v.at[source], stage),
            lambda: load_in_pieces(start, stage),
        )

    def load_columns(_: Segment, start: jax.Array, stage: jax.Array, carry: None) -> None:
        columns = walk.plan.columns
        assert columns is not None
        source = (walk.row, walk.head, _aligned(start, block_kv))
        load_whole(columns.k.at[source], columns.v.at[source], stage)

    # The compute warpgroups multiply these zeros before their first real tile.
    smem.v.tiles[walk.stages - 1] = filled(smem.v.tiles.shape[1:], 0, smem.v.tiles.dtype)
    plgpu.commit_smem()
    plgpu.barrier_arrive(smem.v.full.at[walk.stages - 1])

    def load_head(head: jax.Array, stage: jax.Array) -> jax.Array:
        rotate = functools.partial(load_queries, head)
        return walk.run(stage, None, rotate=rotate, keys=load_keys, columns=load_columns)[1]

    walk.each_head(load_head)
    # Every barrier phase must be awaited before the block ends.
    for stage in range(walk.q_stages):
        plgpu.barrier_wait(smem.q.free.at[stage])
    for stage in range(walk.stages):
        plgpu.barrier_wait(smem.k.free.at[stage])
        plgpu.barrier_wait(smem.v.free.at[stage])


def _aligned(start: jax.Array, size: int) -> pl.Slice:
    return pl.ds(pl.multiple_of(start, KEY_ALIGNMENT), size)


def _clear_outside(tile: Ref, lo: jax.Array, hi: jax.Array) -> None:
    """Zeroes the rows outside `[lo, hi)`: a stale NaN would survive its weight of zero."""

    @pl.loop(0, tile.shape[0] // ROWS)
    def _(block: jax.Array) -> None:
        @pl.when((block * ROWS < lo) | ((block + 1) * ROWS > hi))
        def _() -> None:
            rows = iota((ROWS, 64), 0) + block * ROWS
            # 64 features at a time, because the loader has few registers.
            for feature in range(0, tile.shape[1], 64):
                part = tile.at[_aligned(block * ROWS, ROWS), pl.ds(feature, 64)]
                values = plgpu.load(part, layout=MATRIX)
                part[...] = jnp.where((rows >= lo) & (rows < hi), values, jnp.zeros_like(values))

    plgpu.commit_smem()
