"""The attention module: projections around `lcattn.attention`, or around the paged cache."""

import jax
import jax.numpy as jnp
from flax import nnx

from lcattn.attn.api import Lengths, self_attention
from lcattn.attn.cache import Batch, LayerCache, attend_cached
from lcattn.attn.patterns import Pattern, SlidingWindow
from lcattn.models.config import ModelConfig
from lcattn.models.layers import Linear, RMSNorm


class Attention(nnx.Module):
    """Causal grouped-query self-attention with RoPE, as layer `layer` of `config` has it."""

    def __init__(self, config: ModelConfig, layer: int = 0, *, rngs: nnx.Rngs) -> None:
        # The layer's number is not kept, so that layers alike share one compiled program.
        self.config = config
        self.window = config.windows[layer]
        q_size = config.num_q_heads * config.head_dim
        qkv_size = q_size + 2 * config.num_kv_heads * config.head_dim
        self.qkv_proj = Linear(config.hidden_size, qkv_size, config.qkv_bias, config.dtype, rngs)
        self.o_proj = Linear(q_size, config.hidden_size, config.out_bias, config.dtype, rngs)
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
        out = self_attention(
            *self._project(x.astype(self.config.dtype)),
            pattern,
            rope=self.config.rope,
            dual_chunk=self.config.dual_chunk,
            lens=lens,
            backend=backend,
            window=self._window_for(pattern),
        )
        return self.o_proj(out.reshape(*x.shape[:2], -1))

    def _step(
        self, x: jax.Array, cache: LayerCache, batch: Batch, pattern: Pattern
    ) -> tuple[jax.Array, LayerCache, jax.Array]:
        """Attends the next tokens over the cache. Also returns the pairs computed and possible."""
        attended, cache = attend_cached(
            *self._project(x),
            cache,
            batch,
            pattern,
            rope=self.config.rope,
            window=self._window_for(pattern),
        )
        return (
            self.o_proj(attended.out.reshape(*x.shape[:2], -1)),
            cache,
            attended.pairs.sum((0, 1)),
        )

    def _project(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        config = self.config
        heads = self.qkv_proj(x).reshape(*x.shape[:2], -1, config.head_dim)
        q, k, v = jnp.split(
            heads, [config.num_q_heads, config.num_q_heads + config.num_kv_heads], 2
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return q, k, v

    def _window_for(self, pattern: Pattern | None) -> int | None:
        """The layer's own window limits every pattern, except a window that replaces it."""
        return None if isinstance(pattern, SlidingWindow) else self.window
