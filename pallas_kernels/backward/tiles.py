"""In both kernels a warpgroup holds two tiles of its own, and streams pairs of others past them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.common.primitives import ROWS, aligned, tile_buffer
from lcattn.pallas_kernels.machine import Machine
from lcattn.pallas_kernels.portable.primitives import FEATURES, Buffer
from lcattn.pallas_kernels.streams import Stream, Tiles, fetch_all, wait_for_all


class Tiling(NamedTuple):
    groups: int  # the warpgroups that compute, each for 64 rows
    step: int  # the rows of a streamed tile
    stages: int

    @classmethod
    def choose(cls, machine: Machine, head_dim: int, *, shares: bool, most: int) -> "Tiling":
        """`shares` is whether 128 rows walk alike, and a step has `most` rows or fewer."""
        if machine.uses_wgmma and shares:
            return cls(2, most, 4 * ROWS // most)
        # `mma.sync` needs registers for its operands too.
        return cls(1, min(most, ROWS if machine.uses_wgmma or head_dim <= 64 else ROWS // 2), 2)

    @property
    def rows(self) -> int:
        return self.groups * ROWS

    def streamed(self, head_dim: int, dtype: jnp.dtype) -> list[Any]:
        return [tile_buffer((self.stages, self.step, head_dim), dtype)] * 2

    def held(self, machine: Machine, head_dim: int, dtype: jnp.dtype) -> tuple[Buffer, Buffer]:
        landed = plgpu.Barrier(num_barriers=self.groups) if machine.card.has_tma else None
        buffer = Buffer(tile_buffer((self.groups, ROWS, head_dim), dtype), landed)
        return buffer, buffer


def hold(stream: Stream, buffers: tuple[Buffer, Buffer], sources: Tiles) -> Tiles:
    """Loads this warpgroup's own tiles."""
    own = jax.tree.map(lambda ref: ref.at[stream.group], buffers)
    fetch_all(own, sources)
    return wait_for_all(own)


def features(head: jax.Array, head_dim: int) -> pl.Slice:
    """One head, in an array that has its heads side by side."""
    return aligned(head * head_dim, head_dim, FEATURES)
