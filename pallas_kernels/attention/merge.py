"""Merges attention states by LSE: a few of many rows, or split-KV decode's many of few rows."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.plan import NO_SCORE, State
from lcattn.pallas_kernels.primitives.layouts import (
    MATRIX,
    PER_ROW,
    ROWS,
    Ref,
    aligned,
    along_rows,
    div_rem,
    filled,
    iota,
    store_scattered,
)
from lcattn.pallas_kernels.primitives.mma_sync import FEATURES
from lcattn.shapes import pad_axis, round_up


def shares_of(lses: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
    """Each state's share of the result, and the merged lse. Either infinity means empty."""
    lses = [jnp.where(lse == jnp.inf, -jnp.inf, lse) for lse in lses]
    row_max = functools.reduce(jnp.maximum, lses)
    row_max = jnp.where(row_max == -jnp.inf, 0.0, row_max)
    weights = [jnp.exp(lse - row_max) for lse in lses]
    row_sum = functools.reduce(jnp.add, weights)
    inverse = jnp.where(row_sum == 0, 0.0, 1 / row_sum)
    return [weight * inverse for weight in weights], row_max + jnp.log(row_sum)


def weighted(out: jax.Array, share: jax.Array) -> jax.Array:
    """An empty state's out may hold NaN, which a product with zero would keep."""
    share = jnp.broadcast_to(share, out.shape)
    return jnp.where(share == 0, 0.0, out * share)


def merge(outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> State:
    """Merges N states, each out [rows, D] and float32 lse [rows], into one."""
    num_states, (num_rows, head_dim) = len(outs), outs[0].shape
    arrays = [pad_axis(x, 0, round_up(num_rows, ROWS)) for x in (*outs, *lses)]

    def merge_rows(*refs: Ref) -> None:
        out_refs, lse_refs = refs[:num_states], refs[num_states:-2]
        merged_ref, merged_lse_ref = refs[-2:]
        rows = aligned(lax.axis_index("rows") * ROWS, ROWS, ROWS)
        logs = [plgpu.load(ref.at[rows], layout=PER_ROW, optimized=False) for ref in lse_refs]
        shares, merged_lse_ref[rows] = shares_of(logs)

        @pl.loop(0, head_dim, step=FEATURES)
        def _(feature: jax.Array) -> None:
            part = (rows, aligned(feature, FEATURES, FEATURES))
            merged = filled((ROWS, FEATURES), 0)
            for ref, share in zip(out_refs, shares, strict=True):
                out = plgpu.load(ref.at[part], layout=MATRIX, optimized=False).astype(jnp.float32)
                merged += weighted(out, along_rows(share, out))
            store_scattered(merged_ref.at[part], merged.astype(merged_ref.dtype))

    out, lse = plgpu.kernel(
        merge_rows,
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (arrays[0], arrays[-1])),
        grid=(len(arrays[0]) // ROWS,),
        grid_names=("rows",),
    )(*arrays)
    return out[:num_rows], lse[:num_rows]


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
        member, first = div_rem(part * width, head_dim)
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
