"""The 8-bit float of weights, activations and the cache."""

import jax
import jax.numpy as jnp

FP8 = "float8_e4m3fn"
FP8_MAX = 448.0

FP8_BITS = "int8"
"""What a cache holds its fp8 as. To write to an array of fp8, XLA's CPU code converts all of it."""


def to_fp8(x: jax.Array) -> jax.Array:
    """Clamps, since a plain cast turns what is too large into NaN."""
    return jnp.clip(x, -FP8_MAX, FP8_MAX).astype(FP8)
