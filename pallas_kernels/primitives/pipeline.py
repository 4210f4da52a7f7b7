"""A ring of buffers that tiles pass through, and the blocks that are built around one.

A block is either one warpgroup that loads for itself, or on Hopper, two that compute and a third
that loads. The two share every streamed tile, which halves the reads from L2, and the tensor cores
serve one while the other does its arithmetic. All three run the same walk.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives.layouts import Ref
from lcattn.pallas_kernels.primitives.mma_sync import Buffer

type Tiles = Sequence[Ref]

PAIR = "pair"
"""The axis of two blocks that form a cluster."""

_COMPUTE_REGISTERS, _LOADER_REGISTERS = 240, 24


class Ring(NamedTuple):
    """Buffers with an axis of stages, which a loader fills and compute warpgroups drain."""

    buffers: tuple[Buffer, ...]  # They are filled and freed together.
    free: Ref  # [stages]: all have finished reading; None where a warpgroup loads for itself

    @property
    def tiles(self) -> Ref:
        return self.buffers[0].tile

    @property
    def full(self) -> Ref:
        return self.buffers[0].landed

    @property
    def stages(self) -> int:
        return self.tiles.shape[0]

    def at(self, stage: jax.Array | int) -> "Ring":
        return jax.tree.map(lambda ref: ref.at[stage], self)

    def load(self, stage: jax.Array, *sources: Ref, multicast: int = 0) -> None:
        """Fills a stage once it is free. A tile of values may leave out the last features.

        The first `multicast` are the same in both blocks of a pair, and each loads half for both.
        """
        buffers, is_free = self.at(stage)
        plgpu.barrier_wait(is_free)
        for n, ((tile, landed), source) in enumerate(zip(buffers, sources, strict=True)):
            source, axes = source.at[..., : tile.shape[-1]], PAIR if n < multicast else None
            plgpu.copy_gmem_to_smem(source, tile, landed, collective_axes=axes)

    def free_all(self) -> None:
        for stage in range(self.stages):
            plgpu.barrier_arrive(self.free.at[stage])

    def drain(self) -> None:
        """Every barrier phase must be awaited before the block ends."""
        for stage in range(self.stages):
            plgpu.barrier_wait(self.free.at[stage])


class Pipeline(NamedTuple):
    """One warpgroup's view of a ring."""

    ring: Ring
    group: Any = 0  # among those that compute
    only_loads: bool = False
    pieces: int = 1  # With several, a tile's source is a list of equal runs of rows.
    multicast: int = 0

    def run[C](
        self,
        first: jax.Array,
        last: jax.Array,
        carry: C,
        sources: Callable[[jax.Array], Tiles],
        visit: Callable[[jax.Array, Tiles, C], C],
    ) -> C:
        """Visits the steps `[first, last)`, while the next ones load into the other stages."""
        ring, ahead = self.ring, self.ring.stages - 1
        later_fetches = len(ring.buffers) * self.pieces * ahead

        def stage_of(n: jax.Array) -> Ring:
            return ring.at(lax.rem(n, jnp.int32(ring.stages)))

        def load_for_others(n: jax.Array) -> None:
            ring.load(lax.rem(n, jnp.int32(ring.stages)), *sources(n), multicast=self.multicast)

        def shared_step(n: jax.Array, carry: C) -> C:
            buffers, is_free = stage_of(n)
            carry = visit(n, wait_for_all(buffers), carry)
            plgpu.barrier_arrive(is_free)
            return carry

        def fetch(n: jax.Array) -> None:
            buffers, _ = stage_of(n)
            lax.cond(n < last, lambda: fetch_all(buffers, sources(n)), buffers[0].skip_fetch)

        def own_step(n: jax.Array, carry: C) -> C:
            fetch(n + ahead)
            return visit(n, wait_for_all(stage_of(n)[0], later_fetches), carry)

        if self.only_loads:
            pl.loop(first, last)(load_for_others)
            return carry
        if ring.free is not None:
            return lax.fori_loop(first, last, shared_step, carry)
        pl.loop(first, first + ahead)(fetch)
        return lax.fori_loop(first, last, own_step, carry)

    def fetch_once(self, sources: Tiles) -> Tiles:
        """For a block that reads only one set of tiles."""
        buffers = self.ring.at(0).buffers
        fetch_all(buffers, sources)
        return wait_for_all(buffers)


