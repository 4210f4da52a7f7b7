"""One attention call, as the patterns and the planner see it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from lcattn.attn.backends.protocol import Backend
from lcattn.attn.mods.options import ScoreOptions
from lcattn.attn.parallel.context_parallel import ONE_DEVICE, ContextParallel
from lcattn.attn.positions.dual_chunk import Positions
from lcattn.pallas_kernels.plan import PagedKV
from lcattn.pallas_kernels.scores import Scoring
from lcattn.shapes import pad_axis, static


class Part(NamedTuple):
    """Where some queries stand in a call whose queries are attended a device at a time."""

    first: jax.Array  # the first one's place among the call's
    q_lens: jax.Array  # [B]: the call's
    last_q: jax.Array  # [B, 64, H, D]: the call's last real queries, and then padding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionInputs:
    """Queries that are the last `q_lens` tokens of their sequences, and the keys so far."""

    q: jax.Array  # [B, T, H, D], not rotated; like the keys and values, it has passed `pad_heads`
    q_lens: jax.Array  # [B]
    kv: PagedKV  # rotated
    positions: Positions
    heads: jax.Array | None = None  # [H]: the global numbers of one device's query heads
    sequences: jax.Array | None = None  # [B]: likewise of its sequences
    segment_ids: jax.Array | None = None  # [B, S]
    part: Part | None = None
    layer: jax.Array | None = None  # its number, where a pattern may ask
    options: ScoreOptions = ScoreOptions()  # noqa: RUF009
    scoring: Scoring = static()
    backend: Backend = static()
    causal: bool = static(default=True)
    in_fp8: bool = static(default=False)  # whether several queries are multiplied in fp8
    window: int | None = static(default=None)  # the layer's own; it limits any pattern
    aligned: bool = static(default=False)  # the first query's index is a multiple of 128
    cp: ContextParallel = static(default=ONE_DEVICE)  # which of the keys this device holds

    @property
    def offsets(self) -> jax.Array:
        """The token index of each sequence's first query, [B]."""
        if self.part is not None:
            return self.kv.lens - self.part.q_lens + self.part.first
        return self.kv.lens - self.q_lens

    @property
    def q_index(self) -> jax.Array:
        """The token index of every query, [B, T]."""
        return self.offsets[:, None] + jnp.arange(self.q.shape[1], dtype=jnp.int32)

    def per_head(self, x: ArrayLike | Sequence[int]) -> jax.Array:
        """This device's entries of a setting that is a scalar, or has a row for each query head."""
        x = jnp.asarray(x)
        return x if self.heads is None or x.ndim == 0 else x[self.heads]

    def own_lists(self, lists: jax.Array, block_size: int) -> jax.Array:
        """These queries' rows of `lists` [..., query blocks, n], if it has all of the call's."""
        count = self.q.shape[1] // block_size
        if self.part is None or lists.shape[-2:-1] != (count * self.cp.count,):
            return lists
        return jax.lax.dynamic_slice_in_dim(lists, self.part.first // block_size, count, -2)

    def tile_ranges(self, block_q: int) -> tuple[jax.Array, jax.Array]:
        """The token indices that each query tile holds, as two arrays [B, query tiles]."""
        lo = self.q_index[:, ::block_q]
        return lo, jnp.clip(self.kv.lens[:, None], lo, lo + block_q)


def pad_heads(backend: Backend, *arrays: jax.Array) -> list[jax.Array]:
    """Pads arrays [..., D] with zeros to one head size that `backend` takes."""
    head_dim = backend.padded_head_dim(max(x.shape[-1] for x in arrays))
    return [pad_axis(x, -1, head_dim) for x in arrays]


class Workload(NamedTuple):
    """The sizes of one attention call on one device."""

    q_len: int
    kv_len: int
    num_q_heads: int
    head_bytes: int  # of one key or value in one head
