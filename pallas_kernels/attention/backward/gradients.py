"""Launches the two kernels, and puts their results where the inputs were."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.pallas_kernels.attention.backward import visits
from lcattn.pallas_kernels.attention.backward.keys import key_gradients
from lcattn.pallas_kernels.attention.backward.operands import Operands, spare_slots
from lcattn.pallas_kernels.attention.backward.queries import query_gradients
from lcattn.pallas_kernels.plan import Differentiated, PagedKV, State, TilePlan
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.scores import Scoring

_ENTRIES_AT_ONCE = 2**25
"""A list that all query tiles share would grow quadratically when it is spelled out for sorting."""


def gradients(
    mma: Mma,
    inputs: Differentiated,
    kv: PagedKV,
    plan: TilePlan,
    scoring: Scoring,
    state: State,
    cotangents: State,
) -> Differentiated:
    operands = Operands.of(inputs.q, kv, plan, scoring, state, cotangents)
    d_q, normalizers = query_gradients(mma, operands)
    sum_over = functools.partial(key_gradients, mma, operands, normalizers)

    def sum_for_keys(find: Callable[..., visits.Visits], *q_tiles: jax.Array) -> list[jax.Array]:
        sums = sum_over(functools.partial(find, plan, kv.capacity, *q_tiles), gathered=False)
        by_slot = (d[:, : operands.num_keys].reshape(-1, *kv.k.shape[1:]) for d in sums)
        return [jnp.pad(d, ((spare_slots(kv), 0), (0, 0), (0, 0))) for d in by_slot]

    if plan.starts is None:
        by_key = sum_for_keys(visits.of_keys)
    else:
        num_tiles = plan.key_runs.shape[2]
        entries = plan.key_runs[..., 0].size * plan.starts.shape[3]
        num_slabs = min(-(-entries // _ENTRIES_AT_ONCE), num_tiles)
        size = -(-num_tiles // num_slabs)

        def of_slab(n: jax.Array | int) -> list[jax.Array]:
            return sum_for_keys(visits.of_listed, n * size + jnp.arange(size, dtype=jnp.int32))

        def add_slab(n: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            return jax.tree.map(jnp.add, sums, of_slab(n))

        if num_slabs == 1:
            by_key = of_slab(0)
        else:
            zeros = jnp.zeros(kv.k.shape, jnp.float32)
            by_key = lax.fori_loop(0, num_slabs, add_slab, [zeros, zeros])

    paged = tuple(d.astype(kv.k.dtype) for d in by_key)
    gathered: tuple[jax.Array, ...] = ()
    if plan.columns is not None:
        by_column = functools.partial(visits.of_columns, plan, plan.columns.k.shape[2])
        gathered = tuple(
            d.swapaxes(1, 2).astype(inputs.q.dtype) for d in sum_over(by_column, gathered=True)
        )
    return Differentiated(d_q[:, :, : inputs.q.shape[2]], paged, gathered, inputs.tables)
