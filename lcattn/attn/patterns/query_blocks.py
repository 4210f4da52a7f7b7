"""Lists of small blocks for each query, as a trained indexer picks them. No tile serves these."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from lcattn.attn.patterns.base import ArrayPattern, index_array
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.planning.planner import NUM_COUNTS
from lcattn.attn.positions.dual_chunk import Rotation
from lcattn.checks import set_fields, whole_number
from lcattn.pallas_kernels.plan import BlockLists
from lcattn.shapes import UNBOUNDED, pad_axis


@dataclasses.dataclass(frozen=True, eq=False)
class QueryBlocks(ArrayPattern):
    """Each query attends its own blocks of `block_size` keys, up to its own token.

    `indices` is [batch, queries, n], for all heads alike, and -1 pads. Block b starts at key
    `b * block_size`. A block that is listed twice counts once.
    """

    indices: ArrayLike
    block_size: int = 4

    arrays = ("indices",)

    def __post_init__(self) -> None:
        set_fields(
            self,
            indices=index_array("indices", self.indices, "[batch, queries, n]"),
            block_size=whole_number("block_size", self.block_size, 1, 128),
        )

    def select(self, inputs: AttentionInputs) -> Any:
        raise NotImplementedError("QueryBlocks gathers keys for each query, and has no tiles")

    def check_model(self, num_layers: int, num_q_heads: int) -> None:
        raise ValueError("QueryBlocks lists the keys of one call; pass it to lcattn.attention")

    def lists(self, inputs: AttentionInputs) -> BlockLists:
        """For the queries end to end. A block that must not count starts past every key."""
        indices, (batch, length) = jnp.sort(jnp.asarray(self.indices)), inputs.q.shape[:2]
        if indices.shape[:2] != (batch, length):
            raise ValueError(
                f"QueryBlocks has indices {list(indices.shape)}, and there are {batch} sequences "
                f"of {length} queries; give a list for each"
            )
        if inputs.options.mods or inputs.in_fp8:
            raise ValueError(
                "QueryBlocks, and a model's indexer, take no score_mod, mask_mod or "
                "attention_dtype; leave it out"
            )
        if inputs.positions.dual_chunk is not None:
            raise ValueError("QueryBlocks rotates each query once; leave out dual_chunk")
        is_new, past_end = (
            jnp.diff(indices, prepend=-1) > 0,
            inputs.kv.capacity // self.block_size + 1,
        )
        starts = jnp.where(is_new, jnp.minimum(indices, past_end), past_end) * self.block_size
        hi = jnp.where(jnp.arange(length) < inputs.q_lens[:, None], inputs.q_index + 1, 0).ravel()
        return BlockLists(
            rows=jnp.repeat(jnp.arange(batch, dtype=jnp.int32), length),
            starts=starts.reshape(len(hi), -1),
            lo=hi - (inputs.window or UNBOUNDED),
            hi=hi,
            block_size=self.block_size,
        )

    def mask(self, inputs: AttentionInputs, kv_len: int) -> jax.Array:
        """The pairs that are attended, [B, T, S]."""
        keys, seen = self.lists(inputs).keys()
        keys, nothing = jnp.where(seen, keys, kv_len), jnp.zeros((len(keys), kv_len), bool)
        mask = jnp.put_along_axis(nothing, keys, True, axis=1, inplace=False, mode="drop")
        return mask.reshape(*inputs.q.shape[:2], kv_len)

    def attend(self, inputs: AttentionInputs) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The fields of `Attended`."""
        lists, shape, index = self.lists(inputs), inputs.q.shape[:3], inputs.q_index
        q = jnp.where(lists.hi.reshape(*shape[:2], 1, 1) > 0, inputs.q, 0)
        q = inputs.positions.rotate_queries(q, index, [Rotation(index, 0)])[0]
        held = jnp.where(inputs.cp.holds(lists.starts), lists.starts, inputs.kv.capacity)
        out, lse = inputs.backend.attend_blocks(
            q.reshape(-1, *q.shape[2:]),
            inputs.kv,
            dataclasses.replace(lists, starts=held),
            inputs.scoring,
        )
        pairs = jnp.stack([lists.keys()[1].sum(1), lists.hi], axis=1).reshape(*shape[:2], 2)
        counts = pad_axis(pairs.sum(1, dtype=jnp.float32, keepdims=True), 2, NUM_COUNTS)
        out = out.reshape(*shape, -1)[..., : inputs.kv.value_dim]
        return out, lse.reshape(shape), counts.repeat(shape[2], axis=1)
