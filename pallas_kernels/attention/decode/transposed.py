"""Split-KV decode with keys for rows and query heads for columns: for fp8 values and for latents.

The tile walk takes the cache as the right operand of its matmuls, which must be 16-bit numbers in
shared memory, and gives a few heads 64 rows of sums. Here the cache is the left operand. So fp8
values go through registers straight to the tensor cores, and a latent's 512 sums fit in one
warpgroup.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from lcattn.pallas_kernels.attention.common.by_columns import (
    FEATURES,
    SCRATCH_BYTES,
    Softmax,
    Sums,
    products,
)
from lcattn.pallas_kernels.attention.common.walk import Run, Walk
from lcattn.pallas_kernels.attention.merge import merge_many_splits, merge_splits
from lcattn.pallas_kernels.plan import PagedKV, State, TilePlan
from lcattn.pallas_kernels.primitives import dequantize, layouts, pipeline
from lcattn.pallas_kernels.primitives.layouts import (
    HEAD_DIMS,
    ROWS,
    Ref,
    aligned,
    along_rows,
    clear_outside,
    div_rem,
    filled,
    iota,
    tile_buffer,
)
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles
from lcattn.pallas_kernels.scores import Scoring, TileRules
from lcattn.shapes import pad_axis, round_up

LATENT_DIM = 576
_HEADS = 16  # in a block
_MAX_STAGES = 3
_FEW_STATES = 32  # More are padded to 64. A large batch has few, and no memory for that.
_BARRIER_BYTES = 64


def holds_latents(kv: PagedKV) -> bool:
    """Only a latent cache has heads too wide for the tile walk. Its `k` is also its `v`."""
    return kv.k.shape[-1] > HEAD_DIMS[-1]


def serves(q: jax.Array, kv: PagedKV) -> bool:
    has_few_heads = q.shape[3] <= _HEADS * kv.k.shape[1]
    is_regular = kv.page_size % ROWS == 0 and kv.k.shape[-1] % FEATURES == 0
    return holds_latents(kv) or (kv.centres is not None and has_few_heads and is_regular)


def decode(mma: Mma, q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring) -> State:
    """Attends q [R, B, 1, H, D] over key tiles that start at multiples of 64."""
    head_dim = q.shape[4]
    q = q.reshape(*q.shape[:2], kv.k.shape[1], -1, head_dim)
    group_size, shifts = q.shape[3], None
    q = pad_axis(q, 3, round_up(group_size, _HEADS))
    if kv.centres is not None:
        shifts = (q.astype(jnp.float32) * kv.centres[:, None]).sum(-1)
        q = dequantize.reordered(q, 2, FEATURES)
    outs, lses, num_states = _launch(mma, q, shifts, kv, plan, scoring)
    if num_states <= _FEW_STATES:
        out, lse = merge_splits(outs.swapaxes(2, 3), lses, group_size, q.dtype)
    else:
        out, lse = merge_many_splits(outs, lses, num_states, group_size, q.dtype)
    if kv.centres is not None:  # Back from the even features and the odd ones.
        out = dequantize.reordered(out, FEATURES // 2, FEATURES)
    lse = lse.reshape(len(lse), 1, -1)
    return pad_axis(out.reshape(*lse.shape, -1), 3, head_dim), lse


def _launch(
    mma: Mma,
    q: jax.Array,
    shifts: jax.Array | None,
    kv: PagedKV,
    plan: TilePlan,
    scoring: Scoring,
) -> tuple[jax.Array, jax.Array, int]:
    """For q [R, B, K, G, D] and its products with the centres. Returns the states to merge."""
    (_, batch, num_kv_heads, group_size, head_dim), card = q.shape, mma.card
    value_dim = round_up(kv.value_dim or head_dim, FEATURES)
    cache = [kv.k] if holds_latents(kv) else [kv.k, kv.v]
    cache = [x if shifts is None else dequantize.as_words(x) for x in cache]
    width, cache = cache[0].shape[2], [x.reshape(len(x), -1) for x in cache]
    # Blocks that share a multiprocessor hide each other's waits, so splits are split again.
    stage_bytes = 2 * len(cache) * ROWS * width
    own_bytes = 2 * _HEADS * (head_dim + ROWS) + SCRATCH_BYTES + _BARRIER_BYTES
    parts = next((n for n in (4, 2) if card.shared_bytes(n) > own_bytes + 2 * stage_bytes), 1)
    stages = min((card.shared_bytes(parts) - own_bytes) // stage_bytes, _MAX_STAGES)
    num_states = plan.key_runs.shape[2] * parts

    def transposed_walk(pipe: Pipeline, inputs: Any, out: Ref, lse: Ref, *tiles: Ref) -> None:
        q, shifts, pages, cache, plan = inputs
        row, state, block = map(lax.axis_index, ("row", "state", "heads"))
        split, part = div_rem(state, parts)
        kv_head, first_head = div_rem(block * _HEADS, group_size)
        own, zero = (row, kv_head, aligned(first_head, _HEADS)), jnp.int32(0)
        place = {"row": row, "head": zero, "kv_head": kv_head, "q_tile": split, "q_start": zero}
        walk, kv_len = Walk(q=q, kv=pages, plan=plan, step=ROWS, **place), pages.lens[row]
        softmax = Softmax(mma, tiles[0], tiles[1], scoring)

        def load_queries(_: jax.Array, rotation: jax.Array) -> None:
            softmax.q[...] = layouts.load_rows(q.at[rotation, *own])
            mma.publish()

        def keys(run: Run, sums: Sums) -> Sums:
            shift = filled((ROWS, _HEADS), 0)
            if shifts is not None:
                shift = layouts.load_by_column(shifts.at[run.key_run.rotation, *own])

            def sources(n: jax.Array) -> Tiles:
                key = jnp.minimum(run.start(n), (kv_len - 1) & -ROWS)
                page, within = div_rem(key, kv.page_size)
                slots = aligned(pages.page_table[row, page] * kv.page_size + within, ROWS)
                return [x.at[slots, aligned(kv_head * width, width, width)] for x in cache]

            def visit(n: jax.Array, tiles: Tiles, sums: Sums) -> Sums:
                start = run.start(n)
                qk = products(mma, shift, tiles[0], softmax.q)
                index = along_rows(iota((ROWS,), 0) + start, qk)
                is_seen = (index >= run.key_run.key_lo) & (index < run.key_run.key_hi)
                if shifts is None:  # Widened fp8 values are never NaN.
                    is_past_end = start + ROWS > kv_len
                    pl.when(is_past_end)(lambda: clear_outside(tiles[-1], 0, kv_len - start))
                scores = scoring.scores(qk, TileRules(lambda x: jnp.where(is_seen, x, -jnp.inf)))
                return softmax.add(sums, scores, tiles[-1])

            cuts = ((run.last - run.first) * n for n in (part, part + 1))
            first, last = (run.first + lax.div(cut, jnp.int32(parts)) for cut in cuts)
            return pipe.run(first, last, sums, sources, visit)

        _, sums = walk.run(
            Sums.empty(value_dim, _HEADS), rotate=load_queries, keys=keys, columns=keys
        )
        softmax.store(sums, out.at[state, *own], lse.at[state, *own])

    pages = dataclasses.replace(kv, k=None, v=None, centres=None)  # type: ignore[arg-type]
    room = num_states if num_states <= _FEW_STATES else round_up(num_states, ROWS)
    shape = (room, batch, num_kv_heads, group_size)
    outs, lses = pipeline.kernel(
        transposed_walk,
        card,
        streamed=[tile_buffer((stages, ROWS, width), x.dtype) for x in cache],
        groups=1,
        # Blocks that run together then read the same slots.
        grid={"row": batch, "state": num_states, "heads": num_kv_heads * group_size // _HEADS},
        out_type=tuple(jax.ShapeDtypeStruct(x, jnp.float32) for x in ((*shape, value_dim), shape)),
        scratch=[tile_buffer((_HEADS, size), q.dtype) for size in (head_dim, ROWS)],
        reduction_bytes=SCRATCH_BYTES,
    )((q, shifts, pages, cache, plan))
    return outs, lses, num_states
