"""Hyper-connections: how a sublayer reads from several residual streams, and writes to them."""

from collections.abc import Callable

import jax
from flax import nnx

from lcattn.models.config import ModelConfig, residual_size
from lcattn.models.layers.linear import matrices_under
from lcattn.models.layers.norm import StreamNorm
from lcattn.models.sharding import Shards


class StreamMixer(nnx.Module):
    """Takes the streams [..., count * hidden] to [..., hidden], in place of a norm."""

    def __init__(self, config: ModelConfig, path: str, rngs: nnx.Rngs) -> None:
        assert config.streams is not None
        self.count, rank, width = config.streams.count, config.streams.rank, residual_size(config)
        linear = matrices_under(path, Shards(config), rngs)
        self.hc_norm = StreamNorm(config)
        self.input_mix_weight_down = linear("input_mix_weight_down", rank, width)
        self.input_mix_weight_up = linear("input_mix_weight_up", width, rank)

    def __call__(self, streams: jax.Array) -> jax.Array:
        return self._mixed(self.hc_norm(streams))

    def _mixed(self, normed: jax.Array) -> jax.Array:
        low = jax.nn.silu(self.input_mix_weight_down(normed) / self.count)
        gated = jax.nn.sigmoid(self.input_mix_weight_up(low)).astype(normed.dtype) * normed
        return gated.reshape(*normed.shape[:-1], self.count, -1).mean(-2)


class HyperConnection(StreamMixer):
    def __init__(self, config: ModelConfig, path: str, rngs: nnx.Rngs) -> None:
        super().__init__(config, path, rngs)
        linear = matrices_under(path, Shards(config), rngs)
        self.block_inject_weight = linear("block_inject_weight", self.count, residual_size(config))

    def update(self, streams: jax.Array, sublayer: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """What `sublayer` adds to the streams."""
        normed = self.hc_norm(streams)
        gates = 2 * jax.nn.sigmoid(self.block_inject_weight(normed) / self.count)
        update = gates[..., None] * sublayer(self._mixed(normed))[..., None, :]
        return update.reshape(streams.shape).astype(streams.dtype)
