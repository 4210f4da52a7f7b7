"""Prefill and decode, as two uses of one kernel."""

import dataclasses
from typing import Protocol

import jax

from lcattn.pallas_kernels.attention.common import mod_tiles
from lcattn.pallas_kernels.attention.merge import merge_splits
from lcattn.pallas_kernels.plan import PagedKV, State, TilePlan
from lcattn.pallas_kernels.scores import Scoring


class Launch(Protocol):
    def __call__(
        self, q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring, *, split_keys: bool
    ) -> State:
        """Attends q [R, B, T, H, D]. Returns out [N, B, T', H, D] and lse [N, B, H, T'].

        T' is T with padding. N is 1 unless keys are split. Then each of the plan's N query tiles
        serves all T rows, and out is float32.
        """


def prefill(launch: Launch, q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring) -> State:
    """Attends q [R, B, T, H, D]. Returns out [B, T, H, D] in q's type, and lse [B, T, H]."""
    q_len = q.shape[2]
    out, lse = launch(q, kv, mod_tiles.for_kernels(plan), scoring, split_keys=False)
    return out[0, :, :q_len], lse[0, :, :, :q_len].swapaxes(1, 2)


def decode(launch: Launch, q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring) -> State:
    """Attends one query per sequence, q [R, B, 1, H, D], with split-KV over N blocks.

    The plan's query tiles are the splits. The query heads of a KV head become the rows of one
    tile, so its keys are read once. Returns out [B, 1, H, D] and lse [B, 1, H].
    """
    num_rotations, batch, _, num_q_heads, head_dim = q.shape
    group_size = num_q_heads // kv.k.shape[1]
    rows = q.reshape(num_rotations, batch, -1, group_size, head_dim).swapaxes(2, 3)
    plan = dataclasses.replace(plan, mods=mod_tiles.by_kv_head(plan.mods, kv.k.shape[1]))
    outs, lses = launch(rows, kv, mod_tiles.for_kernels(plan), scoring, split_keys=True)
    if len(outs) == 1:  # A large batch fills the card with no splits, and has nothing to merge.
        out, lse = outs[0, :, :group_size].swapaxes(1, 2).astype(q.dtype), lses[0, ..., :group_size]
    else:
        out, lse = merge_splits(outs, lses, group_size, q.dtype)
    return out.reshape(q.shape[1:]), lse.reshape(q.shape[1:-1])
