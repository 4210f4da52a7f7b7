"""The attention module: projections around `lcattn.attention`, or around the paged cache."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lcattn.attn.api import Lengths, self_attention
from lcattn.attn.cache import Batch, LayerCache, attend_cached
from lcattn.attn.patterns import Pattern, window_under
from lcattn.models.config import ModelConfig
from lcattn.models.layers import Linear, RMSNorm
from lcattn.models.sharding import PADDING, Shards, spec

CACHE_AXES = (None, "kv_heads", None)

type QKV = tuple[jax.Array, jax.Array, jax.Array]


class Attention(nnx.Module):
    """Causal grouped-query self-attention with RoPE, as layer `layer` of `config` has it."""

    def __init__(
        self, config: ModelConfig, layer: int = 0, *, rngs: nnx.Rngs, _shards: Shards | None = None
    ) -> None:
        # The layer's number is not kept, so that layers alike share one compiled program.
        self.config = config
        self.window = config.windows[layer]
        self._shards = shards = _shards or Shards(config)
        self.qkv_proj = Linear("qkv", shards, rngs, to_hidden=False, bias=config.qkv_bias)
        self.o_proj = Linear("heads", shards, rngs, to_hidden=True, bias=config.out_bias)
        self.q_norm = RMSNorm(config.head_dim, config) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, config) if config.qk_norm else None

    def __call__(
        self,
        x: jax.Array,
        *,
        pattern: Pattern | None = None,
        lens: Lengths = None,
        backend: str = "auto",
    ) -> jax.Array:
        """Attends whole sequences x [B, T, hidden], padded on the right past `lens` [B]."""

        def local(self: Attention, x: jax.Array) -> jax.Array:
            out, _ = self_attention(
                *self._project(x.astype(self.config.dtype)),
                pattern,
                rope=self.config.rope,
                dual_chunk=self.config.dual_chunk,
                lens=lens,
                backend=backend,
                window=window_under(pattern, self.window),
                heads=self._shards.mine(self._shards.computed_heads),
                all_heads=self.config.num_q_heads,
            )
            return self._output(out)

        return self._shards.run(local, self, x)

    def _step(
        self, x: jax.Array, cache: LayerCache, batch: Batch, pattern: Pattern
    ) -> tuple[jax.Array, LayerCache, jax.Array]:
        """Attends the next tokens over the cache.

        Also returns the pairs that each device computed, and could have: [devices, B, 2].
        """

        def local(
            self: Attention, cache: LayerCache, x: jax.Array, batch: Batch, pattern: Pattern
        ) -> tuple[jax.Array, LayerCache, jax.Array]:
            attended, cache = attend_cached(
                *self._project(x),
                cache,
                batch,
                pattern,
                rope=self.config.rope,
                window=window_under(pattern, self.window),
                heads=self._shards.mine(self._shards.computed_heads),
            )
            real = self._shards.mine(self._shards.q_heads) != PADDING
            pairs = attended.pairs.sum(1, where=real[:, None])
            return self._output(attended.out), cache, pairs[None]

        cached = spec(*CACHE_AXES)
        out_specs = (spec(), cached, spec("devices"))
        return self._shards.run(
            local, self, cache, x, batch, pattern, in_specs=(cached,), out_specs=out_specs
        )

    def _all_heads(self, x: jax.Array) -> QKV:
        """Un-rotated q, k and v in the model's own head order, whole on every device."""
        shards = self._shards

        def local(self: Attention, x: jax.Array) -> tuple[jax.Array, ...]:
            tables = (shards.computed_heads, shards.kv_heads, shards.kv_heads)
            return tuple(
                shards.join(part, 2)[:, :, np.unique(table, return_index=True)[1]]
                for part, table in zip(self._project(x), tables, strict=True)
            )

        return shards.run(local, self, x)

    def _from_all_heads(self, out: jax.Array) -> jax.Array:
        """The module's output, given attention's for the heads of `_all_heads`."""

        def local(self: Attention, out: jax.Array) -> jax.Array:
            return self._output(out[:, :, self._shards.mine(self._shards.computed_heads)])

        return self._shards.run(local, self, out)

    def _project(self, x: jax.Array) -> QKV:
        local = self._shards.local
        heads = self.qkv_proj(x).reshape(*x.shape[:2], -1, local.head_dim)
        q, k, v = jnp.split(heads, [local.num_q_heads, local.num_q_heads + local.num_kv_heads], 2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return q, k, v

    def _output(self, out: jax.Array) -> jax.Array:
        return self.o_proj(out.reshape(*out.shape[:2], -1))
