"""Picking indices out of long arrays, with static shapes and without sorting them."""

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.pallas_kernels.plan import UNBOUNDED, WORD_BITS, pad_axis, round_up

_DIGIT_BITS = 3


def top_mask(scores: jax.Array, valid: jax.Array, budget: jax.Array) -> jax.Array:
    """Marks the `budget` [...] best valid entries of non-negative float32 `scores` [..., n].

    Entries that tie with the best one left out are left out too. The cut is found digit by digit
    in the scores' bit patterns, which order as the scores do.
    """
    bits = jnp.where(valid, lax.bitcast_convert_type(scores, jnp.uint32) + 1, 0)
    digits = range(1, 2**_DIGIT_BITS)

    def next_digit(n: jax.Array, cut: jax.Array) -> jax.Array:
        shift = (31 - _DIGIT_BITS * (n + 1)).astype(jnp.uint32)
        # One reduction with many outputs reads the scores once.
        reached = [(bits >= cut[..., None] + (d << shift)).astype(jnp.int32) for d in digits]
        counts = lax.reduce(
            reached,
            [jnp.int32(0)] * len(digits),
            lambda a, b: [x + y for x, y in zip(a, b, strict=True)],
            (bits.ndim - 1,),
        )
        return cut + ((jnp.stack(counts) > budget).sum(0, dtype=jnp.uint32) << shift)

    cut = lax.fori_loop(0, 30 // _DIGIT_BITS, next_digit, jnp.zeros(scores.shape[:-1], jnp.uint32))
    # The lowest bit was not searched, so the last two patterns count as a tie.
    return bits > jnp.where(valid.sum(-1) <= budget, 0, cut + 1)[..., None]


def pack_bits(mask: jax.Array) -> jax.Array:
    """Packs the last axis into int32 words, lowest bit first."""
    mask = pad_axis(mask, -1, round_up(mask.shape[-1], WORD_BITS))
    bits = mask.reshape(*mask.shape[:-1], -1, WORD_BITS).astype(jnp.int32)
    return (bits << jnp.arange(WORD_BITS, dtype=jnp.int32)).sum(-1, dtype=jnp.int32)


def true_indices(mask: jax.Array, size: int) -> jax.Array:
    """The first `size` indices at which `mask` [..., n] holds, padded with UNBOUNDED."""

    def in_words(words: jax.Array) -> jax.Array:
        counts = lax.population_count(words)
        ends = jnp.cumsum(counts)
        wanted = jnp.arange(size, dtype=jnp.int32)
        word = jnp.searchsorted(ends, wanted, side="right")
        rank = wanted - (ends - counts)[word]
        up_to_bit = ~(-2 << jnp.arange(WORD_BITS, dtype=jnp.int32))
        bit = (lax.population_count(words[word][:, None] & up_to_bit) <= rank[:, None]).sum(-1)
        return jnp.where(wanted < ends[-1], word * WORD_BITS + bit, UNBOUNDED).astype(jnp.int32)

    return jnp.vectorize(in_words, signature="(n)->(m)")(pack_bits(mask))


def sorted_unique(indices: jax.Array, limit: int) -> jax.Array:
    """The distinct indices in `[0, limit)` along the last axis, padded with UNBOUNDED."""
    indices = jnp.sort(jnp.where((indices >= 0) & (indices < limit), indices, UNBOUNDED))
    return jnp.sort(jnp.where(jnp.diff(indices, prepend=-1) == 0, UNBOUNDED, indices))
