"""Rounds keys and values to fp8 for the cache.

fp8 has four significant bits and ends at 448. A trained model's queries and keys are large in the
same few features, where rounding does the most harm, so both are first mixed by a Hadamard matrix.

Qwen2's key biases also run into the hundreds. On RoPE's slow pairs they hardly turn, so a key is
stored as its difference from the mean of the rotated bias, its centre. Whatever reads a key adds
the centre back.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.attn.positions.rope import Rope, mix, rotate
from lcattn.fp8 import FP8_BITS, FP8_MAX, to_fp8
from lcattn.shapes import pad_axis


class KeyStatistics(NamedTuple):
    """What a layer's weights say about its un-rotated keys."""

    num_positions: int  # that the model is meant for
    bias: jax.Array | None = None  # [K, D]
    norm_weight: jax.Array | None = None  # [D], where each key is normed

    def over(self, scale: float) -> "KeyStatistics":
        bias, weight = jax.tree.map(lambda x: x / scale, (self.bias, self.norm_weight))
        return KeyStatistics(self.num_positions, bias, weight)


class Fp8Scaling(NamedTuple):
    """`key = (stored + centre) * scale`. The scale goes into the queries. Values have neither."""

    centres: jax.Array  # [K, D]
    scales: jax.Array  # [K]: powers of two

    @classmethod
    def of(
        cls,
        origin: KeyStatistics | None,
        rope: Rope | None,
        chunks: DualChunk | None,
        cached: jax.ShapeDtypeStruct,
    ) -> "Fp8Scaling":
        """`cached` is one token's keys [K, D] before they are rounded."""
        centres, reach = jnp.zeros(cached.shape), jnp.zeros(cached.shape[0])
        if origin is not None and origin.norm_weight is not None:
            weight = origin.norm_weight.astype(jnp.float32)
            reach += len(weight) ** 0.5 * jnp.abs(weight).max()
        elif origin is not None and origin.bias is not None:
            bias = origin.bias.astype(jnp.float32)
            reach = 2 * jnp.linalg.norm(bias, axis=1)  # It may turn away from its centre.
            mean = _mean_rotated(bias, rope, chunks.chunk_len if chunks else origin.num_positions)
            centres = pad_axis(mix(mean), 1, cached.shape[1])
        _, exponent = jnp.frexp(reach * (rope.gain if rope else 1) / FP8_MAX)
        scales = 1 << jnp.clip(exponent, 0, 15)
        return cls((centres / scales[:, None]).astype(cached.dtype), scales.astype(cached.dtype))

    def of_keys(self, k: jax.Array) -> jax.Array:
        """The fp8 values of rotated and mixed keys [..., K, D]."""
        return to_fp8_bits(k.astype(jnp.float32) / self.scales[:, None] - self.centres)

    def scaled_queries(self, q: jax.Array) -> jax.Array:
        """For q [..., H, D]."""
        return q * jnp.repeat(self.scales, q.shape[-2] // len(self.scales))[:, None]


def uncentred_bias(origin: KeyStatistics, rope: Rope | None, chunks: DualChunk | None) -> jax.Array:
    """The typical size [K, D] of what is left of the rotated bias, once its centre is taken off."""
    assert origin.bias is not None
    bias = origin.bias.astype(jnp.float32)
    shrink = _shrinking(bias.shape[1], rope, chunks.chunk_len if chunks else origin.num_positions)
    return bias * np.sqrt(1 - shrink**2).astype(np.float32)


def to_fp8_bits(x: jax.Array) -> jax.Array:
    return to_fp8(x).view(FP8_BITS)


def _mean_rotated(x: jax.Array, rope: Rope | None, num_positions: int) -> jax.Array:
    """The mean of x [K, D] over its rotations to that many positions. Fast pairs give about 0."""
    if rope is None:
        return x
    halfway = rotate(x, jnp.int32(num_positions // 2), rope, 1.0)
    return halfway * _shrinking(x.shape[1], rope, num_positions).astype(np.float32)


def _shrinking(head_dim: int, rope: Rope | None, num_positions: int) -> np.ndarray:
    factors = np.ones(head_dim)
    if rope is not None:
        turns = rope.frequencies(head_dim) * num_positions / (2 * np.pi)
        factors[rope.rotated(head_dim)] = np.tile(np.sinc(turns), 2)
    return factors
