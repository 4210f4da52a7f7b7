"""Matmuls for the kernels that serve every card, on `wgmma` or on `mma.sync`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives import mma_sync as portable
from lcattn.pallas_kernels.primitives import wgmma as hopper
from lcattn.pallas_kernels.primitives.layouts import Ref, filled, interpreted_dot, interpreting

type Pair = tuple[Ref, Ref]
type Sum = tuple[jax.Array, Sequence[tuple[jax.Array, Ref]]]
"""An accumulator, and the operands of the matmuls to add to it."""


class Mma(NamedTuple):
    """A card, and the instruction that multiplies on it. A `Ref` here is in shared memory."""

    card: Card
    uses_wgmma: bool

    def publish(self) -> None:
        """Orders stores to shared memory before the matmuls and copies that follow."""
        if self.card.has_tma:
            plgpu.commit_smem()

    def kept(self, tile: Ref) -> Any:
        """A left operand for many of `matmuls_transposed`. `mma.sync` would load it for each."""
        if self.uses_wgmma or interpreting():
            return tile
        return plgpu.load(tile, layout=plgpu.Layout.MMA_LHS(tile.dtype))

    def matmuls_transposed[T](
        self, first: Pair, second: Pair, on_first: Callable[[jax.Array], T]
    ) -> tuple[T, jax.Array]:
        """`a @ b.T` of two pairs. With `wgmma`, `on_first` runs while the second is in flight."""
        if self.uses_wgmma:
            return hopper.overlapped_transposed(first, second, on_first)

        return on_first(self.matmul_transposed(*first)), self.matmul_transposed(*second)

    def matmul_transposed(self, a: Any, b: Ref) -> jax.Array:
        """`a @ b.T`, where `a` is a tile, or comes from `kept`."""
        if self.uses_wgmma:
            return hopper.matmul_transposed(a, b)
        if isinstance(a, jax.Array):
            return portable.add_transposed(filled((len(a), b.shape[0]), 0), a, b)
        return portable.matmul_transposed(a, b, unroll=False)

    def matmuls_add(self, *matmuls: tuple[jax.Array, jax.Array, Ref]) -> list[jax.Array]:
        """Each `acc + a @ b`, with float32 `a` rounded to b's type."""
        if self.uses_wgmma:
            return hopper.matmuls_add([(acc, a.astype(b.dtype), b) for acc, a, b in matmuls])
        return [
            portable.matmul_add(acc, portable.as_left_operand(a, b.dtype), b)
            for acc, a, b in matmuls
        ]

    def sums[T](
        self, *sums: Sum, transposed: bool, meanwhile: Callable[[], T]
    ) -> tuple[list[jax.Array], T]:
        """Each `acc + a @ b + ...`, or with `b.T`. With `wgmma`, `meanwhile` runs beside them."""
        if self.uses_wgmma and not interpreting():

            def operands(a: jax.Array, b: Ref) -> Pair:
                return a.astype(b.dtype), b.transpose((1, 0)) if transposed else b

            rounded = [(acc, [operands(*x) for x in terms]) for acc, terms in sums]
            return hopper.sums_of_matmuls(rounded, meanwhile)

        def add(acc: jax.Array, term: tuple[jax.Array, Ref]) -> jax.Array:
            a, b = term
            if not transposed:
                return self.matmuls_add((acc, a, b))[0]
            for n in range(0, a.shape[1], portable.FEATURES):  # `mma.sync` loads b to registers.
                part = a[:, n : n + portable.FEATURES].astype(b.dtype)
                acc = self.matmul_add_transposed(acc, part, b.at[:, pl.ds(n, portable.FEATURES)])
            return acc

        return [functools.reduce(add, terms, acc) for acc, terms in sums], meanwhile()

    def matmul_add_transposed(self, acc: jax.Array, a: Any, b: Ref) -> jax.Array:
        """`acc + a @ b.T`, where `a` has b's type, and is a tile or a matrix in registers."""
        if interpreting():
            return acc + interpreted_dot(a[...], b[...].T)
        if self.uses_wgmma:
            return hopper.matmul_add(acc, a, b.transpose((1, 0)))
        is_loaded = isinstance(a, jax.Array)
        left = portable.as_left_operand(a, b.dtype) if is_loaded else self.kept(a)
        return portable.add_transposed(acc, left, b)
