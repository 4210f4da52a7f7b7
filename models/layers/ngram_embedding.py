"""Gates a token's n-gram embedding into the residual streams. Checkpoints call this `ple`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from lcattn.attn.recurrent.convolution import CausalConv
from lcattn.models.config import ModelConfig, residual_size
from lcattn.models.layers.gated_delta_net import Convolution
from lcattn.models.layers.linear import matrices_under, project
from lcattn.models.layers.norm import StreamNorm
from lcattn.models.sharding import Shards, spec


class NgramEmbedding(nnx.Module):
    """Its weights lie whole on each device."""

    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        sizes, width = config.ngrams, residual_size(config)
        assert sizes is not None
        self.shards, self.dilation = Shards(config), sizes.size
        self.state_shape = ((sizes.conv_size - 1) * sizes.size, width)
        linear = matrices_under(f"layers.{layer}.ple", self.shards, rngs)
        self.key_proj = linear("key_proj", width, sizes.embed_dim)
        self.value_proj = linear("value_proj", config.hidden_size, sizes.embed_dim)
        self.norm_key, self.norm_query, self.norm_conv = (StreamNorm(config) for _ in range(3))
        self.conv1d = Convolution(width, sizes.conv_size, config.dtype, rngs)

    def __call__(
        self, x: jax.Array, rows: jax.Array, cache: Any, context: Any
    ) -> tuple[jax.Array, Any]:
        """What the table's `rows` add to the streams x, and the convolution's new state."""
        cached = self.shards.cache_partition
        specs = (spec(), spec(), cached, spec()), (spec(), cached)
        return self.shards.on_each(NgramEmbedding._local, self, *specs)(x, rows, cache, context)

    def _local(
        self, x: jax.Array, rows: jax.Array, cache: Any, context: Any
    ) -> tuple[jax.Array, Any]:
        keys, values = (project(m, rows, self.shards) for m in (self.key_proj, self.value_proj))
        size, products = (
            values.shape[-1],
            self.norm_key(keys).astype(jnp.float32) * self.norm_query(x),
        )
        scores = products.reshape(*x.shape[:2], -1, size).sum(-1, keepdims=True) * size**-0.5
        gates = jax.nn.sigmoid(jnp.sign(scores) * jnp.sqrt(jnp.maximum(jnp.abs(scores), 1e-6)))
        gated = (gates * values[:, :, None]).reshape(x.shape).astype(x.dtype)
        conv = CausalConv(self.conv1d.weight[:, 0].T, self.dilation)
        mixed, cache, _ = context.recur(self.norm_conv(gated), cache, conv)
        return gated + mixed, cache
