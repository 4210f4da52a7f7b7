"""What a layer declares about its cache. The engine sizes, allocates and reuses it from this."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from lcattn.attn.backends.protocol import Backend

PAGE_SIZE = 256


class LayerCache(NamedTuple):
    """One layer's pages, end to end. Keys are stored rotated, and in fp8 by a `Fp8Scaling`."""

    k: jax.Array  # [slots, K, D]
    v: jax.Array | None  # None under MLA, where k holds latents
    index_keys: jax.Array | None = None  # [slots / block size, 1, D], for an indexer
    raw_keys: jax.Array | None = None  # [slots, 1, D]: what those are made from
    draft_blocks: jax.Array | None = None  # [rows, 1, n]: all that a step of drafting attends


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """What a layer keeps of each token, and for how long. It holds for any devices and dtype.

    Layers with equal specs form a group, which has one pool of pages and one page table for each
    sequence. Outside attention, a layer's cache is just the tree of arrays that `shapes` gives.
    """

    num_heads: int
    head_dim: int
    has_values: bool = True
    window: int | None = None  # Only this many of the latest tokens are read.
    index: tuple[int, int] | None = None  # an indexer's head size and block size

    def shapes(
        self,
        num_slots: int,
        backend: Backend,
        dtype: DTypeLike,
        tensor_parallel: int = 1,
        sharding: NamedSharding | None = None,
        index_dtype: DTypeLike | None = None,
    ) -> LayerCache:
        """One device's arrays or, with a `sharding`, all devices' side by side along the heads."""
        num_heads = -(-self.num_heads // tensor_parallel)
        num_heads *= 1 if sharding is None else sharding.mesh.size
        shape = (num_slots, num_heads, backend.padded_head_dim(self.head_dim))
        array: Any = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
        if self.index is None:
            return LayerCache(k=array, v=array if self.has_values else None)
        (size, block_size), count = self.index, 1 if sharding is None else sharding.mesh.size
        shapes = [(num_slots // block_size, count, size), (num_slots, count, size)]
        index: Any = [
            jax.ShapeDtypeStruct(x, index_dtype or dtype, sharding=sharding) for x in shapes
        ]
        return LayerCache(array, array, index[0], index[1])
