"""The block-sparse pattern that sizes each list by the attention that it holds."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.inputs import AttentionInputs
from lcattn.attn.patterns import block_lists, probes
from lcattn.attn.patterns.base import (
    Pattern,
    Workload,
)
from lcattn.attn.planner import Selection
from lcattn.checks import real_number, set_fields
from lcattn.pallas_kernels.plan import PROBE_BLOCK

_SAMPLES = 8
"""The queries of each block that `Adaptive` consults."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Adaptive(Pattern):
    """For each block of 128 queries, the fewest key blocks that hold `recall` of its attention.

    The attention is measured on a sample of that block's own queries. No query block takes more
    than `max_density` of the key blocks that it could see, though it always keeps its diagonal.
    """

    recall: float = 0.95
    max_density: float = 1.0

    def __post_init__(self) -> None:
        set_fields(
            self,
            recall=real_number("recall", self.recall, at_most=1),
            max_density=real_number("max_density", self.max_density, at_most=1),
        )

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        return [_estimate(inputs, self.recall, self.max_density)]

    def workspace_bytes(self, work: Workload) -> int:
        return block_lists.workspace_bytes(work, PROBE_BLOCK)


def _estimate(inputs: AttentionInputs, recall: float, max_density: float) -> Selection:
    """The fewest key blocks that hold `recall` of the attention of sampled queries."""
    size = PROBE_BLOCK
    most = max(2, int(max_density * -(-inputs.kv.capacity // size)))

    def choose(q_blocks: jax.Array) -> jax.Array:
        # The samples spread evenly over the block's real queries. Their phase changes from one
        # to the next, so that text with a period cannot hide from them.
        filled = jnp.clip(inputs.q_lens[:, None] - q_blocks * size, 1, size)[..., None]
        n, stride = jnp.arange(_SAMPLES), size // _SAMPLES
        rows = q_blocks[:, None] * size + (n * stride + 3 * n % stride) * filled // size
        mass = probes.block_mass(inputs, rows.reshape(len(rows), -1), _SAMPLES)
        order, mass, grid = block_lists.rank(inputs, q_blocks, mass, size)
        left = lax.cumsum(mass, axis=3, reverse=True)
        visible = grid.visible.sum(-1)
        count = visible if recall == 1 else (left > (1 - recall) * left[..., :1]).sum(-1)
        count = jnp.minimum(count, (max_density * visible).astype(jnp.int32))
        return block_lists.take(order, jnp.maximum(count, grid.diagonal.sum(-1)), most)

    return block_lists.select(
        block_lists.in_slabs(inputs, choose, size, floats_per_block=_SAMPLES), size
    )
