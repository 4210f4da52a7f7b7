"""The block-sparse pattern that sizes each list by the attention that it holds."""

import dataclasses

import jax
import jax.numpy as jnp

from lcattn.attn.patterns import block_lists
from lcattn.attn.patterns.base import Dense, Pattern
from lcattn.attn.patterns.block_shares import BLOCK, BlockShares
from lcattn.attn.planning import ranking
from lcattn.attn.planning.inputs import AttentionInputs, Workload
from lcattn.attn.planning.planner import Selection
from lcattn.checks import real_number, set_fields

# A share from 2 ** -32 to 1 is kept as a 16-bit logarithm, which is quick to rank.
_OCTAVES, _LEVELS_PER_OCTAVE = 32, 2047


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Adaptive(Pattern):
    """For each block of 128 queries, the fewest key blocks that hold `recall` of its attention.

    The attention is estimated from a sample of that block's own queries. No query block takes more
    than `max_density` of the key blocks that it could see, though it always keeps its diagonal and
    the first block. In a model, a layer with no RoPE keeps all that `max_density` allows.
    """

    recall: float = 0.9995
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

    def without_rope(self) -> Pattern:
        # In such a layer single tokens look far back, and a sample of the queries misses them.
        return Dense() if self.max_density == 1 else dataclasses.replace(self, recall=1.0)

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
        levels = jnp.clip(jnp.round((log2 + _OCTAVES) * _LEVELS_PER_OCTAVE), 1, 2**16 - 1)
        levels = jnp.where(grid.visible & ~always, levels, 0).astype(jnp.uint16)
        levels = jax.lax.optimization_barrier(levels)  # The search reads these, not the scores.
        optional = _share(levels).sum(-1)
        # What the optional blocks must add, and how many of them there may be.
        wanted = optional - (1 - self.recall) if self.recall < 1 else jnp.full_like(optional, 2)
        room = (self.max_density * grid.visible.sum(-1)).astype(jnp.int32) - always.sum(-1)
        room = jnp.broadcast_to(jnp.maximum(room, 0), wanted.shape)

        cut = ranking.best_left_out(levels, wanted, _share, room if self.max_density < 1 else None)
        above, tied = levels > cut, (levels == cut) & (cut > 0)
        held, each = jnp.where(above, _share(levels), 0).sum(-1), _share(cut[..., 0])
        needed = jnp.ceil((wanted - held) / jnp.maximum(each, 2.0**-_OCTAVES))
        num_tied = jnp.clip(needed, 0, jnp.minimum(room - above.sum(-1), tied.sum(-1)))
        kept = always | above | (tied & (ranking.count_before(tied) < num_tied[..., None]))
        return kept, jnp.clip(1 - optional + held + num_tied * each, 0, 1)


def _share(levels: jax.Array) -> jax.Array:
    log2 = levels.astype(jnp.float32) * (1 / _LEVELS_PER_OCTAVE) - _OCTAVES
    return jnp.where(levels > 0, jnp.exp2(log2), 0)
