"""Hopper's matmuls, on `wgmma`, with stand-ins for the CPU interpreter."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.fp8 import FP8
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives import private_jax
from lcattn.pallas_kernels.primitives.layouts import MATRIX, Ref, interpreted_dot, interpreting

CARD = Card(9, 0)


def matmul_transposed(a: Ref, b: Ref) -> jax.Array:
    """`a @ b.T` in float32."""
    if interpreting():
        return interpreted_dot(a[...], b[...].T)

    def issue(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, a, b.transpose((1, 0)))
        return acc[...]

    return pl.run_scoped(issue, plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32))


def matmul_add(acc: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
    """`acc + a @ b`, with `a` in registers."""
    if interpreting():
        return acc + interpreted_dot(a, b[...])
    return pl.run_state(lambda ref: plgpu.wgmma(ref, a, b))(plgpu.ACC.init(acc))


def as_fp8_operand(x: jax.Array) -> jax.Array:
    """Rounds a matrix to a left operand, whose columns are `in_operand_order`."""
    if interpreting():
        return in_operand_order(x.astype(FP8))
    layout = plgpu.Layout.WGMMA_8BIT
    result = plgpu.ShapeDtypeStruct(x.shape, jnp.dtype(FP8), layout=layout)
    relabel = plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)
    return relabel(lambda _, x: private_jax.with_joined_registers(x, layout.to_mgpu()))(
        x.astype(FP8)
    )


def in_operand_order(x: jax.Array, axis: int = -1) -> jax.Array:
    """Each 16 entries of an axis as 0, 1, 8, 9, 2, 3, 10, 11 and so on.

    A thread has two columns of every 8 of a result, and must have four of every 16 of an fp8
    operand. In this order it already does.
    """
    axis %= x.ndim
    parts = x.reshape(*x.shape[:axis], -1, 2, 4, 2, *x.shape[axis + 1 :])
    return parts.swapaxes(axis + 1, axis + 2).reshape(x.shape)


def overlapped_matmuls[T](
    transposed: tuple[Ref, Ref],
    added: tuple[jax.Array, jax.Array, Ref],
    *,
    on_issue: Callable[[], None],
    on_first: Callable[[jax.Array], T],
) -> tuple[T, jax.Array]:
    """Returns `on_first(matmul_transposed(*transposed))` and `matmul_add(*added)`.

    Both matmuls are issued at once, so `on_first` runs while the second is still in flight.
    """
    if interpreting():
        on_issue()
        return on_first(matmul_transposed(*transposed)), matmul_add(*added)
    (a, b), (acc, c, d) = transposed, added

    def issue(first: Ref, second: Ref) -> tuple[T, jax.Array]:
        second[...] = acc
        plgpu.wgmma(first, a, b.transpose((1, 0)))
        plgpu.wgmma(second, c, d)
        on_issue()
        # The barriers keep each result from being read ahead of the wait that completes it.
        result = on_first(lax.optimization_barrier(plgpu.wgmma_accumulator_load(first, wait_n=1)))
        return result, lax.optimization_barrier(second[...])

    shapes = ((a.shape[0], b.shape[0]), (acc.shape[0], acc.shape[1]))
    return pl.run_scoped(issue, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))


def overlapped_transposed[T](
    first: tuple[Ref, Ref], second: tuple[Ref, Ref], on_first: Callable[[jax.Array], T]
) -> tuple[T, jax.Array]:
    """Likewise for two of `matmul_transposed`."""
    if interpreting():
        return on_first(matmul_transposed(*first)), matmul_transposed(*second)

    def issue(*accs: Ref) -> tuple[T, jax.Array]:
        for acc, (a, b) in zip(accs, (first, second), strict=True):
            plgpu.wgmma(acc, a, b.transpose((1, 0)))
        done = lax.optimization_barrier(plgpu.wgmma_accumulator_load(accs[0], wait_n=1))
        return lax.optimization_barrier(on_first(done)), lax.optimization_barrier(accs[1][...])

    shapes = [(a.shape[0], b.shape[0]) for a, b in (first, second)]
    return pl.run_scoped(issue, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))


def sums_of_matmuls[T](
    sums: Sequence[tuple[jax.Array, Sequence[tuple[jax.Array, Ref]]]], meanwhile: Callable[[], T]
) -> tuple[list[jax.Array], T]:
    """Adds each `a @ b` to its accumulator. All are in flight while `meanwhile` runs."""

    def issue(*accs: Ref) -> tuple[list[jax.Array], T]:
        for acc, (start, _) in zip(accs, sums, strict=True):
            acc[...] = start
        for acc, (_, terms) in zip(accs, sums, strict=True):
            for a, b in terms:
                plgpu.wgmma(acc, a, b)
        result = jax.tree.map(lax.optimization_barrier, meanwhile())
        return [lax.optimization_barrier(acc[...]) for acc in accs], result

    shapes = [(acc.shape[0], acc.shape[1]) for acc, _ in sums]
    return pl.run_scoped(issue, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))


def matmuls_add(matmuls: Sequence[tuple[jax.Array, jax.Array, Ref]]) -> list[jax.Array]:
    """Several of `matmul_add`, with one wait for them all."""
    if interpreting():
        return [matmul_add(*matmul) for matmul in matmuls]

    def issue(accs: list[Ref]) -> None:
        for acc, (_, a, b) in zip(accs, matmuls, strict=True):
            plgpu.wgmma(acc, a, b)

    return pl.run_state(issue)([plgpu.ACC.init(acc) for acc, _, _ in matmuls])
