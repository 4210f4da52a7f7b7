"""The gradients of 64 keys and their values a warpgroup, summed over the queries that visit them.

Its matrices are the forward pass's transposed: a row is a key, and a column is a query.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.attention.backward.operands import (
    MARGIN,
    BackwardTiling,
    Operands,
    features,
    hold,
)
from lcattn.pallas_kernels.attention.backward.queries import Normalizers
from lcattn.pallas_kernels.attention.backward.visits import Visits
from lcattn.pallas_kernels.attention.common import masks, mod_tiles
from lcattn.pallas_kernels.attention.common.mod_tiles import Place
from lcattn.pallas_kernels.plan import WORD_BITS, KeyRun, shared_index
from lcattn.pallas_kernels.primitives import layouts, pipeline
from lcattn.pallas_kernels.primitives.layouts import (
    MAX_NARROW_HEAD,
    ROWS,
    Ref,
    aligned,
    along_rows,
    div_rem,
    filled,
    iota,
)
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles
from lcattn.shapes import pad_axis, round_up

type _Sums = dict[str, jax.Array]
"""The gradients of the keys, "k", and of the values, "v", or one of them."""


class _Step(NamedTuple):
    """Some rows of a query tile, in one key run."""

    head: jax.Array
    q_tile: jax.Array
    first_row: jax.Array  # within the tile
    key_run: KeyRun


def _longest_step(mma: Mma, head_dim: int) -> int:
    """The most queries at a time that leave registers for two gradients, by ptxas's account."""
    if mma.uses_wgmma:
        return ROWS
    return 16 if mma.card.major == 10 and head_dim > 64 else 32


