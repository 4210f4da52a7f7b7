"""`flax_attention`: an `attention_fn` for Flax's NNX and Linen modules."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.nnx.nn.dtypes import promote_dtype

from lcattn.attn.api import check_kind
from lcattn.attn.dot_product import attention_with_arrays
from lcattn.attn.patterns import Pattern

_NO_SCORES = "the scores are never stored"


def flax_attention(
    pattern: Pattern | None = None, causal: bool = True, *, backend: str = "auto"
) -> Callable[..., jax.Array]:
    """An `attention_fn` for `nnx.MultiHeadAttention` and Linen's `MultiHeadDotProductAttention`.

    The arguments are those of `attention`. It is also causal where NNX passes `is_causal=True`.
    It raises ValueError for what it cannot honour, such as dropout.
    """
    check_kind("pattern", pattern, Pattern)

    # Linen drops every argument that the signature does not name, so each is named here.
    def attention_fn(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: Any = None,
        mask: Any = None,
        *,
        is_causal: bool = False,
        dtype: Any = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        module: Any = None,
        input_positions: Any = None,
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
        dropout_rng: Any = None,
        broadcast_dropout: bool = True,
        precision: Any = None,  # The products and the softmax already have their highest.
        force_fp32_for_softmax: bool = False,
    ) -> jax.Array:
        refused = {
            "sow_weights": (module, f"{_NO_SCORES}; see lcattn.attention_mask"),
            "input_positions": (input_positions, "rotate q and k before attention"),
            "qk_attn_weights_einsum": (qk_attn_weights_einsum, _NO_SCORES),
            "attn_weights_value_einsum": (attn_weights_value_einsum, _NO_SCORES),
        }
        for name, (given, way_out) in refused.items():
            if given is not None:
                raise ValueError(f"flax_attention cannot take {name}: {way_out}")
        if dropout_rate and not deterministic:
            raise ValueError(
                f"flax_attention cannot take dropout_rate={dropout_rate}: {_NO_SCORES}; set it to "
                "0, or pass deterministic=True"
            )
        if (causal or is_causal) and query.shape[-3] != key.shape[-3]:
            raise ValueError(
                f"causal attention got {query.shape[-3]} queries and {key.shape[-3]} keys, and "
                "needs as many of each; for cross-attention "
                "or decode=True, use flax_attention(causal=False)"
            )
        arrays = promote_dtype((query, key, value), dtype=dtype)
        q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in arrays)

        def by_sequence(x: jax.Array) -> jax.Array:
            if x.ndim <= 3 or math.prod(x.shape[:-3]) == 1:
                return x.reshape(x.shape[-3:])
            return jnp.broadcast_to(x, query.shape[:-3] + x.shape[-3:]).reshape(-1, *x.shape[-3:])

        out, _ = attention_with_arrays(
            *(q, k, v),
            None if bias is None else by_sequence(jnp.asarray(bias)),
            None if mask is None else by_sequence(jnp.asarray(mask, bool)),
            pattern=pattern,
            causal=causal or is_causal,
            backend=backend,
        )
        return out.reshape(*query.shape[:-1], out.shape[-1])

    return attention_fn
