"""Merges attention states by LSE, on every card."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.plan import State
from lcattn.pallas_kernels.primitives.layouts import (
    MATRIX,
    PER_ROW,
    ROWS,
    Ref,
    aligned,
    along_rows,
    filled,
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
