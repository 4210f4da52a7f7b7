"""The attention module: projections around whatever its context attends."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from lcattn.attn.api import Lengths
from lcattn.attn.context import (
    QKV,
    AttentionContext,
    LayerAttention,
    WholeSequences,
)
from lcattn.attn.mla import Expansion
from lcattn.attn.mods.options import MaskMod, ScoreMod, ScoreOptions
from lcattn.attn.paged.fp8_cache import KeyStatistics
from lcattn.attn.paged.spec import CacheSpec
from lcattn.attn.parallel.head_split import PADDING
from lcattn.attn.patterns import Pattern
from lcattn.attn.recurrent.state_cache import StateSpec
from lcattn.models.config import ModelConfig, cached_head_dim, cached_heads
from lcattn.models.layers.indexer import Indexer
from lcattn.models.layers.linear import Linear, matrices_under, project
from lcattn.models.layers.norm import RMSNorm
from lcattn.models.quantization import quantized_matmul
from lcattn.models.sharding import Shards, spec
from lcattn.shapes import static


@dataclasses.dataclass(eq=False)
class CallCount:
    """It is not copied with a module, so it also counts the calls of copies."""

    count: int = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Binding:
    """What a module's next call attends in place of whole sequences, and then what it left.

    The engine sets it on a copy, so the modules around this one pass nothing but hidden states.
    """

    context: AttentionContext | None  # None once it has been used
    pattern: Pattern | None
    cache: Any
    calls: CallCount = static()
    report: Any = None  # what the context asked for, from every device


class Attention(nnx.Module):
    """Causal self-attention with grouped queries (GQA), as layer `layer` of `config` has it."""

    def __init__(self, config: ModelConfig, layer: int = 0, *, rngs: nnx.Rngs) -> None:
        # The layer's number is not kept, so that layers alike share one compiled program.
        self.config = config
        self.window = config.windows[layer]
        self.rope = None if layer in config.no_rope_layers else config.rope
        self.scale: float | None = None
        self.query_scale = config.query_scale
        self.shards = Shards(config)
        self.cache_scales = (1.0, 1.0)  # what keys and values are divided by, for an fp8 cache
        self.binding: Binding | None = nnx.data(None)
        self._add_modules(layer, rngs)

    def __call__(
        self,
        x: jax.Array,
        *,
        pattern: Pattern | None = None,
        lens: Lengths = None,
        segment_ids: ArrayLike | None = None,
        backend: str = "auto",
        soft_cap: float | None = None,
        score_mod: ScoreMod | None = None,
        mask_mod: MaskMod | None = None,
        sink_logits: ArrayLike | None = None,
    ) -> jax.Array:
        """Attends x [B, T, hidden]: whole sequences, padded on the right past `lens` [B].

        Under an `LLM`, x has the new tokens of several requests, which attend their caches. The
        last four arguments are those of `lcattn.attention`, and hold there too.
        """
        options = ScoreOptions.checked(
            self.config.num_q_heads, soft_cap, score_mod, mask_mod, sink_logits
        )
        context: AttentionContext | None
        if (binding := self.binding) is None:
            context, cache = WholeSequences.checked(x, pattern, lens, segment_ids, backend), None
        else:
            if any(given is not None for given in (pattern, lens, segment_ids)):
                raise ValueError(
                    "it gives Attention a pattern, lens or segment_ids, which an LLM chooses "
                    "itself; pass pattern= to the LLM"
                )
            if any("batch" in axes for mod in options.mods for axes in mod.axes):
                raise ValueError(
                    "its score_mod or mask_mod reads `batch`, and a request has no fixed row; use "
                    "only the head, the query and the key"
                )
            binding.calls.count += 1
            if binding.context is None:
                raise ValueError("it calls one Attention twice, and a layer has one cache")
            context, pattern, cache = binding.context, binding.pattern, binding.cache
            self.binding = None  # It is no weight, and must not go to the devices as one.

        cached = self.shards.cache_partition
        in_specs, out_specs = (spec(), cached, *[spec()] * 3), (spec(), cached, spec("devices"))
        local = self.shards.on_each(type(self)._local, self, in_specs, out_specs)
        with quantized_matmul.backend(
            quantized_matmul.backend.value if backend == "auto" else backend
        ):
            out, cache, report = local(
                x.astype(self.config.dtype), cache, context, pattern, options
            )
        if binding is not None:
            self.binding = Binding(None, None, cache, binding.calls, report)
        return out

    @property
    def cache_spec(self) -> CacheSpec | StateSpec:
        """What the engine keeps for this layer."""
        indexer = self.config.indexer
        return CacheSpec(
            num_heads=cached_heads(self.config),
            head_dim=cached_head_dim(self.config),
            has_values=self.config.latent is None,
            window=self.window,
            index=None if indexer is None else (indexer.head_dim, indexer.block_size),
        )

    def _local(
        self,
        x: jax.Array,
        cache: Any,
        context: AttentionContext,
        pattern: Pattern | None,
        options: ScoreOptions,
    ) -> tuple[jax.Array, Any, Any]:
        config, shards = self.config, self.shards
        layer = LayerAttention(
            rope=self.rope,
            dual_chunk=config.dual_chunk,
            window=self.window,
            heads=shards.mine(shards.attention.computed),
            is_real_head=shards.mine(shards.attention.heads != PADDING),
            all_heads=config.num_q_heads,
            scale=self.scale,
            expansion=self._expansion(),
            key_statistics=self._key_statistics(),
            query_scale=self.query_scale,
            indexer=None if self.indexer is None else self.indexer(x),
            options=options,
        )
        if pattern is not None and self.rope is None:
            pattern = pattern.without_rope()
        ((q, k, v), gate), (key_scale, value_scale) = self._project(x), self.cache_scales
        if self.cache_scales != (1, 1):
            q, k, v = q * key_scale, k / key_scale, v / value_scale
            origin = layer.key_statistics
            layer = layer._replace(key_statistics=origin and origin.over(key_scale))
        out, cache, report = context.attend((q, k, v), cache, pattern, layer)
        out = out if value_scale == 1 else out * value_scale
        out = out if gate is None else out * jax.nn.sigmoid(gate)
        out = project(self.o_proj, out.reshape(*out.shape[:2], -1), shards, columns="heads")
        return out, cache, jax.tree.map(lambda part: part[None], report)

    def _add_modules(self, layer: int, rngs: nnx.Rngs) -> None:
        config, path = self.config, f"layers.{layer}.self_attn"
        self._add_inputs(linear := matrices_under(path, self.shards, rngs))
        self.o_proj = linear("o_proj", config.hidden_size, "heads", bias=config.out_bias)
        has_indexer = config.indexer is not None
        self.indexer = Indexer(self.shards, f"{path}.indexer", rngs) if has_indexer else None

    def _add_inputs(self, linear: Callable[..., Linear]) -> None:
        """Adds the modules that lead to q, k and v."""
        config = self.config
        if config.latent is not None:
            raise ValueError(
                "this config has latent attention (MLA); take the module from a Decoder, as its "
                "layers[n].self_attn"
            )
        self.qkv_proj = linear("qkv_proj", "qkv", config.hidden_size, bias=config.qkv_bias)
        self.q_norm = RMSNorm(config.head_dim, config) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, config) if config.qk_norm else None

    def _expansion(self) -> Expansion | None:
        return None

    def _key_statistics(self) -> KeyStatistics | None:
        local, origin = self.shards.local, KeyStatistics(self.config.max_position)
        if self.k_norm is not None:
            is_rms = isinstance(self.k_norm, RMSNorm)
            return origin._replace(norm_weight=self.k_norm.factors()) if is_rms else None
        linears = [x for _, x in nnx.iter_graph(self.qkv_proj) if isinstance(x, Linear)]
        if not linears or (bias := linears[0].bias) is None:
            return None
        by_head = bias[...].reshape(-1, local.head_dim)[-2 * local.num_kv_heads :]
        return origin._replace(bias=by_head[: local.num_kv_heads])

    def _project(self, x: jax.Array) -> tuple[QKV, jax.Array | None]:
        """Also gives the output's gate, which follows each head's query."""
        local, gate = self.shards.local, None
        heads = project(self.qkv_proj, x, self.shards, "qkv")
        heads = heads.reshape(*x.shape[:2], -1, local.head_dim)
        first_key = heads.shape[2] - 2 * local.num_kv_heads
        q, k, v = jnp.split(heads, [first_key, first_key + local.num_kv_heads], 2)
        if self.config.gated_attention:
            q, gate = q[:, :, ::2], q[:, :, 1::2]
        q = q if self.q_norm is None else self.q_norm(q).astype(v.dtype)
        return (q, k if self.k_norm is None else self.k_norm(k).astype(v.dtype), v), gate
