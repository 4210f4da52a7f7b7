"""The public attention functions: they check their input, then hand it to a back end."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lcattn.attn import backends
from lcattn.attn.attend import attend, tile_shape
from lcattn.attn.backends import first_use, pallas
from lcattn.attn.backends.protocol import Backend
from lcattn.attn.mods import planning
from lcattn.attn.mods.options import MaskMod, ScoreMod, ScoreOptions
from lcattn.attn.parallel import ring_attention
from lcattn.attn.parallel.context_parallel import ONE_DEVICE, ContextParallel
from lcattn.attn.parallel.shard_map_rules import ArraySharding, array_sharding, per_shard
from lcattn.attn.patterns import Dense, Pattern
from lcattn.attn.patterns.query_blocks import QueryBlocks
from lcattn.attn.planning.inputs import AttentionInputs, pad_heads
from lcattn.attn.planning.planner import make_plan, plan_mask
from lcattn.attn.positions.dual_chunk import DualChunk, Positions
from lcattn.attn.positions.rope import Rope
from lcattn.checks import as_array, check_dtypes, host_or_traced, real_number
from lcattn.pallas_kernels.plan import IndexQueries, PagedKV, State
from lcattn.pallas_kernels.primitives.layouts import HEAD_DIMS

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
    score_options: Callable[[int], ScoreOptions],
    all_heads: int | None = None,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the array and keyword arguments of the jitted functions in `api`.

    `score_options` takes the number of query heads.
    """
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
        raise ValueError(
            f"{pattern} needs causal=True; without it, use Dense, a window, Blocks or your own"
        )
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
    chosen, sharded = backends.for_arrays(backend, [q, k, v]), array_sharding(q, k)
    if sharded is not None and isinstance(pattern, QueryBlocks):  # Every device gets all its lists.
        sharded = sharded._replace(batch=(), tokens=())
    changes, has_lists = score_options(all_heads or num_q_heads), isinstance(pattern, QueryBlocks)
    check_at_first_use(backend, chosen, q.dtype.name, head_dim, has_lists, bool(changes.mods))
    return (q, k, v, *lens, ids), {
        "pattern": pattern,
        "rope": rope,
        "dual_chunk": dual_chunk,
        "causal": bool(causal),
        "scale": head_dim**-0.5 if scale is None else real_number("scale", scale),
        "score_options": changes,
        "backend": chosen,
        "sharded": sharded,
    }


def check_at_first_use(
    asked: str,
    chosen: Backend,
    dtype: str,
    head_dim: int,
    has_query_blocks: bool,
    has_mods: bool = False,
) -> None:
    keys = (1, 700, 2, min(head_dim, max(HEAD_DIMS)))
    calls = [((1, q_len, 8, keys[3]), keys, keys) for q_len in (300, 1)]
    first_use.check(asked, attention, chosen, dtype, *calls)
    if has_query_blocks:
        first_use.check(asked, _indexed_attention, chosen, dtype, *calls)
    if has_mods:
        first_use.check(asked, modified_attention, chosen, dtype, *calls)


def uses_fp8(attention_dtype: str, backend: Backend) -> bool:
    if attention_dtype not in ("auto", "fp8"):
        raise ValueError(f"attention_dtype={attention_dtype!r} must be 'auto' or 'fp8'")
    if attention_dtype == "fp8":
        pallas.check_fp8(backend.mma)
    return attention_dtype == "fp8"


def modified_attention(q: jax.Array, k: jax.Array, v: jax.Array, backend: str) -> jax.Array:
    """Its mods read an array by head, one by query and one by key."""
    slopes, ids = jnp.arange(q.shape[2]) / 256, jnp.arange(k.shape[1]) // 200
    return attention(
        *(q, k, v),
        score_mod=lambda score, b, h, i, j: score - slopes[h] * (i - j),
        mask_mod=lambda b, h, i, j: ids[i] == ids[j],
        backend=backend,
    )


