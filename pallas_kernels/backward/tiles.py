"""In both kernels a block holds two tiles of its own, and streams pairs of others past them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from lcattn.pallas_kernels.common.primitives import ROWS, aligned
from lcattn.pallas_kernels.portable.primitives import FEATURES, Buffer
from lcattn.pallas_kernels.streams import Machine, Pair, Stream, fetch_all, wait_for_all

_STAGES = 2


def streamed_rows(machine: Machine, head_dim: int) -> int:
    """`mma.sync` needs registers for its operands too."""
    return ROWS if machine.uses_wgmma or head_dim <= 64 else ROWS // 2


class Tiles(NamedTuple):
    """A block's shared memory."""

    held: tuple[Buffer, Buffer]
    stream: Stream

    @classmethod
    def allocate(cls, machine: Machine, head_dim: int, dtype: jnp.dtype) -> "Tiles":
        held = Buffer.allocate(machine.card, (ROWS, head_dim), dtype)
        streamed = jax.ShapeDtypeStruct((streamed_rows(machine, head_dim), head_dim), dtype)
        return cls((held, held), Stream.allocate(machine.card, _STAGES, streamed, streamed))

    def hold(self, sources: Pair) -> Pair:
        fetch_all(self.held, sources)
        return wait_for_all(self.held)


def features(head: jax.Array, head_dim: int) -> pl.Slice:
    """One head, in an array that has its heads side by side."""
    return aligned(head * head_dim, head_dim, FEATURES)
