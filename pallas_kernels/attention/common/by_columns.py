"""Attention over a tile with keys for rows and a few query heads for columns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.fp8 import FP8
from lcattn.pallas_kernels.plan import NO_SCORE
from lcattn.pallas_kernels.primitives import dequantize, layouts
from lcattn.pallas_kernels.primitives.layouts import (
    MATRIX,
    ROWS,
    Ref,
    along_columns,
    filled,
)
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.scores import Scoring

FEATURES = 128
"""In a matmul."""

SCRATCH_BYTES = 2048
"""For the maximum over warps."""


class Sums(NamedTuple):
    column_max: jax.Array  # [heads]
    weights: jax.Array  # [ROWS, heads]: each row sums its own keys' weights
    accs: list[jax.Array]  # each [FEATURES, heads]

    @classmethod
    def empty(cls, value_dim: int, num_heads: int) -> "Sums":
        column_max = plgpu.layout_cast(jnp.full(num_heads, NO_SCORE, jnp.float32), MATRIX.reduce(0))
        accs = [filled((FEATURES, num_heads), 0)] * (value_dim // FEATURES)
        return cls(column_max, filled((ROWS, num_heads), 0), accs)


class Softmax(NamedTuple):
    """The online softmax, down the columns. The right operands are in shared memory."""

    mma: Mma
    q: Ref  # [heads, D]
    weights: Ref  # [heads, keys]
    scoring: Scoring

    def add(self, sums: Sums, scores: jax.Array, values: Ref) -> Sums:
        log2_scale, dtype = self.scoring.log2_unit, self.q.dtype
        column_max = jnp.maximum(sums.column_max, scores.max(axis=0))
        decay = jnp.exp2((sums.column_max - column_max) * log2_scale)
        weights = jnp.exp2((scores - along_columns(column_max, scores)) * log2_scale)
        layouts.store_transposed(self.weights, weights.astype(dtype))
        self.mma.publish()
        accs = []
        for n, acc in enumerate(sums.accs):
            left = _operand(values, n * FEATURES, dtype, transposed=True)
            decayed = acc * along_columns(decay, acc)
            accs.append(self.mma.matmul_add_transposed(decayed, left, self.weights))
        return Sums(column_max, sums.weights * along_columns(decay, weights) + weights, accs)

    def store(self, sums: Sums, out: Ref, lse: Ref) -> None:
        total = sums.weights.sum(axis=0)
        inverse = jnp.where(total == 0, 0.0, 1 / total)
        for n, acc in enumerate(sums.accs):
            target = out.at[:, pl.ds(n * FEATURES, FEATURES)]
            layouts.store_transposed(target, (acc * along_columns(inverse, acc)).astype(out.dtype))
        layouts.store_scattered(lse, sums.column_max * self.scoring.unit + jnp.log(total))


def products(mma: Mma, acc: jax.Array, keys: Ref, q: Ref) -> jax.Array:
    """`acc + keys @ q.T`. Operands that pass through registers do so a few features at a time."""
    if mma.uses_wgmma and keys.dtype == q.dtype:
        return mma.matmul_add_transposed(acc, keys, q)
    for first in range(0, q.shape[1], FEATURES):
        left = _operand(keys, first, q.dtype, transposed=False)
        acc = mma.matmul_add_transposed(acc, left, q.at[:, pl.ds(first, left.shape[1])])
    return acc


def _operand(tile: Ref, first: int, dtype: jnp.dtype, *, transposed: bool) -> Any:
    """The next features of a tile's keys or values; from fp8, the even ones and then the odd."""
    per_word = 1 if tile.dtype == dtype else 2
    start = first // per_word
    part = tile.at[:, pl.ds(start, min(FEATURES // per_word, tile.shape[1] - start))]
    if transposed and layouts.interpreting():
        part = part[...].T
    elif transposed:
        part = part.transpose((1, 0))
    if per_word == 1:
        return part
    words = part[...] if layouts.interpreting() else plgpu.load(part, layout=MATRIX)
    return jnp.concatenate(dequantize.numbers(words, FP8, dtype), axis=0 if transposed else 1)
