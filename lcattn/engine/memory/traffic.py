"""Predicts the bytes that a device sends to the others in a step's layers.

It leaves out the vocabulary, and what sparse patterns exchange to estimate.
"""

import jax.numpy as jnp

from lcattn.models.config import cached_head_dim, cached_heads, residual_size, value_dim
from lcattn.models.names import is_recurrent
from lcattn.models.sharding import Shards

_LSE_BYTES = 4


def prefill_bytes(shards: Shards, num_tokens: int) -> int:
    """Each device's q, k and v go to all that share the sequence, and their states come back."""
    local, count = shards.local, shards.context_count
    kv = cached_heads(local) * cached_head_dim(local) * (1 if local.latent else 2)
    qkv = (local.num_q_heads * local.head_dim + kv) * _itemsize(shards)
    # A recurrent layer's inputs go to all, and each keeps its own outputs.
    inputs = shards.sources("delta_qkv").shape[1] * _itemsize(shards) if local.recurrent else 0
    return _most_sent(shards, qkv + _state_bytes(shards), inputs) * num_tokens // count


def decode_bytes(shards: Shards) -> int:
    """For one token, whatever the length."""
    return _most_sent(shards, _state_bytes(shards), 0)


def _most_sent(shards: Shards, attending: int, recurrent: int) -> int:
    """By a stage for a token, if each kind of layer sends that to those that share the sequence."""
    config = shards.config

    def of_layer(n: int) -> int:
        shared = recurrent if is_recurrent(config, n) else attending
        return (shards.context_count - 1) * shared + _all_reduce_bytes(shards)

    passed = residual_size(config) * _itemsize(shards)
    return max(sum(map(of_layer, x.held_layers)) + passed * (not x.is_last) for x in shards.parts)


def _state_bytes(shards: Shards) -> int:
    return shards.local.num_q_heads * (value_dim(shards.config) * _itemsize(shards) + _LSE_BYTES)


def _all_reduce_bytes(shards: Shards) -> int:
    """A layer has two, and each goes twice round a ring."""
    hidden = shards.config.hidden_size * _itemsize(shards)
    return 4 * hidden * (shards.count - 1) // shards.count


def _itemsize(shards: Shards) -> int:
    return jnp.dtype(shards.config.dtype).itemsize
