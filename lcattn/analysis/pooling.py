"""One head's attention matrix, pooled to a small grid without ever being held.

If each key's value is a one-hot of its column of the grid, attention's output is the mass in each
column. With queries of zero, the same walk counts the keys that a pattern keeps there.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lcattn.analysis.layers import Inputs
from lcattn.attn.attend import attend
from lcattn.attn.parallel.shard_map_rules import on_mesh
from lcattn.attn.patterns import Dense, Pattern
from lcattn.shapes import bucket

_CELLS = 128


class Pooled(NamedTuple):
    """Grids [query cells, key cells], each cell `cell_size` tokens on a side."""

    mass: np.ndarray  # the share of a query's dense attention, averaged over the cell's queries
    kept: np.ndarray  # the share of the cell's causal pairs that the pattern attends
    cell_size: int


def one_head(inputs: Inputs, head: int) -> Inputs:
    q, k, _ = inputs.qkv
    k = k[:, :, head // (q.shape[2] // k.shape[2]), None]
    return dataclasses.replace(inputs, qkv=(q[:, :, head, None], k, k))


def pool(inputs: Inputs, head: int, pattern: Pattern) -> Pooled:
    """`inputs` are those of `one_head`."""
    length, head_dim = int(inputs.lens[0]), inputs.qkv[0].shape[-1]
    size = bucket(-(-length // _CELLS), smallest=1)
    rows = np.diff(np.r_[0:length:size, length])
    passes = [
        _sums(inputs, pattern, np.full(1, head, np.int32), size, first)
        for first in range(0, len(rows), head_dim)
    ]
    mass, kept = (np.hstack(x)[: len(rows), : len(rows)] for x in zip(*passes, strict=True))
    pairs = np.outer(rows, rows).astype(float)
    np.fill_diagonal(pairs, rows * (rows + 1) / 2)
    return Pooled(mass / rows[:, None], np.minimum(kept / pairs, 1), size)


@jax.jit
def _sums(inputs: Inputs, pattern: Pattern, heads: jax.Array, size: int, first: int) -> tuple:
    """The mass and the kept pairs in as many columns as a head has features, from `first`."""

    def local(inputs: Inputs, pattern: Pattern, heads: jax.Array, size: int, first: int) -> tuple:
        q, k, _ = inputs.qkv
        cell = jnp.arange(q.shape[1]) // size
        qkv = (q, k, jax.nn.one_hot(cell - first, q.shape[-1], dtype=q.dtype)[None, :, None])
        mass = attend(inputs.for_pattern(qkv, inputs.lens, heads, Dense()), Dense()).out
        planned, kept = inputs.for_pattern(qkv, inputs.lens, heads, pattern), jnp.zeros(q.shape)
        for selection in pattern.select(planned):
            out, lse, _ = attend(dataclasses.replace(planned, q=jnp.zeros_like(q)), selection)
            mine = True if selection.heads is None else selection.heads[0]
            kept += jnp.where(mine, out * jnp.exp(lse)[..., None], 0)
        return tuple(
            jax.ops.segment_sum(x[0, :, 0].astype(jnp.float32), cell, _CELLS) for x in (mass, kept)
        )

    return on_mesh(inputs.mesh, local, (jax.P(),) * 5, jax.P())(inputs, pattern, heads, size, first)
