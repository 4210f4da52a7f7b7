"""Lets `jax.grad` pass through a walk, with its plan held fixed."""

import functools
from collections.abc import Callable

import jax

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
