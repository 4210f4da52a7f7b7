"""For kernels of one warpgroup that serve every card: their products, and a ring of buffers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.common.primitives import Ref, interpreted_dot, interpreting, tile_buffer
from lcattn.pallas_kernels.hopper import primitives as hopper
from lcattn.pallas_kernels.portable import primitives as portable
from lcattn.pallas_kernels.portable.primitives import Buffer

type Pair = tuple[Ref, Ref]


class Machine(NamedTuple):
    """A card, and the instruction that multiplies on it. A `Ref` here is in shared memory."""

    card: Card
    uses_wgmma: bool

    def matmul_transposed(self, a: Ref, b: Ref) -> jax.Array:
        if self.uses_wgmma:
            return hopper.matmul_transposed(a, b)
        return portable.matmul_transposed(a, b, unroll=False)

    def matmul_add(self, acc: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
        """`acc + a @ b`, with float32 `a` rounded to b's type."""
        if self.uses_wgmma:
            return hopper.matmul_add(acc, a.astype(b.dtype), b)
        return portable.matmul_add(acc, portable.as_left_operand(a, b.dtype), b)

    def matmul_add_transposed(self, acc: jax.Array, a: Any, b: Ref) -> jax.Array:
        """`acc + a @ b.T`, where `a` is a tile of b's type, or float32 that is rounded to it."""
        is_tile = a.dtype == b.dtype
        if interpreting():
            return acc + interpreted_dot(a[...].astype(b.dtype), b[...].T)
        if self.uses_wgmma:
            return hopper.matmul_add(acc, a if is_tile else a.astype(b.dtype), b.transpose((1, 0)))
        if is_tile:
            left = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(b.dtype))
        else:
            left = portable.as_left_operand(a, b.dtype)
        right = plgpu.load(b.transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(b.dtype))
        return plgpu.mma(acc, left, right)


class Stream(NamedTuple):
    """Pairs of tiles on their way from global memory. Each buffer has an axis of stages."""

    buffers: tuple[Buffer, ...]

    @classmethod
    def allocate(cls, card: Card, stages: int, *tiles: jax.ShapeDtypeStruct) -> "Stream":
        landed = plgpu.Barrier(num_barriers=stages) if card.has_tma else None
        return cls(tuple(Buffer(tile_buffer((stages, *x.shape), x.dtype), landed) for x in tiles))

    def run[C](
        self,
        first: jax.Array,
        last: jax.Array,
        carry: C,
        sources: Callable[[jax.Array], Pair],
        visit: Callable[[jax.Array, Pair, C], C],
    ) -> C:
        """Visits the pairs `[first, last)`, while the next ones load into the other stages."""
        stages = self.buffers[0].tile.shape[0]
        ahead = stages - 1

        def stage_of(n: jax.Array) -> tuple[Buffer, ...]:
            stage = lax.rem(n, jnp.int32(stages))
            return jax.tree.map(lambda ref: ref.at[stage], self.buffers)

        def fetch(n: jax.Array) -> None:
            buffers = stage_of(n)
            lax.cond(n < last, lambda: fetch_all(buffers, sources(n)), buffers[0].skip_fetch)

        def step(n: jax.Array, carry: C) -> C:
            tiles = wait_for_all(stage_of(n), later_fetches=2 * (ahead - 1))
            fetch(n + ahead)
            return visit(n, tiles, carry)

        pl.loop(first, first + ahead)(fetch)
        return lax.fori_loop(first, last, step, carry)


def fetch_all(buffers: Sequence[Buffer], sources: Pair) -> None:
    for buffer, source in zip(buffers, sources, strict=True):
        buffer.fetch(source)


def wait_for_all(buffers: Sequence[Buffer], later_fetches: int = 0) -> Pair:
    for buffer in buffers:
        buffer.wait(later_fetches)
    return buffers[0].tile, buffers[1].tile
