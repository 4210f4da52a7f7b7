"""The tile walk of a single warpgroup, which both loads and computes.

It has one buffer for keys and one for values, and refills each as soon as it has been multiplied.
So the values load while the keys are scored, and the next keys from then until they are needed.
A second block on the multiprocessor hides what is left. From an fp8 cache the two buffers get
fp8 values, and each in its turn is widened into a third.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.attention.common import masks, softmax
from lcattn.pallas_kernels.attention.common.walk import Pages, Run, Walk
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.plan import KEY_ALIGNMENT, PagedKV, State, TilePlan
from lcattn.pallas_kernels.primitives import dequantize, mma_sync
from lcattn.pallas_kernels.primitives.layouts import (
    MAX_NARROW_HEAD,
    ROWS,
    Ref,
    aligned,
    along_rows,
    check_outer_axes,
    filled,
    iota,
    load_rows,
    store_scattered,
    tile_buffer,
)
from lcattn.pallas_kernels.primitives.mma_sync import Buffer
from lcattn.pallas_kernels.scores import Scoring, TileRules
from lcattn.shapes import pad_axis

PREFILL_TILE = (2 * ROWS, 64)
DECODE_TILE = (1, 64)
BLOCKS_PER_MULTIPROCESSOR = 2

_BARRIER_BYTES = 64


def _max_sums(card: Card) -> int:
    """The outputs and scores that a block's 128 threads hold before ptxas spills registers."""
    return 128 * (160 if card.major < 10 else 96)


class PortableTiling(NamedTuple):
    """The queries that a block serves, and the keys that it holds at a time."""

    rows: int
    step: int

    @classmethod
    def choose(cls, card: Card, num_rows: int, head_dim: int) -> "PortableTiling":
        """The largest that fits on a multiprocessor twice, or else the smallest."""
        heights = (2 * ROWS, ROWS) if num_rows > ROWS else (ROWS,)
        steps = (64, 32) if head_dim <= MAX_NARROW_HEAD else (32,)
        tilings = [cls(rows, step) for rows in heights for step in steps]
        room = card.shared_bytes(BLOCKS_PER_MULTIPROCESSOR) - _BARRIER_BYTES
        for tiling in tilings:
            num_sums = tiling.rows * (head_dim + tiling.step)
            shared_bytes = (tiling.rows + 2 * tiling.step) * head_dim * 2
            if num_sums <= _max_sums(card) and shared_bytes <= room:
                return tiling
        return tilings[-1]


class _Buffers(NamedTuple):
    q: Buffer
    k: Buffer
    v: Buffer
    widened: Ref | None


class _Sums(NamedTuple):
    totals: softmax.Totals
    acc: jax.Array  # [rows, D]: the weighted sum of the values


class _Place(NamedTuple):
    start: jax.Array  # a step's first key or column
    slot: Any = None  # of the first key, or -1 if the keys must be fetched in pieces

    def anew(self) -> "_Place":
        """Keeps one fetch from sharing its addresses with another, since those would spill."""
        return self._replace(start=lax.optimization_barrier(self.start))


