"""Predicts the bytes that a device sends to the others in a step's layers.

It leaves out the vocabulary, and what sparse patterns exchange to estimate.
"""

import jax.numpy as jnp

from lcattn.models.config import cached_head_dim, cached_heads, value_dim
from lcattn.models.names import is_recurrent
from lcattn.models.sharding import Shards

_LSE_BYTES = 4


def prefill_bytes(shards: Shards, num_tokens: int) -> int:
    """Each device's q, k and v go to all that share the sequence, and their states come back."""
    local, count = shards.local, shards.context_count
    kv = cached_heads(local) * cached_head_dim(local) * (1 if local.latent else 2)
    qkv = (local.num_q_heads * local.head_dim + kv) * _itemsize(shards)
    exchanged = _num_attending(shards) * (qkv + _state_bytes(shards))
    if local.recurrent is not None:  # Its inputs go to all, and each keeps its own outputs.
        inputs = shards.sources("delta_qkv").shape[1] * _itemsize(shards)
        exchanged += len(local.recurrent.layers) * inputs
    per_token = (count - 1) * exchanged + local.num_layers * _all_reduce_bytes(shards)
    return per_token * num_tokens // count


def decode_bytes(shards: Shards) -> int:
    """For one token, whatever the length."""
    states = (shards.context_count - 1) * _state_bytes(shards)
    return _num_attending(shards) * states + shards.config.num_layers * _all_reduce_bytes(shards)


def _num_attending(shards: Shards) -> int:
    return sum(not is_recurrent(shards.config, n) for n in range(shards.config.num_layers))


def _state_bytes(shards: Shards) -> int:
    return shards.local.num_q_heads * (value_dim(shards.config) * _itemsize(shards) + _LSE_BYTES)


def _all_reduce_bytes(shards: Shards) -> int:
    """A layer has two, and each goes twice round a ring."""
    hidden = shards.config.hidden_size * _itemsize(shards)
    return 4 * hidden * (shards.count - 1) // shards.count


def _itemsize(shards: Shards) -> int:
    return jnp.dtype(shards.config.dtype).itemsize
