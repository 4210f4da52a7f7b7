"""What the two kernels share: a block holds two tiles of its own, and streams pairs past them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.common.primitives import ROWS, Ref, aligned, tile_buffer
from lcattn.pallas_kernels.hopper import primitives as hopper
from lcattn.pallas_kernels.portable import primitives as portable
from lcattn.pallas_kernels.portable.primitives import Buffer

type Pair = tuple[Ref, Ref]

_STAGES = 2


class Machine(NamedTuple):
    """A card, and the instruction that multiplies on it."""

    card: Card
    uses_wgmma: bool

    def step(self, head_dim: int) -> int:
        """The rows of a streamed tile. `mma.sync` needs registers for its operands too."""
        return ROWS if self.uses_wgmma or head_dim <= 64 else ROWS // 2

    def matmul_transposed(self, a: Ref, b: Ref) -> jax.Array:
        if self.uses_wgmma:
            return hopper.matmul_transposed(a, b)
        return portable.matmul_transposed(a, b, unroll=False)

    def matmul_add(self, acc: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
        """`acc + a @ b`, with float32 `a` rounded to b's type."""
        if self.uses_wgmma:
            return hopper.matmul_add(acc, a.astype(b.dtype), b)
        return portable.matmul_add(acc, portable.as_left_operand(a, b.dtype), b)


class Tiles(NamedTuple):
    """A block's shared memory."""

    held: tuple[Buffer, Buffer]
    streamed: tuple[Buffer, Buffer]  # with an axis of stages

    @classmethod
    def allocate(cls, machine: Machine, head_dim: int, dtype: jnp.dtype) -> "Tiles":
        held = Buffer.allocate(machine.card, (ROWS, head_dim), dtype)
        streamed = Buffer(
            tile_buffer((_STAGES, machine.step(head_dim), head_dim), dtype),
            plgpu.Barrier(num_barriers=_STAGES) if machine.card.has_tma else None,
        )
        return cls((held, held), (streamed, streamed))

    def hold(self, sources: Pair) -> Pair:
        _fetch(self.held, sources)
        return _wait(self.held)

    def stream[C](
        self,
        first: jax.Array,
        last: jax.Array,
        carry: C,
        sources: Callable[[jax.Array], Pair],
        visit: Callable[[jax.Array, Pair, C], C],
    ) -> C:
        """Visits the pairs `[first, last)`. The next one loads meanwhile."""

        def stage_of(n: jax.Array) -> tuple[Buffer, ...]:
            stage = lax.rem(n, jnp.int32(_STAGES))
            return jax.tree.map(lambda ref: ref.at[stage], self.streamed)

        def fetch(n: jax.Array) -> None:
            pl.when(n < last)(lambda: _fetch(stage_of(n), sources(n)))

        def step(n: jax.Array, carry: C) -> C:
            tiles = _wait(stage_of(n))
            fetch(n + 1)
            return visit(n, tiles, carry)

        fetch(first)
        return lax.fori_loop(first, last, step, carry)


def features(head: jax.Array, head_dim: int) -> pl.Slice:
    """One head, in an array that has its heads side by side."""
    return aligned(head * head_dim, head_dim, portable.FEATURES)


def _fetch(buffers: tuple[Buffer, ...], sources: Pair) -> None:
    for buffer, source in zip(buffers, sources, strict=True):
        buffer.fetch(source)


def _wait(buffers: tuple[Buffer, ...]) -> Pair:
    for buffer in buffers:
        buffer.wait()
    return buffers[0].tile, buffers[1].tile
