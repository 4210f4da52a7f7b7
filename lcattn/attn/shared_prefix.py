"""Decode for sequences that start with the same pages.

The queries of a group of sequences become the rows of one tile, which reads the shared keys once.
Each sequence then attends the rest of its keys alone, and the two states merge.
"""

import dataclasses

import jax
import jax.numpy as jnp

from lcattn.attn import xla
from lcattn.attn.attend import Attended, backend_of, multiprocessors, tile_shape, walk
from lcattn.attn.planner import Band, Selection, make_plan, split_keys
from lcattn.attn.step import Step
from lcattn.shapes import static

TILE_ROWS = 128
"""A group's sequences, times the query heads of a KV head, fit in this many rows."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedPrefixes:
    members: jax.Array  # [groups, members]: rows of the batch; padding repeats any of them
    lens: jax.Array  # [groups]: the keys that the members share; 0 for an idle group
    seats: jax.Array  # [B]: each row's place in the flattened `members`, or -1
    busy_groups: int = static()  # the groups that should fill the card between them


def attend_shared(step: Step, shared: SharedPrefixes) -> Attended:
    """Dense attention for one query per sequence."""
    in_group = (shared.seats >= 0) & (step.q_lens > 0)
    seats = jnp.maximum(shared.seats, 0)
    first_own_key = jnp.where(in_group, shared.lens[seats // shared.members.shape[1]], 0)
    own = walk(step, Selection(bands=(Band(first_key=first_own_key[:, None, None]),)))
    out, lse = (x[seats, None] for x in _attend_groups(step, shared))
    lse = jnp.where(in_group[:, None, None], lse, -jnp.inf)
    out, lse = xla.merge(jnp.stack([out, own.out]), jnp.stack([lse, own.lse]))
    return Attended(out.astype(step.q.dtype), lse, own.pairs)


def _attend_groups(step: Step, shared: SharedPrefixes) -> xla.State:
    """Returns out [groups * members, H, D] and its lse."""
    (num_groups, size), (num_q_heads, head_dim) = shared.members.shape, step.q.shape[2:]
    num_kv_heads, leaders = step.kv.k.shape[1], shared.members[:, 0]
    # Planned for a query at the last shared key, which sees exactly the shared keys.
    groups = dataclasses.replace(
        step,
        q=step.q[leaders],
        q_lens=jnp.minimum(shared.lens, 1),
        kv=dataclasses.replace(step.kv, page_table=step.kv.page_table[leaders], lens=shared.lens),
        positions=dataclasses.replace(step.positions, rope=None),
    )
    everything = Selection(bands=(Band(),))
    _, plan = make_plan(groups, everything, *tile_shape(groups, everything))

    # The plan's segments count chunks back from that key. Each member may stand further on.
    members, chunks = shared.members.ravel(), step.positions.dual_chunk
    index, ahead = step.q_index[members], jnp.int32(0)
    if chunks is not None:
        last_shared = jnp.repeat(shared.lens - 1, size)[:, None]
        ahead = index // chunks.chunk_len - last_shared // chunks.chunk_len
    positions = dataclasses.replace(step.positions, prompt_lens=step.positions.prompt_lens[members])
    q = jnp.stack(
        [
            positions.rotate_queries(step.q[members], index, index, ahead + back)
            for back in reversed(range(plan.segments.shape[3]))
        ]
    )

    # To the back end, the members are more query heads of each KV head.
    q = q.reshape(len(q), num_groups, size, num_kv_heads, -1, head_dim).swapaxes(2, 3)
    num_splits = max(1, multiprocessors(step) // (shared.busy_groups * num_kv_heads))
    q = q.reshape(len(q), num_groups, 1, -1, head_dim)
    out, lse = backend_of(step).decode(q, groups.kv, split_keys(plan, num_splits), step.scale)

    def by_member(x: jax.Array) -> jax.Array:
        x = x.reshape(num_groups, num_kv_heads, size, -1, *x.shape[3:]).swapaxes(1, 2)
        return x.reshape(len(members), num_q_heads, *x.shape[4:])

    return by_member(out), by_member(lse)
