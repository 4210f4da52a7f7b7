"""The gradients of 64 keys and their values a block, summed over the queries that visit them.

Its matrices are the forward pass's transposed: a row is a key, and a column is a query.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.backward.operands import MARGIN, Operands
from lcattn.pallas_kernels.backward.queries import Normalizers
from lcattn.pallas_kernels.backward.tiles import Tiles, features, streamed_rows
from lcattn.pallas_kernels.backward.visits import Visits
from lcattn.pallas_kernels.common import masks, primitives
from lcattn.pallas_kernels.common.primitives import ROWS, Ref, aligned, along_rows, filled, iota
from lcattn.pallas_kernels.plan import WORD_BITS, Segment, shared_index
from lcattn.pallas_kernels.streams import Machine, Pair

type _Sums = tuple[jax.Array, jax.Array]  # the gradients of the keys and of the values


class _Step(NamedTuple):
    """Some rows of a query tile, in one segment."""

    head: jax.Array
    q_tile: jax.Array
    first_row: jax.Array  # within the tile
    segment: Segment


def key_gradients(
    machine: Machine,
    operands: Operands,
    normalizers: Normalizers,
    visits: Visits,
    *,
    gathered: bool,
) -> tuple[jax.Array, ...]:
    """Float32 gradients [B, keys, K, D], or for `gathered` columns [B, columns, H, D]."""
    batch, num_blocks, head_dim = len(operands.k), visits.first.shape[3], operands.head_dim
    num_owners = operands.num_q_heads if gathered else operands.num_kv_heads
    group_size, num_segments = operands.num_q_heads // num_owners, visits.first.shape[2]
    leaves, structure = jax.tree.flatten((operands, normalizers, visits))

    def key_walk(*refs: Ref) -> None:
        *input_refs, d_k_ref, d_v_ref, tiles = refs
        inputs, normalizers, visits = jax.tree.unflatten(structure, input_refs)
        row, part = lax.axis_index("row"), lax.axis_index("part")
        # Under a causal mask the first keys have the most work, and they start first.
        block, owner = (f(part, jnp.int32(num_owners)) for f in (lax.div, lax.rem))
        keys = aligned(block * ROWS, ROWS, ROWS)
        at: tuple
        if gathered:
            source, at = inputs.plan.columns, (row, owner, keys)
        else:
            source = inputs
            at = (row, aligned(MARGIN + block * ROWS, ROWS), features(owner, head_dim))
        held = tiles.hold((source.k.at[at], source.v.at[at]))
        walk = _KeyWalk(machine, inputs, normalizers, visits, tiles, held, row, block, gathered)

        def add_run(n: jax.Array, sums: _Sums) -> _Sums:
            member, segment = (f(n, jnp.int32(num_segments)) for f in (lax.div, lax.rem))
            return walk.add_visits(owner * group_size + member, segment, sums)

        zeros = filled((ROWS, head_dim), 0)
        d_k, d_v = lax.fori_loop(0, group_size * num_segments, add_run, (zeros, zeros))
        primitives.store_scattered(d_k_ref.at[row, keys, owner], d_k * operands.scale)
        primitives.store_scattered(d_v_ref.at[row, keys, owner], d_v)

    result = jax.ShapeDtypeStruct((batch, num_blocks * ROWS, num_owners, head_dim), jnp.float32)
    return plgpu.kernel(
        key_walk,
        out_type=(result, result),
        scratch_types=(Tiles.allocate(machine, head_dim, operands.q.dtype),),
        grid=(batch, num_blocks * num_owners),
        grid_names=("row", "part"),
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(*leaves)


class _KeyWalk(NamedTuple):
    machine: Machine
    inputs: Any  # the `Operands`; all arrays here are references
    normalizers: Any
    visits: Any
    tiles: Tiles
    held: Pair
    row: jax.Array
    block: jax.Array
    gathered: bool

    @property
    def width(self) -> int:
        return streamed_rows(self.machine, self.inputs.head_dim)

    def add_visits(self, head: jax.Array, segment_number: jax.Array, sums: _Sums) -> _Sums:
        """Adds what one segment of one query head gives to the block."""
        inputs, visits, plan = self.inputs, self.visits, self.inputs.plan
        here = shared_index(visits.first, self.row, head, segment_number)
        steps_per_tile = jnp.int32(plan.block_q // self.width)

        def step_at(n: jax.Array) -> _Step:
            visit, part = lax.div(n, steps_per_tile), lax.rem(n, steps_per_tile)
            q_tile = visit if visits.q_tiles is None else visits.q_tiles[*here, visit]
            at = shared_index(plan.segments, self.row, head, q_tile, segment_number)
            segment = Segment.read(lambda field: plan.segments[*at, field])
            # A segment with no tiles may still have a range of keys.
            lo, hi = segment.key_lo, jnp.where(segment.first < segment.last, segment.key_hi, 0)
            if visits.starts is not None:
                start = visits.starts[*here, visit]
                lo, hi = jnp.maximum(lo, start), jnp.minimum(hi, start + plan.block_kv)
            segment = segment._replace(key_lo=lo, key_hi=hi)
            return _Step(head, q_tile, part * self.width, segment)

        def sources(n: jax.Array) -> Pair:
            step = step_at(n)
            at = self.row, self._queries(step), features(head, inputs.head_dim)
            return inputs.q.at[step.segment.rotation, *at], inputs.d_out.at[at]

        def visit(n: jax.Array, pair: Pair, sums: _Sums) -> _Sums:
            return self._add_step(step_at(n), pair, sums)

        first, last = (x[*here, self.block] * steps_per_tile for x in (visits.first, visits.last))
        return self.tiles.stream.run(first, last, sums, sources, visit)

    def _add_step(self, step: _Step, pair: Pair, sums: _Sums) -> _Sums:
        machine, (k, v), (q, d_out), (d_k, d_v) = self.machine, self.held, pair, sums
        products = machine.matmul_transposed(k, q)

        def by_query(array: Ref) -> jax.Array:
            return primitives.load_by_column(array.at[self.row, step.head, self._queries(step)])

        # The other kernel found the maximum, and its products need not have rounded alike.
        below_max = jnp.minimum(products - by_query(self.normalizers.row_max), 0)
        exponents = below_max * self.inputs.log2_scale - by_query(self.normalizers.log2_sum)
        mask = self._mask_columns if self.gathered else self._mask_keys
        weights = jnp.exp2(mask(step, exponents))
        d_v = machine.matmul_add(d_v, weights, d_out)
        d_weights = machine.matmul_transposed(v, d_out) + by_query(self.inputs.d_shift)
        return machine.matmul_add(d_k, weights * d_weights, q), d_v

    def _first_query(self, step: _Step) -> jax.Array:
        return step.q_tile * self.inputs.plan.block_q + step.first_row

    def _queries(self, step: _Step) -> Any:
        return aligned(self._first_query(step), self.width, self.width)

    def _mask_keys(self, step: _Step, scores: jax.Array) -> jax.Array:
        segment, first_key = step.segment, self.block * ROWS

        def mask_edge(scores: jax.Array) -> jax.Array:
            keys = iota((ROWS,), 0) + first_key
            lo, hi = (keys + 1 - x - step.first_row for x in (segment.band_hi, segment.band_lo))
            hi = jnp.where((keys >= segment.key_lo) & (keys < segment.key_hi), hi, lo)
            seen = primitives.columns_in(along_rows(lo, scores), along_rows(hi, scores))
            return jnp.where(seen, scores, -jnp.inf)

        is_edge = segment.is_edge(step.first_row, self.width, first_key, ROWS)
        scores = lax.cond(is_edge, mask_edge, lambda scores: scores, scores)
        if (ids := self.inputs.plan.segment_ids) is None:
            return scores
        spans = (ids.keys, first_key), (ids.q, self._first_query(step))
        return masks.of_ids(self.row, *spans, scores)

    def _mask_columns(self, step: _Step, scores: jax.Array) -> jax.Array:
        keep, segment, within = self.inputs.plan.columns.keep, step.segment, iota((ROWS,), 0)
        low, high = (keep[self.row, step.head, step.q_tile, 2 * self.block + n] for n in (0, 1))
        is_kept = jnp.where(within < WORD_BITS, low, high) >> (within & (WORD_BITS - 1)) & 1 == 1
        columns = within + self.block * ROWS
        is_kept &= (columns >= segment.column_lo) & (columns < segment.column_hi)
        return scores + along_rows(jnp.where(is_kept, 0.0, -jnp.inf), scores)
