"""Turns `q . k` into scores. Every forward, decode, backward and probe kernel traces this, as does
the XLA back end, so a change to the scores is made here alone."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

type Mask = Callable[[jax.Array], jax.Array]
"""Sets the scores that are not seen to -inf."""


class TileRules(NamedTuple):
    """What depends on where a tile of scores lies."""

    mask: Mask = lambda scores: scores
    modify: Callable[[jax.Array, bool], list[jax.Array]] | None = None
    """A `score_mod`. If told to, it also gives its derivative, unless that is 1."""


@dataclasses.dataclass(frozen=True)
class Scoring:
    scale: float
    soft_cap: float | None = None
    is_modified: bool = False

    def scores(self, products: jax.Array, rules: TileRules = TileRules()) -> jax.Array:  # noqa: B008
        """In multiples of `unit`, which a softmax folds into its exponent at no cost."""
        scores = self._capped(products)
        if rules.modify is not None:
            (scores,) = rules.modify(scores * self._plain_unit, False)
        return rules.mask(scores)

    def with_slope(
        self, products: jax.Array, rules: TileRules
    ) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """`scores`, and what multiplies by the derivative of `scores * unit`, over `scale`."""
        slopes: list[jax.Array] = []
        if rules.modify is None:
            capped = scores = self.scores(products, rules)
        else:
            capped = self._capped(products)
            scores, *slopes = rules.modify(capped * self._plain_unit, True)
            scores = rules.mask(scores)

        def times_slope(x: jax.Array) -> jax.Array:
            for slope in slopes:  # It may be NaN where the score is masked.
                x = jnp.where(x == 0, 0.0, x * slope)
            return x if self.soft_cap is None else x * jnp.maximum(1 - capped * capped, 0)

        return scores, times_slope

    @property
    def unit(self) -> float:
        return 1.0 if self.is_modified else self._plain_unit

    @property
    def log2_unit(self) -> float:
        return self.unit * math.log2(math.e)

    @property
    def _plain_unit(self) -> float:
        return self.scale if self.soft_cap is None else self.soft_cap

    def _capped(self, products: jax.Array) -> jax.Array:
        return (
            products if self.soft_cap is None else jnp.tanh(products * (self.scale / self.soft_cap))
        )
