"""The walk through rings of buffers.

A block serves one query tile, of one head or of several in turn. Its loader warpgroup and its
compute warpgroups all run `RingWalk.run_in_ring`, so they meet the same tiles in the same order,
and differ only in what they do there.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.pallas_kernels.attention.common.walk import Rotate, Run, Walk
from lcattn.pallas_kernels.plan import KeyRun
from lcattn.pallas_kernels.primitives.layouts import Ref
from lcattn.pallas_kernels.primitives.pipeline import Ring


class Fp8Staging(NamedTuple):
    """Where the tiles of an fp8 cache land. The loader widens them into the rings."""

    k: Ref  # [stages, keys, D]
    v: Ref
    landed: Ref  # [stages]: both have


class Scratch(NamedTuple):
    """A block's shared memory."""

    q: Ring  # a stage has a tile for each compute warpgroup
    k: Ring
    v: Ring
    quantized: Fp8Staging | None
    pieces: Ref  # all pieces of an irregular key tile and its values have landed
    turn: Ref  # [compute warpgroups]: this one may issue its matmuls
    out: Ref | None  # absent where the output can reuse the queries' buffer
    lse: Ref


type VisitTile[C] = Callable[[KeyRun, jax.Array, jax.Array, C], C]
"""Called with the key run, the tile's first key or column, its stage, and the carry."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RingWalk(Walk):
    smem: Scratch
    num_heads: int  # from `head` on; they have one KV head and one plan

    @property
    def stages(self) -> int:
        return self.smem.k.stages

    def stage_after(self, stage: jax.Array) -> jax.Array:
        return jnp.where(stage == self.stages - 1, 0, stage + 1)

    def q_stage(self, head: jax.Array) -> jax.Array | int:
        """Heads take the queries' buffers in turn."""
        stages = self.smem.q.stages
        return 0 if stages == 1 else lax.rem(head, jnp.int32(stages))

    def each_head(self, walk_head: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        """Calls `walk_head(head, stage)`, which returns the stage that the rings have reached."""
        if self.num_heads == 1:
            return walk_head(self.head, jnp.int32(0))
        return lax.fori_loop(self.head, self.head + self.num_heads, walk_head, jnp.int32(0))

    def run_in_ring[C](
        self,
        stage: jax.Array,
        carry: C,
        *,
        rotate: Rotate,
        keys: VisitTile[C],
        columns: VisitTile[C],
    ) -> tuple[jax.Array, jax.Array, C]:
        """Gives each step the next stage. Returns the last rotation, that stage and the carry."""

        def in_turn(visit: VisitTile[C], run: Run, state: tuple) -> tuple:
            def step(n: jax.Array, state: tuple) -> tuple:
                stage, carry = state
                carry = visit(run.key_run, run.start(n), stage, carry)
                return self.stage_after(stage), carry

            return lax.fori_loop(run.first, run.last, step, state)

        rotation, (stage, carry) = self.run(
            (stage, carry),
            rotate=rotate,
            keys=functools.partial(in_turn, keys),
            columns=functools.partial(in_turn, columns),
        )
        return rotation, stage, carry
