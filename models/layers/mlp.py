"""The gated MLP (SwiGLU)."""

import functools

import jax
from flax import nnx

from lcattn.models.config import formats_under
from lcattn.models.layers.linear import Linear, Size, project
from lcattn.models.sharding import Shards


class MLP(nnx.Module):
    def __init__(self, shards: Shards, path: str, rngs: nnx.Rngs, width: Size = "mlp") -> None:
        config = shards.config
        self.shards, formats, hidden = shards, formats_under(config, path), config.hidden_size
        linear = functools.partial(Linear, shards=shards, rngs=rngs, bias=config.mlp_bias)
        self.gate_proj = linear((width, hidden), format=formats.get("gate_proj"))
        self.up_proj = linear((width, hidden), format=formats.get("up_proj"))
        self.down_proj = linear((hidden, width), format=formats.get("down_proj"))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.shards.run(MLP.local, self, x)

    def local(self, x: jax.Array) -> jax.Array:
        """The same within `Shards.run`."""
        gated = jax.nn.silu(project(self.gate_proj, x)) * project(self.up_proj, x)
        return project(self.down_proj, gated)
