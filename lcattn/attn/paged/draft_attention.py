"""Decode over a few blocks of the cache, with which a model drafts for itself."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.attend import Attended
from lcattn.attn.backends.xla import XLA
from lcattn.attn.patterns import probes
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.pallas_kernels.plan import PROBE_BLOCK, PROBE_ROWS, BlockLists, Probes
from lcattn.shapes import pad_axis, round_up

CHOSEN_BLOCKS, LATEST_BLOCKS = 29, 3


def choose_blocks(inputs: AttentionInputs) -> jax.Array:
    """The blocks [B, CHOSEN_BLOCKS] that a query's heads attend the most. It reads every key."""
    own, num_kv_heads = _probes(inputs), inputs.kv.k.shape[1]
    # The query heads of a KV head are the probes' rows.
    q = own.q.reshape(*own.q.shape[:2], num_kv_heads, -1, own.q.shape[4]).swapaxes(2, 3)
    group_size = q.shape[2]
    q = pad_axis(q, 2, round_up(group_size, PROBE_ROWS))
    lo, hi = (x.repeat(q.shape[2], axis=2) for x in (own.lo, own.hi))
    lse = inputs.backend.block_lse(dataclasses.replace(own, q=q, lo=lo, hi=hi), inputs.kv)
    is_held = inputs.cp.holds(jnp.arange(lse.shape[2])[:, None] * PROBE_BLOCK)
    lse = jnp.where(is_held, lse[..., :group_size], -jnp.inf)
    shares = jnp.exp(lse - probes.finite(jax.nn.logsumexp(lse, axis=2, keepdims=True))).sum((1, 3))
    return lax.top_k(pad_axis(shares, 1, max(shares.shape[1], CHOSEN_BLOCKS)), CHOSEN_BLOCKS)[1]


def attend_chosen(inputs: AttentionInputs, chosen: jax.Array) -> Attended:
    """Over those blocks and the latest ones, once for each of dual chunk's rotations."""
    own, kv = _probes(inputs), inputs.kv
    latest = inputs.q_index // PROBE_BLOCK - jnp.arange(LATEST_BLOCKS)
    blocks = jnp.concatenate([jnp.where(chosen < latest[:, -1:], chosen, -1), latest], axis=1)
    starts, count = blocks * PROBE_BLOCK, len(own.q)
    starts = jnp.where((blocks >= 0) & inputs.cp.holds(starts), starts, kv.capacity)
    lists = BlockLists(
        rows=jnp.tile(jnp.arange(len(starts), dtype=jnp.int32), count),
        starts=jnp.tile(starts, (count, 1)),
        lo=own.lo.T.ravel(),
        hi=own.hi.T.ravel(),
        block_size=PROBE_BLOCK,
    )
    q = own.q.reshape(-1, *own.q.shape[3:])
    state = inputs.backend.attend_blocks(q, kv, lists, inputs.scoring)
    outs, lses = (jnp.split(x[:, None], count) for x in state)
    out, lse = XLA.merge(outs, lses) if count > 1 else (outs[0], lses[0])
    return Attended(out[..., : kv.value_dim], lse, jnp.zeros(()))


def _probes(inputs: AttentionInputs) -> Probes:
    return probes.make(inputs, jnp.zeros((len(inputs.q), 1), jnp.int32), as_attended=True)
