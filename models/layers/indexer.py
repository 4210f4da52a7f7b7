"""The projection and norms of Qwen4's indexer. `lcattn.attn.indexer` selects with them."""

import jax
from flax import nnx

from lcattn.attn.indexer import Index
from lcattn.models.layers.linear import matrices_under, project
from lcattn.models.layers.norm import RMSNorm
from lcattn.models.sharding import Shards


class Indexer(nnx.Module):
    """All heads of a layer share its choice, so every device makes it."""

    def __init__(self, shards: Shards, path: str, rngs: nnx.Rngs) -> None:
        config, sizes = shards.config, shards.config.indexer
        assert sizes is not None
        self.shards, self.sizes, self.rope = shards, sizes, config.rope
        features, linear = (
            (sizes.num_heads + 1) * sizes.head_dim,
            matrices_under(path, shards, rngs),
        )
        self.index_qk_proj = linear("index_qk_proj", features, config.hidden_size)
        self.q_layernorm = RMSNorm(sizes.head_dim, config)
        self.k_layernorm = RMSNorm(sizes.head_dim, config)

    def __call__(self, x: jax.Array) -> Index:
        sizes = self.sizes
        heads = project(self.index_qk_proj, x, self.shards).reshape(
            *x.shape[:2], -1, sizes.head_dim
        )
        return Index(
            q=self.q_layernorm(heads[:, :, :-1]).astype(x.dtype),
            raw_keys=heads[:, :, -1:],
            norm=self.k_layernorm,
            rope=self.rope,
            block_size=sizes.block_size,
            num_blocks=sizes.budget // sizes.block_size,
        )
