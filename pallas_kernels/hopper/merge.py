"""The merge of N attention states over disjoint keys."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.hopper.primitives import (
    MATRIX,
    PER_ROW,
    ROWS,
    Ref,
    along_rows,
    filled,
    store_narrow,
    tile_buffer,
)
from lcattn.shapes import pad_axis, round_up

_MAX_STAGES = 4


def merge(outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Merges N states, each out [rows, D] and float32 lse [rows], into one, at memory speed."""
    num_states, (num_rows, head_dim), dtype = len(outs), outs[0].shape, outs[0].dtype
    stages = min(num_states, _MAX_STAGES)
    outs = [pad_axis(out, 0, round_up(num_rows, 8)) for out in outs]
    lses = [pad_axis(lse, 0, round_up(num_rows, ROWS)) for lse in lses]

    def merge_rows(*refs: Ref) -> None:
        out_refs, lse_refs = refs[:num_states], refs[num_states : 2 * num_states]
        merged_ref, merged_lse_ref, tiles, landed = refs[2 * num_states :]
        rows = pl.ds(pl.multiple_of(lax.axis_index("rows") * ROWS, ROWS), ROWS)

        def fetch(n: int) -> None:
            stage = n % stages
            plgpu.copy_gmem_to_smem(out_refs[n].at[rows], tiles.at[stage], landed.at[stage])

        for n in range(stages):
            fetch(n)
        logs = [plgpu.load(ref.at[rows], layout=PER_ROW, optimized=False) for ref in lse_refs]
        shares, merged_lse = _shares(logs)
        merged = filled((ROWS, head_dim), 0)
        for n in range(num_states):
            plgpu.barrier_wait(landed.at[n % stages])
            out = plgpu.load(tiles.at[n % stages], layout=MATRIX).astype(jnp.float32)
            merged += _weighted(out, along_rows(shares[n], out))
            if n + stages < num_states:
                plgpu.commit_smem()  # Orders the read above before the copy that overwrites it.
                fetch(n + stages)
        tiles[0] = merged.astype(dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tiles.at[0], merged_ref.at[rows])
        merged_lse_ref[rows] = merged_lse
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    out, lse = plgpu.kernel(
        merge_rows,
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (outs[0], lses[0])),
        scratch_types=(
            tile_buffer((stages, ROWS, head_dim), dtype),
            plgpu.Barrier(num_barriers=stages),
        ),
        grid=(len(lses[0]) // ROWS,),
        grid_names=("rows",),
    )(*outs, *lses)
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
        shares, lse = _shares([lses_ref[n, *at] for n in range(num_states)])
        out = functools.reduce(jnp.add, map(_weighted, parts, shares))
        store_narrow(out_ref.at[at], out.astype(dtype))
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


def _shares(lses: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
    """Each state's share of the result, and the merged lse. Either infinity means empty."""
    lses = [jnp.where(lse == jnp.inf, -jnp.inf, lse) for lse in lses]
    row_max = functools.reduce(jnp.maximum, lses)
    row_max = jnp.where(row_max == -jnp.inf, 0.0, row_max)
    weights = [jnp.exp(lse - row_max) for lse in lses]
    row_sum = functools.reduce(jnp.add, weights)
    inverse = jnp.where(row_sum == 0, 0.0, 1 / row_sum)
    return [weight * inverse for weight in weights], row_max + jnp.log(row_sum)


def _weighted(out: jax.Array, share: jax.Array) -> jax.Array:
    """An empty state's out may hold NaN, which a product with zero would keep."""
    share = jnp.broadcast_to(share, out.shape)
    return jnp.where(share == 0, 0.0, out * share)
