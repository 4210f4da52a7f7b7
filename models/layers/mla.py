"""The projections of multi-head latent attention (MLA). `lcattn.attn.mla` attends them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from lcattn.attn.context import QKV
from lcattn.attn.mla import Expansion
from lcattn.attn.positions.rope import LatentRope
from lcattn.models.layers.attention import Attention
from lcattn.models.layers.linear import Linear, project, unwrapped
from lcattn.models.layers.norm import RMSNorm

_NORM_EPS = 1e-6
"""As in Transformers, the norms of the latents do not take the config's `rms_norm_eps`."""


class MLA(Attention):
    """Devices split the heads. The latents serve all heads, so every device caches them."""

    def _add_inputs(self, linear: Callable[..., Linear]) -> None:
        config, latent = self.config, self.config.latent
        assert latent is not None
        self.latent, hidden, bias = latent, config.hidden_size, config.qkv_bias
        self.scale = latent.score_gain * config.head_dim**-0.5
        if self.rope is not None:
            theta, scaling = self.rope.theta, self.rope.scaling
            self.rope = LatentRope(theta, scaling=scaling, rotary_dim=latent.rope_dim)
        if latent.q_rank is None:
            self.q_proj = linear("q_proj", "q", hidden)
        else:
            self.q_a_proj = linear("q_a_proj", latent.q_rank, hidden, bias=bias)
            self.q_a_layernorm = RMSNorm(latent.q_rank, config, _NORM_EPS)
            self.q_b_proj = linear("q_b_proj", "q", latent.q_rank)
        size = latent.rank + latent.rope_dim
        self.kv_a_proj_with_mqa = linear("kv_a_proj_with_mqa", size, hidden, bias=bias)
        self.kv_a_layernorm = RMSNorm(latent.rank, config, _NORM_EPS)
        self.kv_b_proj = linear("kv_b_proj", "kv", latent.rank)

    def _project(self, x: jax.Array) -> tuple[QKV, None]:
        latent, shards, local = self.latent, self.shards, self.shards.local
        if latent.q_rank is None:
            q = project(self.q_proj, x, shards, "q")
        else:
            q = self.q_a_layernorm(project(self.q_a_proj, x, shards))
            q = project(self.q_b_proj, q, shards, "q")
        q = q.reshape(*x.shape[:2], local.num_q_heads, local.head_dim)
        c, k_rope = jnp.split(project(self.kv_a_proj_with_mqa, x, shards), [latent.rank], axis=-1)
        latents = jnp.concatenate([self.kv_a_layernorm(c), k_rope], axis=-1)[:, :, None]
        if latent.interleaved:
            q, latents = (_evens_then_odds(part, latent.rope_dim) for part in (q, latents))
        return (q, latents, latents), None

    def _key_statistics(self) -> None:
        """Latents are values too, so they get no centre and no scale."""

    def _expansion(self) -> Expansion:
        matrix = unwrapped(self.kv_b_proj, "kv_b_proj", Linear).matrix(self.config.dtype)
        by_head = matrix.reshape(self.shards.local.num_q_heads, -1, self.latent.rank)
        return Expansion(*jnp.split(by_head, [self.config.head_dim - self.latent.rope_dim], axis=1))


def _evens_then_odds(x: jax.Array, size: int) -> jax.Array:
    """Reorders the last `size` features, so that RoPE's two halves pair the adjacent ones."""
    return jnp.concatenate([x[..., :-size], x[..., -size::2], x[..., 1 - size :: 2]], axis=-1)
