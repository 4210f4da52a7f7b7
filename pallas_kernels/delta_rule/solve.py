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
    along_rows,
    columns_in,
    div_rem,
    filled,
    iota,
    load_by_column,
    load_rows,
    split_columns,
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


class _Scratch(NamedTuple):
    system: Any
    inverse: Any
    result: Any  # a matrix on its way out, so that whole rows are written
    columns: Any  # gates, on their way from one for each row to one for each column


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
    num_heads = gates.total.shape[2]

    def solve_chunk(
        pipe: Pipeline, arrays: Any, gates: Gates, counts: Ref, out: Ref, scratch: _Scratch
    ) -> None:
        row, part = lax.axis_index("row"), lax.axis_index("part")
        chunk, head = div_rem(part, num_heads)
        features = aligned(lax.div(head, jnp.int32(num_heads // num_key_heads)) * size, size, size)
        own = Gates(
            *(plgpu.load(x.at[row, chunk, head], layout=PER_ROW, optimized=False) for x in gates)
        )

        @pl.when(chunk < counts[row])
        def _() -> None:
            tiles = pipe.fetch_once([x.at[row, chunk, :, features] for x in arrays])
            _solve_head(mma, tiles, own, out.at[row, chunk, head], scratch)

    square = tile_buffer(_SQUARE, jnp.dtype(jnp.float16))
    columns = plgpu.SMEM((3, CHUNK), jnp.float32)
    return pipeline.kernel(
        solve_chunk,
        mma.card,
        streamed=[tile_buffer((1, CHUNK, size), dtype)] * 2,
        groups=1,
        grid={"row": batch, "part": num_chunks * num_heads},
        out_type=jax.ShapeDtypeStruct((*gates.total.shape, 3 * CHUNK), dtype),
        scratch=[_Scratch(square, square, tile_buffer(_SQUARE, dtype), columns)],
    )([x.reshape(*x.shape[:3], -1) for x in (q, k)], gates, counts)


def _solve_head(mma: Mma, tiles: Tiles, gates: Gates, out: Ref, scratch: _Scratch) -> None:
    def store(n: int, matrix: jax.Array) -> None:
        scratch.result[...] = matrix.astype(out.dtype)
        out[:, pl.ds(n * CHUNK, CHUNK)] = load_rows(scratch.result)

    def decayed(left: Ref, scale: jax.Array) -> jax.Array:
        return mma.matmul_transposed(left, keys) * decay * along_rows(scale, decay)

    queries, keys = tiles
    total, k_scale, beta = columns = [scratch.columns.at[n] for n in range(3)]
    for target, values in zip(columns, (gates.total, gates.k_scale, gates.beta), strict=True):
        target[...] = values
    ends = gates.first, iota((CHUNK,), 0) + 1
    sees = columns_in(*(lax.broadcast_in_dim(x, _SQUARE, (0,)) for x in ends))
    # Differences come before exponentials, which would overflow by themselves.
    decay = jnp.where(sees, along_rows(gates.total, sees) - load_by_column(total), -jnp.inf)
    decay = jnp.exp(decay) * load_by_column(k_scale)
    store(2, decayed(queries, gates.q_scale))
    system = decayed(keys, gates.beta * gates.k_scale)
    solution = _inverse(mma, system, scratch.system, scratch.inverse) * load_by_column(beta)
    for n, matrix in enumerate(in_two_parts(solution, out.dtype)):
        store(n, matrix)


def _inverse(mma: Mma, a: jax.Array, a_tile: Ref, inverse_tile: Ref) -> jax.Array:
    """That of the identity plus the part of `a` below its diagonal.

    It is substitution by blocks, in float16. Each round joins pairs of inverted blocks on the
    diagonal, by `[[X, 0], [-Y A X, Y]]`. A product of powers of `a` would lose every digit on
    repeated keys.
    """
    i, (column, lane) = iota((CHUNK,), 0), split_columns(_SQUARE)

    def between_blocks(level: int, x: jax.Array) -> jax.Array:
        """Minus x where an odd block of rows meets the block of columns before it."""
        before = jnp.where(i >> level & 1 == 1, (i >> level) - 1, -1)
        return jnp.where(column >> level == along_rows(before, x) - (lane >> level), -x, 0.0)

    a_tile[...] = a.astype(jnp.float16)
    inverse = jnp.where(column == along_rows(i, a) - lane, 1.0, between_blocks(0, a))
    for level in range(1, CHUNK.bit_length() - 1):
        inverse_tile[...] = inverse.astype(jnp.float16)
        mma.publish()
        (product,) = mma.matmuls_add((filled(_SQUARE, 0), inverse, a_tile))
        (inverse,) = mma.matmuls_add((inverse, between_blocks(level, product), inverse_tile))
    return inverse
