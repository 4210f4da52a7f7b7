"""Runs a decoder's layers so that the backward pass computes each again."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

type Run = Callable[[Any, jax.Array], jax.Array]


def rematerialized(run: Run) -> Run:
    """`jax.checkpoint(run)`, which keeps what a layer sets, such as its dropout's count.

    `nnx.remat` would set every variable, and so fail on a model that a `jax.jit` closes over.
    """

    @jax.checkpoint
    def with_changes(layer: Any, x: jax.Array) -> tuple[jax.Array, dict[int, Any]]:
        variables = _variables(layer)
        before = [own.get_raw_value() for own in variables]
        x = run(layer, x)
        after = (own.get_raw_value() for own in variables)
        return x, {n: new for n, new in enumerate(after) if new is not before[n]}

    def step(layer: Any, x: jax.Array) -> jax.Array:
        x, changes = with_changes(layer, x)
        for n, value in changes.items():
            _variables(layer)[n].set_raw_value(value)
        return x

    return step


def in_one_loop(run: Run, layers: Sequence[Any], x: jax.Array) -> jax.Array:
    """`x = run(layer, x)` for each of those trees, so that layers alike are compiled once.

    A stack of the layers would hold every weight twice, so a step picks its own. Its gradient then
    touches those of all layers, which suits only a few trained weights.
    """
    kinds: dict[Any, list[Any]] = {}
    steps = []
    for layer in layers:
        leaves, structure = jax.tree.flatten(layer)
        alike = kinds.setdefault(kind := (structure, *map(jax.typeof, leaves)), [])
        steps.append((list(kinds).index(kind), len(alike)))
        alike.append(layer)

    def branch(alike: list[Any]) -> Callable[[jax.Array, jax.Array], jax.Array]:
        choices = [lambda own=own: own for own in alike]
        return lambda place, x: run(lax.switch(place, choices), x)

    @jax.checkpoint
    def step(x: jax.Array, which: jax.Array) -> tuple[jax.Array, None]:
        return lax.switch(which[0], list(map(branch, kinds.values())), which[1], x), None

    return lax.scan(step, x, jnp.array(steps))[0]


def _variables(tree: Any) -> list[nnx.Variable]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return [x for x in leaves if isinstance(x, nnx.Variable)]
