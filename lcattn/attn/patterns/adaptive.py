"""The block-sparse pattern that sizes each list by the attention that it holds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from lcattn.attn import ranking
from lcattn.attn.inputs import AttentionInputs, Workload
from lcattn.attn.patterns import block_lists
from lcattn.attn.patterns.base import Pattern
from lcattn.attn.patterns.block_shares import BLOCK, BlockShares
from lcattn.attn.planner import Selection
from lcattn.checks import real_number, set_fields

# A share is ranked by its level: the 16 bits of its float32 that tell 2 ** -32 to 1 apart.
_LEAST_SHARE, _DROPPED_BITS = np.float32(2**-32), 12


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Adaptive(Pattern):
    """For each block of 128 queries, the fewest key blocks that hold `recall` of its attention.

    The attention is estimated from a sample of that block's own queries. No query block takes more
    than `max_density` of the key blocks that it could see, though it always keeps its diagonal and
    the first block.
    """

    recall: float = 0.95
    max_density: float = 1.0
    dense_end = True

    def __post_init__(self) -> None:
        set_fields(
            self,
            recall=real_number("recall", self.recall, at_most=1),
            max_density=real_number("max_density", self.max_density, at_most=1),
        )

    @property
    def wanted_recall(self) -> float:
        return self.recall

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        shares, most = BlockShares(inputs), self._longest_list(inputs.kv.capacity)

        def choose(q_blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
            grid = block_lists.Grid(inputs, q_blocks, BLOCK)
            kept, recall = self._heaviest(shares.log2(q_blocks), grid)
            return ranking.true_indices(kept, most), recall

        lists, recall = block_lists.in_slabs(inputs, choose, BLOCK)
        lo, hi = inputs.tile_ranges(BLOCK)
        kept_queries = (recall * (hi - lo)[:, None]).sum(2)
        return [dataclasses.replace(block_lists.select(lists, BLOCK), recalled=kept_queries)]

    def workspace_bytes(self, work: Workload) -> int:
        return block_lists.workspace_bytes(work, BLOCK, self._longest_list(work.kv_len))

    def _longest_list(self, kv_len: int) -> int:
        num_blocks = -(-kv_len // BLOCK)
        return min(max(3, int(self.max_density * num_blocks)), num_blocks)

    def _heaviest(self, log2: jax.Array, grid: block_lists.Grid) -> tuple[jax.Array, jax.Array]:
        """A mask of the blocks to keep, [B, H, Q, key blocks], and their share [B, H, Q]."""
        always = grid.diagonal | grid.first
        levels = jnp.where(grid.visible & ~always, _level(jnp.exp2(log2)), 0)
        levels = jax.lax.optimization_barrier(levels)  # The search reads these, not the scores.
        optional = _share(levels).sum(-1)
        # What the optional blocks must add, and how many of them there may be.
        wanted = optional - (1 - self.recall) if self.recall < 1 else jnp.full_like(optional, 2)
        room = (self.max_density * grid.visible.sum(-1)).astype(jnp.int32) - always.sum(-1)
        room = jnp.broadcast_to(jnp.maximum(room, 0), wanted.shape)

        cut = ranking.best_left_out(levels, wanted, _share, room if self.max_density < 1 else None)
        above, tied = levels > cut, (levels == cut) & (cut > 0)
        held, each = jnp.where(above, _share(levels), 0).sum(-1), _share(cut[..., 0])
        needed = jnp.ceil((wanted - held) / jnp.maximum(each, _LEAST_SHARE))
        num_tied = jnp.clip(needed, 0, jnp.minimum(room - above.sum(-1), tied.sum(-1)))
        kept = always | above | (tied & (ranking.count_before(tied) < num_tied[..., None]))
        return kept, jnp.clip(1 - optional + held + num_tied * each, 0, 1)


def _level(shares: jax.Array) -> jax.Array:
    """The nearest level from 1 on, since 0 stands for no block."""
    above_least = shares.view(jnp.int32) - _LEAST_SHARE.view(np.int32)
    rounded = (above_least + 2 ** (_DROPPED_BITS - 1)) >> _DROPPED_BITS
    return jnp.clip(rounded, 1, 2**16 - 1).astype(jnp.uint16)


def _share(levels: jax.Array) -> jax.Array:
    bits = (levels.astype(jnp.int32) << _DROPPED_BITS) + _LEAST_SHARE.view(np.int32)
    return jnp.where(levels > 0, bits.view(jnp.float32), 0)