def key_gradients(
    mma: Mma,
    operands: Operands,
    normalizers: Normalizers,
    find_visits: Callable[[int], Visits],
    *,
    gathered: bool,
) -> tuple[jax.Array, ...]:
    """Float32 gradients [B, keys, K, D], or for `gathered` columns [B, columns, H, D].

    `find_visits` is given the number of keys in a block.
    """
    head_dim, dtype = operands.head_dim, operands.q.dtype
    most = _longest_step(mma, head_dim)
    tiling = BackwardTiling.choose(mma, head_dim, shares=not gathered, most=most)
    visits = find_visits(tiling.rows)
    batch, (num_key_runs, num_blocks) = len(operands.k), visits.first.shape[2:]
    if not gathered:
        num_blocks = -(-operands.num_keys // tiling.rows)
    # The gradients of a wide head do not fit in the registers together. With `wgmma` two warpgroups
    # take one each, and otherwise blocks share its features.
    one_each = head_dim > MAX_NARROW_HEAD and mma.uses_wgmma
    width = head_dim if one_each else math.gcd(head_dim, MAX_NARROW_HEAD)
    num_owners = operands.num_q_heads if gathered else operands.num_kv_heads
    group_size = operands.num_q_heads // num_owners
    # A step's three numbers for each query lie together, and come by one copy.
    shape = (batch, operands.num_q_heads, -1, tiling.step)
    by_query = jnp.concatenate([x.reshape(shape) for x in (*normalizers, operands.d_shift)], 3)
    by_query = pad_axis(by_query, 3, round_up(by_query.shape[3], 32))  # TMA aligns to 128 bytes.
    streamed = tiling.streamed(head_dim, dtype)
    if mma.card.has_tma:  # They are too few for cp.async.
        streamed.append(plgpu.SMEM((tiling.stages, by_query.shape[3]), jnp.float32))

    def key_walk(
        pipe: Pipeline, inputs: Any, by_query: Ref, visits: Any, d_k: Ref, d_v: Ref, held: Any
    ) -> None:
        row, part = lax.axis_index("row"), lax.axis_index("part")
        # Under a causal mask the first keys have the most work, and they start first.
        block, owner = div_rem(part, num_owners)
        place = block * tiling.rows + (0 if one_each else pipe.group * ROWS)
        keys, first_key = aligned(place, ROWS, ROWS), place
        if not gathered and inputs.pages is not None:
            first_key = inputs.key_at(place)
            block = lax.div(first_key, jnp.int32(tiling.rows))
        own = features(lax.axis_index("features"), width) if width < head_dim else slice(None)

        def sum_visits(held: Tiles, sums: Any) -> _Sums:
            walk = _KeyWalk(
                mma, inputs, by_query, visits, pipe, held, row, block, first_key, own, gathered
            )

            def add_run(n: jax.Array, sums: _Sums) -> _Sums:
                member, key_run = div_rem(n, num_key_runs)
                return walk.add_visits(owner * group_size + member, key_run, sums)

            return lax.fori_loop(0, group_size * num_key_runs, add_run, sums)

        if pipe.only_loads:
            sum_visits((), None)
            return
        at: tuple
        if gathered:
            source, at = inputs.plan.columns, (row, owner, keys)
        else:
            source, at = inputs, (row, aligned(MARGIN + place, ROWS), features(owner, head_dim))
        tiles = hold(pipe, held, (source.k.at[at], source.v.at[at]), together=one_each)

        def sum_and_store(*names: str) -> None:
            sums = sum_visits(tiles, {name: filled((ROWS, width), 0) for name in names})
            for name, total in sums.items():
                target, total = (
                    (d_k, total * operands.scoring.scale) if name == "k" else (d_v, total)
                )
                layouts.store_scattered(target.at[row, keys, owner, own], total)

        if one_each:
            lax.cond(pipe.group == 0, lambda: sum_and_store("k"), lambda: sum_and_store("v"))
        else:
            sum_and_store("k", "v")

    plan = mod_tiles.for_kernels(operands.plan, transposed=True)
    num_keys = num_blocks * tiling.rows
    result = jax.ShapeDtypeStruct((batch, num_keys, num_owners, head_dim), jnp.float32)
    return pipeline.kernel(
        key_walk,
        mma.card,
        streamed=streamed,
        groups=2 if one_each else tiling.groups,
        grid={"features": head_dim // width, "row": batch, "part": num_blocks * num_owners},
        out_type=(result, result),
        scratch=(tiling.held(mma, head_dim, dtype),),
    )(dataclasses.replace(operands, plan=plan), by_query, visits)


class _KeyWalk(NamedTuple):
    mma: Mma
    inputs: Any  # the `Operands`; all arrays here are references
    by_query: Ref  # [B, H, steps, 3 * width or more]: the `Normalizers` and `d_shift`
    visits: Any
    pipe: Pipeline
    held: Tiles
    row: jax.Array
    block: jax.Array
    first_key: jax.Array
    features: Any  # those that it sums
    gathered: bool

    @property
    def width(self) -> int:
        return self.pipe.ring.tiles.shape[1]

    def add_visits(self, head: jax.Array, run_number: jax.Array, sums: _Sums) -> _Sums:
        """Adds what one key run of one query head gives to the block."""
        inputs, visits, plan = self.inputs, self.visits, self.inputs.plan
        here = shared_index(visits.first, self.row, head, run_number)
        steps_per_tile = jnp.int32(plan.block_q // self.width)

        def step_at(n: jax.Array) -> _Step:
            visit, part = lax.div(n, steps_per_tile), lax.rem(n, steps_per_tile)
            q_tile = visit if visits.q_tiles is None else visits.q_tiles[*here, visit]
            at = shared_index(plan.key_runs, self.row, head, q_tile, run_number)
            key_run = KeyRun.read(lambda field: plan.key_runs[*at, field])
            # A key run with no tiles may still have a range of keys.
            lo, hi = key_run.key_lo, jnp.where(key_run.first < key_run.last, key_run.key_hi, 0)
            if visits.starts is not None:
                start = visits.starts[*here, visit]
                lo, hi = jnp.maximum(lo, start), jnp.minimum(hi, start + plan.block_kv)
            key_run = key_run._replace(key_lo=lo, key_hi=hi)
            return _Step(head, q_tile, part * self.width, key_run)

        def sources(n: jax.Array) -> Tiles:
            step = step_at(n)
            at = self.row, self._queries(step), features(head, inputs.head_dim)
            tiles = [inputs.q.at[step.key_run.rotation, *at], inputs.d_out.at[at]]
            return [*tiles, self._numbers(step)] if self.mma.card.has_tma else tiles

        def visit(n: jax.Array, tiles: Tiles, sums: _Sums) -> _Sums:
            return self._add_step(step_at(n), tiles, sums)

        first, last = (x[*here, self.block] * steps_per_tile for x in (visits.first, visits.last))
        return self.pipe.run(first, last, sums, sources, visit)

    def _add_step(self, step: _Step, tiles: Tiles, sums: _Sums) -> _Sums:
        (k, v), (q, d_out) = self.held, tiles[:2]
        numbers = tiles[2] if self.mma.card.has_tma else self._numbers(step)

        def by_query(n: int) -> jax.Array:
            return layouts.load_by_column(numbers.at[pl.ds(n * self.width, self.width)])

        def weigh(qk: jax.Array) -> tuple[jax.Array, jax.Array]:
            scoring, mask = (
                self.inputs.scoring,
                self._mask_columns if self.gathered else self._mask_keys,
            )
            at = (self.row, step.head, step.q_tile, self._first_query(step), self.first_key)
            place = Place(self.inputs.plan, *at, self.gathered, transposed=True)
            scores, times_slope = scoring.with_slope(qk, place.rules(lambda x: mask(step, x)))
            # The other kernel found the maximum, and its matmuls need not have rounded alike.
            below_max = jnp.minimum(scores - by_query(0), 0)
            weights = jnp.exp2(below_max * scoring.log2_unit - by_query(1))
            return weights, times_slope(weights)

        terms = {}
        if "k" in sums:
            (weights, sloped), d_weights = self.mma.matmuls_transposed((k, q), (v, d_out), weigh)
            terms["k"] = sloped * (d_weights + by_query(2)), q.at[:, self.features]
        else:
            weights, _ = weigh(self.mma.matmul_transposed(k, q))
        terms["v"] = weights, d_out.at[:, self.features]
        names = sorted(sums, reverse=True)  # The weights are ready first.
        totals = self.mma.matmuls_add(*((sums[name], *terms[name]) for name in names))
        return dict(zip(names, totals, strict=True))

    def _numbers(self, step: _Step) -> Ref:
        place = lax.div(self._first_query(step), jnp.int32(self.width))
        return self.by_query.at[self.row, step.head, place]

    def _first_query(self, step: _Step) -> jax.Array:
        return step.q_tile * self.inputs.plan.block_q + step.first_row

    def _queries(self, step: _Step) -> Any:
        return aligned(self._first_query(step), self.width, self.width)

    def _mask_keys(self, step: _Step, scores: jax.Array) -> jax.Array:
        key_run, first_key = step.key_run, self.first_key

        def mask_edge(scores: jax.Array) -> jax.Array:
            keys = iota((ROWS,), 0) + first_key
            lo, hi = (keys + 1 - x - step.first_row for x in (key_run.band_hi, key_run.band_lo))
            hi = jnp.where((keys >= key_run.key_lo) & (keys < key_run.key_hi), hi, lo)
            seen = layouts.columns_in(along_rows(lo, scores), along_rows(hi, scores))
            return jnp.where(seen, scores, -jnp.inf)

        is_edge = key_run.is_edge(step.first_row, self.width, first_key, ROWS)
        scores = lax.cond(is_edge, mask_edge, lambda scores: scores, scores)
        if (ids := self.inputs.plan.segment_ids) is None:
            return scores
        spans = (ids.keys, first_key), (ids.q, self._first_query(step))
        return masks.of_ids(self.row, *spans, scores)

    def _mask_columns(self, step: _Step, scores: jax.Array) -> jax.Array:
        keep, key_run, within = self.inputs.plan.columns.keep, step.key_run, iota((ROWS,), 0)
        word = lax.div(self.first_key, jnp.int32(WORD_BITS))
        low, high = (keep[self.row, step.head, step.q_tile, word + n] for n in (0, 1))
        is_kept = jnp.where(within < WORD_BITS, low, high) >> (within & (WORD_BITS - 1)) & 1 == 1
        columns = within + self.first_key
        is_kept &= (columns >= key_run.column_lo) & (columns < key_run.column_hi)
        return scores + along_rows(jnp.where(is_kept, 0.0, -jnp.inf), scores)
