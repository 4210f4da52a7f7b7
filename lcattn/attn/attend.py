"""Runs one attention step: select, plan, walk."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from lcattn.attn import xla
from lcattn.attn.backends import default_device
from lcattn.attn.patterns import Pattern
from lcattn.attn.planner import Selection, make_plan, split_keys, visited_keys
from lcattn.attn.step import Step
from lcattn.pallas_kernels import attention as kernels
from lcattn.pallas_kernels.hopper import ROWS
from lcattn.pallas_kernels.plan import round_up

_MULTIPROCESSORS = 132  # H100 SXM and H200


class Attended(NamedTuple):
    out: jax.Array  # [B, T, H, D]
    lse: jax.Array  # [B, T, H]
    pairs: jax.Array  # [B, H, 2]: query-key pairs computed, and what dense causal attention would


def attend(step: Step, pattern: Pattern) -> Attended:
    """Attends with `pattern`. One that mixes kinds of heads takes a walk for each kind."""
    first, *others = pattern.select(step)
    result = _walk(step, first)
    for selection in others:
        assert selection.heads is not None
        mine, new = selection.heads, _walk(step, selection)
        result = Attended(
            jnp.where(mine[:, None], new.out, result.out),
            jnp.where(mine, new.lse, result.lse),
            jnp.where(mine[:, None], new.pairs, result.pairs),
        )
    return result


def tile_shape(step: Step, selection: Selection) -> tuple[int, int]:
    """`(block_q, block_kv)`. Where a pattern does not fix them, they change only the speed."""
    if selection.tiles is not None:
        return selection.tiles.block_q, selection.tiles.block_kv
    if step.backend == "xla":
        return min(step.q.shape[1], 128), min(round_up(step.kv.capacity, 16), 256)
    return kernels.DECODE_TILE if _is_decode(step, selection) else kernels.PREFILL_TILE


def _is_decode(step: Step, selection: Selection) -> bool:
    """Whether there is one query per sequence, and all heads see the same keys."""
    _, q_len, num_q_heads, _ = step.q.shape
    per_head = selection.tiles is not None or selection.heads is not None
    return q_len == 1 and not per_head and num_q_heads // step.kv.k.shape[1] <= ROWS


def _num_splits(step: Step, block_kv: int) -> int:
    """Enough walks for every multiprocessor to stream keys."""
    device = default_device()
    if step.backend == "xla" and device.platform == "cpu":
        return 1
    # One sequence fills the card exactly once. A batch gets shorter walks, in several waves, so that
    # a long sequence among short ones is still spread out.
    batch, multiprocessors = step.q.shape[0], getattr(device, "core_count", _MULTIPROCESSORS)
    wanted = min(batch, 4) * multiprocessors // (batch * step.kv.k.shape[1])
    return max(1, min(wanted, step.kv.capacity // block_kv))


def _walk(step: Step, selection: Selection) -> Attended:
    backend = kernels if step.backend == "pallas" else xla
    q, plan = make_plan(step, selection, *tile_shape(step, selection))
    pairs = jnp.broadcast_to(visited_keys(step, plan), (q.shape[1], q.shape[3], 2))
    if not _is_decode(step, selection):
        return Attended(*backend.prefill(q, step.kv, plan, step.scale), pairs)
    plan = split_keys(plan, _num_splits(step, plan.block_kv))
    return Attended(*backend.decode(q, step.kv, plan, step.scale), pairs)
