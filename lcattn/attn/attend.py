"""Runs one attention call: select, plan, walk."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import DTypeLike

from lcattn.attn.backends import fp8_operands
from lcattn.attn.backends.protocol import Backend, Tile
from lcattn.attn.backends.xla import XLA
from lcattn.attn.mods import planning
from lcattn.attn.parallel.shard_selection import shard_selection
from lcattn.attn.patterns import Pattern
from lcattn.attn.patterns.base import InLayer
from lcattn.attn.patterns.query_blocks import QueryBlocks
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.planning.planner import NUM_COUNTS, Band, Selection, count, make_plan, split_keys
from lcattn.distributed import default_device
from lcattn.pallas_kernels.plan import Differentiated, PagedKV, State, TilePlan
from lcattn.pallas_kernels.scores import Scoring

WAVES = 4
"""Walks of unequal lengths are split into this many for each multiprocessor."""


class Attended(NamedTuple):
    out: jax.Array  # [B, T, H, D]
    lse: jax.Array  # [B, T, H]
    counts: jax.Array  # [B, H, the fields of Counts]

    @classmethod
    def empty(cls, inputs: AttentionInputs, dtype: DTypeLike) -> "Attended":
        """That of no keys."""
        batch, q_len, num_heads, head_dim = inputs.q.shape
        return cls(
            out=jnp.zeros((batch, q_len, num_heads, inputs.kv.value_dim or head_dim), dtype),
            lse=jnp.full((batch, q_len, num_heads), -jnp.inf, jnp.float32),
            counts=jnp.zeros((batch, num_heads, NUM_COUNTS), jnp.float32),
        )


def attend(inputs: AttentionInputs, pattern: Pattern | Selection) -> Attended:
    """Walks this device's part of each selection of `pattern`. The counts are of all parts."""
    if isinstance(pattern, QueryBlocks):
        return Attended(*pattern.attend(inputs))
    if isinstance(pattern, InLayer) and pattern.per_query and inputs.q.shape[1] > 1:
        return _attend_each_query(inputs, pattern)
    result, backend, kv, mods = None, inputs.backend, inputs.kv, planning.mods_of(inputs)
    scoring = dataclasses.replace(inputs.scoring, is_modified=mods.score is not None)
    for selection in [pattern] if isinstance(pattern, Selection) else pattern.select(inputs):
        selection = planning.without_empty_tiles(inputs, mods, selection)
        q, plan = shard_plan(inputs, selection)
        plan = planning.with_mods(inputs, mods, selection, plan)
        num_splits = _num_splits(inputs, plan.block_kv) if _is_decode(inputs, selection) else 0
        gathered = () if plan.columns is None else (plan.columns.k, plan.columns.v)
        arrays = Differentiated(
            q, (kv.k, kv.v), gathered, () if mods.score is None else mods.score.tables
        )
        if inputs.in_fp8 and q.shape[2] > 1:
            out, lse = _walk_in_fp8(backend, scoring, q, kv, plan)
        else:
            out, lse = _walk(backend, scoring, num_splits, arrays, kv, plan)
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


def attend_in_splits(inputs: AttentionInputs, num_splits: int) -> Attended:
    """Dense attention by split-KV. Each split is a copy of a sequence, with a range of its keys."""
    rows, parts = jnp.divmod(jnp.arange(num_splits * len(inputs.q), dtype=jnp.int32), num_splits)
    kv, positions = inputs.kv, inputs.positions
    copies = dataclasses.replace(
        inputs,
        q=inputs.q[rows],
        q_lens=inputs.q_lens[rows],
        kv=dataclasses.replace(kv, page_table=kv.page_table[rows], lens=kv.lens[rows]),
        positions=dataclasses.replace(positions, prompt_lens=positions.prompt_lens[rows]),
    )
    size = -(-copies.kv.lens // (num_splits * kv.page_size)) * kv.page_size
    band = Band((parts * size)[:, None, None], ((parts + 1) * size)[:, None, None])
    outs, lses, counts = (
        x.reshape(-1, num_splits, *x.shape[1:]).swapaxes(0, 1)
        for x in attend(copies, Selection(bands=(band,)))
    )
    out, lse = XLA.merge(list(outs), list(lses))
    return Attended(out, lse, counts[0].at[..., 0].set(counts[0, ..., 1]))


def _attend_each_query(inputs: AttentionInputs, pattern: Pattern) -> Attended:
    """What decode would have computed, for tokens that are scored or computed again."""

    def add_query(n: jax.Array, so_far: Attended) -> Attended:
        is_real = n < inputs.q_lens
        kv = dataclasses.replace(inputs.kv, lens=jnp.where(is_real, inputs.offsets + n + 1, 0))
        q, q_lens = inputs.q[:, n, None], is_real.astype(jnp.int32)
        new = attend(dataclasses.replace(inputs, q=q, q_lens=q_lens, kv=kv, aligned=False), pattern)
        out, lse = so_far.out.at[:, n].set(new.out[:, 0]), so_far.lse.at[:, n].set(new.lse[:, 0])
        return Attended(out, lse, so_far.counts + new.counts)

    empty = Attended.empty(inputs, inputs.q.dtype)
    return jax.lax.fori_loop(0, inputs.q_lens.max(), add_query, empty)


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


def _walk_and_keep(
    backend: Backend, scoring: Scoring, num_splits: int, *primals: Any
) -> tuple[State, tuple]:
    arrays, kv, plan = custom_vjp_primal_tree_values(primals)
    state = _walk.fun(backend, scoring, num_splits, arrays, kv, plan)
    tables = tuple(
        x.value if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating) else None
        for x in primals[0].tables
    )
    return state, (arrays._replace(tables=tables), kv, plan, state)


def _walk_back(backend: Backend, scoring: Scoring, _: int, kept: tuple, cotangents: Any) -> tuple:
    arrays, kv, plan, state = kept
    d_out, d_lse = (
        jnp.zeros(x.shape, x.dtype) if type(x) is SymbolicZero else x for x in cotangents
    )
    return backend.backward(arrays, kv, plan, scoring, state, (d_out, d_lse)), None, None


_walk.defvjp(_walk_and_keep, _walk_back, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _walk_in_fp8(
    backend: Backend, scoring: Scoring, q: jax.Array, kv: PagedKV, plan: TilePlan
) -> State:
    return backend.prefill_in_fp8(fp8_operands.rounded(q, kv, plan), scoring, q.dtype)


@_walk_in_fp8.defjvp
def _refuse_gradient(*_: Any) -> Any:
    raise ValueError("attention_dtype='fp8' has no gradient; leave it at 'auto' to train")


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
    tile = inputs.backend.prefill_tile(inputs.q.shape[1], inputs.kv.capacity)
    return (
        (tile[0], min(tile[1], planning.TILE[1]))
        if (inputs.options.mods or inputs.in_fp8) and inputs.backend.mma
        else tile
    )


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
    walks = min(batch, WAVES) * inputs.backend.parallel_walks(default_device())
    return max(1, min(walks // (batch * num_kv_heads), inputs.kv.capacity // block_kv))
