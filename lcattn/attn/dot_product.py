"""`dot_product_attention`: the function of `jax.nn`, in terms of mods."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from lcattn.attn.api import check_call, checked_attention
from lcattn.attn.mods.options import ScoreOptions
from lcattn.attn.mods.tracing import Traced
from lcattn.attn.patterns import Pattern
from lcattn.checks import as_array, whole_number
from lcattn.shapes import UNBOUNDED


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`, with its arguments, and no array of all the scores.

    As there, `is_causal` and the window count queries and keys from their first. A query with no
    key gives 0, and a residual of -inf. `implementation` may also be one of lcattn's back ends, and
    "cudnn" picks the fastest of those.
    """
    shape = jnp.shape(query)
    q, k, v = (_with_four_axes(as_array(x)) for x in (query, key, value))
    sides = (
        local_window_size if isinstance(local_window_size, Sequence) else [local_window_size] * 2
    )
    left, right = (
        None if x is None else whole_number("local_window_size", x, -UNBOUNDED, UNBOUNDED)
        for x in sides
    )
    # The plan's own causal mask aligns the last query with the last key.
    is_plain = q.shape[1] == k.shape[1] and query_seq_lengths is key_value_seq_lengths
    if is_causal and not is_plain:
        right = min(right or 0, 0)
    out, lse = attention_with_arrays(
        *(q, k, v, bias, mask),
        causal=is_causal and is_plain,
        window=(left, right),
        lens=(query_seq_lengths, key_value_seq_lengths),
        scale=scale,
        backend="auto" if implementation in (None, "cudnn") else str(implementation),
    )
    out = out.reshape(*shape[:-1], out.shape[-1])
    if return_residual:
        return out, lax.stop_gradient(lse.astype(out.dtype).reshape(shape[:-1]))
    return out


def attention_with_arrays(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    *,
    causal: bool,
    backend: str,
    pattern: Pattern | None = None,
    window: tuple[int | None, int | None] = (None, None),
    lens: tuple[Any, Any] = (None, None),
    scale: float | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Attention with a bias and a mask that broadcast to [B, H, T, S], and its lse."""
    left, right = window

    def is_seen(_: Any, __: Any, ___: Any, query: Any, key: Any, *given: jax.Array) -> jax.Array:
        rules = [*given]
        rules += [] if left is None else [key >= query - left]
        rules += [] if right is None else [key <= query + right]
        return functools.reduce(jnp.logical_and, rules)

    def biased(score: jax.Array, *others: jax.Array) -> jax.Array:
        return score + others[-1].astype(jnp.float32)

    def options(num_heads: int) -> ScoreOptions:
        shape = (len(q), num_heads, q.shape[1], k.shape[1])
        masks = [] if mask is None else [_checked("mask", mask, shape)]
        biases = [] if bias is None else [_checked("bias", bias, shape)]
        hides = bool(masks) or window != (None, None)
        return ScoreOptions(
            score_mod=Traced.of(biased, biases, is_mask=False) if biases else None,
            mask_mod=Traced.of(is_seen, masks, is_mask=True) if hides else None,
            counts_rows=True,
        )

    arrays, checked = check_call(
        q, k, v, pattern, None, None, causal, *lens, None, scale, backend, options
    )
    return checked_attention(*arrays, None, return_lse=True, **checked)


def _with_four_axes(x: jax.Array) -> jax.Array:
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def _checked(name: str, value: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    x = _with_four_axes(jnp.asarray(value))
    if x.ndim > 4 or any(n not in (1, size) for n, size in zip(x.shape, shape, strict=True)):
        raise ValueError(
            f"{name} has shape {list(jnp.shape(value))}; it must broadcast to [B, H, T, S], here "
            f"{list(shape)}"
        )
    if name == "mask" and x.dtype != bool:
        raise ValueError(f"mask has type {x.dtype}; give bools, or pass numbers to add as bias")
    return x
