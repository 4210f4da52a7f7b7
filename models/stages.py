"""Pipeline parallelism: which layers each stage holds, and the part of a decoder that it gets."""

import bisect
import copy
from collections.abc import Sequence
from typing import Any

from flax import nnx

from lcattn.models.sharding import Shards

_LAST_MODULES = ("norm", "hyper_connection_mixer", "lm_head")


def balanced(sizes: Sequence[int], count: int) -> list[range]:
    """`count` runs of one or more layers, of which the largest total size is least."""

    def runs(limit: int) -> list[range]:
        starts, total = [0], 0
        for n, size in enumerate(sizes):
            must_start = len(sizes) - n <= count - len(starts)
            if n and (total + size > limit or must_start):
                starts, total = [*starts, n], 0
            total += size
        return list(map(range, starts, [*starts[1:], len(sizes)]))

    limits = range(max(sizes), sum(sizes) + 1)
    return runs(limits[bisect.bisect_left(limits, True, key=lambda x: len(runs(x)) <= count)])


def part_of[M: nnx.Module](model: M, shards: Shards) -> M:
    """A stage's modules, on the same weights, with None for all others."""
    if shards.layers is None:
        return model
    part: Any = copy.copy(model)
    part.layers = nnx.List([x if n in shards.layers else None for n, x in enumerate(part.layers)])
    unused = [] if shards.is_last else [name for name in _LAST_MODULES if name in vars(part)]
    if not shards.is_first and not (shards.is_last and part.lm_head is None):
        unused.append("embed_tokens")
    for name in unused:
        setattr(part, name, nnx.data(None))
    return part


def joined[M: nnx.Module](parts: Sequence[M], shards: Shards) -> M:
    """One decoder for this process's `parts`. Each module stays on the devices of its stage."""
    if not shards.stages:
        return parts[0]
    every: list[Any] = list(parts)
    whole = copy.copy(every[0])
    by_layer = zip(*(part.layers for part in every), strict=True)
    whole.layers = nnx.List([next((x for x in own if x is not None), None) for own in by_layer])
    for name in vars(whole).keys() & _LAST_MODULES:
        setattr(whole, name, nnx.data(getattr(every[-1], name)))
    if whole.embed_tokens is None:
        whole.embed_tokens = nnx.data(every[-1].embed_tokens)
    whole.shards = shards
    return whole
