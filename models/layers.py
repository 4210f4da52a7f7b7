"""The decoder's parts other than attention. Weights keep Hugging Face's [out, in] layout."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from lcattn.models.config import ModelConfig
from lcattn.models.sharding import Shards


class Linear(nnx.Module):
    """One device's part of `x @ weight.T + bias`.

    `axis` is the logical axis that is split, and the other one is the hidden size. With this layout
    a decode step reads each weight row in order.
    """

    def __init__(
        self, axis: str, shards: Shards, rngs: nnx.Rngs, *, to_hidden: bool, bias: bool = False
    ) -> None:
        config, order = shards.config, -1 if to_hidden else 1
        shape = (shards.sources(axis).size, config.hidden_size)[::order]
        axes = (axis, None)[::order]
        self.shards, self.to_hidden = shards, to_hidden
        self.weight = nnx.Param(_random_matrix(rngs.params(), shape, config.dtype), axes=axes)
        self.bias = nnx.Param(jnp.zeros(shape[0], config.dtype), axes=axes[:1]) if bias else None

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        # Without HIGHEST, a GPU rounds float32 operands to TF32.
        precision = "highest" if x.dtype == jnp.float32 else None
        y = jnp.einsum(
            "...i,oi->...o", x, self.weight[...], precision=precision, preferred_element_type=dtype
        )
        y = self.shards.sum(y) if self.to_hidden else y
        return y if self.bias is None else y + self.bias[...]


class Vocabulary(Linear):
    """A row for each token, to look up or to score against."""

    def __init__(self, shards: Shards, rngs: nnx.Rngs) -> None:
        super().__init__("vocab", shards, rngs, to_hidden=False)

    def embed(self, tokens: jax.Array) -> jax.Array:
        """The rows of `tokens`; NaN for an id outside the vocabulary."""
        known = (tokens >= 0) & (tokens < self.shards.config.vocab_size)
        return jnp.where(
            known[..., None], self.shards.run(Vocabulary._embed, self, tokens), jnp.nan
        )

    def logits(self, x: jax.Array) -> jax.Array:
        """Float32 logits [..., vocab]."""
        return self.shards.run(Vocabulary._logits, self, x)[..., : self.shards.config.vocab_size]

    def _embed(self, tokens: jax.Array) -> jax.Array:
        table = self.weight[...]
        rows = tokens - self.shards.mine(np.arange(self.shards.count) * len(table))
        found = table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return self.shards.sum(found)

    def _logits(self, x: jax.Array) -> jax.Array:
        if x.shape[:-1] == (1,) and x.dtype != jnp.float32:
            # For a single row XLA would first copy the whole table to float32.
            twice = jax.lax.optimization_barrier(jnp.tile(x, (2, 1)))
            scores = jax.lax.optimization_barrier(self(twice, jnp.float32))[:1]
        else:
            scores = self(x, jnp.float32)
        return self.shards.join(scores, x.ndim - 1)


class RMSNorm(nnx.Module):
    """Rounds to the input's type before the weight is applied, as the checkpoints were trained."""

    def __init__(self, size: int, config: ModelConfig) -> None:
        self.weight = nnx.Param(jnp.ones(size, config.dtype), axes=(None,))
        self.eps = config.rms_norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return wide.astype(x.dtype) * self.weight[...]


class MLP(nnx.Module):
    def __init__(self, shards: Shards, rngs: nnx.Rngs) -> None:
        self.shards, bias = shards, shards.config.mlp_bias
        self.gate_proj = Linear("mlp", shards, rngs, to_hidden=False, bias=bias)
        self.up_proj = Linear("mlp", shards, rngs, to_hidden=False, bias=bias)
        self.down_proj = Linear("mlp", shards, rngs, to_hidden=True, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.shards.run(MLP._local, self, x)

    def _local(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


@jax.jit(static_argnums=(1, 2))
def _random_matrix(key: jax.Array, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return (jax.random.normal(key, shape) * shape[1] ** -0.5).astype(dtype)
