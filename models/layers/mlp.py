"""The gated MLP (SwiGLU)."""

import functools

import jax
from flax import nnx

from lcattn.models.config import ModelConfig, formats_under
from lcattn.models.layers.linear import Linear, project, swiglu
from lcattn.models.sharding import Shards


class MLP(nnx.Module):
    """`path` is its place in a decoder, by which `config` says what is quantized."""

    def __init__(
        self, config: ModelConfig, *, rngs: nnx.Rngs, path: str = "", width: str = "mlp"
    ) -> None:
        self.shards, self.width = Shards(config), width
        formats, hidden = formats_under(config, path), config.hidden_size
        linear = functools.partial(Linear, shards=self.shards, rngs=rngs, bias=config.mlp_bias)
        self.gate_proj = linear((width, hidden), format=formats.get("gate_proj"))
        self.up_proj = linear((width, hidden), format=formats.get("up_proj"))
        self.down_proj = linear((hidden, width), format=formats.get("down_proj"))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.shards.on_each(MLP._local, self)(x)

    def _local(self, x: jax.Array) -> jax.Array:
        hidden = swiglu(self.gate_proj, self.up_proj, x, self.shards, self.width)
        return project(self.down_proj, hidden, self.shards, columns=self.width)
