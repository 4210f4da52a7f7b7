"""Lets `jax.grad` pass through a walk and its gathered columns, with the plan held fixed."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from lcattn.attn.backends.protocol import Backend
from lcattn.pallas_kernels.plan import Differentiated, PagedKV, State, TilePlan

type Forward = Callable[[jax.Array, PagedKV, TilePlan], State]


def differentiable(
    forward: Forward, backend: Backend, q: jax.Array, kv: PagedKV, plan: TilePlan, scale: float
) -> State:
    """`forward(q, kv, plan)`, with the back end's backward pass."""
    gathered = () if plan.columns is None else (plan.columns.k, plan.columns.v)
    return _walk(forward, backend, scale, Differentiated(q, (kv.k, kv.v), gathered), kv, plan)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _walk(
    forward: Forward,
    backend: Backend,
    scale: float,
    inputs: Differentiated,
    kv: PagedKV,
    plan: TilePlan,
) -> State:
    return forward(inputs.q, kv, plan)


def _walk_and_keep(
    forward: Forward,
    backend: Backend,
    scale: float,
    inputs: Differentiated,
    kv: PagedKV,
    plan: TilePlan,
) -> tuple[State, tuple]:
    state = forward(inputs.q, kv, plan)
    return state, (inputs, kv, plan, state)


def _walk_back(_: Forward, backend: Backend, scale: float, kept: tuple, cotangents: State) -> tuple:
    inputs, kv, plan, state = kept
    return backend.backward(inputs, kv, plan, scale, state, cotangents), None, None


_walk.defvjp(_walk_and_keep, _walk_back)


@jax.custom_vjp
def for_each_head(pages: jax.Array, slots: jax.Array) -> jax.Array:
    """Gathers each query head's `slots` [B, H, n] from its KV head in `pages` [slots, K, D]."""
    kv_heads = jnp.arange(slots.shape[1]) // (slots.shape[1] // pages.shape[1])
    return pages[slots, kv_heads[:, None]]


def _scatter_back(kept: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple:
    """The heads of a group take turns. At once, a GPU would add theirs in any order."""
    pages, slots = kept
    kv_heads = jnp.arange(pages.shape[1])
    group_size = slots.shape[1] // len(kv_heads)

    def add_member(n: jax.Array, sums: jax.Array) -> jax.Array:
        heads = kv_heads * group_size + n
        return sums.at[slots[:, heads], kv_heads[:, None]].add(cotangent[:, heads])

    sums = jax.lax.fori_loop(0, group_size, add_member, jnp.zeros(pages.shape, jnp.float32))
    return sums.astype(pages.dtype), None


for_each_head.defvjp(lambda *inputs: (for_each_head(*inputs), inputs), _scatter_back)
