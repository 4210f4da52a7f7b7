"""The loader warpgroup: copies queries and key tiles from global to shared memory."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.common.primitives import MATRIX, ROWS, Ref, aligned, filled, iota
from lcattn.pallas_kernels.common.walk import Pages
from lcattn.pallas_kernels.hopper.walk import RingWalk
from lcattn.pallas_kernels.plan import KEY_ALIGNMENT, Segment


def load_tiles(walk: RingWalk) -> None:
    """Keeps the rings full for the whole walk."""
    kv, smem, pages = walk.kv, walk.smem, Pages(walk)

    def load_queries(head: jax.Array, _: jax.Array, rotation: jax.Array) -> None:
        stage = walk.q_stage(head)
        plgpu.barrier_wait(smem.q.free.at[stage])
        for group in range(smem.q.tiles.shape[1]):
            rows = aligned(walk.q_start + group * ROWS, ROWS)
            source = walk.q.at[rotation, walk.row, rows, head]
            plgpu.copy_gmem_to_smem(source, smem.q.tiles.at[stage, group], smem.q.full.at[stage])

    def load_whole(k: Ref, v: Ref, stage: jax.Array) -> None:
        for source, ring in ((k, smem.k), (v, smem.v)):
            plgpu.barrier_wait(ring.free.at[stage])
            plgpu.copy_gmem_to_smem(source, ring.tiles.at[stage], ring.full.at[stage])

    def load_in_pieces(start: jax.Array, stage: jax.Array) -> None:
        plgpu.barrier_wait(smem.k.free.at[stage])
        plgpu.barrier_wait(smem.v.free.at[stage])

        @pl.loop(0, walk.step // KEY_ALIGNMENT)
        def _(piece: jax.Array) -> None:
            slots = aligned(pages.slot_of(start + piece * KEY_ALIGNMENT), KEY_ALIGNMENT)
            rows = aligned(piece * KEY_ALIGNMENT, KEY_ALIGNMENT)
            source: Ref
            for source, ring in ((kv.k, smem.k), (kv.v, smem.v)):
                target = ring.tiles.at[stage, rows]
                plgpu.copy_gmem_to_smem(source.at[slots, walk.kv_head], target, smem.pieces)

        plgpu.barrier_wait(smem.pieces)
        plgpu.barrier_arrive(smem.k.full.at[stage])
        _clear_outside(smem.v.tiles.at[stage], -start, pages.kv_len - start)
        plgpu.barrier_arrive(smem.v.full.at[stage])

    def load_keys(_: Segment, start: jax.Array, stage: jax.Array, carry: None) -> None:
        slot, regular = pages.locate(start)
        source = (aligned(slot, walk.step), walk.kv_head)
        lax.cond(
            regular,
            lambda: load_whole(kv.k.at[source], kv.v.at[source], stage),
            lambda: load_in_pieces(start, stage),
        )

    def load_columns(_: Segment, start: jax.Array, stage: jax.Array, carry: None) -> None:
        columns = walk.plan.columns
        assert columns is not None
        source = (walk.row, walk.head, aligned(start, walk.step))
        load_whole(columns.k.at[source], columns.v.at[source], stage)

    # The compute warpgroups multiply these zeros before their first real tile.
    smem.v.tiles[walk.stages - 1] = filled(smem.v.tiles.shape[1:], 0, smem.v.tiles.dtype)
    plgpu.commit_smem()
    plgpu.barrier_arrive(smem.v.full.at[walk.stages - 1])

    def load_head(head: jax.Array, stage: jax.Array) -> jax.Array:
        rotate = functools.partial(load_queries, head)
        return walk.run_in_ring(stage, None, rotate=rotate, keys=load_keys, columns=load_columns)[1]

    walk.each_head(load_head)
    # Every barrier phase must be awaited before the block ends.
    for stage in range(walk.q_stages):
        plgpu.barrier_wait(smem.q.free.at[stage])
    for stage in range(walk.stages):
        plgpu.barrier_wait(smem.k.free.at[stage])
        plgpu.barrier_wait(smem.v.free.at[stage])


def _clear_outside(tile: Ref, lo: jax.Array, hi: jax.Array) -> None:
    """Zeroes the rows outside `[lo, hi)`: a stale NaN would survive its weight of zero."""

    @pl.loop(0, tile.shape[0] // ROWS)
    def _(block: jax.Array) -> None:
        @pl.when((block * ROWS < lo) | ((block + 1) * ROWS > hi))
        def _() -> None:
            rows = iota((ROWS, 64), 0) + block * ROWS
            # 64 features at a time, because the loader has few registers.
            for feature in range(0, tile.shape[1], 64):
                part = tile.at[aligned(block * ROWS, ROWS), pl.ds(feature, 64)]
                values = plgpu.load(part, layout=MATRIX)
                part[...] = jnp.where((rows >= lo) & (rows < hi), values, jnp.zeros_like(values))

    plgpu.commit_smem()
