"""One layer of a decoder, and how the engine runs it, or whatever a user has put in its place."""

import dataclasses
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax import lax

from lcattn.attn.context import AttentionContext
from lcattn.attn.patterns import Pattern
from lcattn.models.config import ModelConfig
from lcattn.models.layers.attention import Attention, Binding, CallCount
from lcattn.models.layers.gated_delta_net import GatedDeltaNet
from lcattn.models.layers.mla import MLA
from lcattn.models.layers.mlp import MLP
from lcattn.models.layers.moe import MoE
from lcattn.models.layers.norm import RMSNorm
from lcattn.models.names import has_experts, is_recurrent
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
        self.input_layernorm = RMSNorm(config.hidden_size, config)
        if is_recurrent(config, layer):
            self.linear_attn = GatedDeltaNet(config, layer, rngs=rngs)
        else:
            self.self_attn = (Attention if config.latent is None else MLA)(config, layer, rngs=rngs)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config)
        mlp = MoE if has_experts(config, layer) else MLP
        self.mlp = mlp(config, rngs=rngs, path=f"layers.{layer}.mlp")
        self.mlp_slices: _MlpSlices | None = nnx.data(None)

    def __call__(self, x: jax.Array, **options: Any) -> jax.Array:
        """For x [B, T, hidden], with any of the keyword arguments of `Attention`."""
        attention = self.linear_attn if hasattr(self, "linear_attn") else self.self_attn
        with jax.named_scope("attention"):
            x = self.add_residual(x, attention(self.input_layernorm(x), **options))
        with jax.named_scope("mlp"):
            return self._add_mlp_in_slices(x)

    def add_residual(self, x: jax.Array, update: jax.Array) -> jax.Array:
        return x + update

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


def run_layer(
    layer: Any,
    x: jax.Array,
    cache: Any,
    context: AttentionContext,
    pattern: Pattern | None = None,
    mlp_slice: int | None = None,
) -> LayerOutput:
    """Calls `layer(x)`, with its attention bound to `context`. This changes `layer`."""
    calls = CallCount()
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
    return LayerOutput(hidden, left.cache, left.report)
