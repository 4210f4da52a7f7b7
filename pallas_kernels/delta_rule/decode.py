"""One token for each sequence. A state is read once and written once, where it lies."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.delta_rule.inputs import Steps, Tokens, unit_scale
from lcattn.pallas_kernels.primitives.layouts import (
    ROWS,
    Ref,
    aligned,
    along_columns,
    along_rows,
    div_rem,
    store_scattered,
)

_STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((8, ROWS), (16,), (4,))), warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1
)
"""Of [keys, 64 values]. A thread moves four values at a time, and a warp has every key of its
values, so a sum over keys stays within it."""


def decode(
    card: Card, tokens: Tokens, states: jax.Array, steps: Steps, *, normalizes: bool
) -> tuple[jax.Array, jax.Array]:
    """For tokens [B, ...]. The block of a run's first row serves the whole run.

    It scales q and k itself, since each kernel of a decode step costs the host a launch.
    """
    batch, num_heads, value_size = tokens.v.shape
    group_size, slots = num_heads // tokens.k.shape[1], jax.new_ref(states)
    num_parts, is_real = value_size // ROWS, steps.targets < len(states)

    def delta_step(*refs: Ref) -> None:
        q, k, v, g, beta, sources, targets, lens, out, *staging = refs
        # Blocks that run together take neighbouring parts of one state.
        whole, part = div_rem(lax.axis_index("block"), num_parts)
        first, head = div_rem(whole, num_heads)
        key_head, features = lax.div(head, jnp.int32(group_size)), aligned(part * ROWS, ROWS, ROWS)

        def load(source: Ref, axis: int) -> jax.Array:
            x = plgpu.load(source, layout=_STATE.reduce(1 - axis), optimized=False)
            return x.astype(jnp.float32)

        def scale_of(x: jax.Array) -> Any:
            return unit_scale((x * x).sum(0)) if normalizes else 1.0

        def store(target: Ref, state: jax.Array) -> None:
            if not card.has_tma:
                store_scattered(target, state)
                return
            store_scattered(staging[0], state)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging[0], target)

        def step(row: jax.Array, state: jax.Array) -> jax.Array:
            query, key = (along_rows(load(x.at[row, key_head], 0), state) for x in (q, k))
            q_scale, k_scale = map(scale_of, (query, key))
            state *= jnp.exp(g[row, head].astype(jnp.float32))
            left = load(v.at[row, head, features], 1) - (key * state).sum(0) * k_scale
            left *= k_scale * beta[row, head].astype(jnp.float32)
            state += key * along_columns(left, state)
            store(slots.at[targets[row], head, :, features], state)
            result = (query * state).sum(0) * q_scale * q.shape[2] ** -0.5
            store_scattered(out.at[row, head, features], result)
            if card.has_tma:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            return state

        source = slots.at[sources[first], head, :, features]

        @pl.when(lens[first] > 0)
        def _() -> None:
            state = plgpu.load(source, layout=_STATE, optimized=False)
            lax.fori_loop(first, first + lens[first], step, state)

    out = plgpu.kernel(
        delta_step,
        out_type=jax.ShapeDtypeStruct(tokens.v.shape, jnp.float32),
        scratch_types=[plgpu.SMEM((states.shape[2], ROWS), states.dtype)] * card.has_tma,
        grid=(batch * num_heads * num_parts,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
    )(*tokens, steps.sources, steps.targets, steps.run_lens(len(states)))
    return jnp.where(is_real[:, None, None], out, 0), jax.freeze(slots)
