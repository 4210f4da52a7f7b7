"""One layer of a decoder, and how the engine runs it, or whatever a user has put in its place."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax import lax

from lcattn.attn.context import AttentionContext, WholeSequences
from lcattn.attn.paged.spec import CacheSpec
from lcattn.attn.patterns import Pattern
from lcattn.attn.recurrent.state_cache import StateSpec
from lcattn.models import module_tree
from lcattn.models.config import ModelConfig
from lcattn.models.layers.attention import Attention, Binding, CallCount
from lcattn.models.layers.gated_delta_net import GatedDeltaNet
from lcattn.models.layers.hyper_connection import HyperConnection
from lcattn.models.layers.mla import MLA
from lcattn.models.layers.mlp import MLP
from lcattn.models.layers.moe import MoE
from lcattn.models.layers.ngram_embedding import NgramEmbedding
from lcattn.models.layers.norm import RMSNorm
from lcattn.models.names import has_experts, has_ngrams, is_recurrent
from lcattn.shapes import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _MlpSlices:
    """The MLP's activations are the widest, so it takes about `size` tokens at a time."""

    num_real: jax.Array | None  # Later tokens are padding.
    size: int = static()


class DecoderLayer(nnx.Module):
    """Attention and then an MLP, each after a norm and each added to its input."""

    def __init__(self, config: ModelConfig, layer: int, *, rngs: nnx.Rngs) -> None:
        self.config = config
        if is_recurrent(config, layer):
            self.linear_attn = GatedDeltaNet(config, layer, rngs=rngs)
        else:
            self.self_attn = (Attention if config.latent is None else MLA)(config, layer, rngs=rngs)
        mlp = MoE if has_experts(config, layer) else MLP
        self.mlp = mlp(config, rngs=rngs, path=f"layers.{layer}.mlp")
        self.mlp_slices: _MlpSlices | None = nnx.data(None)
        self._add_norms(layer, rngs)

    def __call__(self, x: jax.Array, **options: Any) -> jax.Array:
        """For x [B, T, hidden], with any of the keyword arguments of `Attention`."""
        with jax.named_scope("attention"):
            x = self.add_residual(x, self._attention(self.input_layernorm(x), **options))
        with jax.named_scope("mlp"):
            return self._add_mlp_in_slices(x)

    def add_residual(self, x: jax.Array, update: jax.Array) -> jax.Array:
        return x + update

    @property
    def _attention(self) -> Any:
        return self.linear_attn if hasattr(self, "linear_attn") else self.self_attn

    def _add_norms(self, layer: int, rngs: nnx.Rngs) -> None:
        if self.config.streams is not None:
            raise ValueError("this config has residual streams; take the layer from a Decoder")
        self.input_layernorm = RMSNorm(self.config.hidden_size, self.config)
        self.post_attention_layernorm = RMSNorm(self.config.hidden_size, self.config)

    def _add_mlp_in_slices(self, x: jax.Array) -> jax.Array:
        slices, length = self.mlp_slices, x.shape[1]
        if slices is None or length < 2 * slices.size:
            return self._add_mlp(x)
        count = next(n for n in range(length // slices.size, 0, -1) if length % n == 0)
        size = length // count

        def add_slice(n: jax.Array, x: jax.Array) -> jax.Array:
            piece = self._add_mlp(lax.dynamic_slice_in_dim(x, n * size, size, axis=1))
            return lax.dynamic_update_slice_in_dim(x, piece.astype(x.dtype), n * size, axis=1)

        needed = count if slices.num_real is None else -(-slices.num_real // size)
        return lax.fori_loop(0, needed, add_slice, x)

    def _add_mlp(self, x: jax.Array) -> jax.Array:
        return self.add_residual(x, self.mlp(self.post_attention_layernorm(x)))


class _NgramBinding(NamedTuple):
    rows: jax.Array
    cache: Any
    context: Any


class StreamLayer(DecoderLayer):
    """Qwen4's layer, whose hidden states are several residual streams side by side."""

    def _add_norms(self, layer: int, rngs: nnx.Rngs) -> None:
        config, path = self.config, f"layers.{layer}"
        self.attn_hyper_connection = HyperConnection(config, f"{path}.attn_hyper_connection", rngs)
        self.mlp_hyper_connection = HyperConnection(config, f"{path}.mlp_hyper_connection", rngs)
        self.ple = NgramEmbedding(config, layer, rngs) if has_ngrams(config, layer) else None
        self.ngram_binding: _NgramBinding | None = nnx.data(None)

    def __call__(self, x: jax.Array, **options: Any) -> jax.Array:
        """With no binding, n-gram embeddings come as the option `ngram_rows`."""
        if self.ple is not None:
            binding, lens, ids = self.ngram_binding, options.get("lens"), options.get("segment_ids")
            context = WholeSequences.checked(x, None, lens, ids, "auto")
            update, cache = self.ple(x, *(binding or (options.pop("ngram_rows"), None, context)))
            x = x + update
            if binding is not None:
                self.ngram_binding = binding._replace(cache=cache)
        attend = functools.partial(self._attention, **options)
        with jax.named_scope("attention"):
            x = self.add_residual(x, self.attn_hyper_connection.update(x, attend))
        with jax.named_scope("mlp"):
            return self._add_mlp_in_slices(x)

    def _add_mlp(self, x: jax.Array) -> jax.Array:
        return self.add_residual(x, self.mlp_hyper_connection.update(x, self.mlp))


def layer_class(config: ModelConfig) -> type[DecoderLayer]:
    own = config.family and config.family.layer
    return own or (DecoderLayer if config.streams is None else StreamLayer)


class LayerOutput(NamedTuple):
    hidden: jax.Array
    cache: Any
    report: Any  # what the context asked of attention, from every device; None if it was skipped


def attention_of(layer: nnx.Module) -> Attention:
    """The one `Attention` in a layer, however deeply it is wrapped."""
    found = [x for _, x in nnx.iter_graph(layer) if isinstance(x, Attention)]
    if len(found) != 1:
        raise ValueError(
            f"it has {len(found)} lcattn.models.Attention modules, and an LLM keeps a cache for "
            "exactly one; wrap or subclass the layer's own"
        )
    return found[0]


def cache_spec_of(layer: nnx.Module) -> CacheSpec | StateSpec:
    spec, owner = attention_of(layer).cache_spec, _with_ngrams(layer)
    if owner is None or not isinstance(spec, StateSpec):
        return spec
    ((_, embedding),) = module_tree.modules(owner, NgramEmbedding)
    return dataclasses.replace(spec, of_ngrams=embedding.state_shape)


def _with_ngrams(layer: nnx.Module) -> StreamLayer | None:
    return next((x for _, x in module_tree.modules(layer, StreamLayer) if x.ple is not None), None)


def run_layer(
    layer: Any,
    x: jax.Array,
    cache: Any,
    context: AttentionContext,
    pattern: Pattern | None = None,
    mlp_slice: int | None = None,
    ngram_rows: Any = None,
) -> LayerOutput:
    """Calls `layer(x)`, with its attention bound to `context`. This changes `layer`."""
    calls = CallCount()
    if (owner := _with_ngrams(layer)) is not None:
        owner.ngram_binding = _NgramBinding(ngram_rows, cache and cache.of_ngrams, context)
        cache = cache and cache._replace(of_ngrams=None)
    attention_of(layer).binding = Binding(context, pattern, cache, calls)
    for _, module in nnx.iter_graph(layer):
        if isinstance(module, DecoderLayer) and mlp_slice is not None:
            module.mlp_slices = _MlpSlices(context.num_tokens, mlp_slice)
    hidden = layer(x).astype(x.dtype)
    left = attention_of(layer).binding
    assert left is not None
    if calls.count != (left.context is None):
        raise ValueError(
            "it calls a copy of its Attention, whose cache is then lost; call the module itself"
        )
    cache = left.cache
    if owner is not None and owner.ngram_binding is not None and cache is not None:
        cache = cache._replace(of_ngrams=owner.ngram_binding.cache)
    return LayerOutput(hidden, cache, left.report)
