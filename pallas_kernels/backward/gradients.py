"""Launches the two kernels, and puts their results where the inputs were."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.pallas_kernels.backward import visits
from lcattn.pallas_kernels.backward.keys import key_gradients
from lcattn.pallas_kernels.backward.operands import Operands, key_slots
from lcattn.pallas_kernels.backward.queries import query_gradients
from lcattn.pallas_kernels.common.primitives import ROWS
from lcattn.pallas_kernels.plan import Differentiated, PagedKV, State, TilePlan
from lcattn.pallas_kernels.streams import Machine

_ENTRIES_AT_ONCE = 2**25
"""A list that all query tiles share would grow quadratically when it is spelled out for sorting."""


def gradients(
    machine: Machine,
    inputs: Differentiated,
    kv: PagedKV,
    plan: TilePlan,
    scale: float,
    state: State,
    cotangents: State,
) -> Differentiated:
    operands = Operands.of(inputs.q, kv, plan, scale, state, cotangents)
    d_q, normalizers = query_gradients(machine, operands)
    sum_over = functools.partial(key_gradients, machine, operands, normalizers)
    slots, is_real = key_slots(kv)
    num_blocks = slots.shape[1] // ROWS

    if plan.starts is None:
        by_key = sum_over(visits.of_keys(plan, num_blocks), gathered=False)
    else:
        num_tiles = plan.segments.shape[2]
        entries = plan.segments[..., 0].size * plan.starts.shape[3]
        num_slabs = min(-(-entries // _ENTRIES_AT_ONCE), num_tiles)
        size = -(-num_tiles // num_slabs)

        def of_slab(n: jax.Array | int) -> tuple[jax.Array, ...]:
            q_tiles = n * size + jnp.arange(size, dtype=jnp.int32)
            return sum_over(visits.of_listed(plan, num_blocks, q_tiles), gathered=False)

        def add_slab(n: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            return jax.tree.map(jnp.add, sums, tuple(of_slab(n)))

        zeros = jnp.zeros((*slots.shape, *kv.k.shape[1:]), jnp.float32)
        many = functools.partial(lax.fori_loop, 0, num_slabs, add_slab, (zeros, zeros))
        by_key = of_slab(0) if num_slabs == 1 else many()

    # No two keys share a slot, but those that do not exist must not be written.
    slots = jnp.where(is_real, slots, len(kv.k) + jnp.arange(slots.size).reshape(slots.shape))
    paged = tuple(
        jnp.zeros_like(x).at[slots].set(d.astype(x.dtype), mode="drop", unique_indices=True)
        for x, d in zip(inputs.paged, by_key, strict=True)
    )
    gathered: tuple[jax.Array, ...] = ()
    if plan.columns is not None:
        by_column = visits.of_columns(plan, plan.columns.k.shape[2] // ROWS)
        gathered = tuple(
            d.swapaxes(1, 2).astype(inputs.q.dtype) for d in sum_over(by_column, gathered=True)
        )
    return Differentiated(d_q[:, :, : inputs.q.shape[2]], paged, gathered)