def kernel(
    body: Callable[..., None],
    card: Card,
    *,
    streamed: Sequence[Any],
    groups: int,
    grid: dict[str, int],
    out_type: Any,
    scratch: Any = (),
    reduction_bytes: int = 0,
    pieces: int = 1,
    has_loader: bool = False,
    multicast: int = 0,
) -> Callable[..., Any]:
    """Like `plgpu.kernel`. `body` gets a `Pipeline`, then trees of references for all the rest.

    `streamed` is shared memory with a first axis of stages, and `groups` are those that compute.
    Several always get a loader. One that is alone on its multiprocessor gains from `has_loader`.
    With `multicast`, the grid counts pairs of blocks, which share that many of the buffers.
    """
    stages, is_shared = streamed[0].shape[0], groups > 1
    has_loader |= is_shared
    landed = plgpu.Barrier(num_arrivals=pieces, num_barriers=stages) if card.has_tma else None
    free: Any = plgpu.Barrier(num_arrivals=groups, num_barriers=stages) if has_loader else None
    options: Any = {"num_threads": groups + 1, "thread_name": "group"} if has_loader else {}
    if multicast:
        free = plgpu.ClusterBarrier(
            collective_axes=(PAIR,), num_arrivals=groups, num_barriers=stages
        )
        options |= {"cluster": (2,), "cluster_names": (PAIR,)}

    def in_roles(pipe: Pipeline, *refs: Any) -> None:
        group = lax.axis_index("group")

        @pl.when(group == groups)
        def _() -> None:
            if is_shared:
                plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
            body(pipe._replace(only_loads=True), *refs)
            pipe.ring.drain()

        @pl.when(group < groups)
        def _() -> None:
            if is_shared:
                plgpu.set_max_registers(_COMPUTE_REGISTERS, action="increase")
            pipe.ring.free_all()
            body(pipe._replace(group=group), *refs)

    def launch(*inputs: Any) -> Any:
        leaves, structure = jax.tree.flatten(inputs)

        def block(*refs: Any) -> None:
            *others, ring = refs[len(leaves) :]
            inputs = jax.tree.unflatten(structure, refs[: len(leaves)])
            pipe = Pipeline(ring, pieces=pieces, multicast=multicast)
            (in_roles if has_loader else body)(pipe, *inputs, *others)

        block.__name__ = body.__name__
        return plgpu.kernel(
            block,
            out_type=out_type,
            scratch_types=(*scratch, Ring(tuple(Buffer(x, landed) for x in streamed), free)),
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            # The ring's own barriers order every access to shared memory between warpgroups.
            compiler_params=plgpu.CompilerParams(
                approx_math=True,
                unsafe_no_auto_barriers=is_shared,
                reduction_scratch_bytes=reduction_bytes,
            ),
            **options,
        )(*leaves)

    return launch


def fetch_all(buffers: Sequence[Buffer], sources: Tiles) -> None:
    for buffer, source in zip(buffers, sources, strict=True):
        if not isinstance(source, list):
            buffer.fetch(source, fence=False)
            continue
        for n, piece in enumerate(source):
            rows = pl.ds(n * piece.shape[0], piece.shape[0])
            buffer._replace(tile=buffer.tile.at[rows]).fetch(piece, fence=False)


def wait_for_all(buffers: Sequence[Buffer], later_fetches: int = 0) -> Tiles:
    for buffer in buffers:
        buffer.wait(later_fetches)
    return [buffer.tile for buffer in buffers]
