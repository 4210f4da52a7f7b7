"""The projections and gates of Gated DeltaNet, the linear attention of Qwen's hybrid models."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from lcattn.attn.mods.options import ScoreOptions
from lcattn.attn.patterns import Pattern
from lcattn.attn.recurrent.api import mma_for
from lcattn.attn.recurrent.convolution import CausalConv
from lcattn.attn.recurrent.delta_net import DeltaInputs, DeltaNet
from lcattn.attn.recurrent.delta_rule import DeltaRule
from lcattn.attn.recurrent.state_cache import StateSpec
from lcattn.models.layers.attention import Attention
from lcattn.models.layers.linear import matrices_under, project
from lcattn.models.layers.norm import GatedRMSNorm
from lcattn.models.quantization import quantized_matmul


class Convolution(nnx.Module):
    """A causal filter for each channel."""

    def __init__(self, num_channels: int, size: int, dtype: str, rngs: nnx.Rngs) -> None:
        weight = jax.random.normal(rngs.params(), (num_channels, 1, size)) * size**-0.5
        self.weight = nnx.Param(weight.astype(dtype))


class GatedDeltaNet(Attention):
    """Devices split the heads. The few weights that are no matrix lie whole on each."""

    @property
    def cache_spec(self) -> StateSpec:
        sizes = self.sizes
        return StateSpec(
            num_key_heads=sizes.num_key_heads,
            num_value_heads=sizes.num_value_heads,
            key_dim=sizes.key_dim,
            value_dim=sizes.value_dim,
            conv_size=sizes.conv_size,
        )

    def _add_modules(self, layer: int, rngs: nnx.Rngs) -> None:
        config, sizes = self.config, self.config.recurrent
        assert sizes is not None
        self.sizes, linear = sizes, matrices_under(f"layers.{layer}.linear_attn", self.shards, rngs)
        for name, axis in sizes.inputs.items():
            setattr(self, name, linear(name, axis, config.hidden_size))
        self.conv1d = Convolution(sizes.num_channels, sizes.conv_size, config.dtype, rngs)
        self.A_log = nnx.Param(jnp.linspace(-8, 0, sizes.num_value_heads, dtype=jnp.float32))
        self.dt_bias = nnx.Param(jnp.zeros(sizes.num_value_heads, jnp.float32))
        self.norm = GatedRMSNorm(sizes.value_dim, config, sigmoid_gate=sizes.sigmoid_gate)
        self.out_proj = linear("out_proj", config.hidden_size, "delta_out")

    def _local(
        self, x: jax.Array, cache: Any, context: Any, pattern: Pattern | None, options: ScoreOptions
    ) -> tuple[jax.Array, Any, None]:
        if options.changes_scores:
            raise ValueError("a recurrent layer has no scores to change; pass it no such option")
        shards, (qkv, z, b, a) = self.shards, self._project_inputs(x)

        def own(weight: nnx.Param, axis: str) -> jax.Array:
            return weight[...] if shards.count == 1 else shards.share_of(weight[...], axis, 0)

        rate = jax.nn.softplus(a.astype(jnp.float32) + own(self.dt_bias, "delta_heads"))
        g = -jnp.exp(own(self.A_log, "delta_heads")) * rate
        filters = own(self.conv1d.weight, "delta_qkv")[:, 0].T
        key_dim, value_dim = self.sizes.key_dim, self.sizes.value_dim
        rule = DeltaRule(mma_for(quantized_matmul.backend.value, qkv, key_dim, value_dim))
        conv = CausalConv(filters, has_kernels=rule.mma is not None)
        net = DeltaNet(conv, rule, shards.delta_net.local_groups, key_dim)
        out, cache, _ = context.recur(DeltaInputs(qkv, g, jax.nn.sigmoid(b)), cache, net)
        out = self.norm(out, z.reshape(out.shape)).reshape(z.shape)
        return project(self.out_proj, out, shards, columns="delta_out"), cache, None

    def _project_inputs(self, x: jax.Array) -> list[jax.Array]:
        """q, k and v end to end; the output's gate; and what beta and g are made from."""
        shards, sizes = self.shards, self.sizes
        parts = [
            project(getattr(self, name), x, shards, axis) for name, axis in sizes.inputs.items()
        ]
        if not sizes.by_key_head:
            return parts
        qkvz, ba = (y.reshape(*x.shape[:2], shards.delta_net.local_groups, -1) for y in parts)
        pairs = (*jnp.split(qkvz, [2 * sizes.key_dim], axis=-1), ba)
        halves = (half for pair in pairs for half in jnp.split(pair, 2, axis=-1))
        q, k, v, z, b, a = (y.reshape(*x.shape[:2], -1) for y in halves)
        return [jnp.concatenate([q, k, v], axis=-1), z, b, a]
