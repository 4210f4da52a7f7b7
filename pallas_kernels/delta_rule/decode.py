"""One token for each sequence. A state is read once and written once, where it lies."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.delta_rule.inputs import Tokens
from lcattn.pallas_kernels.primitives import layouts
from lcattn.pallas_kernels.primitives.layouts import PER_ROW, ROWS, Ref, aligned, along_rows


def decode(tokens: Tokens, states: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For float32 tokens [B, ...], whose states lie in `slots` [B]. One past the end is idle."""
    batch, num_heads, value_size = tokens.v.shape
    group_size, all_states = num_heads // tokens.k.shape[1], jax.new_ref(states)

    def delta_step(q: Ref, k: Ref, v: Ref, g: Ref, beta: Ref, slots: Ref, out: Ref) -> None:
        head, part, row = map(lax.axis_index, ("head", "part", "row"))
        key_head, features = lax.div(head, jnp.int32(group_size)), aligned(part * ROWS, ROWS, ROWS)
        slot = slots[row]

        def step() -> jax.Array:
            stored = all_states.at[slot, head, :, features]
            state = layouts.load_transposed(stored) * jnp.exp(g[row, head])
            query, key = (layouts.load_by_column(x.at[row, key_head]) for x in (q, k))
            value = plgpu.load(v.at[row, head, features], layout=PER_ROW, optimized=False)
            state += key * along_rows((value - (key * state).sum(axis=1)) * beta[row, head], state)
            layouts.store_transposed(stored, state)
            return (query * state).sum(axis=1)

        out[row, head, features] = lax.cond(
            slot < len(states), step, lambda: layouts.filled((ROWS,), 0)
        )

    out = plgpu.kernel(
        delta_step,
        out_type=jax.ShapeDtypeStruct(tokens.v.shape, jnp.float32),
        grid=(num_heads, value_size // ROWS, batch),
        grid_names=("head", "part", "row"),
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
    )(*tokens, slots)
    return out, jax.freeze(all_states)
