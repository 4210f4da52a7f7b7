"""Layouts in registers and shared memory, and the switch to the CPU interpreter."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from lcattn.pallas_kernels.plan import KEY_ALIGNMENT
from lcattn.pallas_kernels.primitives import private_jax

type Ref = Any
"""A Pallas reference to global memory, shared memory or a barrier."""

ROWS = 64
"""The rows that a warpgroup multiplies at once: 16 for each of its four warps."""

HEAD_DIMS = (64, 128, 192, 256)
"""A row of shared memory holds 64 features. Other head sizes are padded to one of these."""

MAX_NARROW_HEAD = 128
"""A wider head leaves room, in shared memory and in registers, for fewer keys at a time."""

DTYPES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
MATRIX = plgpu.Layout.WGMMA  # `mma.sync` accumulates in the same layout.
PER_ROW = plgpu.Layout.WGMMA.reduce(1)

_MAX_OUTER_BLOCKS = 65535  # CUDA's limit on each axis of a grid but the last.
_interpreting = jax.make_user_context(default_value=False)


def interpreting() -> bool:
    return _interpreting.value


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Runs the kernels traced inside on the CPU, slowly and with race detection."""
    params = plgpu.InterpretGPUParams(detect_races=True)
    with _interpreting(True), plgpu.force_gpu_interpret_mode(params):
        yield


def check_outer_axes(batch: int, num_heads: int) -> None:
    """Raises NotImplementedError for a grid that would fail only when it is launched."""
    if max(batch, num_heads) > _MAX_OUTER_BLOCKS:
        raise NotImplementedError(
            f"got {batch:,} sequences of {num_heads:,} heads, and the kernels take "
            f"{_MAX_OUTER_BLOCKS:,} of each at most; split the call, or use backend='xla'"
        )


