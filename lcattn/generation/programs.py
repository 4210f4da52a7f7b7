"""The compiled programs that follow a prefill step: the first token, scoring, and decoding."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.cache import Batch
from lcattn.attn.patterns import Pattern
from lcattn.generation.sampler import BROKEN, Sampler, sample
from lcattn.models.decoder import Cache, Decoder, forward, logits

MAX_DECODE_STEPS = 32
SCORE_SLICE = 512
"""Scoring holds the logits of this many tokens at a time."""


@jax.jit
def first_token(
    model: Decoder, hidden: jax.Array, batch: Batch, sampler: Sampler, seen: jax.Array
) -> jax.Array:
    """The token [B] after each row's last one, from a prefill step's hidden states."""
    last = hidden[jnp.arange(len(hidden)), batch.q_lens - 1]
    return sample(sampler, logits(model, last), seen, batch.kv_lens)


@jax.jit
def log_probabilities(model: Decoder, hidden: jax.Array, targets: jax.Array) -> jax.Array:
    """The log-probability of `targets` [T] after each of the hidden states [1, T, hidden]."""

    def of_one(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        scores = logits(model, pair[0])
        return scores[pair[1]] - jax.nn.logsumexp(scores)

    return lax.map(of_one, (hidden[0], targets), batch_size=min(len(targets), SCORE_SLICE))


class Rows(NamedTuple):
    """The sequences of a decode dispatch."""

    tokens: jax.Array  # [B]: each one's latest token, not yet in the cache
    steps: jax.Array  # [B]: how many more it may generate in this dispatch; 0 for an idle row
    seen: jax.Array  # [B, vocab] bool


@jax.jit(donate_argnames="cache")
def decode(
    model: Decoder,
    cache: Cache,
    batch: Batch,
    pattern: Pattern,
    rows: Rows,
    sampler: Sampler,
    eos_ids: jax.Array,
) -> tuple[jax.Array, Cache]:
    """Generates until every row has ended or used its steps. `batch.kv_lens` counts cached tokens.

    Returns tokens [MAX_DECODE_STEPS, B], which mean nothing past a row's end, and the new cache.
    """
    type State = tuple[jax.Array, jax.Array, Rows, Cache]

    def one_token(state: State) -> State:
        n, generated, rows, cache = state
        active = n < rows.steps
        kv_lens = jnp.where(active, batch.kv_lens + n + 1, 0)
        step = dataclasses.replace(batch, q_lens=active.astype(jnp.int32), kv_lens=kv_lens)
        hidden, cache, _ = forward(
            model, rows.tokens[:, None], cache, step, [pattern] * len(cache), 1
        )
        tokens = sample(sampler, logits(model, hidden[:, 0]), rows.seen, kv_lens)
        ended = (tokens[:, None] == eos_ids).any(-1) | (tokens == BROKEN)
        rows = Rows(
            jnp.maximum(tokens, 0),
            jnp.where(ended, 0, rows.steps),
            rows.seen | (jnp.arange(rows.seen.shape[1]) == tokens[:, None]),
        )
        return n + 1, generated.at[n].set(tokens), rows, cache

    generated = jnp.zeros((MAX_DECODE_STEPS, len(rows.tokens)), jnp.int32)
    state = (jnp.int32(0), generated, rows, cache)
    _, generated, _, cache = lax.while_loop(lambda s: (s[0] < s[2].steps).any(), one_token, state)
    return generated, cache
