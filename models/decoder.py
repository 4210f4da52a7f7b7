"""The decoder-only transformer."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from lcattn.attn.arguments import Lengths
from lcattn.attn.context import AttentionContext, WholeSequences
from lcattn.attn.paged.spec import CacheSpec
from lcattn.attn.patterns import Pattern
from lcattn.models.config import ModelConfig, formats_under
from lcattn.models.layers.attention import Attention
from lcattn.models.layers.linear import Linear
from lcattn.models.layers.mla import MLA
from lcattn.models.layers.mlp import MLP
from lcattn.models.layers.moe import MoE
from lcattn.models.layers.norm import RMSNorm
from lcattn.models.layers.vocabulary import Vocabulary
from lcattn.models.names import HEAD, has_experts
from lcattn.models.quantization import quantized_matmul
from lcattn.models.sharding import Shards
from lcattn.shapes import pad_axis, round_up

SCORE_SLICE = 512
"""Scoring holds the logits of this many tokens at a time."""


class LayerOutput(NamedTuple):
    hidden: jax.Array
    cache: Any
    report: Any  # what the context asked of attention, from every device


class DecoderLayer(nnx.Module):
    def __init__(self, shards: Shards, layer: int, rngs: nnx.Rngs) -> None:
        config = shards.config
        self.input_layernorm = RMSNorm(config.hidden_size, config)
        attention = Attention if config.latent is None else MLA
        self.self_attn = attention(config, layer, rngs=rngs, _shards=shards)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config)
        mlp = MoE if has_experts(config, layer) else MLP
        self.mlp = mlp(shards, f"layers.{layer}.mlp", rngs)

    def __call__(
        self,
        x: jax.Array,
        context: AttentionContext,
        pattern: Pattern | None = None,
        cache: Any = None,
        mlp_slice: int | None = None,
    ) -> LayerOutput:
        """The one forward pass, for x [B, T, hidden]. `context` decides what the tokens attend.

        The MLP's activations are the widest, so it takes about `mlp_slice` tokens at a time.
        """
        with jax.named_scope("attention"):
            attended = self.self_attn.forward(self.input_layernorm(x), context, pattern, cache)
            x = x + attended.out
        with jax.named_scope("mlp"):
            x = self._add_mlp_in_slices(x, mlp_slice or x.shape[1], context.num_tokens)
        return LayerOutput(x, attended.cache, attended.report)

    def _add_mlp_in_slices(
        self, x: jax.Array, wanted: int, num_real: jax.Array | None
    ) -> jax.Array:
        length = x.shape[1]
        if length < 2 * wanted or not length:
            return self._add_mlp(x)
        count = next(n for n in range(length // wanted, 0, -1) if length % n == 0)
        size = length // count

        def add_slice(n: jax.Array, x: jax.Array) -> jax.Array:
            piece = lax.dynamic_slice_in_dim(x, n * size, size, axis=1)
            return lax.dynamic_update_slice_in_dim(x, self._add_mlp(piece), n * size, axis=1)

        return lax.fori_loop(0, count if num_real is None else -(-num_real // size), add_slice, x)

    def _add_mlp(self, x: jax.Array) -> jax.Array:
        return x + self.mlp(self.post_attention_layernorm(x))


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint that a decoder was loaded from, for its tokenizer and end tokens.

    All compare equal, so that decoders of one config are the same kind of pytree.
    """

    checkpoint: Any = dataclasses.field(default=None, compare=False)


