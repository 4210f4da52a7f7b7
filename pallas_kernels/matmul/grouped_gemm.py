"""Multiplies tiles of tokens into weights that may be quantized, each tile into its own matrix.

It serves a quantized layer at decode, with one tile, and the experts, with a tile or more for each
that was chosen. The weights are the left operand, so they go from their quantized values through
registers to the tensor cores, and a few tokens waste little of a matmul.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.card import multiprocessors
from lcattn.pallas_kernels.primitives import dequantize, pipeline
from lcattn.pallas_kernels.primitives.layouts import (
    MATRIX,
    PER_ROW,
    ROWS,
    Ref,
    aligned,
    along_rows,
    filled,
    store_transposed,
    tile_buffer,
)
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles
from lcattn.shapes import pad_axis, round_up

MAX_TOKENS = 128
"""In a tile."""

_SHARED_BYTES = 48 * 1024  # so that two blocks fit on the smallest multiprocessor
_MAX_STAGES = 6
_ENOUGH_BLOCKS = 640
_MIN_GROUP = 32
_WORDS = 64  # A row of shared memory holds this many, or half as many.


class Weights(NamedTuple):
    """A stack of matrices, `(quantized - zeros) * scales`, whose rows are cut into equal groups."""

    quantized: jax.Array  # [E, outputs, inputs]; with no scales, the weights themselves
    scales: jax.Array | None = None  # [E, outputs, groups] in float32
    zeros: jax.Array | None = None  # likewise in int8

    @property
    def group_size(self) -> int:
        return self.quantized.shape[2] // (1 if self.scales is None else self.scales.shape[2])

    @property
    def shortest_step(self) -> int:
        """The fewest inputs that a block can take at a time."""
        return max(_WORDS // 2 * dequantize.per_word(self.quantized.dtype), _WORDS)

    def splits_into(self, step: int) -> bool:
        """Whether each step of that many inputs holds whole groups, or lies in one."""
        size = self.group_size
        return self.quantized.shape[2] % step == 0 and (size % step == 0 or step % size == 0)


def obstacle(weights: Weights) -> str | None:
    """Why the kernel cannot take these weights, if it cannot."""
    (_, outputs, inputs), step = weights.quantized.shape, weights.shortest_step
    if outputs % ROWS or inputs % step:
        return f"{outputs} x {inputs} weights are no multiple of {ROWS} x {step}"
    if weights.group_size < _MIN_GROUP or not weights.splits_into(step):
        return f"groups of {weights.group_size} are not {_MIN_GROUP}, 64 or a multiple of {step}"
    return None


class _GemmTiling(NamedTuple):
    width: int  # the tokens, padded
    groups: int  # the warpgroups that compute
    height: int  # the outputs of each
    step: int  # the inputs
    stages: int
    splits: int  # of the inputs, among blocks

    @classmethod
    def choose(cls, mma: Mma, weights: Weights, num_tiles: int, num_tokens: int) -> "_GemmTiling":
        (count, outputs, inputs), card = weights.quantized.shape, mma.card
        width = round_up(num_tokens, 8 if card.has_tma else 32)  # cp.async takes no fewer.
        # A stack's wide tiles are bound by the tensor cores, and the others by memory.
        is_large = mma.uses_wgmma and count > 1 and width > 32 and outputs % (2 * ROWS) == 0
        groups, room = (2, card.shared_bytes() - 1024) if is_large else (1, _SHARED_BYTES)
        height = 2 * ROWS if is_large and outputs % (4 * ROWS) == 0 else ROWS
        per_word = dequantize.per_word(weights.quantized.dtype)
        step = _WORDS * per_word
        if width > 32 or not weights.splits_into(step):
            step = weights.shortest_step
        stage_bytes = 2 * (groups * height * step // per_word + width * step)
        # A single matrix may have too few rows to fill the card, and its inputs are then split too.
        wanted = -(-_ENOUGH_BLOCKS // (num_tiles * outputs // height)) if count == 1 else 1
        splits = min(wanted, -(-inputs // step // 2))
        # Short blocks gain more from sharing a multiprocessor than from loading far ahead.
        stages = 2 if splits > 1 else min(max(room // stage_bytes, 2), _MAX_STAGES)
        return cls(width, groups, height, step, stages, splits)


def multiply(
    mma: Mma, x: jax.Array, weights: Weights, owners: jax.Array | None = None
) -> jax.Array:
    """`x[n] @ weights[owners[n]].T` for x [tiles, tokens, inputs], in float32 or x's type.

    A tile whose owner is past the stack reads nothing, and gives zeros. A single matrix needs none.
    """
    (num_tiles, num_tokens, _), (count, outputs, inputs) = x.shape, weights.quantized.shape
    tiling = _GemmTiling.choose(mma, weights, num_tiles, num_tokens)
    width, groups, height, step, stages, splits = tiling
    num_steps, num_words = inputs // step, step // dequantize.per_word(weights.quantized.dtype)
    parts_per_tile = outputs // (groups * height)
    num_parts = num_tiles * parts_per_tile
    # A block that fills its multiprocessor stays there, and loads its next part beside this one.
    num_blocks = num_parts if groups == 1 else min(num_parts, multiprocessors())
    out_dtype = x.dtype if count > 1 else jnp.dtype(jnp.float32)

    stored = weights
    if weights.scales is not None:
        x = dequantize.reordered(x, step // num_words, step)
        stored = weights._replace(quantized=dequantize.as_words(weights.quantized))

    def matmul(pipe: Pipeline, x: Ref, stack: Any, owners: Ref | None, out: Ref) -> None:
        split = lax.axis_index("split")

        @pl.loop(lax.axis_index("block"), num_parts, step=num_blocks)
        def _(part: jax.Array) -> None:
            # Blocks that run together share their tokens, and then their matrix, in L2.
            tile, block = (f(part, jnp.int32(parts_per_tile)) for f in (lax.div, lax.rem))
            first, last = (lax.div(n * num_steps, jnp.int32(splits)) for n in (split, split + 1))
            owner = 0 if owners is None else owners[tile]
            last = jnp.where(owner < count, last, first)

            def sources(n: jax.Array) -> Tiles:
                rows = aligned(block * groups * height, groups * height, ROWS)
                words = stack.quantized.at[
                    owner, rows, aligned(n * num_words, num_words, num_words)
                ]
                return words, x.at[tile, :, aligned(n * step, step, step)]

            if pipe.only_loads:
                pipe.run(first, last, None, sources, lambda *_: None)
                return
            rows = aligned((block * groups + pipe.group) * height, height, ROWS)
            own = jax.tree.map(lambda ref: ref.at[jnp.minimum(owner, count - 1), rows], stack)
            scaling = _Scaling(weights, own, step)

            def add_step(n: jax.Array, tiles: Tiles, carry: tuple) -> tuple:
                (left, tokens), (acc, tables) = tiles, carry
                following = scaling.tables(jnp.minimum(n + 1, last - 1))  # The matmul hides this.
                left = left.at[aligned(pipe.group * height, height, ROWS)] if groups > 1 else left
                left = scaling.weights_of(left, tables, tokens.dtype)
                return mma.matmul_add_transposed(acc, left, tokens), following

            start = filled((height, width), 0), scaling.tables(first)
            acc = scaling.finish(*pipe.run(first, last, start, sources, add_step))
            store_transposed(out.at[split, tile, :, rows], acc.astype(out_dtype))

    parts = pipeline.kernel(
        matmul,
        mma.card,
        streamed=[
            tile_buffer((stages, groups * height, num_words), stored.quantized.dtype),
            tile_buffer((stages, width, step), x.dtype),
        ],
        groups=groups,
        grid={"split": splits, "block": num_blocks},
        out_type=jax.ShapeDtypeStruct((splits, num_tiles, width, outputs), out_dtype),
    )(pad_axis(x, 1, width), stored, owners)
    return parts[:, :, :num_tokens].sum(0)


type _Tables = dict[str, list[jax.Array]]
"""The scales and zeros of each group in a step, for each row."""


class _Scaling(NamedTuple):
    """Dequantizes a warpgroup's rows. A scale for a whole row waits for the float32 sums."""

    like: Weights
    rows: Any  # `Weights` of references
    step: int

    @property
    def by_row(self) -> bool:
        return self.like.group_size == self.like.quantized.shape[2]

    def tables(self, n: jax.Array) -> _Tables:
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

    def weights_of(self, tile: Ref, tables: _Tables, dtype: jnp.dtype) -> Any:
        if not tables:
            return tile
        words = plgpu.load(tile, layout=MATRIX)

        def by_column(values: list[jax.Array]) -> jax.Array:
            group = words[:, : words.shape[1] // len(values)]
            narrow = (x.astype(jnp.float32).astype(dtype) for x in values)
            return jnp.concatenate([along_rows(x, group) for x in narrow], axis=1)

        parts = dequantize.numbers(words, self.like.quantized.dtype, dtype)
        if "zeros" in tables:
            parts = [part - by_column(tables["zeros"]) for part in parts]
        if not self.by_row:
            parts = [part * by_column(tables["scales"]) for part in parts]
        return jnp.concatenate(parts, axis=1)

    def finish(self, acc: jax.Array, tables: _Tables) -> jax.Array:
        return acc * along_rows(tables["scales"][0], acc) if tables and self.by_row else acc
