"""Turns `q . k` into scores. Every forward, decode, backward and probe kernel traces this, as does
the XLA back end, so a change to the scores is made here alone."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

type Mask = Callable[[jax.Array], jax.Array]
"""Sets the scores that are not seen to -inf."""


@dataclasses.dataclass(frozen=True)
class Scoring:
    scale: float
    soft_cap: float | None = None

    def scores(self, products: jax.Array, mask: Mask = lambda scores: scores) -> jax.Array:
        """In multiples of `unit`, which a softmax folds into its exponent at no cost."""
        if self.soft_cap is not None:
            products = jnp.tanh(products * (self.scale / self.soft_cap))
        return mask(products)

    def times_slope(self, x: jax.Array, scores: jax.Array) -> jax.Array:
        """`x` times the derivative of `scores * unit` by the products, over `scale`."""
        return x if self.soft_cap is None else x * jnp.maximum(1 - scores * scores, 0)

    @property
    def unit(self) -> float:
        return self.scale if self.soft_cap is None else self.soft_cap

    @property
    def log2_unit(self) -> float:
        return self.unit * math.log2(math.e)
