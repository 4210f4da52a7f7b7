"""Kernels that score a few queries against all keys, without storing the scores.

A block keeps one tile of keys and streams the probes past it. It is a single small warpgroup with
no pipeline: several blocks share a multiprocessor and hide each other's waits. So that they fit,
the probes and their weights are allocated in turn, and take the same shared memory.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.plan import KEY_ALIGNMENT, NO_SCORE, PROBE_BLOCK, PagedKV, Probes
from lcattn.pallas_kernels.primitives import dequantize, layouts
from lcattn.pallas_kernels.primitives.layouts import PER_ROW, ROWS, Ref, along_rows, div_rem
from lcattn.pallas_kernels.scores import TileRules

_LOG2_E = math.log2(math.e)
_SPARE = 8  # Extra columns that put the rows a warp stores together in different memory banks.


class KeyTile(NamedTuple):
    """Where a block's keys are in global memory."""

    k: Ref  # [slots, K, D]
    centres: Ref | None
    kv_head: jax.Array
    firsts: list[jax.Array]  # the first slot of each piece
    piece: int  # the keys of one piece
    has_keys: jax.Array  # false for a tile past the sequence's end

    def read(self, card: Card, n: int) -> jax.Array:
        """Piece `n`, in registers."""
        source = self.k.at[layouts.aligned(self.firsts[n], self.piece), self.kv_head]
        if self.centres is not None:
            centre = self.centres.at[self.kv_head]
            return dequantize.widened(card, source, centre, centre.dtype)
        return layouts.load_rows(source)


type Score = Callable[[Ref], jax.Array]
"""The matmuls of probes [64, D] in global memory with some of a tile's keys."""


class ProbeMatmul(Protocol):
    """How a card holds a tile of keys, and multiplies probes into it."""

    def scratch(self, width: int, piece: int, q: jax.Array) -> tuple[Any, ...]:
        """The shared memory for `width` keys that meet probes of q's size and type."""

    def hold(self, keys: KeyTile, *scratch: Ref) -> list[Score]:
        """A function for each of the equal parts in which it takes the tile."""


