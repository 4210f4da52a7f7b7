"""Products on `mma.sync`, and copies by TMA, by cp.async or through registers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels import private_jax
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.common.primitives import (
    MATRIX,
    Ref,
    interpreted_dot,
    interpreting,
    tile_buffer,
)


class Buffer(NamedTuple):
    """A tile of shared memory that is filled while the block computes. Each fill has one `wait`."""

    tile: Ref
    landed: Ref | None  # TMA's barrier; cp.async has none

    @classmethod
    def allocate(cls, card: Card, shape: tuple[int, int], dtype: jnp.dtype) -> "Buffer":
        return cls(tile_buffer(shape, dtype), plgpu.Barrier() if card.has_tma else None)

    def fetch(self, source: Ref) -> None:
        """`source` must lie inside its array, since cp.async checks no bounds."""
        if self.landed is None:
            plgpu.copy_gmem_to_smem(source, self.tile, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        else:
            plgpu.commit_smem()  # Every warp has finished with what the tile held.
            plgpu.copy_gmem_to_smem(source, self.tile, self.landed)

    def mark_filled(self) -> None:
        """Takes the place of `fetch` for a tile that plain stores have written."""
        if self.landed is not None:
            plgpu.barrier_arrive(self.landed)

    def wait(self) -> None:
        if self.landed is None:
            plgpu.wait_gmem_to_smem(0)
        else:
            plgpu.barrier_wait(self.landed)


def load_rows(source: Ref) -> jax.Array:
    """Reads a multiple of 16 rows from global memory, in a layout for storing them again."""
    return plgpu.load(source, layout=_copy_layout(source), optimized=False)


def zero_outside(rows: jax.Array, lo: jax.Array, hi: jax.Array) -> jax.Array:
    """The result of `load_rows` with zeros outside the rows `[lo, hi)`."""
    row = plgpu.broadcasted_iota(jnp.int32, rows.shape, 0, layout=_copy_layout(rows))
    return jnp.where((row >= lo) & (row < hi), rows, jnp.zeros_like(rows))


def _copy_layout(x: Any) -> Any:
    if x.shape[0] * x.shape[1] % (4 * 8 * 64):  # Too few tiles of 8 x 64 to deal to four warps.
        return plgpu.Layout.MMA_ACC(x.dtype, m_warps=1)
    return plgpu.Layout.SMEM_GMEM_COPY(x.shape, x.dtype, 128)


def matmul_transposed(acc: jax.Array, a: Ref, b: Ref, *, a_in_smem: bool = True) -> jax.Array:
    """`acc + a @ b.T`, with `b` in shared memory."""
    if interpreting():
        return acc + interpreted_dot(a[...], b[...].T)
    left = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(a.dtype), optimized=a_in_smem)
    right = plgpu.load(b.transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(b.dtype))
    return plgpu.mma(acc, left, right)


def matmul_add(acc: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
    """`acc + a @ b`, where float32 `a` is in registers and is rounded to `b`'s type."""
    if interpreting():
        return acc + interpreted_dot(a.astype(b.dtype), b[...])
    right = plgpu.load(b, layout=plgpu.Layout.MMA_RHS(b.dtype))
    return plgpu.mma(acc, _as_left_operand(a, b.dtype), right)


def _as_left_operand(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """A thread's share of one product is also its share of the next one's left operand.

    Pallas does not know that, and would go through shared memory.
    """
    layout = plgpu.Layout.MMA_LHS(dtype)

    def convert(_: Any, x: Any) -> Any:
        # Rounded in here, because Mosaic drops a step whose result has its argument's registers.
        rounded = x.astype(mgpu.utils.dtype_to_ir_type(dtype))
        return private_jax.relabelled(rounded, layout.to_mgpu())

    result = plgpu.ShapeDtypeStruct(x.shape, dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)(convert)(x)
