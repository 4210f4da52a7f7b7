"""One token for each sequence. A state is read once and written once, where it lies."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.delta_rule.inputs import Steps, Tokens, unit_scale
from lcattn.pallas_kernels.primitives import layouts
from lcattn.pallas_kernels.primitives.layouts import PER_ROW, ROWS, Ref, aligned, along_rows


def decode(
    tokens: Tokens, states: jax.Array, steps: Steps, *, normalizes: bool
) -> tuple[jax.Array, jax.Array]:
    """For tokens [B, ...]. The block of a run's first row serves the whole run.

    It scales q and k itself, since each kernel of a decode step costs the host a launch.
    """
    batch, num_heads, value_size = tokens.v.shape
    group_size, slots = num_heads // tokens.k.shape[1], jax.new_ref(states)
    rows, is_real = jnp.arange(batch, dtype=jnp.int32), steps.targets < len(states)
    lens = jnp.zeros_like(rows).at[rows - steps.depths].add(is_real)

    def delta_step(*refs: Ref) -> None:
        q, k, v, g, beta, sources, targets, lens, out = refs
        head, part, first = map(lax.axis_index, ("head", "part", "row"))
        key_head, features = lax.div(head, jnp.int32(group_size)), aligned(part * ROWS, ROWS, ROWS)

        def with_scale(source: Ref) -> tuple[jax.Array, Any]:
            x = layouts.load_by_column(source).astype(jnp.float32)
            return x, unit_scale((x * x).sum(axis=1)) if normalizes else 1.0

        def step(row: jax.Array, state: jax.Array) -> jax.Array:
            (query, q_scale), (key, k_scale) = (with_scale(x.at[row, key_head]) for x in (q, k))
            value = plgpu.load(v.at[row, head, features], layout=PER_ROW, optimized=False)
            state *= jnp.exp(g[row, head].astype(jnp.float32))
            left = value.astype(jnp.float32) - (key * state).sum(axis=1) * k_scale
            state += key * along_rows(left * k_scale * beta[row, head].astype(jnp.float32), state)
            layouts.store_transposed(slots.at[targets[row], head, :, features], state)
            out[row, head, features] = (query * state).sum(axis=1) * q_scale * q.shape[2] ** -0.5
            return state

        @pl.when(lens[first] > 0)
        def _() -> None:
            state = layouts.load_transposed(slots.at[sources[first], head, :, features])
            lax.fori_loop(first, first + lens[first], step, state)

    out = plgpu.kernel(
        delta_step,
        out_type=jax.ShapeDtypeStruct(tokens.v.shape, jnp.float32),
        grid=(num_heads, value_size // ROWS, batch),
        grid_names=("head", "part", "row"),
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
    )(*tokens, steps.sources, steps.targets, lens)
    return jnp.where(is_real[:, None, None], out, 0), jax.freeze(slots)
