"""Checks the arguments of an attention call, and chooses its back end."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lcattn.attn import backends
from lcattn.attn.parallel.shard_map_rules import array_sharding
from lcattn.attn.patterns import Dense, Pattern
from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.attn.positions.rope import Rope
from lcattn.checks import as_array, check_dtypes, host_or_traced, real_number

type Lengths = ArrayLike | Sequence[int] | None


def check_call(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    pattern: Pattern | None,
    rope: Rope | None,
    dual_chunk: DualChunk | None,
    causal: bool,
    q_lens: Lengths,
    kv_lens: Lengths,
    segment_ids: ArrayLike | None,
    scale: float | None,
    backend: str,
    soft_cap: float | None,
    all_heads: int | None = None,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the array and keyword arguments of the jitted functions in `api`."""
    q, k, v = as_array(q), as_array(k), as_array(v)
    check_dtypes({"q": q, "k": k, "v": v})
    values_fit = v.ndim == 4 and v.shape[:3] == k.shape[:3] and (v.shape == k.shape or v.shape[3])
    if q.ndim != 4 or k.ndim != 4 or q.shape[::3] != k.shape[::3] or not values_fit:
        raise ValueError(
            f"got q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}; "
            "they must be [B, T, H, D], [B, S, K, D] and [B, S, K, Dv]"
        )
    batch, q_len, num_q_heads, head_dim = q.shape
    if not k.shape[2] or num_q_heads % k.shape[2] or not head_dim:
        raise ValueError(
            f"q has {num_q_heads} heads and k has {k.shape[2]}, of size {head_dim}; the query "
            "heads must be a multiple of the KV heads. "
            "The layout is [batch, tokens, heads, head size]"
        )
    pattern = Dense() if pattern is None else pattern
    check_kind("pattern", pattern, Pattern)
    check_kind("rope", rope, Rope)
    check_kind("dual_chunk", dual_chunk, DualChunk)
    pattern.check_shape(q_len, all_heads or num_q_heads)
    if pattern.causal_only and not causal:
        raise ValueError(f"{pattern} needs causal=True; only Dense and Blocks work without it")
    if dual_chunk is not None and (rope is None or not causal):
        raise ValueError("dual_chunk needs causal=True and rope=Rope(...), with q and k un-rotated")
    if rope is not None and head_dim % 2:
        raise ValueError(
            f"rope rotates pairs of features, so the head size {head_dim} must be even"
        )
    if isinstance(scale, jax.core.Tracer):
        raise ValueError("scale must be a Python number; multiply q by a traced factor instead")
    lens = (
        check_lengths("q_lens", q_lens, batch, q_len),
        check_lengths("kv_lens", kv_lens, *k.shape[:2]),
    )
    if causal and q_lens is not None and kv_lens is None and q_len == k.shape[1]:
        _warn_of_padded_keys(lens[0], q_len)
    if (ids := check_segment_ids(segment_ids, *k.shape[:2])) is not None:
        check_packable(pattern, dual_chunk)
        if q_len > k.shape[1]:
            raise ValueError(
                f"got {q_len} queries and {k.shape[1]} keys; with segment_ids the queries take "
                "the ids of the last keys, so there must be no more of them"
            )
    return (q, k, v, *lens, ids), {
        "pattern": pattern,
        "rope": rope,
        "dual_chunk": dual_chunk,
        "causal": bool(causal),
        "scale": head_dim**-0.5 if scale is None else real_number("scale", scale),
        "soft_cap": None if soft_cap is None else real_number("soft_cap", soft_cap),
        "backend": backends.for_arrays(backend, [q, k, v]),
        "sharded": array_sharding(q, k),
    }


def check_packable(pattern: Pattern, dual_chunk: DualChunk | None) -> None:
    """A packed sequence must get what it would get alone, so only distances may matter."""
    window = pattern.cache_window
    if type(pattern) is not Dense and (window is None or window.sinks):
        raise ValueError(
            f"{pattern} counts keys from the start of the row, and so cannot take segment_ids; use "
            "Dense or a SlidingWindow with no sinks, or give each sequence a row of the batch"
        )
    if dual_chunk is not None:
        raise ValueError(
            f"{dual_chunk} counts chunks from the start of the row, and so cannot take "
            "segment_ids; set dual_chunk=None, or give each sequence a row of the batch"
        )


def _warn_of_padded_keys(q_lens: Any, length: int) -> None:
    if not isinstance(q_lens, np.ndarray) or (q_lens < length).any():
        warnings.warn(
            f"q_lens is given without kv_lens, so the queries stand at the end of all {length:,} "
            "keys and attend any padding; for self-attention, pass the lengths as kv_lens",
            stacklevel=4,
        )


def check_kind(name: str, value: Any, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        example = "Dense" if kind is Pattern else kind.__name__
        raise ValueError(f"{name}={value!r} must be None or an object like lcattn.{example}(...)")


def check_lengths(name: str, lens: Lengths, batch: int, limit: int) -> Any:
    if lens is None:
        return None
    array = host_or_traced(lens)
    if array.shape != (batch,) or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be integers [{batch}], not {array.dtype} {list(array.shape)}"
        )
    if isinstance(array, np.ndarray) and ((array < 0) | (array > limit)).any():
        raise ValueError(
            f"{name}={array.tolist()} must lie between 0 and the padded length, {limit}"
        )
    return array


def check_segment_ids(segment_ids: ArrayLike | None, *shape: int) -> Any:
    if segment_ids is None:
        return None
    ids = segment_ids if isinstance(segment_ids, jax.Array) else host_or_traced(segment_ids)
    if ids.shape != shape or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"segment_ids must be integers {list(shape)}, one for each key, not {ids.dtype} "
            f"{list(ids.shape)}"
        )
    if isinstance(ids, np.ndarray):  # JAX would cut ids of 64 bits, such as hashes, to 32.
        return np.unique(ids, return_inverse=True)[1].reshape(shape).astype(np.int32)
    return ids