def block_lse(probe_matmul: ProbeMatmul, probes: Probes, kv: PagedKV) -> jax.Array:
    """The log-sum-exp of each probe over each block of keys: [B, H, key blocks, n]."""
    _, batch, num_probes, num_q_heads, _ = probes.q.shape

    def reduce(scores: jax.Array | None, at: tuple, rows: pl.Slice, out: Ref) -> None:
        if scores is None:
            out[*at, rows] = layouts.filled((ROWS,), -jnp.inf)
            return
        row_max = jnp.maximum(scores.max(axis=1) * probes.scoring.log2_unit, NO_SCORE)
        row_sum = jnp.exp2(scores * probes.scoring.log2_unit - along_rows(row_max, scores)).sum(
            axis=1
        )
        out[*at, rows] = row_max / _LOG2_E + jnp.log(row_sum)

    shape = (batch, num_q_heads, -(-kv.capacity // PROBE_BLOCK), num_probes)
    return _launch(probe_matmul, reduce, probes, kv, lead=0, inputs=(), out_shapes=[shape])[0]


def line_sums(
    probe_matmul: ProbeMatmul, probes: Probes, kv: PagedKV, lse: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The weights of 64 consecutive probes, summed by column and by diagonal: [B, H, keys].

    `lse` is [B, H, 64]. A diagonal is filed under the key at which it meets the last probe, so a
    block also scores the 64 keys before its own.
    """
    one_each = plgpu.Layout.WG_STRIDED((PROBE_BLOCK,), vec_size=1)

    def zeros() -> list[jax.Array]:
        return [plgpu.layout_cast(jnp.zeros((PROBE_BLOCK,), jnp.float32), one_each)] * 2

    def add_rows(tile: jax.Array, weights: Ref) -> list[jax.Array]:
        # Registers cannot be read along a diagonal, but shared memory can be, row by row.
        weights[...] = jnp.concatenate([tile, tile[:, :_SPARE]], axis=1)

        def add_row(row: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            firsts: list[int | jax.Array] = [ROWS, row + 1]
            return [
                total + plgpu.load(weights.at[row, pl.ds(first, PROBE_BLOCK)], layout=one_each)
                for total, first in zip(sums, firsts, strict=True)
            ]

        return lax.fori_loop(0, ROWS, add_row, zeros(), unroll=16)

    def reduce(scores: jax.Array | None, at: tuple, _: pl.Slice, *refs: Ref) -> None:
        lse_ref, columns_ref, diagonals_ref = refs
        if scores is None:
            columns_ref[at], diagonals_ref[at] = zeros()
            return
        log_total = plgpu.load(lse_ref.at[at[:2]], layout=PER_ROW, optimized=False) * _LOG2_E
        tile = jnp.exp2(scores * probes.scoring.log2_unit - along_rows(log_total, scores))
        columns_ref[at], diagonals_ref[at] = pl.run_scoped(
            functools.partial(add_rows, tile),
            plgpu.SMEM((ROWS, ROWS + PROBE_BLOCK + _SPARE), jnp.float32),
        )

    shape = (*lse.shape[:2], -(-kv.capacity // PROBE_BLOCK), PROBE_BLOCK)
    columns, diagonals = _launch(
        probe_matmul, reduce, probes, kv, lead=ROWS, inputs=(lse,), out_shapes=[shape, shape]
    )
    return columns.reshape(*shape[:2], -1), diagonals.reshape(*shape[:2], -1)


def _launch(
    probe_matmul: ProbeMatmul,
    reduce: Callable[..., None],
    probes: Probes,
    kv: PagedKV,
    *,
    lead: int,
    inputs: tuple[jax.Array, ...],
    out_shapes: list[tuple[int, ...]],
) -> tuple[jax.Array, ...]:
    """Calls `reduce(scores, (row, head, block), probe rows, *inputs, *outputs)`.

    The scores [64, lead + PROBE_BLOCK] are masked but not scaled, and None where no probe sees
    the block.
    """
    num_rotations, batch, num_probes, num_q_heads, _ = probes.q.shape
    layouts.check_outer_axes(batch, num_q_heads)
    num_blocks, num_kv_heads = out_shapes[0][2], kv.k.shape[1]
    group_size, width = num_q_heads // num_kv_heads, lead + PROBE_BLOCK
    piece = ROWS if kv.page_size % ROWS == 0 else KEY_ALIGNMENT
    lo, hi = (x.reshape(batch, num_rotations, -1, ROWS) for x in (probes.lo, probes.hi))
    extremes = jnp.stack([lo.min(-1), hi.max(-1), lo.max(-1), hi.min(-1)], axis=-1)
    starts = jnp.arange(-lead, num_blocks * PROBE_BLOCK, piece, dtype=jnp.int32)
    slots = kv.slots(jnp.arange(batch)[:, None], starts) & -piece

    arrays = (probes.q, kv.k, kv.centres, slots, kv.lens, probes.lo, probes.hi, extremes)
    leaves, structure = jax.tree.flatten(arrays)

    def score_block(*refs: Ref) -> None:
        own, (*extra, scratch) = refs[: len(leaves)], refs[len(leaves) :]
        q, k, centres, slots, lens, lo, hi, extremes = jax.tree.unflatten(structure, own)
        row, part = lax.axis_index("row"), lax.axis_index("part")
        block, kv_head = div_rem(part, num_kv_heads)
        start = block * PROBE_BLOCK - lead
        firsts = [slots[row, block * (PROBE_BLOCK // piece) + n] for n in range(width // piece)]
        keys = KeyTile(k, centres, kv_head, firsts, piece, has_keys=start < lens[row])
        parts = probe_matmul.hold(keys, *scratch)
        part_width = width // len(parts)

        @pl.loop(0, num_probes // ROWS)
        def _(tile: jax.Array) -> None:
            rows = pl.ds(pl.multiple_of(tile * ROWS, ROWS), ROWS)
            bounds = [[extremes[row, r, tile, n] for n in range(4)] for r in range(num_rotations)]
            touches = [(b[0] < start + width) & (b[1] > start) for b in bounds]
            covers = [(b[2] <= start) & (b[3] >= start + width) for b in bounds]

            def interior(head: jax.Array) -> jax.Array:
                rotation = sum(jnp.where(c, r, 0) for r, c in enumerate(covers))
                source = q.at[rotation, row, rows, head]
                return probes.scoring.scores(jnp.concatenate([f(source) for f in parts], axis=1))

            def edge(head: jax.Array) -> jax.Array:
                def overlay(n: int, rotation: jax.Array, scores: jax.Array) -> jax.Array:
                    first, last = (
                        plgpu.load(x.at[row, rotation, rows], layout=PER_ROW, optimized=False)
                        for x in (lo, hi)
                    )
                    first_key = start + n * part_width
                    seen = layouts.columns_in(
                        *(along_rows(x - first_key, scores) for x in (first, last))
                    )
                    qk = parts[n](q.at[rotation, row, rows, head])
                    return probes.scoring.scores(
                        qk, TileRules(lambda x: jnp.where(seen, x, scores))
                    )

                nothing = layouts.filled((ROWS, part_width), -jnp.inf)
                overlays = [functools.partial(overlay, n) for n in range(len(parts))]
                scores = [lax.fori_loop(0, num_rotations, f, nothing) for f in overlays]
                return jnp.concatenate(scores, axis=1)

            @pl.loop(kv_head * group_size, (kv_head + 1) * group_size)
            def _(head: jax.Array) -> None:
                at = (row, head, block)
                lax.cond(
                    _any(touches),
                    lambda: reduce(lax.cond(_any(covers), interior, edge, head), at, rows, *extra),
                    lambda: reduce(None, at, rows, *extra),
                )

    return plgpu.kernel(
        score_block,
        out_type=tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in out_shapes),
        scratch_types=(probe_matmul.scratch(width, piece, probes.q),),
        # The KV heads of a key lie side by side, so they are the blocks that run together. They
        # share an axis with the key blocks, because only the last one may pass 65,535.
        grid=(batch, num_blocks * num_kv_heads),
        grid_names=("row", "part"),
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(*leaves, *inputs)


def _any(conditions: list[jax.Array]) -> jax.Array:
    return conditions[0] if len(conditions) == 1 else conditions[0] | _any(conditions[1:])
