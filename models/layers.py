"""The decoder's parts other than attention. Weights keep Hugging Face's [out, in] layout."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from lcattn.models.config import ModelConfig


class Linear(nnx.Module):
    """`x @ weight.T + bias`. With this layout a decode step reads each weight row in order."""

    def __init__(self, inputs: int, outputs: int, bias: bool, dtype: str, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(_random_matrix(rngs.params(), (outputs, inputs), dtype))
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        # Without HIGHEST, a GPU rounds float32 operands to TF32.
        precision = "highest" if x.dtype == jnp.float32 else None
        y = jnp.einsum(
            "...i,oi->...o", x, self.weight[...], precision=precision, preferred_element_type=dtype
        )
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    """Rounds to the input's type before the weight is applied, as the checkpoints were trained."""

    def __init__(self, size: int, config: ModelConfig) -> None:
        self.weight = nnx.Param(jnp.ones(size, config.dtype))
        self.eps = config.rms_norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return wide.astype(x.dtype) * self.weight[...]


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        shared = (config.mlp_bias, config.dtype, rngs)
        self.gate_proj = Linear(config.hidden_size, config.mlp_size, *shared)
        self.up_proj = Linear(config.hidden_size, config.mlp_size, *shared)
        self.down_proj = Linear(config.mlp_size, config.hidden_size, *shared)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


@jax.jit(static_argnums=(1, 2))
def _random_matrix(key: jax.Array, shape: tuple[int, int], dtype: str) -> jax.Array:
    return (jax.random.normal(key, shape) * shape[1] ** -0.5).astype(dtype)
