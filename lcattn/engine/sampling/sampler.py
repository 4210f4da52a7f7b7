"""Picks the next tokens on the device, without sorting the vocabulary.

A row with a small `top_k`, or a greedy one, is settled among its likeliest few tokens. Any other
row finds its cut by a search. Settings are traced; only the parts that a batch needs are static,
because a branch on the device would make the host wait for it.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lcattn.attn.planning.ranking import best_left_out
from lcattn.engine.frontend.params import Sampling
from lcattn.shapes import bucket, pad_axis, round_up

CANDIDATES = 64
_GROUP = 64


class Needs(NamedTuple):
    """The optional parts of sampling. None of them changes a row that does not ask for it."""

    draws: bool = False
    whole_vocabulary: bool = False
    top_k_search: bool = False
    top_p_search: bool = False
    top_logprobs: int = 0  # how many; 0 for no log-probabilities at all

    @classmethod
    def of(cls, rows: Iterable[Sampling]) -> "Needs":
        rows = list(rows)
        wide = [row for row in rows if row.temperature and not 0 < row.top_k <= CANDIDATES]
        asked = [row.logprobs for row in rows if row.logprobs is not None]
        return cls(
            draws=any(row.temperature for row in rows),
            whole_vocabulary=bool(wide),
            top_k_search=any(row.top_k for row in wide),
            top_p_search=any(row.top_p < 1 for row in wide),
            top_logprobs=top_bucket(max(asked)) if asked else 0,
        )


def top_bucket(count: int) -> int:
    """How many of the likeliest tokens a program finds, when `count` are asked for."""
    return bucket(count, smallest=32)


class SamplingMetadata(NamedTuple):
    """The settings of a batch, with an entry for each row."""

    temperature: Any
    top_p: Any
    min_p: Any
    top_k: Any
    seed: Any  # [B, 2] uint32
    position: Any  # of the token to draw

    @classmethod
    def stack(cls, rows: Sequence[Sampling], positions: Sequence[int]) -> "SamplingMetadata":
        return cls(
            temperature=np.array([row.temperature for row in rows], np.float32),
            top_p=np.array([row.top_p for row in rows], np.float32),
            min_p=np.array([row.min_p for row in rows], np.float32),
            top_k=np.array([row.top_k if row.temperature else 1 for row in rows], np.int32),
            seed=np.array([divmod(row.seed, 2**32) for row in rows], np.uint32),
            position=np.array(positions, np.int32),
        )


def sample(logits: jax.Array, metadata: SamplingMetadata, needs: Needs) -> jax.Array:
    """Tokens [B] from float32 logits [B, vocab].

    A draw depends on the row's seed and the token's position, and not on the rest of the batch.
    """
    if not needs.draws:
        return logits.argmax(1).astype(jnp.int32)
    keys = jax.random.wrap_key_data(jnp.asarray(metadata.seed), impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(keys, metadata.position)
    values, ids = largest(logits, CANDIDATES)

    def scaled(x: jax.Array) -> jax.Array:
        return (x - values[:, :1]) / jnp.maximum(metadata.temperature[:, None], 1e-30)

    tokens = _draw_from_candidates(scaled(values), ids, metadata, keys)
    if not needs.whole_vocabulary:
        return tokens
    drawn = _draw_from_vocabulary(scaled(logits), metadata, needs, keys)
    return jnp.where((metadata.top_k > 0) & (metadata.top_k <= CANDIDATES), tokens, drawn)


def largest(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Up to `count` of the largest entries of x [B, n], in falling order, and their indices."""
    if x.shape[1] <= count * _GROUP:
        values, ids = lax.top_k(x, min(count, x.shape[1]))
        return values, ids
    # They all lie in the groups with the largest maxima.
    groups = _in_groups(x, -jnp.inf)
    _, best = lax.top_k(groups.max(-1), count)
    members = jnp.take_along_axis(groups, best[..., None], axis=1)
    values, at = lax.top_k(members.reshape(len(x), -1), count)
    return values, jnp.take_along_axis(best, at // _GROUP, axis=1) * _GROUP + at % _GROUP


def _draw_from_candidates(
    scaled: jax.Array, ids: jax.Array, metadata: SamplingMetadata, keys: jax.Array
) -> jax.Array:
    """`scaled` [B, n] falls from 0."""
    weights = jnp.exp(scaled)
    in_top_k = jnp.arange(scaled.shape[1]) < metadata.top_k[:, None]
    mass = jnp.where(in_top_k, weights, 0)
    before = mass.cumsum(1) - mass
    top_p = metadata.top_p[:, None]
    in_top_p = (top_p == 1) | (before < top_p * mass.sum(1, keepdims=True))
    kept = in_top_k & in_top_p & (weights >= metadata.min_p[:, None])
    choice = jnp.where(kept, scaled + _gumbel(keys, ids), -jnp.inf).argmax(1)
    return jnp.take_along_axis(ids, choice[:, None], axis=1)[:, 0]


def _draw_from_vocabulary(
    scaled: jax.Array, metadata: SamplingMetadata, needs: Needs, keys: jax.Array
) -> jax.Array:
    """Cuts by value, so tokens that tie at a cut are all kept."""
    weights = jnp.exp(scaled)

    def bits() -> jax.Array:  # They order as the weights do.
        return lax.bitcast_convert_type(weights, jnp.uint32)

    if needs.top_k_search:
        top_k = jnp.where(metadata.top_k == 0, scaled.shape[1], metadata.top_k)
        weights = jnp.where(bits() >= best_left_out(bits(), top_k - 1), weights, 0)
    if needs.top_p_search:
        mass = jnp.where(metadata.top_p == 1, jnp.inf, metadata.top_p * weights.sum(1))
        weights = jnp.where(bits() >= best_left_out(bits(), mass, weights), weights, 0)
    weights = jnp.where(weights >= metadata.min_p[:, None], weights, 0)

    # A group and then a member of it, which takes far less noise than the whole vocabulary would.
    groups = _in_groups(weights, 0)
    group_ids = scaled.shape[1] + _GROUP + jnp.arange(groups.shape[1])  # unlike any token's
    group_noise = _gumbel(keys, jnp.broadcast_to(group_ids, groups.shape[:2]))
    group = (jnp.log(groups.sum(-1)) + group_noise).argmax(1)
    members = jnp.take_along_axis(groups, group[:, None, None], axis=1)[:, 0]
    ids = group[:, None] * _GROUP + jnp.arange(_GROUP)
    member = (jnp.log(members) + _gumbel(keys, ids)).argmax(1)
    return (group * _GROUP + member).astype(jnp.int32)


def _gumbel(keys: jax.Array, ids: jax.Array) -> jax.Array:
    """Noise for ids [B, n]. It follows the id, so that a swap of two near ties changes no draw."""

    def one(key: jax.Array, token: jax.Array) -> jax.Array:
        # The default mode stops at 16, so it would never draw a token rarer than 1e-7.
        return jax.random.gumbel(jax.random.fold_in(key, token), (), jnp.float32, mode="high")

    return jax.vmap(jax.vmap(one, in_axes=(None, 0)))(keys, ids)


def _in_groups(x: jax.Array, padding: float) -> jax.Array:
    return pad_axis(x, 1, round_up(x.shape[1], _GROUP), padding).reshape(len(x), -1, _GROUP)
