"""Runs a decoder's layers as one loop, so that layers alike are compiled once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def in_one_loop(
    run: Callable[[Any, jax.Array], jax.Array], layers: Sequence[Any], x: jax.Array
) -> jax.Array:
    """`x = run(layer, x)` for each of those trees. The backward pass computes each again.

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
