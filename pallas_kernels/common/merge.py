"""The arithmetic of merging attention states, and the merge of decode's splits."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.common.primitives import PER_ROW, Ref, store_scattered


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

    shape = tuple(grid.values())
    return plgpu.kernel(
        merge_row,
        out_type=(
            jax.ShapeDtypeStruct((*shape, head_dim), dtype),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ),
        grid=shape,
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(outs, lses)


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
