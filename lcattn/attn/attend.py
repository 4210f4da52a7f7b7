"""Runs one attention step: select, plan, walk."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lcattn.attn import xla
from lcattn.attn.backends import default_device
from lcattn.attn.gradients import differentiable
from lcattn.attn.patterns import Pattern
from lcattn.attn.planner import Selection, make_plan, split_keys, visited_keys
from lcattn.attn.step import Step
from lcattn.pallas_kernels.hopper import attention as kernels
from lcattn.pallas_kernels.hopper.primitives import ROWS
from lcattn.pallas_kernels.plan import PagedKV, TilePlan
from lcattn.shapes import round_up

_MULTIPROCESSORS = 132  # H100 SXM and H200


class Attended(NamedTuple):
    out: jax.Array  # [B, T, H, D]
    lse: jax.Array  # [B, T, H]
    pairs: jax.Array  # [B, H, 2]: query-key pairs computed, and what dense causal attention would


def attend(step: Step, pattern: Pattern) -> Attended:
    """Attends with `pattern`. One that mixes kinds of heads takes a walk for each kind."""
    first, *others = pattern.select(step)
    result = walk(step, first)
    for selection in others:
        assert selection.heads is not None
        mine, new = selection.heads, walk(step, selection)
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


def backend_of(step: Step) -> Any:
    """The module with `prefill` and `decode`."""
    return kernels if step.backend == "pallas" else xla


def multiprocessors(step: Step) -> int:
    """The walks that the device runs side by side; a CPU gains nothing from splitting one."""
    device = default_device()
    if step.backend == "xla" and device.platform == "cpu":
        return 0
    return getattr(device, "core_count", _MULTIPROCESSORS)


def _num_splits(step: Step, block_kv: int) -> int:
    """Enough walks for every multiprocessor to stream keys."""
    # One sequence fills the card exactly once. A batch gets shorter walks, in several waves, so
    # that a long sequence among short ones is still spread out.
    batch = step.q.shape[0]
    wanted = min(batch, 4) * multiprocessors(step) // (batch * step.kv.k.shape[1])
    return max(1, min(wanted, step.kv.capacity // block_kv))


def walk(step: Step, selection: Selection) -> Attended:
    """Plans one selection and attends it."""
    q, plan = make_plan(step, selection, *tile_shape(step, selection))
    pairs = jnp.broadcast_to(visited_keys(step, plan), (q.shape[1], q.shape[3], 2))
    backend, scale = backend_of(step), step.scale
    num_splits = _num_splits(step, plan.block_kv) if _is_decode(step, selection) else 0

    def forward(q: jax.Array, kv: PagedKV, plan: TilePlan) -> xla.State:
        if num_splits:
            return backend.decode(q, kv, split_keys(plan, num_splits), scale)
        return backend.prefill(q, kv, plan, scale)

    return Attended(*differentiable(forward, q, step.kv, plan, scale), pairs)