def launch(
    card: Card, q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring, *, split_keys: bool
) -> State:
    """The `Launch` of `common/launch.py`."""
    _, batch, q_len, num_heads, head_dim = q.shape
    check_outer_axes(batch, num_heads)
    num_tiles, heads_per_kv_head = plan.key_runs.shape[2], num_heads // kv.k.shape[1]
    tile_rows = q_len if split_keys else plan.block_q
    most_rows = ROWS if plan.mods.given else tile_rows  # A mod's operands take registers too.
    tiling = PortableTiling.choose(card, min(most_rows, q_len), head_dim)
    parts_per_tile = -(-min(tile_rows, q_len) // tiling.rows)
    # Whole tiles, since neither cp.async nor a plain store is clipped to its array.
    padded_len = (0 if split_keys else num_tiles - 1) * tile_rows + parts_per_tile * tiling.rows
    num_states = num_tiles if split_keys else 1
    out_dtype = jnp.dtype(jnp.float32) if split_keys else q.dtype
    q = _heads_side_by_side(pad_axis(q, 2, padded_len))
    kv = dataclasses.replace(kv, k=_heads_side_by_side(kv.k), v=_heads_side_by_side(kv.v))
    inputs, structure = jax.tree.flatten((q, kv, plan))

    def portable_walk(*refs: Ref) -> None:
        *input_refs, out_ref, lse_ref, buffers = refs
        q_ref, kv_refs, plan_refs = jax.tree.unflatten(structure, input_refs)
        row, head = lax.axis_index("row"), lax.axis_index("head")
        # Under a causal mask the last queries have the most work, so they start first.
        part = num_tiles * parts_per_tile - 1 - lax.axis_index("part")
        q_tile = lax.div(part, jnp.int32(parts_per_tile))
        first_row = lax.rem(part, jnp.int32(parts_per_tile)) * tiling.rows
        q_start = first_row if split_keys else q_tile * plan.block_q + first_row
        walk = Walk(
            q=q_ref,
            kv=kv_refs,
            plan=plan_refs,
            row=row,
            head=head,
            kv_head=lax.div(head, jnp.int32(heads_per_kv_head)),
            q_tile=q_tile,
            q_start=q_start,
            step=tiling.step,
        )
        totals, acc = _attend(card, walk, buffers, first_row, scoring)
        num_queries = q_len if split_keys else plan_refs.q_lens[row]
        is_real = iota((tiling.rows,), 0) + q_start < num_queries
        out, lse = softmax.finish(totals, acc, is_real, scoring)
        state, rows = q_tile if split_keys else 0, aligned(q_start, tiling.rows, ROWS)
        store_scattered(out_ref.at[state, row, rows, head], out.astype(out_dtype))
        lse_ref[state, row, head, rows] = lse

    queries = Buffer.allocate(card, (tiling.rows, head_dim), q.dtype)
    keys = Buffer.allocate(card, (tiling.step, head_dim), kv.k.dtype)
    widened = None if kv.centres is None else tile_buffer((tiling.step, head_dim), q.dtype)
    return plgpu.kernel(
        portable_walk,
        out_type=(
            jax.ShapeDtypeStruct((num_states, batch, padded_len, num_heads, head_dim), out_dtype),
            jax.ShapeDtypeStruct((num_states, batch, num_heads, padded_len), jnp.float32),
        ),
        scratch_types=(_Buffers(queries, keys, keys, widened),),
        # Blocks that run together then read the same keys, which stay in L2.
        grid=(batch, num_heads, num_tiles * parts_per_tile),
        grid_names=("row", "head", "part"),
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(*inputs)


def _heads_side_by_side(x: jax.Array) -> jax.Array:
    """Pallas's cp.async takes a tile only from an array's last two axes."""
    return x.reshape(*x.shape[:-2], -1)


def _attend(
    card: Card, walk: Walk, buffers: _Buffers, first_row: jax.Array, scoring: Scoring
) -> _Sums:
    """Walks for the rows of the query tile from `first_row` on."""
    num_rows, head_dim = buffers.q.tile.shape
    pages, is_fp8 = Pages(walk), buffers.widened is not None
    # For Blackwell, or with fp8 values to widen, ptxas spills a fetch beside float32 scores.
    fetches_early = card.major < 10 and not is_fp8

    def features(head: jax.Array) -> pl.Slice:
        return aligned(head * head_dim, head_dim, mma_sync.FEATURES)

    def load_queries(_: jax.Array, rotation: jax.Array) -> None:
        rows = aligned(walk.q_start, num_rows)
        buffers.q.fetch(walk.q.at[rotation, walk.row, rows, features(walk.head)])
        buffers.q.wait()

    def find_paged(start: jax.Array) -> _Place:
        slot, is_regular = pages.locate(start)
        return _Place(start, jnp.where(is_regular, slot, -1))

    def fetch_paged(source: Ref, buffer: Buffer, place: _Place) -> None:
        def whole() -> None:
            buffer.fetch(source.at[aligned(place.slot, walk.step), features(walk.kv_head)])

        def in_pieces() -> None:
            @pl.loop(0, walk.step, step=KEY_ALIGNMENT)
            def _(offset: jax.Array) -> None:
                key = place.start + offset
                slots = aligned(pages.slot_of(key), KEY_ALIGNMENT)
                piece = load_rows(source.at[slots, features(walk.kv_head)])
                if buffer is buffers.v:  # A stale NaN would survive its weight of zero.
                    piece = mma_sync.zero_outside(piece, -key, pages.kv_len - key)
                buffer.tile[aligned(offset, KEY_ALIGNMENT)] = piece

            buffer.mark_filled()

        lax.cond(place.slot >= 0, whole, in_pieces)

    def fetch_gathered(source: Ref, buffer: Buffer, place: _Place) -> None:
        buffer.fetch(source.at[walk.row, walk.head, aligned(place.start, walk.step)])

    def in_16_bits(buffer: Buffer, centre: Ref | None) -> Ref:
        if buffers.widened is None:
            return buffer.tile
        dequantize.widen_tile(card, buffer.tile, centre, buffers.widened)
        return buffers.widened

    def fold_in(
        run: Run,
        sums: _Sums,
        sources: tuple[Ref, Ref],
        find: Callable[[jax.Array], _Place],
        fetch: Callable[[Ref, Buffer, _Place], None],
        rules_at: Callable[[jax.Array], TileRules],
    ) -> _Sums:
        k, v = sources

        def place_of(n: jax.Array) -> _Place:
            return find(run.start(jnp.maximum(jnp.minimum(n, run.last - 1), 0)))

        def fetch_keys(n: jax.Array, place: _Place) -> None:
            lax.cond(n < run.last, lambda: fetch(k, buffers.k, place.anew()), buffers.k.skip_fetch)

        def step(n: jax.Array, state: tuple[_Sums, _Place]) -> tuple[_Sums, _Place]:
            sums, place = state
            fetch(v, buffers.v, place.anew() if is_fp8 else place)
            buffers.k.wait(later_fetches=1)
            following = place_of(n + 1)  # The matmul hides the reads of the page table.
            scores = mma_sync.matmul_transposed(
                buffers.q.tile,
                in_16_bits(buffers.k, walk.centre),
                unroll=head_dim <= MAX_NARROW_HEAD,
            )
            if fetches_early:
                fetch_keys(n + 1, following)
            totals, decay, weights = softmax.step(
                sums.totals, scores, rules_at(place.start), scoring
            )
            weights = mma_sync.as_left_operand(weights, walk.q.dtype)
            if not fetches_early:
                fetch_keys(n + 1, following)
            buffers.v.wait(later_fetches=1)
            acc = sums.acc * along_rows(decay, sums.acc)
            acc = mma_sync.matmul_add(acc, weights, in_16_bits(buffers.v, None))
            return _Sums(totals, acc), following

        first = place_of(run.first)
        fetch_keys(run.first, first)
        return lax.fori_loop(run.first, run.last, step, (sums, first))[0]

    def keys(run: Run, sums: _Sums) -> _Sums:
        def rules_at(start: jax.Array) -> TileRules:
            return masks.of_keys(walk, run.key_run, start, first_row, num_rows, run.read_again)

        return fold_in(run, sums, (walk.kv.k, walk.kv.v), find_paged, fetch_paged, rules_at)

    def columns(run: Run, sums: _Sums) -> _Sums:
        gathered = walk.plan.columns
        assert gathered is not None

        def rules_at(start: jax.Array) -> TileRules:
            # Wide heads leave no registers to keep the key run in.
            key_run = run.read_again() if head_dim > MAX_NARROW_HEAD else run.key_run
            return masks.of_columns(walk, key_run, start, first_row)

        return fold_in(run, sums, (gathered.k, gathered.v), _Place, fetch_gathered, rules_at)

    nothing = _Sums(softmax.start(num_rows), filled((num_rows, head_dim), 0))
    return walk.run(nothing, rotate=load_queries, keys=keys, columns=columns)[1]
