"""What the GEMM kernel multiplies, and how a block turns its tiles into products."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.fp8 import FP8
from lcattn.pallas_kernels.primitives import dequantize, wgmma
from lcattn.pallas_kernels.primitives.layouts import (
    MATRIX,
    PER_ROW,
    ROWS,
    Ref,
    along_rows,
)
from lcattn.pallas_kernels.primitives.mma import Mma

WORDS = 64
"""A row of shared memory holds this many, or half as many."""

FP8_STEP = 2 * WORDS
_MIN_GROUP = 32


class Weights(NamedTuple):
    """A stack of matrices, `(quantized - zeros) * scales`, whose rows are cut into equal groups."""

    quantized: jax.Array  # [E, outputs, inputs]; with no scales, the weights themselves
    scales: jax.Array | None = None  # [E, outputs, groups] in float32
    zeros: jax.Array | None = None  # likewise in int8
    order: jax.Array | None = None  # [E, inputs]: the input that each column multiplies

    @property
    def group_size(self) -> int:
        return self.quantized.shape[2] // (1 if self.scales is None else self.scales.shape[2])

    @property
    def shortest_step(self) -> int:
        """The fewest inputs that a block can take at a time."""
        return max(WORDS // 2 * dequantize.per_word(self.quantized.dtype), WORDS)

    def splits_into(self, step: int) -> bool:
        """Whether each step of that many inputs holds whole groups, or lies in one."""
        size = self.group_size
        return self.quantized.shape[2] % step == 0 and (size % step == 0 or step % size == 0)


class Rounded(NamedTuple):
    """Tokens `values * scales`, for the fp8 tensor cores."""

    values: jax.Array  # [..., inputs] in fp8
    scales: jax.Array  # [...] in float32


def multiplies_in_fp8(mma: Mma, weights: Weights) -> bool:
    """Whether the kernel takes `Rounded` tokens for these weights."""
    is_plain = weights.quantized.dtype == FP8 and weights.zeros is None and weights.order is None
    fits = weights.group_size % FP8_STEP == 0 and weights.quantized.shape[1] % (4 * ROWS) == 0
    return mma.uses_wgmma and is_plain and fits


def obstacle(weights: Weights) -> str | None:
    """Why the kernel cannot take these weights, if it cannot."""
    (_, outputs, inputs), step = weights.quantized.shape, weights.shortest_step
    if outputs % ROWS or inputs % step:
        return f"{outputs} x {inputs} weights are no multiple of {ROWS} x {step}"
    if weights.group_size < _MIN_GROUP or not weights.splits_into(step):
        return f"groups of {weights.group_size} are not {_MIN_GROUP}, 64 or a multiple of {step}"
    return None


type Tables = dict[str, list[jax.Array]]
"""The scales and zeros of each group in a step, for each row."""


class Slab(NamedTuple):
    """64 rows of a matrix, which one warpgroup multiplies."""

    like: Weights
    rows: Any  # `Weights` of references
    step: int

    @property
    def by_row(self) -> bool:
        """If so, the scale waits for the float32 sums."""
        return self.like.group_size == self.like.quantized.shape[2]

    def tables(self, n: jax.Array) -> Tables:
        size = self.like.group_size
        first = 0 if self.by_row else lax.div(n * self.step, jnp.int32(size))
        return {
            name: [
                plgpu.load(table.at[:, first + group], layout=PER_ROW, optimized=False)
                for group in range(-(-self.step // size))
            ]
            for name in ("scales", "zeros")
            if (table := getattr(self.rows, name)) is not None
        }

    def add(self, mma: Mma, acc: jax.Array, tile: Ref, tokens: Ref, tables: Tables) -> jax.Array:
        """Adds the product of a step's weights and tokens."""
        return mma.matmul_add_transposed(acc, self._weights(tile, tables, tokens.dtype), tokens)

    def finish(self, acc: jax.Array, tables: Tables) -> jax.Array:
        return acc * along_rows(tables["scales"][0], acc) if tables and self.by_row else acc

    def _weights(self, tile: Ref, tables: Tables, dtype: jnp.dtype) -> Any:
        if not tables:
            return tile
        words = plgpu.load(tile, layout=MATRIX)

        def by_column(values: list[jax.Array]) -> jax.Array:
            group = words[:, : words.shape[1] // len(values)]
            narrow = (x.astype(jnp.float32).astype(dtype) for x in values)
            return jnp.concatenate([along_rows(x, group) for x in narrow], axis=1)

        zeros = by_column(tables["zeros"]) if "zeros" in tables else None
        parts = dequantize.numbers(words, self.like.quantized.dtype, dtype, zeros)
        if not self.by_row:
            parts = [part * by_column(tables["scales"]) for part in parts]
        return jnp.concatenate(parts, axis=1)


def scales_by_step(matrices: Sequence[Weights], height: int) -> jax.Array:
    """As [E, groups, blocks of outputs, each matrix's `height` in turn], for a step to stream."""
    scales = [cast(jax.Array, matrix.scales).swapaxes(1, 2) for matrix in matrices]
    return jnp.concatenate([x.reshape(*x.shape[:2], -1, height) for x in scales], axis=3)


def add_in_fp8(tokens: Ref, always: jax.Array, acc: jax.Array, tile: Ref, scales: Ref) -> jax.Array:
    """Each step has its own sums even with one scale, since `wgmma` adds fp8 in too few bits."""

    def add() -> jax.Array:
        by_row = plgpu.load(scales, layout=PER_ROW)
        return acc + wgmma.matmul_transposed(tile, tokens) * along_rows(by_row, acc)

    # Without a branch ptxas starts the next slab's matmul before this sum, and spills.
    return lax.cond(always, add, lambda: acc)
