"""The decoder-only transformer."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from lcattn.attn.api import Lengths
from lcattn.attn.cache import Batch, LayerCache
from lcattn.attn.patterns import Pattern
from lcattn.models.attention import Attention
from lcattn.models.config import ModelConfig
from lcattn.models.layers import MLP, Linear, RMSNorm

type Cache = list[LayerCache]


class DecoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config)
        self.self_attn = Attention(config, layer, rngs=rngs)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config)
        self.mlp = MLP(config, rngs)

    def add_mlp(self, x: jax.Array) -> jax.Array:
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nnx.Module):
    """A language model with random weights. `lcattn.LLM(...).model` is one with a checkpoint's."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        table = functools.partial(
            Linear, config.hidden_size, config.vocab_size, False, config.dtype
        )
        self.config = config
        self.embed_tokens = table(rngs)
        self.layers = nnx.List([DecoderLayer(config, n, rngs) for n in range(config.num_layers)])
        self.norm = RMSNorm(config.hidden_size, config)
        self.lm_head = None if config.tied_embeddings else table(rngs)

    def __call__(
        self,
        tokens: jax.Array,
        *,
        pattern: Pattern | None = None,
        lens: Lengths = None,
        backend: str = "auto",
    ) -> jax.Array:
        """Float32 logits [B, T, vocab] for whole sequences [B, T], with no cache."""
        x = _embed(self.embed_tokens, jnp.asarray(tokens))
        for layer in self.layers:
            x += layer.self_attn(
                layer.input_layernorm(x), pattern=pattern, lens=lens, backend=backend
            )
            x = layer.add_mlp(x)
        return logits(self, x)


def forward(
    model: Decoder,
    tokens: jax.Array,
    cache: Cache,
    batch: Batch,
    patterns: Sequence[Pattern],
    mlp_slice: int,
) -> tuple[jax.Array, Cache, list[jax.Array]]:
    """Runs the next tokens [B, T] through all layers, consuming `cache`.

    Returns the hidden states, the new cache, and each layer's pairs computed and possible.
    Prefill calls this outside `jit`, so that a single layer is compiled whatever the depth.
    """
    x = _embed(model.embed_tokens, tokens)
    new_cache, pairs = [], []
    for layer, layer_cache, pattern in zip(model.layers, cache, patterns, strict=True):
        x, layer_cache, layer_pairs = layer_step(layer, x, layer_cache, batch, pattern, mlp_slice)
        new_cache.append(layer_cache)
        pairs.append(layer_pairs)
    return x, new_cache, pairs


@jax.jit(static_argnames="mlp_slice", donate_argnames=("x", "cache"))
def layer_step(
    layer: DecoderLayer,
    x: jax.Array,
    cache: LayerCache,
    batch: Batch,
    pattern: Pattern,
    mlp_slice: int,
) -> tuple[jax.Array, LayerCache, jax.Array]:
    with jax.named_scope("attention"):
        attended, cache, pairs = layer.self_attn._step(
            layer.input_layernorm(x), cache, batch, pattern
        )
        x += attended
    with jax.named_scope("mlp"):
        if x.shape[1] <= mlp_slice:
            return layer.add_mlp(x), cache, pairs

        # The MLP's activations are the widest, so it runs in slices, and skips those of padding.
        def add_slice(n: jax.Array, x: jax.Array) -> jax.Array:
            piece = lax.dynamic_slice_in_dim(x, n * mlp_slice, mlp_slice, axis=1)
            return lax.dynamic_update_slice_in_dim(x, layer.add_mlp(piece), n * mlp_slice, axis=1)

        assert x.shape[1] % mlp_slice == 0
        return lax.fori_loop(0, -(-batch.q_lens.max() // mlp_slice), add_slice, x), cache, pairs


def logits(model: Decoder, hidden: jax.Array) -> jax.Array:
    """Float32 logits [..., vocab] for hidden states [..., hidden]."""
    head = model.embed_tokens if model.lm_head is None else model.lm_head
    return head(model.norm(hidden), jnp.float32)


@jax.jit
def _embed(table: Linear, tokens: jax.Array) -> jax.Array:
    return table.weight[...].at[tokens].get(mode="fill", wrap_negative_indices=False)
