"""Runs one attention call: select, plan, walk."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lcattn.attn.backends.protocol import Backend, Tile
from lcattn.attn.parallel.shard_selection import shard_selection
from lcattn.attn.patterns import Pattern
from lcattn.attn.patterns.query_blocks import QueryBlocks
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.planning.planner import Selection, count, make_plan, split_keys
from lcattn.distributed import default_device
from lcattn.pallas_kernels.plan import Differentiated, PagedKV, State, TilePlan
from lcattn.pallas_kernels.scores import Scoring

_WAVES = 4


class Attended(NamedTuple):
    out: jax.Array  # [B, T, H, D]
    lse: jax.Array  # [B, T, H]
    counts: jax.Array  # [B, H, the fields of Counts]


def attend(inputs: AttentionInputs, pattern: Pattern | Selection) -> Attended:
    """Walks this device's part of each selection of `pattern`. The counts are of all parts."""
    if isinstance(pattern, QueryBlocks):
        return Attended(*pattern.attend(inputs))
    result, backend, kv = None, inputs.backend, inputs.kv
    for selection in [pattern] if isinstance(pattern, Selection) else pattern.select(inputs):
        q, plan = shard_plan(inputs, selection)
        num_splits = _num_splits(inputs, plan.block_kv) if _is_decode(inputs, selection) else 0
        gathered = () if plan.columns is None else (plan.columns.k, plan.columns.v)
        arrays = Differentiated(q, (kv.k, kv.v), gathered)
        out, lse = _walk(backend, inputs.scoring, num_splits, arrays, kv, plan)
        if inputs.cp.count > 1:
            _, plan = make_plan(inputs, selection, *tile_shape(inputs, selection))
        new = Attended(out, lse, count(inputs, selection, plan))
        if result is None:
            result = new
        elif (mine := selection.heads) is None:  # More keys for the same heads.
            result = merged(backend, result, new)
        else:
            result = Attended(
                jnp.where(mine[:, None], new.out, result.out),
                jnp.where(mine, new.lse, result.lse),
                jnp.where(mine[:, None], new.counts, result.counts),
            )
    assert result is not None
    return result._replace(out=result.out[..., : kv.value_dim])


def merged(backend: Backend, first: Attended, second: Attended) -> Attended:
    """Joins the same queries' attention over two disjoint sets of keys."""
    out, lse = backend.merge([first.out, second.out], [first.lse, second.lse])
    pairs = jnp.minimum(first.counts[..., 0] + second.counts[..., 0], first.counts[..., 1])
    return Attended(out, lse, first.counts.at[..., 0].set(pairs))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _walk(
    backend: Backend,
    scoring: Scoring,
    num_splits: int,
    arrays: Differentiated,
    kv: PagedKV,
    plan: TilePlan,
) -> State:
    """`jax.grad` passes through it by the back end's backward pass, with the plan held fixed."""
    if num_splits:
        return backend.decode(arrays.q, kv, split_keys(plan, num_splits), scoring)
    return backend.prefill(arrays.q, kv, plan, scoring)


def _walk_and_keep(*arguments: Any) -> tuple[State, tuple]:
    state = _walk.fun(*arguments)
    return state, (*arguments[3:], state)


def _walk_back(backend: Backend, scoring: Scoring, _: int, kept: tuple, cotangents: State) -> tuple:
    arrays, kv, plan, state = kept
    return backend.backward(arrays, kv, plan, scoring, state, cotangents), None, None


_walk.defvjp(_walk_and_keep, _walk_back)


def shard_plan(inputs: AttentionInputs, selection: Selection) -> tuple[jax.Array, TilePlan]:
    """`make_plan`, for the keys that this device holds."""
    if inputs.cp.count > 1:
        selection = shard_selection(inputs, selection, tile_shape(inputs, selection))
    return make_plan(inputs, selection, *tile_shape(inputs, selection))


def tile_shape(inputs: AttentionInputs, selection: Selection) -> Tile:
    """Where a pattern does not fix the tile, it changes only the speed."""
    if selection.tiles is not None:
        return selection.tiles.block_q, selection.tiles.block_kv
    if _is_decode(inputs, selection):
        return inputs.backend.decode_tile(inputs.kv.capacity)
    return inputs.backend.prefill_tile(inputs.q.shape[1], inputs.kv.capacity)


def _is_decode(inputs: AttentionInputs, selection: Selection) -> bool:
    """Whether there is one query per sequence, and all heads see the same range of keys."""
    _, q_len, num_q_heads, head_dim = inputs.q.shape
    per_head = selection.tiles is not None or selection.heads is not None
    group_size = num_q_heads // inputs.kv.k.shape[1]
    fits = group_size <= inputs.backend.max_decode_heads(head_dim)
    return q_len == 1 and fits and not per_head and inputs.segment_ids is None


def _num_splits(inputs: AttentionInputs, block_kv: int) -> int:
    """Split-KV: enough walks for every multiprocessor to stream keys."""
    # One sequence fills the card exactly once. A batch gets shorter walks, in several waves, so
    # that a long sequence among short ones is still spread out.
    batch, num_kv_heads = inputs.q.shape[0], inputs.kv.k.shape[1]
    walks = min(batch, _WAVES) * inputs.backend.parallel_walks(default_device())
    return max(1, min(walks // (batch * num_kv_heads), inputs.kv.capacity // block_kv))
