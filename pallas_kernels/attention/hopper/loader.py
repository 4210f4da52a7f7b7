"""The loader warpgroup: copies queries and key tiles from global to shared memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.attention.common.walk import Pages, Run
from lcattn.pallas_kernels.attention.hopper.walk import RingWalk
from lcattn.pallas_kernels.plan import KEY_ALIGNMENT, KeyRun
from lcattn.pallas_kernels.primitives import dequantize
from lcattn.pallas_kernels.primitives.layouts import ROWS, Ref, aligned, clear_outside, filled
from lcattn.pallas_kernels.primitives.wgmma import CARD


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
        smem.k.load(stage, k)
        smem.v.load(stage, v)

    def load_in_pieces(start: jax.Array, stage: jax.Array) -> None:
        plgpu.barrier_wait(smem.k.free.at[stage])
        plgpu.barrier_wait(smem.v.free.at[stage])
        _copy_pieces(walk, pages, start, smem.k.tiles.at[stage], smem.v.tiles.at[stage])
        plgpu.barrier_arrive(smem.k.full.at[stage])
        clear_outside(smem.v.tiles.at[stage], -start, pages.kv_len - start)
        plgpu.commit_smem()
        plgpu.barrier_arrive(smem.v.full.at[stage])

    def load_keys(_: KeyRun, start: jax.Array, stage: jax.Array, carry: None) -> None:
        slot, regular = pages.locate(start)
        source = (aligned(slot, walk.step), walk.kv_head)
        lax.cond(
            regular,
            lambda: load_whole(kv.k.at[source], kv.v.at[source], stage),
            lambda: load_in_pieces(start, stage),
        )

    def load_columns(_: KeyRun, start: jax.Array, stage: jax.Array, carry: None) -> None:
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
        if smem.quantized is not None:
            keys, columns = (functools.partial(_load_fp8, walk, x) for x in (pages, None))
            return walk.run(stage, rotate=rotate, keys=keys, columns=columns)[1]
        return walk.run_in_ring(stage, None, rotate=rotate, keys=load_keys, columns=load_columns)[1]

    walk.each_head(load_head)
    for ring in (smem.q, smem.k, smem.v):
        ring.drain()


def _load_fp8(walk: RingWalk, pages: Pages | None, run: Run, stage: jax.Array) -> jax.Array:
    """Widens a run of an fp8 cache into the rings, while its next few steps are on their way.

    With no `pages`, it is a run of gathered columns. Returns the stage that the rings reach.
    """
    smem, quantized = walk.smem, walk.smem.quantized
    assert quantized is not None
    depth = quantized.k.shape[0]

    def fetch(n: jax.Array) -> None:
        start, at = run.start(n), lax.rem(n, jnp.int32(depth))

        def whole(source: Any, index: tuple) -> None:
            plgpu.copy_gmem_to_smem(source.k.at[index], quantized.k.at[at], quantized.landed.at[at])
            plgpu.copy_gmem_to_smem(source.v.at[index], quantized.v.at[at], quantized.landed.at[at])

        if pages is None:
            whole(walk.plan.columns, (walk.row, walk.head, aligned(start, walk.step)))
            return

        def in_pieces() -> None:
            _copy_pieces(walk, pages, start, quantized.k.at[at], quantized.v.at[at])
            for _ in "kv":
                plgpu.barrier_arrive(quantized.landed.at[at])

        slot, regular = pages.locate(start)
        lax.cond(
            regular, lambda: whole(walk.kv, (aligned(slot, walk.step), walk.kv_head)), in_pieces
        )

    def widen(n: jax.Array, stage: jax.Array) -> jax.Array:
        at = lax.rem(n, jnp.int32(depth))
        plgpu.barrier_wait(quantized.landed.at[at])
        for source, centre, ring in (
            (quantized.k, walk.centre, smem.k),
            (quantized.v, None, smem.v),
        ):
            plgpu.barrier_wait(ring.free.at[stage])
            dequantize.widen_tile(CARD, source.at[at], centre, ring.tiles.at[stage])
            plgpu.commit_smem()
            if pages is not None and ring is smem.v:
                start = run.start(n)
                clear_outside(ring.tiles.at[stage], -start, pages.kv_len - start)
                plgpu.commit_smem()
            plgpu.barrier_arrive(ring.full.at[stage])
        pl.when(n + depth < run.last)(lambda: fetch(n + depth))
        return walk.stage_after(stage)

    pl.loop(run.first, jnp.minimum(run.first + depth, run.last))(fetch)
    return lax.fori_loop(run.first, run.last, widen, stage)


def _copy_pieces(walk: RingWalk, pages: Pages, start: jax.Array, k: Ref, v: Ref) -> None:
    """Fills tiles k and v from slots that need not be consecutive, and waits for them."""

    @pl.loop(0, walk.step // KEY_ALIGNMENT)
    def _(piece: jax.Array) -> None:
        slots = aligned(pages.slot_of(start + piece * KEY_ALIGNMENT), KEY_ALIGNMENT)
        rows = aligned(piece * KEY_ALIGNMENT, KEY_ALIGNMENT)
        source: Ref
        for source, tile in ((walk.kv.k, k), (walk.kv.v, v)):
            source = source.at[slots, walk.kv_head, : tile.shape[1]]
            plgpu.copy_gmem_to_smem(source, tile.at[rows], walk.smem.pieces)

    plgpu.barrier_wait(walk.smem.pieces)
