"""The merge of N attention states over disjoint keys, with plain loads and stores."""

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
    aligned,
    along_rows,
    filled,
    store_scattered,
)
from lcattn.pallas_kernels.plan import State
from lcattn.pallas_kernels.portable.primitives import FEATURES
from lcattn.shapes import pad_axis, round_up


def merge(outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> State:
    """Merges N states, each out [rows, D] and float32 lse [rows], into one."""
    num_states, (num_rows, head_dim) = len(outs), outs[0].shape
    arrays = [pad_axis(x, 0, round_up(num_rows, ROWS)) for x in (*outs, *lses)]

    def portable_merge(*refs: Ref) -> None:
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
        portable_merge,
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (arrays[0], arrays[-1])),
        grid=(len(arrays[0]) // ROWS,),
        grid_names=("rows",),
    )(*arrays)
    return out[:num_rows], lse[:num_rows]
