"""Matmuls on `mma.sync`, and copies by TMA, by cp.async or through registers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives import private_jax
from lcattn.pallas_kernels.primitives.layouts import (
    MATRIX,
    Ref,
    aligned,
    copy_layout,
    filled,
    interpreted_dot,
    interpreting,
    tile_buffer,
)

FEATURES = 64
"""A row of shared memory holds this many, so a head is cut at multiples of it."""


class Buffer(NamedTuple):
    """A tile of shared memory that is filled while the block computes. Each fill has one `wait`."""

    tile: Ref
    landed: Ref | None  # TMA's barrier; cp.async has none

    @classmethod
    def allocate(cls, card: Card, shape: tuple[int, int], dtype: jnp.dtype) -> "Buffer":
        return cls(tile_buffer(shape, dtype), plgpu.Barrier() if card.has_tma else None)

    def fetch(self, source: Ref, *, fence: bool = True) -> None:
        """`source` must lie inside its array, since cp.async checks no bounds.

        A tile that was only read, by matmuls that have finished, needs no `fence`, which is slow.
        """
        if self.landed is None:
            plgpu.copy_gmem_to_smem(source, self.tile, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        else:
            if fence:
                plgpu.commit_smem()  # Every warp has finished with what the tile held.
            plgpu.copy_gmem_to_smem(source, self.tile, self.landed)

    def mark_filled(self) -> None:
        """Takes the place of `fetch` for a tile that plain stores have written."""
        self.skip_fetch()
        if self.landed is not None:
            plgpu.barrier_arrive(self.landed)

    def skip_fetch(self) -> None:
        """cp.async waits by counting fetches, so with one missing, all the others must land."""
        if self.landed is None:
            plgpu.wait_gmem_to_smem(0)

    def wait(self, later_fetches: int = 0) -> None:
        """That many fetches into other buffers, which began after this one's, may go on."""
        if self.landed is None:
            plgpu.wait_gmem_to_smem(later_fetches)
        else:
            plgpu.barrier_wait(self.landed)


def zero_outside(rows: jax.Array, lo: jax.Array, hi: jax.Array) -> jax.Array:
    """The result of `load_rows` with zeros outside the rows `[lo, hi)`."""
    row = plgpu.broadcasted_iota(jnp.int32, rows.shape, 0, layout=copy_layout(rows.shape))
    is_inside = (row >= lo) & (row < hi)
    if rows.dtype.itemsize > 1:
        return jnp.where(is_inside, rows, jnp.zeros_like(rows))
    return rows & jnp.where(is_inside, -1, 0).astype(rows.dtype)  # Mosaic cannot select bytes.


def matmul_transposed(a: Ref, b: Ref, *, unroll: bool, a_in_smem: bool = True) -> jax.Array:
    """`a @ b.T` in float32, with `b` in shared memory. Unrolled, it takes more registers."""

    def add_matmul(acc: jax.Array, a: Ref, b: Ref) -> jax.Array:
        if interpreting():
            return acc + interpreted_dot(a[...], b[...].T)
        left = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(a.dtype), optimized=a_in_smem)
        return add_transposed(acc, left, b)

    def add_features(n: jax.Array, acc: jax.Array) -> jax.Array:
        features = aligned(n * FEATURES, FEATURES, FEATURES)
        return add_matmul(acc, a.at[:, features], b.at[:, features])

    zeros = filled((a.shape[0], b.shape[0]), 0)
    if unroll:
        return add_matmul(zeros, a, b)
    return lax.fori_loop(0, a.shape[1] // FEATURES, add_features, zeros)


def add_transposed(acc: jax.Array, left: jax.Array, b: Ref) -> jax.Array:
    """`acc + left @ b.T`, for an operand that is already in its registers."""
    right = plgpu.load(b.transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(b.dtype))
    return plgpu.mma(acc, left, right)


def matmul_add(acc: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
    """`acc + a @ b`, where `a` comes from `as_left_operand`."""
    if interpreting():
        return acc + interpreted_dot(a, b[...])
    parts = []
    for first in range(0, b.shape[1], FEATURES):  # In parts, which take fewer registers.
        right = plgpu.load(b.at[:, pl.ds(first, FEATURES)], layout=plgpu.Layout.MMA_RHS(b.dtype))
        parts.append(plgpu.mma(acc[:, first : first + FEATURES], a, right))
    return jnp.concatenate(parts, axis=1)


def as_left_operand(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Rounds one matmul to `dtype`, to be multiplied again.

    Each thread already holds its share of the operand. Pallas does not know that, and would go
    through shared memory.
    """
    if interpreting():
        return x.astype(dtype)
    layout = plgpu.Layout.MMA_LHS(dtype)

    def convert(_: Any, x: Any) -> Any:
        # Rounded in here, because Mosaic drops a step whose result has its argument's registers.
        rounded = x.astype(mgpu.utils.dtype_to_ir_type(dtype))
        if rounded is x:
            rounded = mgpu.optimization_barrier(x)
        return private_jax.relabelled(rounded, layout.to_mgpu())

    result = plgpu.ShapeDtypeStruct(x.shape, dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)(convert)(x)
