"""Picking indices out of long arrays, with static shapes and without sorting them."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lcattn.pallas_kernels.plan import WORD_BITS, count_below
from lcattn.shapes import UNBOUNDED, bucket, pad_axis, round_up

_DIGIT_BITS = 2  # On an H100, 4 makes a plan about 1% faster, and takes longer to compile.
_MIN_GROUP = 8
_SCATTER_FROM = 16  # A list of one entry in this many, or more, is quicker to write than to search.

type Weigh = Callable[[jax.Array], jax.Array]


def top_mask(scores: jax.Array, valid: jax.Array, budget: jax.Array, max_budget: int) -> jax.Array:
    """Marks the `budget` [...] best valid entries of non-negative float32 `scores` [..., n].

    Entries that tie with the best one left out are left out too. A row whose budget is past
    `max_budget` may get too many.
    """
    # The bit patterns order as the scores do, and 0 is kept for what is not valid.
    bits = jnp.where(valid, lax.bitcast_convert_type(scores, jnp.uint32) + 1, 0)
    # The best entries all lie in the groups with the best maxima. This size makes the search for
    # those groups about as long as the search within them.
    size = bucket(math.isqrt(bits.shape[-1] // max_budget), smallest=1)
    if size < _MIN_GROUP:
        return bits > best_left_out(bits, budget)
    groups = pad_axis(bits, -1, round_up(bits.shape[-1], size)).reshape(*bits.shape[:-1], -1, size)
    maxima = groups.max(-1)
    outside = best_left_out(maxima, budget)
    chosen = true_indices(maxima > outside, max_budget)
    candidates = jnp.take_along_axis(groups, chosen[..., None], axis=-2, mode="fill", fill_value=0)
    inside = best_left_out(candidates.reshape(*bits.shape[:-1], -1), budget)
    return bits > jnp.maximum(outside, inside)


def best_left_out(
    bits: jax.Array,
    budget: jax.Array,
    weights: jax.Array | Weigh | None = None,
    most: jax.Array | None = None,
) -> jax.Array:
    """The largest of unsigned `bits` [..., n] after the `budget` largest, or else 0: [..., 1].

    It is found digit by digit, as the highest value that more than `budget` entries reach.
    With `weights` [..., n], or a function of `bits` for them, each entry counts for its weight,
    and `most` may also limit their number.
    """
    digits, width = range(1, 2**_DIGIT_BITS), 8 * bits.dtype.itemsize

    def weigh(mask: jax.Array) -> jax.Array:
        if weights is None:
            return mask.astype(jnp.int32)
        return jnp.where(mask, weights(bits) if callable(weights) else weights, 0)

    def next_digit(n: jax.Array, cut: jax.Array) -> jax.Array:
        shift = (width - _DIGIT_BITS * (n + 1)).astype(jnp.uint32)
        reached = [bits >= cut[..., None] + (d << shift) for d in digits]
        terms = [weigh(mask) for mask in reached]
        if most is not None:
            terms += [mask.astype(jnp.int32) for mask in reached]
        # One reduction with many outputs reads the entries once.
        sums = lax.reduce(
            terms,
            [np.zeros((), x.dtype) for x in terms],
            lambda a, b: [x + y for x, y in zip(a, b, strict=True)],
            (bits.ndim - 1,),
        )
        is_over = jnp.stack(sums[: len(digits)]) > budget
        if most is not None:
            is_over |= jnp.stack(sums[len(digits) :]) > most
        return cut + (is_over.sum(0, dtype=jnp.uint32) << shift)

    start = jnp.zeros(bits.shape[:-1], jnp.uint32)
    return lax.fori_loop(0, width // _DIGIT_BITS, next_digit, start)[..., None]


def pack_bits(mask: jax.Array) -> jax.Array:
    """Packs the last axis into int32 words, lowest bit first."""
    mask = pad_axis(mask, -1, round_up(mask.shape[-1], WORD_BITS))
    bits = mask.reshape(*mask.shape[:-1], -1, WORD_BITS).astype(jnp.int32)
    return (bits << jnp.arange(WORD_BITS, dtype=jnp.int32)).sum(-1, dtype=jnp.int32)


def count_before(mask: jax.Array) -> jax.Array:
    """How many entries of `mask` [..., n] hold before each place."""
    words = pack_bits(mask)
    counts = lax.population_count(words)
    lower_bits = ~(-1 << jnp.arange(WORD_BITS, dtype=jnp.int32))
    within = lax.population_count(words[..., None] & lower_bits)
    before = (jnp.cumsum(counts, axis=-1) - counts)[..., None] + within
    return before.reshape(*mask.shape[:-1], -1)[..., : mask.shape[-1]]


def true_indices(mask: jax.Array, size: int) -> jax.Array:
    """The first `size` indices at which `mask` [..., n] holds, padded with UNBOUNDED."""
    index = jnp.arange(mask.shape[-1], dtype=jnp.int32)

    def write(places: jax.Array) -> jax.Array:
        empty = jnp.full(size, UNBOUNDED, jnp.int32)
        return empty.at[places].set(index, mode="drop", unique_indices=True)

    if size * _SCATTER_FROM >= len(index):
        places = jnp.where(mask, count_before(mask), size + index)
        return jnp.vectorize(write, signature="(n)->(m)")(places)

    def in_words(words: jax.Array) -> jax.Array:
        counts = lax.population_count(words)
        ends = jnp.cumsum(counts)
        wanted = jnp.arange(size, dtype=jnp.int32)
        word = count_below(ends, wanted + 1)
        rank = wanted - (ends - counts)[word]
        up_to_bit = ~(-2 << jnp.arange(WORD_BITS, dtype=jnp.int32))
        bit = (lax.population_count(words[word][:, None] & up_to_bit) <= rank[:, None]).sum(-1)
        return jnp.where(wanted < ends[-1], word * WORD_BITS + bit, UNBOUNDED).astype(jnp.int32)

    return jnp.vectorize(in_words, signature="(n)->(m)")(pack_bits(mask))


def sorted_unique(indices: jax.Array, limit: int) -> jax.Array:
    """The distinct indices in `[0, limit)` along the last axis, padded with UNBOUNDED."""
    indices = jnp.sort(jnp.where((indices >= 0) & (indices < limit), indices, UNBOUNDED))
    return jnp.sort(jnp.where(jnp.diff(indices, prepend=-1) == 0, UNBOUNDED, indices))