class Decoder(nnx.Module):
    """A language model with random weights. `lcattn.LLM(...).model` is one with a checkpoint's."""

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs,
        _shards: Shards | None = None,
        _layers: list[DecoderLayer] | None = None,
    ) -> None:
        self.config = config
        self.origin = Origin()
        self.shards = shards = _shards or Shards(config)
        self.embed_tokens = Vocabulary(shards, rngs)
        if _layers is None:
            _layers = [DecoderLayer(shards, n, rngs) for n in range(config.num_layers)]
        self.layers = nnx.List(_layers)
        self.norm = RMSNorm(config.hidden_size, config)
        head_format = dict(config.weight_formats).get(HEAD)
        self.lm_head = None if config.tied_embeddings else Vocabulary(shards, rngs, head_format)

    def __call__(
        self,
        tokens: jax.Array,
        *,
        pattern: Pattern | None = None,
        lens: Lengths = None,
        segment_ids: ArrayLike | None = None,
        backend: str = "auto",
    ) -> jax.Array:
        """Float32 logits [B, T, vocab] for whole sequences [B, T], with no cache."""
        tokens = jnp.asarray(tokens)
        context = WholeSequences.checked(tokens, pattern, lens, segment_ids, backend)
        hidden = self._hidden(tokens, context, pattern, remat=False)
        with quantized_matmul.backend(backend):
            return OutputHead.of(self)(hidden)

    def score(
        self,
        tokens: jax.Array,
        *,
        pattern: Pattern | None = None,
        lens: Lengths = None,
        segment_ids: ArrayLike | None = None,
        backend: str = "auto",
        remat: bool = False,
    ) -> jax.Array:
        """The log-probability of each token after the first, [B, T - 1], and 0 for padding.

        With `segment_ids` [B, T], the first token of each segment also gets 0.

        Logits exist for a few tokens at a time, in the backward pass too. With `remat`, that pass
        also computes each layer again in place of keeping its activations.
        """
        tokens = jnp.asarray(tokens)
        context = WholeSequences.checked(tokens, pattern, lens, segment_ids, backend)
        hidden = self._hidden(tokens, context, pattern, remat)[:, :-1]
        limits = jnp.full(len(tokens), tokens.shape[1]) if lens is None else jnp.asarray(lens)
        is_real = jnp.arange(1, tokens.shape[1]) < limits[:, None]
        if (ids := context.segment_ids) is not None:
            is_real &= ids[:, 1:] == ids[:, :-1]
        hidden, targets = jnp.where(is_real[..., None], hidden, 0), tokens[:, 1:] * is_real

        @jax.checkpoint
        def score_slice(head: OutputHead, inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
            log_probabilities = jax.nn.log_softmax(head(inputs[0]))
            return jnp.take_along_axis(log_probabilities, inputs[1][:, None], axis=1)[:, 0]

        def in_slices(x: jax.Array) -> jax.Array:
            x, size = x.reshape(-1, *x.shape[2:]), max(1, min(SCORE_SLICE, targets.size))
            return pad_axis(x, 0, round_up(len(x), size)).reshape(-1, size, *x.shape[1:])

        with_head = functools.partial(score_slice, OutputHead.of(self))
        with quantized_matmul.backend(backend):
            scores = lax.map(with_head, (in_slices(hidden), in_slices(targets)))
        return jnp.where(is_real, scores.ravel()[: targets.size].reshape(targets.shape), 0)

    def _hidden(
        self, tokens: jax.Array, context: WholeSequences, pattern: Pattern | None, remat: bool
    ) -> jax.Array:
        x = self.embed_tokens.embed(tokens)

        def run(layer: DecoderLayer, x: jax.Array) -> jax.Array:
            return layer(x, context, pattern).hidden

        with quantized_matmul.backend(context.backend):
            for layer in self.layers:
                x = (jax.checkpoint(run) if remat else run)(layer, x)
        return x


class OutputHead(NamedTuple):
    """The part of a decoder that comes after its layers."""

    norm: RMSNorm
    vocabulary: Vocabulary

    @classmethod
    def of(cls, model: Decoder) -> "OutputHead":
        return cls(model.norm, model.embed_tokens if model.lm_head is None else model.lm_head)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        """Float32 logits [..., vocab] for hidden states [..., hidden]."""
        return self.vocabulary.logits(self.norm(hidden))


def abstract_decoder(shards: Shards) -> Decoder:
    """A new decoder with shapes for weights."""
    return _copy(_abstract_decoder(shards))


@functools.lru_cache(maxsize=64)
def weight_bytes(shards: Shards) -> int:
    """The weights that each device holds."""
    total = 0
    for _, node in nnx.iter_graph(_abstract_decoder(shards)):
        if isinstance(node, nnx.Param):
            is_split = any(axis is not None for axis in node.axes)
            total += _bytes(node.get_value()) // (shards.count if is_split else 1)
    return total


@functools.lru_cache(maxsize=64)
def dequantized_bytes(shards: Shards) -> int:
    """The most that a device's quantized matrices take in a product: a layer's, or the head.

    Experts are not among them, since only a few are dequantized at a time.
    """
    model, most = _abstract_decoder(shards), 0
    for part in (*model.layers, model.lm_head):
        modules = (x for _, x in nnx.iter_graph(part) if isinstance(x, Linear))
        shapes = (x.weight.shape for x in modules if x.scaling is not None)
        most = max(most, sum(math.prod(shape) for shape in shapes if len(shape) == 2))
    return most * jnp.dtype(shards.config.dtype).itemsize // shards.count


def cache_specs(model: Decoder | ModelConfig) -> tuple[CacheSpec, ...]:
    """What each layer declares."""
    if isinstance(model, ModelConfig):
        model = _abstract_decoder(Shards(model))
    return tuple(layer.self_attn.cache_spec for layer in model.layers)


@functools.lru_cache(maxsize=8)
def _abstract_decoder(shards: Shards) -> Decoder:
    """Tracing every layer would slow each start, and there are only a few kinds of them."""
    config = shards.config

    @functools.cache
    def layer(number: int) -> DecoderLayer:
        return nnx.eval_shape(lambda: DecoderLayer(shards, number, nnx.Rngs(0)))

    model = nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0), _shards=shards, _layers=[]))
    kinds = [
        (
            window,
            n in config.no_rope_layers,
            has_experts(config, n),
            formats_under(config, f"layers.{n}"),
        )
        for n, window in enumerate(config.windows)
    ]
    model.layers = nnx.List([_copy(layer(kinds.index(kind))) for kind in kinds])
    return model


def _copy[M: nnx.Module](module: M) -> M:
    return jax.tree.map(lambda shape: shape, module)


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * jax.dtypes.itemsize_bits(array.dtype) // 8
