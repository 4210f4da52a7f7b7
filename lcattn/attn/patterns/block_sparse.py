"""Block-sparse patterns with a fixed number of blocks, estimated or given."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from lcattn.attn.patterns import block_lists
from lcattn.attn.patterns.base import ArrayPattern, Pattern, check_heads, index_array, own_indices
from lcattn.attn.planning import ranking
from lcattn.attn.planning.inputs import AttentionInputs, Workload
from lcattn.attn.planning.planner import Selection
from lcattn.checks import set_fields, whole_number


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BlockSparse(Pattern):
    """For each query block, the `top_k` key blocks whose mean best matches its own mean.

    The first block and the diagonal are always kept, and count against `top_k`.
    """

    top_k: int = 50
    block_size: int = 128
    dense_end = True

    def __post_init__(self) -> None:
        top_k = whole_number("top_k", self.top_k, 1)
        set_fields(self, top_k=top_k, block_size=_block_size(self.block_size))

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        return [estimate_top_k(inputs, self.top_k, self.block_size)]

    def workspace_bytes(self, work: Workload) -> int:
        return block_lists.workspace_bytes(work, self.block_size, self.top_k)


class Blocks(ArrayPattern):
    """The caller's own key blocks for each query block: `indices` [H, query blocks, n]; -1 pads.

    Query blocks count from the first query, and key blocks from the first key.
    """

    arrays = ("indices",)
    causal_only = False

    def __init__(self, indices: ArrayLike | Sequence, block_size: int = 128) -> None:
        self.indices = index_array("indices", indices, "[H, query blocks, n]")
        self.block_size = _block_size(block_size)

    def check_shape(self, q_len: int, num_q_heads: int) -> None:
        check_heads("Blocks' indices", len(self.indices), num_q_heads)
        if self.indices.shape[1] != (needed := -(-q_len // self.block_size)):
            raise ValueError(
                f"Blocks' indices has lists for {self.indices.shape[1]} query blocks, but {q_len} "
                f"queries make {needed} blocks of {self.block_size}; give one list for each"
            )

    def check_model(self, num_layers: int, num_q_heads: int) -> None:
        raise ValueError("Blocks lists the blocks of one attention call; give a model BlockSparse")

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        indices = inputs.own_lists(own_indices(inputs, self.indices), self.block_size)
        return [_given(inputs, indices, self.block_size)]


def _given(inputs: AttentionInputs, indices: jax.Array, block_size: int) -> Selection:
    """The selection for block lists [H, query blocks, n] in any order."""
    indices = ranking.sorted_unique(indices, -(-inputs.kv.capacity // block_size))
    return block_lists.select(
        jnp.broadcast_to(indices, (inputs.q.shape[0], *indices.shape)), block_size
    )


def estimate_top_k(inputs: AttentionInputs, top_k: int, block_size: int) -> Selection:
    """The `top_k` key blocks by the product of block means."""
    k_means = block_lists.key_means(inputs, block_size)
    q_means = block_lists.query_means(inputs, block_size)

    def choose(q_blocks: jax.Array) -> jax.Array:
        first_query = inputs.q_index[:, q_blocks * block_size]
        scores = block_lists.mean_scores(
            inputs, q_means[:, :, q_blocks], k_means, first_query, block_size
        )
        grid = block_lists.Grid(inputs, q_blocks, block_size)
        always = grid.diagonal | grid.first
        count = jnp.maximum(top_k, always.sum(-1, keepdims=True))
        scores = jnp.where(always, jnp.inf, scores)
        return block_lists.best(scores, grid.visible, count, max(top_k, 3))

    return block_lists.select(block_lists.in_slabs(inputs, choose, block_size), block_size)


def _block_size(value: int) -> int:
    if value not in (64, 128):
        raise ValueError(f"block_size={value!r} must be 64 or 128")
    return int(value)
