"""Cascade attention: decode for sequences that start with the same pages.

The queries of a group of sequences become the rows of one tile, which reads the shared keys once.
Each sequence then attends the rest of its keys alone, and the two states merge.
"""

import dataclasses

import jax
import jax.numpy as jnp

from lcattn.attn.attend import Attended, attend, shard_plan
from lcattn.attn.backends.xla import XLA
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.planning.planner import Band, Selection, split_keys
from lcattn.attn.positions.dual_chunk import Rotation
from lcattn.distributed import default_device
from lcattn.pallas_kernels.plan import State
from lcattn.shapes import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedPrefixes:
    members: jax.Array  # [groups, members]: rows of the batch; padding repeats any of them
    lens: jax.Array  # [groups]: the keys that the members share; 0 for an idle group
    places: jax.Array  # [B]: each row's place in the flattened `members`, or -1
    busy_groups: int = static()  # the groups that should fill the card between them


def attend_cascade(inputs: AttentionInputs, shared: SharedPrefixes) -> Attended:
    """Dense attention for one query per sequence."""
    in_group = (shared.places >= 0) & (inputs.q_lens > 0)
    places = jnp.maximum(shared.places, 0)
    first_own_key = jnp.where(in_group, shared.lens[places // shared.members.shape[1]], 0)
    own = attend(inputs, Selection(bands=(Band(first_key=first_own_key[:, None, None]),)))
    out, lse = (x[places, None] for x in _attend_groups(inputs, shared))
    lse = jnp.where(in_group[:, None, None], lse, -jnp.inf)
    out, lse = XLA.merge([out[..., : inputs.kv.value_dim], own.out], [lse, own.lse])
    return Attended(out, lse, own.counts)


def _attend_groups(inputs: AttentionInputs, shared: SharedPrefixes) -> State:
    """Returns out [groups * members, H, D] and its lse."""
    (num_groups, size), (num_q_heads, head_dim) = shared.members.shape, inputs.q.shape[2:]
    num_kv_heads, leaders = inputs.kv.k.shape[1], shared.members[:, 0]
    # Planned for a query at the last shared key, which sees exactly the shared keys.
    groups = dataclasses.replace(
        inputs,
        q=inputs.q[leaders],
        q_lens=jnp.minimum(shared.lens, 1),
        kv=dataclasses.replace(
            inputs.kv, page_table=inputs.kv.page_table[leaders], lens=shared.lens
        ),
        positions=dataclasses.replace(inputs.positions, rope=None, prompt_lens=shared.lens),
    )
    _, plan = shard_plan(groups, Selection(bands=(Band(),)))

    # The plan's key runs count chunks back from that key. Each member may stand further on.
    members, chunks = shared.members.ravel(), inputs.positions.dual_chunk
    index, ahead = inputs.q_index[members], jnp.int32(0)
    if chunks is not None:
        last_shared = jnp.repeat(shared.lens - 1, size)[:, None]
        ahead = index // chunks.chunk_len - last_shared // chunks.chunk_len
    positions = dataclasses.replace(
        inputs.positions, prompt_lens=inputs.positions.prompt_lens[members]
    )
    rotations = [Rotation(index, ahead + n) for n in reversed(range(plan.key_runs.shape[3]))]
    q = positions.rotate_queries(inputs.q[members], index, rotations)

    # To the back end, the members are more query heads of each KV head.
    q = q.reshape(len(q), num_groups, size, num_kv_heads, -1, head_dim).swapaxes(2, 3)
    walks = inputs.backend.parallel_walks(default_device())
    num_splits = max(1, walks // (shared.busy_groups * num_kv_heads))
    q = q.reshape(len(q), num_groups, 1, -1, head_dim)
    out, lse = inputs.backend.decode(q, groups.kv, split_keys(plan, num_splits), inputs.scoring)

    def by_member(x: jax.Array) -> jax.Array:
        x = x.reshape(num_groups, num_kv_heads, size, -1, *x.shape[3:]).swapaxes(1, 2)
        return x.reshape(len(members), num_q_heads, *x.shape[4:])

    return by_member(out), by_member(lse)
