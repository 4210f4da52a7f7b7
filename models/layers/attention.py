"""The attention module: projections around whatever its context attends."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from lcattn.attn.arguments import Lengths
from lcattn.attn.context import (
    QKV,
    AttentionContext,
    AttentionOutput,
    LayerAttention,
    WholeSequences,
)
from lcattn.attn.mla import Expansion
from lcattn.attn.paged.fp8_cache import KeyStatistics
from lcattn.attn.paged.spec import CacheSpec
from lcattn.attn.patterns import Pattern
from lcattn.models.config import ModelConfig, cached_head_dim, cached_heads, formats_under
from lcattn.models.layers.linear import Linear, Size, project
from lcattn.models.layers.norm import RMSNorm
from lcattn.models.quantization import quantized_matmul
from lcattn.models.sharding import PADDING, Shards, spec


class Attention(nnx.Module):
    """Causal grouped-query self-attention, as layer `layer` of `config` has it."""

    def __init__(
        self, config: ModelConfig, layer: int = 0, *, rngs: nnx.Rngs, _shards: Shards | None = None
    ) -> None:
        # The layer's number is not kept, so that layers alike share one compiled program.
        self.config = config
        self.window = config.windows[layer]
        self.rope = None if layer in config.no_rope_layers else config.rope
        self.scale: float | None = None
        self.shards = shards = _shards or Shards(config)
        formats = formats_under(config, f"layers.{layer}.self_attn")

        def linear(name: str, *sizes: Size, bias: bool = False) -> Linear:
            return Linear(sizes, shards, rngs, formats.get(name), bias=bias)

        self._add_inputs(linear)
        self.o_proj = linear("o_proj", config.hidden_size, "heads", bias=config.out_bias)

    def __call__(
        self,
        x: jax.Array,
        *,
        pattern: Pattern | None = None,
        lens: Lengths = None,
        segment_ids: ArrayLike | None = None,
        backend: str = "auto",
    ) -> jax.Array:
        """Attends whole sequences x [B, T, hidden], padded on the right past `lens` [B]."""
        context = WholeSequences.checked(x, pattern, lens, segment_ids, backend)
        with quantized_matmul.backend(backend):
            return self.forward(x, context, pattern, None).out

    def forward(
        self, x: jax.Array, context: AttentionContext, pattern: Pattern | None, cache: Any
    ) -> AttentionOutput:
        """Internal. The result's `out` is [B, T, hidden], and its report has an axis of devices."""
        config, shards = self.config, self.shards

        def local(
            self: Attention,
            cache: Any,
            x: jax.Array,
            context: AttentionContext,
            pattern: Pattern | None,
        ) -> AttentionOutput:
            layer = LayerAttention(
                rope=self.rope,
                dual_chunk=config.dual_chunk,
                window=self.window,
                heads=shards.mine(shards.computed_heads),
                is_real_head=shards.mine(shards.q_heads != PADDING),
                all_heads=config.num_q_heads,
                scale=self.scale,
                expansion=self._expansion(),
                key_statistics=self._key_statistics(),
            )
            out, cache, report = context.attend(self._project(x), cache, pattern, layer)
            out = project(self.o_proj, out.reshape(*out.shape[:2], -1))
            return AttentionOutput(out, cache, jax.tree.map(lambda part: part[None], report))

        cached = shards.cache_partition
        out_specs = AttentionOutput(spec(), cached, spec("devices"))  # type: ignore[arg-type]
        x = x.astype(config.dtype)
        return shards.run(
            local, self, cache, x, context, pattern, in_specs=(cached,), out_specs=out_specs
        )

    @property
    def cache_spec(self) -> CacheSpec:
        """What the engine keeps for this layer."""
        return CacheSpec(
            num_heads=cached_heads(self.config),
            head_dim=cached_head_dim(self.config),
            has_values=self.config.latent is None,
            window=self.window,
        )

    def _add_inputs(self, linear: Callable[..., Linear]) -> None:
        """Adds the modules that lead to q, k and v."""
        config = self.config
        if config.latent is not None:
            raise ValueError(
                "this config has latent attention; take the module from a Decoder, as its "
                "layers[n].self_attn"
            )
        self.qkv_proj = linear("qkv_proj", "qkv", config.hidden_size, bias=config.qkv_bias)
        self.q_norm = RMSNorm(config.head_dim, config) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, config) if config.qk_norm else None

    def _expansion(self) -> Expansion | None:
        return None

    def _key_statistics(self) -> KeyStatistics | None:
        local, origin = self.shards.local, KeyStatistics(self.config.max_position)
        if self.k_norm is not None:
            return origin._replace(norm_weight=self.k_norm.weight[...])
        bias = getattr(getattr(self.qkv_proj, "base_module", self.qkv_proj), "bias", None)
        if bias is None:
            return None
        by_head = bias[...].reshape(-1, local.head_dim)[local.num_q_heads :]
        return origin._replace(bias=by_head[: local.num_kv_heads])

    def _project(self, x: jax.Array) -> QKV:
        local = self.shards.local
        heads = project(self.qkv_proj, x).reshape(*x.shape[:2], -1, local.head_dim)
        q, k, v = jnp.split(heads, [local.num_q_heads, local.num_q_heads + local.num_kv_heads], 2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return q, k, v
