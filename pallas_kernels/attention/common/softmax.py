"""The online softmax: attention over one tile of keys after another, in powers of two."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lcattn.pallas_kernels.plan import NO_SCORE, State
from lcattn.pallas_kernels.primitives.layouts import along_rows, filled, sum_in_threads, sum_threads
from lcattn.pallas_kernels.scores import Scoring, TileRules

_HUGE = 2.0**24
"""A score is scaled and shifted in one fused step, which leaves the shift's rounding error in the
exponent. Past this size that could overflow, so such a row is scaled by a power of two, which is
exact. Its softmax is a plain maximum either way."""


class Totals(NamedTuple):
    row_max: jax.Array  # [rows]: the largest score so far, in units of log 2
    row_sum: jax.Array  # [rows]: the sum of 2 ** (score - row_max), in a part for each thread


def start(num_rows: int) -> Totals:
    return Totals(filled((num_rows,), NO_SCORE), filled((num_rows,), 0))


def step(
    totals: Totals, qk: jax.Array, rules: TileRules, scoring: Scoring
) -> tuple[Totals, jax.Array, jax.Array]:
    """Takes in a tile of `q . k` [rows, keys].

    Returns the new totals, the decay [rows] of what was summed before, and the keys' weights.
    """
    log2_scale, exact_scale = _scales(scoring)
    scores = scoring.scores(qk, rules)
    tile_max = scores.max(axis=1)
    row_scale = jnp.where(jnp.abs(tile_max * log2_scale) > _HUGE, exact_scale, log2_scale)
    row_max = jnp.maximum(totals.row_max, tile_max * row_scale)
    decay = jnp.exp2(totals.row_max - row_max)
    weights = jnp.exp2(scores * along_rows(row_scale, scores) - along_rows(row_max, scores))
    return Totals(row_max, totals.row_sum * decay + sum_in_threads(weights)), decay, weights


def finish(totals: Totals, acc: jax.Array, is_real: jax.Array, scoring: Scoring) -> State:
    """Float32 out and lse from the weighted values. A row that is not real comes out empty."""
    _, exact_scale = _scales(scoring)
    row_sum = jnp.where(is_real, sum_threads(totals.row_sum), 0.0)
    out = acc * along_rows(1 / row_sum, acc)
    out = jnp.where(along_rows(row_sum, out) == 0, 0.0, out)
    unit = jnp.where(jnp.abs(totals.row_max) > _HUGE, scoring.unit / exact_scale, math.log(2))
    return out, jnp.where(row_sum == 0, -jnp.inf, totals.row_max * unit + jnp.log(row_sum))


def _scales(scoring: Scoring) -> tuple[float, float]:
    """The factor from a score to units of log 2, and the next power of two."""
    return scoring.log2_unit, 2.0 ** math.ceil(math.log2(scoring.log2_unit))