def tile_buffer(shape: tuple[int, ...], dtype: DTypeLike, widest: int = 64) -> Any:
    """Shared memory in the layout that the tensor cores and the copies agree on."""
    itemsize = jnp.dtype(dtype).itemsize
    row_bytes = math.gcd(shape[-1] * itemsize, widest * itemsize, 128)
    tiling = plgpu.TilingTransform((8, row_bytes // itemsize))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def copy_layout(shape: tuple[int, ...]) -> Any:
    """For a multiple of 16 rows that pass through registers on their way to a 16-bit tile."""
    if shape[0] * shape[1] % (4 * 8 * 64):  # Too few tiles of 8 x 64 for four warps.
        return plgpu.Layout.MMA_ACC(jnp.float16, m_warps=1)
    return plgpu.Layout.SMEM_GMEM_COPY(shape, jnp.float16, 128)


def load_rows(source: Ref) -> jax.Array:
    """Reads a multiple of 16 rows, in a layout for storing them again."""
    return plgpu.load(source, layout=copy_layout(source.shape), optimized=False)


def aligned(start: jax.Array, size: int, multiple: int = KEY_ALIGNMENT) -> pl.Slice:
    """A slice whose start the compiler may take to be a multiple of `multiple`."""
    return pl.ds(pl.multiple_of(start, multiple), size)


def div_rem(x: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """For an index, which needs none of `divmod`'s corrections for a negative number."""
    return jax.lax.div(x, jnp.int32(divisor)), jax.lax.rem(x, jnp.int32(divisor))


def filled(shape: tuple[int, ...], value: float, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A constant matrix, or a constant for each row."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), MATRIX if len(shape) == 2 else PER_ROW)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Each element's row or column, for a matrix or for one value per row."""
    if len(shape) == 1:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=PER_ROW)
    # Mosaic divides by the width for every element, which folds away only for a power of two.
    if shape[0] > ROWS:
        part = iota((ROWS, shape[1]), axis)
        return jnp.concatenate([part + (1 - axis) * row for row in range(0, shape[0], ROWS)])
    width = min(shape[1], 64)
    part = plgpu.broadcasted_iota(jnp.int32, (ROWS, width), axis, layout=MATRIX)
    return jnp.concatenate([part + axis * start for start in range(0, shape[1], width)], axis=1)


def counted_from(first: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """`first + iota`, for a `first` that changes in a loop.

    Without the barrier the compiler would take the iota out of the loop, and give each of its
    columns a register.
    """
    part = iota((shape[0], 8), axis) + first
    part = part if interpreting() else jax.lax.optimization_barrier(part)
    return jnp.concatenate([part + axis * start for start in range(0, shape[1], 8)], axis=1)


def split_columns(shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Each element's column, as the sum of a part set by its register and one set by its lane.

    The first is a compile-time constant and the second is one value per thread. Left as a sum, the
    compiler would keep every column in a register of its own through the whole loop, and spill.
    """
    column = iota(shape, 1)
    return column & ~6, column & 6


def columns_in(lo: jax.Array, hi: jax.Array) -> jax.Array:
    """Whether each element's column is in `[lo, hi)`; the bounds have the matrix's shape."""
    column, lane = split_columns(lo.shape)
    return (column >= lo - lane) & (column < hi - lane)


def along_rows(x: jax.Array, like: jax.Array) -> jax.Array:
    """Spreads one value per row over the columns of `like`."""
    return jax.lax.broadcast_in_dim(x, like.shape, (0,))


def along_columns(x: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(x, like.shape, (1,))


def load_by_column(source: Ref, num_rows: int = ROWS) -> jax.Array:
    """Spreads one value per column, from memory, over a matrix's rows."""
    values = plgpu.load(source, layout=MATRIX.reduce(0), optimized=False)
    return jax.lax.broadcast_in_dim(values, (num_rows, len(values)), (1,))


def sum_in_threads(x: jax.Array) -> jax.Array:
    """Sums a matrix's rows as far as each thread can alone. `sum_threads` does the rest.

    A row lies across four threads, two columns of every eight in each. The result passes for one
    value per row, but each of the four holds its own part, so it may only be scaled and added to.
    """
    if interpreting():
        return x.sum(axis=1) / 4

    def add_pairs(_: Any, pairs: Any) -> Any:
        left, right = (private_jax.lane_of_registers(pairs, n, PER_ROW.to_mgpu()) for n in (0, 1))
        return left + right

    pairs = functools.reduce(jnp.add, (x[:, n : n + 8] for n in range(0, x.shape[1], 8)))
    result = plgpu.ShapeDtypeStruct(x.shape[:1], x.dtype, layout=PER_ROW)
    return plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)(add_pairs)(pairs)


def sum_threads(parts: jax.Array) -> jax.Array:
    return along_rows(parts, filled((len(parts), 8), 0)).sum(axis=1) / 2  # Each is there twice.


def store_scattered(target: Ref, value: jax.Array) -> None:
    """Writes parts of 32-byte sectors of global memory, which JAX 0.12 does only when told to."""
    if store := getattr(plgpu, "store", None):
        store(target, value, optimized=False)
    else:
        target[...] = value


def load_transposed(source: Ref) -> jax.Array:
    """Reads `source.T`, from a 16-bit tile or from float32 in global memory."""
    if interpreting():
        return source[...].T
    if source.dtype.itemsize == 2:
        return plgpu.load(source.transpose((1, 0)), layout=MATRIX)
    by_column = plgpu.Layout.WGMMA_TRANSPOSED
    return plgpu.layout_cast(
        plgpu.load(source.transpose((1, 0)), layout=by_column, optimized=False), MATRIX
    )


def store_transposed(target: Ref, value: jax.Array, *, scattered: bool = True) -> None:
    """Writes `value.T`, to global memory if `scattered`, and else to a 16-bit tile."""
    if interpreting():
        target[...] = value.T
        return
    target = target.transpose((1, 0))
    by_column = plgpu.layout_cast(value, plgpu.Layout.WGMMA_TRANSPOSED)
    if scattered:
        store_scattered(target, by_column)
    else:
        target[...] = by_column


def clear_outside(tile: Ref, lo: jax.Array | int, hi: jax.Array) -> None:
    """Zeroes the rows outside `[lo, hi)`: a stale NaN would survive its weight of zero."""

    @pl.loop(0, tile.shape[0] // ROWS)
    def _(block: jax.Array) -> None:
        @pl.when((block * ROWS < lo) | ((block + 1) * ROWS > hi))
        def _() -> None:
            rows = iota((ROWS, 64), 0) + block * ROWS
            keep_rows(tile.at[aligned(block * ROWS, ROWS)], (rows >= lo) & (rows < hi))


def keep_rows(tile: Ref, is_kept: jax.Array) -> None:
    """Zeroes the others, by a mask [ROWS, 64]. So few features at a time take few registers."""
    for feature in range(0, tile.shape[1], 64):
        part = tile.at[:, pl.ds(feature, 64)]
        values = plgpu.load(part, layout=MATRIX)
        part[...] = jnp.where(is_kept, values, jnp.zeros_like(values))


def interpreted_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """Stands in for the tensor cores."""
    # The interpreter does not track what `wgmma` reads, so it would miss a buffer that is released
    # too early. It does track plain reads, which need a fence before the next copy lands on them.
    plgpu.commit_smem()
    return jnp.dot(a, b, preferred_element_type=jnp.float32)
