"""The merge of N attention states over disjoint keys."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.common.merge import shares_of, weighted
from lcattn.pallas_kernels.common.primitives import (
    MATRIX,
    PER_ROW,
    ROWS,
    Ref,
    along_rows,
    filled,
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
        shares, merged_lse = shares_of(logs)
        merged = filled((ROWS, head_dim), 0)
        for n in range(num_states):
            plgpu.barrier_wait(landed.at[n % stages])
            out = plgpu.load(tiles.at[n % stages], layout=MATRIX).astype(jnp.float32)
            merged += weighted(out, along_rows(shares[n], out))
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