def _indexed_attention(q: jax.Array, k: jax.Array, v: jax.Array, backend: str) -> jax.Array:
    """Its indexer scores whole numbers, so that no rounding decides between two blocks."""
    rng, num_blocks = np.random.default_rng(0), 2**15
    shapes = ((1, q.shape[1], 4, 128), (1, num_blocks, 1, 128))
    queries, keys = (jnp.asarray(rng.integers(-2, 3, x), q.dtype) for x in shapes)
    paged = PagedKV.from_dense(keys, keys, jnp.array([num_blocks]))
    index = IndexQueries(queries, jnp.full(q.shape[:2], num_blocks - 9))
    _, blocks = backends.for_arrays(backend, [queries]).best_blocks(index, paged, 100)
    return attention(q, k, v, QueryBlocks(blocks % (k.shape[1] // 4)), backend=backend)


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


_MAX_MASK_ENTRIES = 2**32


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    pattern: Pattern | None = None,
    *,
    rope: Rope | None = None,
    dual_chunk: DualChunk | None = None,
    causal: bool = True,
    q_lens: Lengths = None,
    kv_lens: Lengths = None,
    segment_ids: ArrayLike | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    soft_cap: float | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    sink_logits: ArrayLike | None = None,
    attention_dtype: str = "auto",
    mask: None = None,
    dropout_rate: float = 0.0,
) -> Any:
    """Attention in memory linear in the length. The queries are the last T of the S tokens.

    It works under `jax.jit` and `jax.grad`, and on arrays sharded by batch, token or head.

    Args:
        q: [B, T, H, D], in bfloat16, float16 or float32.
        k: [B, S, K, D], of q's type. Query head `h` reads KV head `h // (H / K)`.
        v: [B, S, K, Dv], of q's type. Dv need not be D.
        pattern: which keys each query sees; all of them by default.
        rope: rotates q and k, which then arrive un-rotated.
        dual_chunk: dual chunk positions; needs `rope`.
        causal: whether a query sees only the keys up to its own token.
        q_lens: [B], for a batch padded on the right. The padding may hold anything.
        kv_lens: [B], likewise. A sequence's queries are the last `q_lens` of its `kv_lens` tokens.
        segment_ids: integers [B, S], for sequences packed end to end. A query sees only the keys
            that have its own id. It takes `Dense` or a window with no sinks.
        scale: the factor on `q . k`; `D ** -0.5` by default.
        return_lse: whether to return `(out, lse)`.
        backend: "auto", "pallas", "pallas-portable" or "xla". One asked for by name never falls
            back.
        soft_cap: turns each score, after the scale, into `soft_cap * tanh(score / soft_cap)`.
        score_mod: `f(score, batch, head, query, key)`, for single numbers, after the cap. `query`
            and `key` are the places of tokens among the S.
        mask_mod: `f(batch, head, query, key)`, false to hide a pair that would be attended.
        sink_logits: [H]. Each joins its head's softmax once, with no value.
        attention_dtype: "fp8" rounds q, k, v and the weights to fp8, for a Hopper GPU's fp8 tensor
            cores. It has no gradient, and a single query is not rounded.
        mask, dropout_rate: refused. Flax's Linen would drop them in silence if they had no name.

    Returns:
        out [B, T, H, Dv] in q's type, and if asked, the natural log of the softmax denominator,
        lse [B, T, H] in float32. Padding, and a row with no key, gives `(0, -inf)`.
    """
    if mask is not None or dropout_rate:
        raise ValueError(
            "attention takes no mask and no dropout; use mask_mod=, for a mask that is an array "
            "lcattn.dot_product_attention, and in a Flax module lcattn.flax_attention()"
        )
    arrays, options = check_call(
        *(q, k, v, pattern, rope, dual_chunk, causal, q_lens, kv_lens, segment_ids, scale, backend),
        lambda heads: ScoreOptions.checked(heads, soft_cap, score_mod, mask_mod, sink_logits),
    )
    options["in_fp8"] = uses_fp8(attention_dtype, options["backend"])
    return checked_attention(*arrays, None, return_lse=bool(return_lse), **options)


def self_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pattern: Pattern | None,
    *,
    rope: Rope | None,
    dual_chunk: DualChunk | None,
    lens: Lengths,
    segment_ids: ArrayLike | None,
    window: int | None,
    scale: float | None,
    backend: str,
    score_options: ScoreOptions,
    heads: jax.Array | None = None,
    all_heads: int | None = None,
) -> jax.Array:
    """`attention` for a model's layer, whose own `window` limits the pattern.

    On one device of several, `heads` says which of the layer's `all_heads` query heads are here.
    """
    arrays, options = check_call(
        *(q, k, v, pattern, rope, None, True, None, lens, segment_ids, scale, backend),
        lambda _: score_options,
        all_heads,
    )
    options["dual_chunk"] = dual_chunk  # A layer may have it with no RoPE.
    if segment_ids is not None:
        check_packable(options["pattern"], dual_chunk)
    window = options["pattern"].limiting_window(window)
    return checked_attention(*arrays, heads, return_lse=False, window=window, **options)


def attention_mask(
    q: ArrayLike,
    k: ArrayLike,
    pattern: Pattern | None = None,
    *,
    rope: Rope | None = None,
    dual_chunk: DualChunk | None = None,
    causal: bool = True,
    q_lens: Lengths = None,
    kv_lens: Lengths = None,
    segment_ids: ArrayLike | None = None,
    scale: float | None = None,
    backend: str = "auto",
    soft_cap: float | None = None,
    mask_mod: MaskMod | None = None,
) -> jax.Array:
    """The pairs that `attention` really attends with the same arguments: bool [B, H, T, S]."""
    arrays, options = check_call(
        *(q, k, k, pattern, rope, dual_chunk, causal, q_lens, kv_lens, segment_ids, scale, backend),
        lambda heads: ScoreOptions.checked(heads, soft_cap, mask_mod=mask_mod),
    )
    if (entries := arrays[0].size // arrays[0].shape[3] * arrays[1].shape[1]) > _MAX_MASK_ENTRIES:
        raise ValueError(
            f"the mask would have {entries:,} entries, and the limit is {_MAX_MASK_ENTRIES:,}; "
            "pass fewer heads or queries"
        )
    return _attention_mask(*arrays, None, **options)


_OPTIONS = ("rope", "dual_chunk", "causal", "scale", "backend", "window", "sharded")


@functools.partial(jax.jit, static_argnames=(*_OPTIONS, "return_lse", "in_fp8"))
def checked_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *arrays: Any,
    return_lse: bool,
    pattern: Pattern,
    score_options: ScoreOptions,
    sharded: ArraySharding | None,
    **options: Any,
) -> Any:
    """For what `check_call` returns, with the query heads' numbers or None as the last array."""

    def local(q: jax.Array, k: jax.Array, v: jax.Array, *arguments: Any) -> State:
        *others, (pattern, score_options) = arguments
        cp = ONE_DEVICE
        if sharded is not None and sharded.tokens:
            cp, k, v = ring_attention.stripe_kv(sharded.tokens, k, v)
        inputs = _inputs_of((q, k, v, *others), score_options, sharded, cp=cp, **options)
        walk = attend if cp.count == 1 else ring_attention.ring_attention
        return score_options.with_sinks(walk(inputs, pattern)[:2], inputs.heads)

    if q.size == 0:
        lse = jnp.zeros(q.shape[:-1], jnp.float32)
        out = jnp.zeros((*lse.shape, v.shape[-1]), q.dtype)
    else:
        out, lse = per_shard(sharded, local, (q, k, v, *arrays), (pattern, score_options))
    return (out, lse) if return_lse else out


@functools.partial(jax.jit, static_argnames=_OPTIONS)
def _attention_mask(
    q: jax.Array,
    k: jax.Array,
    *arrays: Any,
    pattern: Pattern,
    score_options: ScoreOptions,
    sharded: ArraySharding | None,
    **options: Any,
) -> jax.Array:
    def local(q: jax.Array, *arguments: Any) -> jax.Array:
        *others, (pattern, score_options) = arguments
        inputs = _inputs_of((q, *others), score_options, sharded, **options)
        mask = jnp.zeros((q.shape[0], q.shape[2], q.shape[1], k.shape[1]), bool)
        if isinstance(pattern, QueryBlocks):
            mask |= pattern.mask(inputs, k.shape[1])[:, None]
        else:
            for selection in pattern.select(inputs):
                _, plan = make_plan(inputs, selection, *tile_shape(inputs, selection))
                mask |= plan_mask(plan, selection.column_keys, q.shape[1], k.shape[1])
        if (mod := planning.mods_of(inputs).mask) is not None:
            keys = jnp.arange(inputs.kv.capacity)[None, None, None]
            is_seen, *_ = mod.formula.over(4, jnp.zeros((1,) * 4), keys, *mod.tables)
            mask &= is_seen[..., : k.shape[1]]
        return mask.swapaxes(1, 2)

    if q.size == 0 or k.size == 0:
        return jnp.zeros((q.shape[0], q.shape[2], q.shape[1], k.shape[1]), bool)
    sharded = sharded and sharded._replace(tokens=())
    return per_shard(sharded, local, (q, k, *arrays), (pattern, score_options)).swapaxes(1, 2)


def _inputs_of(
    arrays: tuple[Any, ...],
    score_options: ScoreOptions,
    sharded: ArraySharding | None,
    **options: Any,
) -> AttentionInputs:
    q, k, v, q_lens, kv_lens, ids, heads = arrays
    if sharded is not None and sharded.batch:
        count = len(q)
        options["sequences"] = jax.lax.axis_index(sharded.batch) * count + jnp.arange(count)
    return whole_inputs(
        q, k, v, q_lens, kv_lens, heads, segment_ids=ids, score_options=score_options, **options
    )


def whole_inputs(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_lens: jax.Array | None,
    kv_lens: jax.Array | None,
    heads: jax.Array | None,
    *,
    rope: Rope | None,
    dual_chunk: DualChunk | None,
    causal: bool,
    scale: float,
    backend: Backend,
    window: int | None = None,
    segment_ids: jax.Array | None = None,
    score_options: ScoreOptions = ScoreOptions(),  # noqa: B008
    sequences: jax.Array | None = None,
    in_fp8: bool = False,
    cp: ContextParallel = ONE_DEVICE,
) -> AttentionInputs:
    """The inputs for whole arrays with no cache, or for one device's queries and stripes."""
    batch, q_len, kv_len = len(q), q.shape[1] * cp.count, k.shape[1] * cp.count
    aligned = q_lens is None and kv_lens is None and (kv_len - q_len) % 128 == 0
    if q_lens is None:
        q_lens = kv_lens if causal and kv_lens is not None else jnp.full(batch, q_len)
    if kv_lens is None:
        kv_lens = jnp.full(batch, kv_len)
    # Traced lengths cannot be checked, so they are clipped to keep every read in bounds.
    q_lens = jnp.clip(q_lens.astype(jnp.int32), 0, q_len)
    kv_lens = jnp.clip(kv_lens.astype(jnp.int32), 0, kv_len)
    positions, value_dim = Positions.of(rope, dual_chunk, kv_lens, q.shape[-1]), v.shape[-1]
    q, k, v = pad_heads(backend, q, k, v)
    k = positions.rotate_keys(k, cp.own(kv_len, 1)[None])
    if cp.count == 1:
        kv = PagedKV.from_dense(k, v, kv_lens)
    else:
        kv = ring_attention.as_pages(cp, k, v, kv_lens)
    return AttentionInputs(
        q=q,
        q_lens=q_lens,
        kv=dataclasses.replace(kv, value_dim=value_dim),
        positions=positions,
        heads=heads,
        segment_ids=segment_ids,
        sequences=sequences,
        in_fp8=in_fp8,
        options=score_options,
        scoring=score_options.scoring(scale),
        backend=backend,
        causal=causal,
        window=window,
        aligned=aligned,
        cp=cp,
    )
