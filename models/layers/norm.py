"""RMSNorm."""

import jax
import jax.numpy as jnp
from flax import nnx

from lcattn.models.config import ModelConfig


class RMSNorm(nnx.Module):
    """Rounds to the input's type before the weight is applied, as the checkpoints were trained."""

    def __init__(self, size: int, config: ModelConfig, eps: float | None = None) -> None:
        self.weight = nnx.Param(jnp.ones(size, config.dtype), axes=(None,))
        self.eps = eps or config.rms_norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return wide.astype(x.dtype) * self.weight[...]
