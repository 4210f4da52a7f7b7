"""The embedding and the output head, split over the devices by token id."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lcattn.models.layers.linear import Linear
from lcattn.models.quantization.formats import WeightFormat
from lcattn.models.sharding import Shards


class Vocabulary(Linear):
    """A row for each token, to look up or to score against."""

    def __init__(self, shards: Shards, rngs: nnx.Rngs, format: WeightFormat | None = None) -> None:
        super().__init__(
            ("vocab", shards.config.hidden_size), shards, rngs, format, quantizable=False
        )

    def embed(self, tokens: jax.Array) -> jax.Array:
        """The rows of `tokens`; NaN for an id outside the vocabulary."""
        known = (tokens >= 0) & (tokens < self.shards.config.vocab_size)
        return jnp.where(
            known[..., None], self.shards.on_each(Vocabulary._embed, self)(tokens), jnp.nan
        )

    def logits(self, x: jax.Array) -> jax.Array:
        """Float32 logits [..., vocab]."""
        return self.shards.on_each(Vocabulary._logits, self)(x)[..., : self.out_features]

    def _embed(self, tokens: jax.Array) -> jax.Array:
        table = self.weight[...]
        rows = tokens - self.shards.mine(np.arange(self.shards.count) * len(table))
        found = table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return self.shards.sum(found)

    def _logits(self, x: jax.Array) -> jax.Array:
        if x.shape[:-1] == (1,) and x.dtype != jnp.float32:
            # For a single row XLA would first copy the whole table to float32.
            twice = jax.lax.optimization_barrier(jnp.tile(x, (2, 1)))
            scores = jax.lax.optimization_barrier(self.local(twice, jnp.float32))[:1]
        else:
            scores = self.local(x, jnp.float32)
        return self.shards.join(scores, x.ndim - 1)
