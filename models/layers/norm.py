"""RMSNorm."""

import jax
import jax.numpy as jnp
from flax import nnx

from lcattn.models.config import ModelConfig, residual_size


class RMSNorm(nnx.Module):
    """Rounds to the input's type where the checkpoints were trained to: before a plain weight is
    applied, and after a zero-centred one."""

    def __init__(self, size: int, config: ModelConfig, eps: float | None = None) -> None:
        self.zero_centred = config.zero_centred_norms
        self.weight = nnx.Param(jnp.full(size, not self.zero_centred, config.dtype), axes=(None,))
        self.eps = eps or config.rms_norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = _normalized(x, self.eps)
        if self.zero_centred:
            return (wide * self.factors()).astype(x.dtype)
        return wide.astype(x.dtype) * self.factors()

    def factors(self) -> jax.Array:
        return 1 + self.weight[...].astype(jnp.float32) if self.zero_centred else self.weight[...]


class GatedRMSNorm(nnx.Module):
    """Its weight is plain in every model, and float32 in some."""

    def __init__(self, size: int, config: ModelConfig, *, sigmoid_gate: bool) -> None:
        self.weight = nnx.Param(jnp.ones(size, jnp.float32), axes=(None,))
        self.eps, self.sigmoid_gate = config.rms_norm_eps, sigmoid_gate

    def __call__(self, x: jax.Array, gate: jax.Array) -> jax.Array:
        gate = (jax.nn.sigmoid if self.sigmoid_gate else jax.nn.silu)(gate.astype(jnp.float32))
        return (_normalized(x, self.eps) * self.weight[...] * gate).astype(x.dtype)


class StreamNorm(RMSNorm):
    """Normalizes each residual stream by itself, and has weights for all of them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(residual_size(config), config)
        self.size = config.hidden_size

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = _normalized(x.reshape(*x.shape[:-1], -1, self.size), self.eps).reshape(x.shape)
        return (wide * self.factors()).astype(x.dtype)


def _normalized(x: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)
