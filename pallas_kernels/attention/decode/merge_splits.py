"""Merges the states of split-KV decode, which are many and have few rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.attention.merge import shares_of, weighted
from lcattn.pallas_kernels.plan import NO_SCORE
from lcattn.pallas_kernels.primitives.layouts import (
    MATRIX,
    PER_ROW,
    Ref,
    aligned,
    along_rows,
    iota,
    store_scattered,
)


def merge_splits(
    outs: jax.Array, lses: jax.Array, group_size: int, dtype: jnp.dtype
) -> tuple[jax.Array, jax.Array]:
    """Merges decode's splits, outs [N, B, padded G, K, D] and lses [N, B, K, padded G].

    Returns out [B, K, G, D] and lse [B, K, G]. With many states and few rows the cost is latency,
    so each row has a block of its own, which loads all of its states at once.
    """
    num_states, batch, _, num_kv_heads, head_dim = outs.shape
    grid = {"row": batch, "kv_head": num_kv_heads, "member": group_size}

    def merge_row(outs_ref: Ref, lses_ref: Ref, out_ref: Ref, lse_ref: Ref) -> None:
        row, kv_head, member = at = tuple(map(lax.axis_index, grid))
        parts = [
            plgpu.load(outs_ref.at[n, row, member, kv_head], layout=PER_ROW, optimized=False)
            for n in range(num_states)
        ]
        shares, lse = shares_of([lses_ref[n, *at] for n in range(num_states)])
        out = functools.reduce(jnp.add, map(weighted, parts, shares))
        store_scattered(out_ref.at[at], out.astype(dtype))
        lse_ref[at] = lse

    return _kernel(merge_row, grid, (*grid.values(), head_dim), dtype)(outs, lses)


def merge_many_splits(
    outs: jax.Array, lses: jax.Array, num_states: int, group_size: int, dtype: jnp.dtype
) -> tuple[jax.Array, jax.Array]:
    """Likewise for too many states to unroll, which become the rows of a matrix.

    Takes outs [N, B, K, padded G, D] and lses [N, B, K, padded G], with N padded to 64.
    """
    (room, batch, num_kv_heads, _, head_dim), width = outs.shape, 32
    grid = {"row": batch, "kv_head": num_kv_heads, "part": group_size * head_dim // width}

    def merge_features(outs_ref: Ref, lses_ref: Ref, out_ref: Ref, lse_ref: Ref) -> None:
        row, kv_head, part = map(lax.axis_index, grid)
        member, first = (f(part * width, jnp.int32(head_dim)) for f in (lax.div, lax.rem))
        at, features = (row, kv_head, member), aligned(first, width, width)
        parts = plgpu.load(outs_ref.at[:, *at, features], layout=MATRIX, optimized=False)
        logs = plgpu.load(lses_ref.at[:, *at], layout=PER_ROW, optimized=False)
        logs = jnp.where(iota((room,), 0) < num_states, logs, -jnp.inf)
        largest = jnp.maximum(logs.max(), NO_SCORE)
        weights = jnp.exp(logs - largest)
        total = weights.sum()
        out = weighted(parts, along_rows(weights, parts)).sum(0)
        out *= jnp.where(total == 0, 0, 1 / total)
        store_scattered(out_ref.at[*at, features], out.astype(dtype))

        @pl.when(first == 0)
        def _() -> None:
            lse_ref[at] = largest + jnp.log(total)

    shape = (batch, num_kv_heads, group_size, head_dim)
    return _kernel(merge_features, grid, shape, dtype)(outs, lses)


def _kernel(body: Any, grid: dict[str, int], shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    return plgpu.kernel(
        body,
        out_type=(
            jax.ShapeDtypeStruct(shape, dtype),
            jax.ShapeDtypeStruct(shape[:-1], jnp.float32),
        ),
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )
