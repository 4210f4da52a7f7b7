"""Predicts the bytes that a device sends to the others in a step's layers.

It leaves out the vocabulary, and what sparse patterns exchange to estimate.
"""

import jax.numpy as jnp

from lcattn.models.config import cached_head_dim, cached_heads, value_dim
from lcattn.models.sharding import Shards

_LSE_BYTES = 4


def prefill_bytes(shards: Shards, num_tokens: int) -> int:
    """Each device's q, k and v go to all that share the sequence, and their states come back."""
    local, count = shards.local, shards.context_count
    kv = cached_heads(local) * cached_head_dim(local) * (1 if local.latent else 2)
    qkv = (local.num_q_heads * local.head_dim + kv) * _itemsize(shards)
    per_token = (count - 1) * (qkv + _state_bytes(shards)) + _all_reduce_bytes(shards)
    return local.num_layers * per_token * num_tokens // count


def decode_bytes(shards: Shards) -> int:
    """For one token, whatever the length."""
    states = (shards.context_count - 1) * _state_bytes(shards)
    return shards.config.num_layers * (states + _all_reduce_bytes(shards))


def _state_bytes(shards: Shards) -> int:
    return shards.local.num_q_heads * (value_dim(shards.config) * _itemsize(shards) + _LSE_BYTES)


def _all_reduce_bytes(shards: Shards) -> int:
    """A layer has two, and each goes twice round a ring."""
    hidden = shards.config.hidden_size * _itemsize(shards)
    return 4 * hidden * (shards.count - 1) // shards.count


def _itemsize(shards: Shards) -> int:
    return jnp.dtype(shards.config.dtype).itemsize
