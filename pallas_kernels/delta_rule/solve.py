"""The part of the chunked delta rule that needs no state, for all chunks side by side.

A token's correction depends on those before it in the chunk: `(I + A) N = beta * R`, where R is
what the state at the chunk's start leaves to correct. This kernel inverts `I + A`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.delta_rule.inputs import CHUNK
from lcattn.pallas_kernels.primitives import pipeline
from lcattn.pallas_kernels.primitives.layouts import (
    PER_ROW,
    Ref,
    aligned,
    columns_in,
    filled,
    iota,
    load_by_column,
    store_scattered,
    tile_buffer,
)
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles

_SQUARE = (CHUNK, CHUNK)


class Gates(NamedTuple):
    """Each is [B, chunks, V, CHUNK]."""

    total: Any  # the sum of g since the chunk's start
    first: Any  # where in the chunk its sequence starts; -1 if before it
    beta: Any
    q_scale: Any
    k_scale: Any


def in_two_parts(x: jax.Array, dtype: jnp.dtype) -> list[jax.Array]:
    """A matrix as 16 bits hold it, and what they drop.

    With equal keys the corrections cancel in their sum. Rounded once, they would leave errors of
    4%.
    """
    high = x.astype(dtype).astype(jnp.float32)
    return [high, x - high]


def solve(mma: Mma, q: jax.Array, k: jax.Array, gates: Gates, counts: jax.Array) -> jax.Array:
    """For q and k [B, chunks, CHUNK, K, D], of which `counts` [B] chunks are real.

    Returns [B, chunks, V, CHUNK, 3 * CHUNK]: the matrix that turns R into N, in two parts, and the
    decayed scores `q . k`.
    """
    (batch, num_chunks, _, num_key_heads, size), dtype = q.shape, q.dtype
    group_size = gates.total.shape[2] // num_key_heads

    def solve_chunk(
        pipe: Pipeline, arrays: Any, twice: list[Gates], counts: Ref, out: Ref, *tiles: Ref
    ) -> None:
        row, part = lax.axis_index("row"), lax.axis_index("part")
        chunk, key_head = (f(part, jnp.int32(num_key_heads)) for f in (lax.div, lax.rem))

        def sources(_: jax.Array) -> Tiles:
            return [x.at[row, chunk, :, aligned(key_head * size, size, size)] for x in arrays]

        def visit(step: jax.Array, loaded: Tiles, carry: None) -> None:
            queries, keys = loaded
            kk, qk = mma.matmuls_transposed((keys, keys), (queries, keys), lambda x: x)

            @pl.loop(key_head * group_size, (key_head + 1) * group_size)
            def _(head: jax.Array) -> None:
                rows, columns, target = jax.tree.map(
                    lambda x: x.at[row, chunk, head], (*twice, out)
                )
                sees = _in_columns(_per_row(rows.first), iota((CHUNK,), 0) + 1)
                # Differences come before exponentials, which would overflow by themselves.
                decay = jnp.where(
                    sees, _by_row(rows.total) - load_by_column(columns.total), -jnp.inf
                )
                decay = jnp.exp(decay) * load_by_column(columns.k_scale)
                scores = qk * decay * _by_row(rows.q_scale)
                store_scattered(target.at[:, 2 * CHUNK :], scores.astype(dtype))
                system = kk * decay * (_by_row(rows.beta) * _by_row(rows.k_scale))
                solution = _inverse(mma, system, *tiles) * load_by_column(columns.beta)
                for n, matrix in enumerate(in_two_parts(solution, dtype)):
                    store_scattered(target.at[:, pl.ds(n * CHUNK, CHUNK)], matrix.astype(dtype))

        pipe.run(chunk, jnp.minimum(chunk + 1, counts[row]), None, sources, visit)

    return pipeline.kernel(
        solve_chunk,
        mma.card,
        streamed=[tile_buffer((1, CHUNK, size), dtype)] * 2,
        groups=1,
        grid={"row": batch, "part": num_chunks * num_key_heads},
        out_type=jax.ShapeDtypeStruct((*gates.total.shape, 3 * CHUNK), dtype),
        scratch=[tile_buffer(_SQUARE, jnp.dtype(jnp.float16))] * 2,
        # Mosaic would join two loads of one array, and then find no layout that suits both.
    )([x.reshape(*x.shape[:3], -1) for x in (q, k)], [gates, gates], counts)


def _per_row(source: Ref) -> jax.Array:
    return plgpu.load(source, layout=PER_ROW, optimized=False)


def _by_row(source: Ref) -> jax.Array:
    return lax.broadcast_in_dim(_per_row(source), _SQUARE, (0,))


def _in_columns(lo: jax.Array, hi: jax.Array) -> jax.Array:
    return columns_in(*(lax.broadcast_in_dim(x, _SQUARE, (0,)) for x in (lo, hi)))


def _inverse(mma: Mma, a: jax.Array, a_tile: Ref, inverse_tile: Ref) -> jax.Array:
    """That of the identity plus the part of `a` below its diagonal.

    It is substitution by blocks, in float16. Each round joins pairs of inverted blocks on the
    diagonal, by `[[X, 0], [-Y A X, Y]]`. A product of powers of `a` would lose every digit on
    repeated keys.
    """
    i = iota((CHUNK,), 0)

    def between_blocks(size: Any, x: jax.Array) -> jax.Array:
        return jnp.where(_in_columns(i & -2 * size, i & -size), x, 0.0)

    def join(level: jax.Array, inverse: jax.Array) -> jax.Array:
        inverse_tile[...] = inverse.astype(jnp.float16)
        mma.publish()
        (product,) = mma.matmuls_add((filled(_SQUARE, 0), inverse, a_tile))
        return mma.matmuls_add((inverse, -between_blocks(1 << level, product), inverse_tile))[0]

    a_tile[...] = a.astype(jnp.float16)
    of_pairs = jnp.where(_in_columns(i, i + 1), 1.0, -between_blocks(1, a))
    return lax.fori_loop(1, CHUNK.bit_length() - 1, join, of_pairs)
