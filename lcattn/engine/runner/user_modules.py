"""Refuses the user's modules that the engine would run wrongly.

A step has chunks of several requests, end to end. So outside `Attention`, a module must treat each
token by itself, and alike wherever it stands.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lcattn.attn.context import QKV, AttentionOutput, LayerAttention
from lcattn.attn.patterns import Pattern
from lcattn.attn.recurrent.state_cache import Recurrence
from lcattn.checkpoints import tensors
from lcattn.distributed import to_host
from lcattn.engine.config import EngineConfig
from lcattn.engine.runner import programs
from lcattn.models.config import residual_size
from lcattn.models.decoder import Decoder, naming, without_layers
from lcattn.models.layers.decoder_layer import attention_of, cache_spec_of, run_layer
from lcattn.models.layers.linear import Vocabulary
from lcattn.models.layers.norm import RMSNorm
from lcattn.models.module_tree import user_modules
from lcattn.models.quantization import quantized_matmul
from lcattn.models.sharding import Shards

_NUM_TOKENS = 8
_TOLERANCE = 0.02


def check(model: Decoder, config: EngineConfig) -> None:
    """Raises ValueError, with the module's name. `model` is on `config.shards`."""
    ends = without_layers(model)
    with naming("", ends):
        if type(model).__call__ is not Decoder.__call__:
            raise ValueError("it overrides __call__, which has no cache; override embed or logits")
        for name in ("embed_tokens", "lm_head"):
            if not isinstance(getattr(model, name), Vocabulary | None):
                raise ValueError(f"{name} is replaced; override the Decoder's embed or logits")
        if len(model.layers) != len(config.layer_specs):
            raise ValueError(
                f"it has {len(model.layers)} layers, and its config {len(config.layer_specs)}"
            )
        for part in config.shards.parts if user_modules(ends) else ():
            if part.local_devices and (part.is_first or part.is_last):
                own = tensors.reshard(ends, part, False)
                _check_each_token_alone(_through_ends, own, part, config)

    for n, layer in enumerate(model.layers):
        if layer is None:  # Its stage lies in other processes.
            continue
        with naming(f"layers.{n}", layer):
            if (spec := cache_spec_of(layer)) != config.layer_specs[n]:
                raise ValueError(
                    f"it needs {spec}, and the cache was made for {config.layer_specs[n]}; "
                    "pass the model to a new LLM"
                )
            k_norm = getattr(attention_of(layer), "k_norm", None)
            if config.cache_dtype and k_norm is not None and type(k_norm) is not RMSNorm:
                raise ValueError(
                    "an fp8 cache takes its scales from k_norm, which is replaced; leave "
                    "kv_cache_dtype at 'auto'"
                )
            if user_modules(layer):
                _check_each_token_alone(_through_layer, layer, attention_of(layer).shards, config)


def _check_each_token_alone(
    program: Callable[..., Any], module: Any, shards: Shards, config: EngineConfig
) -> None:
    """Equal tokens must give equal results, and a NaN in one must reach no other."""
    model = config.policy.config
    token = np.random.default_rng(0).standard_normal(residual_size(model)).astype(model.dtype)
    equal = np.tile(token, (1, _NUM_TOKENS, 1))
    spoiled = equal.copy()
    spoiled[:, [0, -1]] = np.nan
    with jax.set_mesh(shards.mesh), quantized_matmul.backend(config.backend.name):
        clean, beside_nan = (to_host(program(module, x))[0] for x in (equal, spoiled))
    if not np.isfinite(clean).all():  # The run itself reports this.
        return
    if not np.isfinite(beside_nan[1:-1]).all():
        raise ValueError("it mixes tokens, and only Attention sees a request's earlier ones")
    if np.linalg.norm(clean - clean[0], axis=1).max() > _TOLERANCE * np.linalg.norm(clean[0]):
        raise ValueError(
            "it gives equal tokens different results, and a token's place in a step is not its "
            "position; if it has dropout, call model.eval()"
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _OwnValues:
    """A context in which each token attends only itself."""

    num_tokens = None

    def attend(
        self, qkv: QKV, cache: None, pattern: Pattern | None, layer: LayerAttention
    ) -> AttentionOutput:
        q, k, v = layer.expanded(qkv)
        return AttentionOutput(jnp.repeat(v + k[..., :1], q.shape[2] // v.shape[2], 2) + q[..., :1])

    def recur(self, inputs: Any, cache: None, net: Recurrence) -> AttentionOutput:
        alone = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), inputs)
        out = net.whole(alone, None, None)
        return AttentionOutput(out.reshape(*jax.tree.leaves(inputs)[0].shape[:2], *out.shape[2:]))


@programs.program
def _through_layer(layer: Any, x: jax.Array) -> jax.Array:
    ngrams = attention_of(layer).config.ngrams
    rows = ngrams and jnp.ones((*x.shape[:2], ngrams.embed_dim), x.dtype)
    return run_layer(layer, x, None, _OwnValues(), ngram_rows=rows).hidden.astype(jnp.float32) - x


@programs.program
def _through_ends(model: Decoder, x: jax.Array) -> jax.Array:
    results = [model.embed(jnp.ones(x.shape[:2], jnp.int32))] if model.shards.is_first else []
    results += [model.logits(x)] if model.shards.is_last else []
    return jnp.concatenate(results, axis=2, dtype=jnp.float32)
