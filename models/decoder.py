"""The decoder-only transformer."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from lcattn.attn.api import Lengths
from lcattn.attn.context import WholeSequences
from lcattn.attn.paged.spec import CacheSpec
from lcattn.attn.patterns import ModelPattern, Pattern
from lcattn.attn.positions.rope import positions_in_segments
from lcattn.attn.recurrent.state_cache import StateSpec
from lcattn.models import module_tree, stages
from lcattn.models.config import ModelConfig, formats_under
from lcattn.models.layer_loop import in_one_loop, rematerialized
from lcattn.models.layers.decoder_layer import (
    DecoderLayer,
    cache_spec_of,
    layer_class,
)
from lcattn.models.layers.hyper_connection import StreamMixer
from lcattn.models.layers.linear import Linear, Vocabulary
from lcattn.models.layers.norm import RMSNorm
from lcattn.models.names import HEAD, has_experts, has_ngrams, is_recurrent
from lcattn.models.ngram_table import NO_TOKEN, NgramTable
from lcattn.models.quantization import quantized_matmul
from lcattn.models.sharding import Shards, axes_of
from lcattn.shapes import pad_axis, round_up

SCORE_SLICE = 512
"""Scoring holds the logits of this many tokens at a time."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint that a decoder was loaded from, for its tokenizer and end tokens.

    All compare equal, so that decoders of one config are the same kind of pytree.
    """

    checkpoint: Any = dataclasses.field(default=None, compare=False, repr=False)


class Decoder(nnx.Module):
    """A language model with random weights. `lcattn.LLM(...).model` is one with a checkpoint's."""

    def __new__(cls, config: ModelConfig | None = None, *_: Any, **__: Any) -> "Decoder":
        own = config and config.family and config.family.decoder
        return object.__new__(own if own and cls is Decoder else cls)

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs,
        _layers: list[DecoderLayer] | None = None,
    ) -> None:
        self.config = config
        self.origin = Origin()
        self.shards = shards = Shards(config)
        self.embed_tokens = Vocabulary(shards, rngs)
        self.ngram_tables: tuple[NgramTable, ...] = ()  # for each of `config.ngrams.layers`
        if _layers is None:
            if (ngrams := config.ngrams) is not None:
                self.ngram_tables = tuple(
                    NgramTable.random(ngrams, n, config.dtype) for n in ngrams.layers
                )
            _layers = [layer_class(config)(config, n, rngs=rngs) for n in range(config.num_layers)]
        self.layers = nnx.List(_layers)
        if config.streams is None:
            self.norm = RMSNorm(config.hidden_size, config)
        else:
            self.hyper_connection_mixer = StreamMixer(config, "hyper_connection_mixer", rngs)
        head_format = dict(config.weight_formats).get(HEAD)
        self.lm_head = None if config.tied_embeddings else Vocabulary(shards, rngs, head_format)

    def __call__(
        self,
        tokens: jax.Array,
        *,
        pattern: ModelPattern | None = None,
        lens: Lengths = None,
        segment_ids: ArrayLike | None = None,
        backend: str = "auto",
    ) -> jax.Array:
        """Float32 logits [B, T, vocab] for whole sequences [B, T], with no cache."""
        tokens = jnp.asarray(tokens)
        context = self._context(tokens, pattern, lens, segment_ids, backend)
        with quantized_matmul.backend(backend):
            return self.logits(self._hidden(tokens, context, pattern, remat=False))

    def embed(self, tokens: jax.Array) -> jax.Array:
        """What the first layer takes: [..., hidden] for tokens [...]."""
        x = self.embed_tokens.embed(tokens)
        return x if self.config.streams is None else jnp.tile(x, self.config.streams.count)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Float32 logits [..., vocab] for what the last layer gives, [..., hidden]."""
        norm = self.norm if self.config.streams is None else self.hyper_connection_mixer
        return (self.lm_head or self.embed_tokens).logits(norm(hidden))

    def score(
        self,
        tokens: jax.Array,
        *,
        pattern: ModelPattern | None = None,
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
        context = self._context(tokens, pattern, lens, segment_ids, backend)
        hidden = self._hidden(tokens, context, pattern, remat)[:, :-1]
        limits = jnp.full(len(tokens), tokens.shape[1]) if lens is None else jnp.asarray(lens)
        is_real = jnp.arange(1, tokens.shape[1]) < limits[:, None]
        if (ids := context.segment_ids) is not None:
            is_real &= ids[:, 1:] == ids[:, :-1]
        hidden, targets = jnp.where(is_real[..., None], hidden, 0), tokens[:, 1:] * is_real

        @jax.checkpoint
        def score_slice(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
            log_probabilities = jax.nn.log_softmax(self.logits(inputs[0]))
            return jnp.take_along_axis(log_probabilities, inputs[1][:, None], axis=1)[:, 0]

        def in_slices(x: jax.Array) -> jax.Array:
            x, size = x.reshape(-1, *x.shape[2:]), max(1, min(SCORE_SLICE, targets.size))
            return pad_axis(x, 0, round_up(len(x), size)).reshape(-1, size, *x.shape[1:])

        with quantized_matmul.backend(backend):
            scores = lax.map(score_slice, (in_slices(hidden), in_slices(targets)))
        return jnp.where(is_real, scores.ravel()[: targets.size].reshape(targets.shape), 0)

    def _context(self, tokens: jax.Array, pattern: Any, *others: Any) -> WholeSequences:
        if self.shards.stages:
            raise ValueError(
                "this model lies on several stages of a pipeline, which only its LLM can run; call "
                "the .model of an LLM with tensor_parallel"
            )
        if isinstance(pattern, ModelPattern) and not isinstance(pattern, Pattern):
            pattern.check_model(self.config.num_layers, self.config.num_q_heads)
            pattern = pattern.for_layer(0)
        return WholeSequences.checked(tokens, pattern, *others)

    def _hidden(
        self, tokens: jax.Array, context: WholeSequences, pattern: ModelPattern | None, remat: bool
    ) -> jax.Array:
        # A user's module need take only the options that are used.
        given = {"lens": context.lens, "segment_ids": context.segment_ids}
        options: dict[str, Any] = {
            name: value for name, value in given.items() if value is not None
        }
        options |= {} if context.backend == "auto" else {"backend": context.backend}

        rows = self._ngram_rows(tokens, context.segment_ids)

        def with_options(n: int, layer: DecoderLayer) -> tuple[DecoderLayer, dict[str, Any]]:
            own: dict[str, Any] = {} if pattern is None else {"pattern": pattern.for_layer(n)}
            return layer, own | ({"ngram_rows": rows[n]} if n in rows else {})

        def run(call: tuple[DecoderLayer, dict[str, Any]], x: jax.Array) -> jax.Array:
            return call[0](x, **options, **call[1]).astype(x.dtype)

        with quantized_matmul.backend(context.backend):
            x, layers = (
                self.embed(tokens),
                module_tree.with_matching_shards(self, self.shards).layers,
            )
            calls = list(itertools.starmap(with_options, enumerate(layers)))
            if remat and all(map(_is_stock_with_lora, layers)):
                return in_one_loop(run, calls, x)
            step = rematerialized(run) if remat else run
            for call in calls:
                x = step(call, x)
        return x

    def _ngram_rows(self, tokens: jax.Array, segment_ids: jax.Array | None) -> dict[int, jax.Array]:
        """By layer. The host looks them up, so the tables get no gradient."""
        if (ngrams := self.config.ngrams) is None:
            return {}
        positions = positions_in_segments(
            jnp.zeros_like(tokens) if segment_ids is None else segment_ids
        )
        lags = reversed(range(ngrams.size))
        windows = jnp.stack(
            [jnp.where(positions < n, NO_TOKEN, jnp.roll(tokens, n, 1)) for n in lags], -1
        )
        shape = jax.ShapeDtypeStruct((*tokens.shape, ngrams.embed_dim), self.config.dtype)
        pairs = zip(ngrams.layers, self.ngram_tables, strict=True)
        return {
            n: jax.pure_callback(x.rows, shape, windows, vmap_method="expand_dims")
            for n, x in pairs
        }


def _is_stock_with_lora(layer: DecoderLayer) -> bool:
    return any(module_tree.modules(layer, nnx.LoRA)) and not module_tree.user_modules(layer)


def abstract_decoder(shards: Shards) -> Decoder:
    """A new decoder with shapes for weights."""
    return stages.part_of(_copy(_abstract_decoder(shards)), shards)


@functools.lru_cache(maxsize=256)
def weight_bytes(shards: Shards) -> int:
    """The weights that each device holds, in the stage that has the most."""
    model = _abstract_decoder(Shards(shards.config, shards.count))
    return max(_held_bytes(stages.part_of(model, part), shards.count) for part in shards.parts)


@functools.lru_cache(maxsize=64)
def layer_bytes(shards: Shards) -> tuple[int, ...]:
    """Those of each layer. The embeddings count with the first, and the head with the last."""
    model = _abstract_decoder(Shards(shards.config, shards.count))
    alone = (dataclasses.replace(shards, layers=range(n, n + 1)) for n in shards.held_layers)
    return tuple(_held_bytes(stages.part_of(model, x), shards.count) for x in alone)


def _held_bytes(module: nnx.Module, count: int) -> int:
    parameters = (x for _, x in nnx.iter_graph(module) if isinstance(x, nnx.Param))
    return sum(_bytes(x.get_value()) // (count if any(axes_of(x)) else 1) for x in parameters)


@functools.lru_cache(maxsize=64)
def dequantized_bytes(shards: Shards) -> int:
    """The most that a device's quantized matrices take in a matmul: a layer's, or the head.

    Experts are not among them, since only a few are dequantized at a time.
    """
    model, most = _abstract_decoder(Shards(shards.config, shards.count)), 0
    for part in (*model.layers, model.lm_head):
        modules = (x for _, x in nnx.iter_graph(part) if isinstance(x, Linear))
        shapes = (x.weight.shape for x in modules if x.scaling is not None)
        most = max(most, sum(math.prod(shape) for shape in shapes if len(shape) == 2))
    return most * jnp.dtype(shards.config.dtype).itemsize // shards.count


def cache_specs(model: Decoder | ModelConfig) -> tuple[CacheSpec | StateSpec, ...]:
    """What each layer declares."""
    if isinstance(model, ModelConfig):
        model = _abstract_decoder(Shards(model))
    if any(layer is None for layer in model.layers):
        raise ValueError(
            "some of this model's layers lie in other processes; load it from its files"
        )
    specs = []
    for n, layer in enumerate(model.layers):
        with naming(f"layers.{n}", layer):
            specs.append(cache_spec_of(layer))
    return tuple(specs)


@contextlib.contextmanager
def naming(path: str, module: Any) -> Iterator[None]:
    """Turns a ValueError into the refusal of that part of a model, and of a user's code in it."""
    try:
        yield
    except ValueError as error:
        names = ", ".join(module_tree.user_modules(module))
        part = f"model.{path}".rstrip(".") + (f" (with {names})" if names else "")
        raise ValueError(f"an LLM cannot run {part}: {error}") from error


def without_layers(model: Decoder) -> Decoder:
    """All that `embed` and `logits` need, on the same weights."""
    ends = copy.copy(model)
    ends.layers, ends.ngram_tables = nnx.List([]), ()
    return ends


@functools.lru_cache(maxsize=8)
def _abstract_decoder(shards: Shards) -> Decoder:
    """Tracing every layer would slow each start, and there are only a few kinds of them."""
    config = shards.config

    def split[M: nnx.Module](module: M) -> M:
        for _, linear in module_tree.modules(module, Linear):
            module_tree.lay_out(linear, shards, linear.format)
        module_tree.set_shards(module, shards)
        return module

    if config.family is not None and (config.family.layer or config.family.decoder):
        return split(nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0))))

    @functools.cache
    def layer(number: int) -> DecoderLayer:
        return split(nnx.eval_shape(lambda: layer_class(config)(config, number, rngs=nnx.Rngs(0))))

    model = split(nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0), _layers=[])))
    kinds = [
        (
            window,
            n in config.no_rope_layers,
            has_experts(config, n),
            is_recurrent(config, n),
            has_ngrams(config, n),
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
