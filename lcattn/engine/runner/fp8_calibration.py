"""Fits each layer's keys and values into fp8's range, from their size on random tokens.

A norm comes before the projections, so that size follows the weights, and hardly the text.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lcattn.attn.context import QKV, AttentionOutput, LayerAttention
from lcattn.attn.paged.fp8_cache import uncentred_bias
from lcattn.attn.patterns import Pattern
from lcattn.attn.recurrent.state_cache import StateSpec
from lcattn.distributed import to_host
from lcattn.engine.config import EngineConfig
from lcattn.engine.runner import programs
from lcattn.models.config import residual_size
from lcattn.models.decoder import Decoder
from lcattn.models.layers.decoder_layer import attention_of, run_layer
from lcattn.models.quantization import quantized_matmul

_NUM_TOKENS = 16
_USUAL = 8
"""Numbers whose typical size is within this factor of 1 lose nothing to either end of the range."""
_FP8_ROUNDING, _BFLOAT16_ROUNDING = 0.036, 0.00175
"""The relative error of attention, for each unit of a key's size that is rounded."""
_MOST_ERROR = 3


def with_cache_scales(model: Decoder, config: EngineConfig) -> Decoder:
    """For an fp8 cache, a copy of `model`. Raises ValueError if a layer's keys would be lost."""
    if config.cache_dtype is None:
        return model
    model, shape = nnx.clone(model), (1, _NUM_TOKENS, residual_size(model.config))
    x = np.random.default_rng(0).standard_normal(shape).astype(model.config.dtype)
    for n, layer in enumerate(model.layers):
        if layer is None or isinstance(config.cache_specs[n], StateSpec):
            continue
        mesh = attention_of(layer).shards.mesh
        with jax.set_mesh(mesh), quantized_matmul.backend(config.backend.name):
            if (report := _measure(layer, x)) is None:
                continue
        keys, values, bias, uncentred = to_host(report).swapaxes(0, 1).reshape(4, -1)
        errors = _FP8_ROUNDING * np.hypot(keys, uncentred)
        excess = errors / np.maximum(_FP8_ROUNDING * keys, _BFLOAT16_ROUNDING * bias).clip(1e-30)
        if excess.max() > _MOST_ERROR:
            raise ValueError(
                f"layer {n} has a key bias of norm {bias.max() * config.head_dim**0.5:,.0f} that "
                f"RoPE turns, so an fp8 cache would round its attention {excess.max():.0f} times "
                "as much as it should; leave kv_cache_dtype at 'auto'"
            )
        value_scale = _scale(values.max())
        key_scale = min(_scale(keys.max()), 1.0) if model.config.latent is None else value_scale
        attention_of(layer).cache_scales = (key_scale, value_scale)
    return model


def _scale(size: float) -> float:
    """A power of two, which changes no rounding."""
    is_unusual = 0 < size < 1 / _USUAL or _USUAL < size < math.inf
    return 2.0 ** round(math.log2(size)) if is_unusual else 1.0


@jax.tree_util.register_static
class _Sizes:
    """A context that reports each KV head's typical key and value, bias, and uncentred bias."""

    num_tokens = None

    def attend(
        self, qkv: QKV, cache: None, pattern: Pattern | None, layer: LayerAttention
    ) -> AttentionOutput:
        k, v = (x[0].astype(jnp.float32) for x in qkv[1:])
        origin, bias = layer.key_statistics, jnp.zeros(k.shape[1:])
        uncentred = bias
        if origin is not None and origin.bias is not None:
            bias = origin.bias.astype(jnp.float32)
            uncentred = uncentred_bias(origin, layer.rope, layer.dual_chunk)
        sizes = [
            jnp.sqrt(jnp.square(x).mean((0, 2))) for x in (k - bias, v, bias[None], uncentred[None])
        ]
        q, _, values = layer.expanded(qkv)
        out = jnp.zeros((*q.shape[:3], values.shape[3]), q.dtype)
        return AttentionOutput(out, report=jnp.stack(sizes))


@programs.program
def _measure(layer: Any, x: jax.Array) -> jax.Array | None:
    return run_layer(layer, x, None, _Sizes()).report
