"""The decoder-only transformer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from lcattn.attn.api import Lengths
from lcattn.attn.cache import Batch, LayerCache
from lcattn.attn.patterns import Pattern
from lcattn.models.attention import Attention
from lcattn.models.config import ModelConfig
from lcattn.models.layers import MLP, RMSNorm, Vocabulary
from lcattn.models.sharding import Shards

type Cache = list[LayerCache]


class DecoderLayer(nnx.Module):
    def __init__(self, shards: Shards, layer: int, rngs: nnx.Rngs) -> None:
        config = shards.config
        self.input_layernorm = RMSNorm(config.hidden_size, config)
        self.self_attn = Attention(config, layer, rngs=rngs, _shards=shards)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config)
        self.mlp = MLP(shards, rngs)


class Decoder(nnx.Module):
    """A language model with random weights. `lcattn.LLM(...).model` is one with a checkpoint's."""

    def __init__(
        self, config: ModelConfig, *, rngs: nnx.Rngs, _shards: Shards | None = None
    ) -> None:
        self.config = config
        self._shards = shards = _shards or Shards(config)
        self.embed_tokens = Vocabulary(shards, rngs)
        self.layers = nnx.List([DecoderLayer(shards, n, rngs) for n in range(config.num_layers)])
        self.norm = RMSNorm(config.hidden_size, config)
        self.lm_head = None if config.tied_embeddings else Vocabulary(shards, rngs)

    def __call__(
        self,
        tokens: jax.Array,
        *,
        pattern: Pattern | None = None,
        lens: Lengths = None,
        backend: str = "auto",
    ) -> jax.Array:
        """Float32 logits [B, T, vocab] for whole sequences [B, T], with no cache."""
        x = self.embed_tokens.embed(jnp.asarray(tokens))
        for layer in self.layers:
            normed = layer.input_layernorm(x)
            x += layer.self_attn(normed, pattern=pattern, lens=lens, backend=backend)
            x = add_mlp(layer, x, x.shape[1], x.shape[1])
        return logits(self, x)


def layer_step(
    layer: DecoderLayer,
    x: jax.Array,
    cache: LayerCache,
    batch: Batch,
    pattern: Pattern,
    mlp_slice: int,
) -> tuple[jax.Array, LayerCache, jax.Array]:
    """Runs the next tokens x [B, T, hidden] through one layer. Returns as `Attention._step`."""
    with jax.named_scope("attention"):
        normed = layer.input_layernorm(x)
        attended, cache, pairs = layer.self_attn._step(normed, cache, batch, pattern)
    with jax.named_scope("mlp"):
        return add_mlp(layer, x + attended, batch.q_lens.max(), mlp_slice), cache, pairs


def add_mlp(layer: DecoderLayer, x: jax.Array, length: jax.Array | int, size: int) -> jax.Array:
    """Adds the MLP's output for the first `length` tokens.

    Its activations are the widest, so it takes `size` tokens at a time.
    """
    if x.shape[1] <= size:
        return x + layer.mlp(layer.post_attention_layernorm(x))

    def add_slice(n: jax.Array, x: jax.Array) -> jax.Array:
        piece = lax.dynamic_slice_in_dim(x, n * size, size, axis=1)
        return lax.dynamic_update_slice_in_dim(x, add_mlp(layer, piece, size, size), n * size, 1)

    assert x.shape[1] % size == 0
    return lax.fori_loop(0, -(-length // size), add_slice, x)


def logits(model: Decoder, hidden: jax.Array) -> jax.Array:
    """Float32 logits [..., vocab] for hidden states [..., hidden]."""
    head = model.embed_tokens if model.lm_head is None else model.lm_head
    return head.logits(model.norm(hidden))
