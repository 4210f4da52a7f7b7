"""The probes' matmuls on Hopper."""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.attention.common.probes import KeyTile, Score
from lcattn.pallas_kernels.primitives.layouts import Ref, aligned, tile_buffer
from lcattn.pallas_kernels.primitives.wgmma import CARD, matmul_transposed


class HopperProbes:
    """Probes and 16-bit keys come by TMA, and `wgmma` reads both from shared memory."""

    def scratch(self, width: int, piece: int, q: jax.Array) -> tuple[Any, ...]:
        k_smem = tile_buffer((width, q.shape[-1]), q.dtype)
        return k_smem, plgpu.Barrier(), plgpu.Barrier(num_arrivals=width // piece)

    def hold(self, keys: KeyTile, *scratch: Ref) -> list[Score]:
        k_smem, q_landed, k_landed = scratch

        def widen() -> None:
            for n in range(len(keys.firsts)):
                k_smem[pl.ds(n * keys.piece, keys.piece)] = keys.read(CARD, n)

        def copy() -> None:
            for n, first in enumerate(keys.firsts):
                source = keys.k.at[aligned(first, keys.piece, keys.piece), keys.kv_head]
                target = k_smem.at[pl.ds(n * keys.piece, keys.piece)]
                plgpu.copy_gmem_to_smem(source, target, k_landed)
            plgpu.barrier_wait(k_landed)

        pl.when(keys.has_keys)(copy if keys.centres is None else widen)

        def score(q: Ref) -> jax.Array:
            def through(q_smem: Ref) -> jax.Array:
                plgpu.commit_smem()  # Every warp has finished with what this memory held.
                plgpu.copy_gmem_to_smem(q, q_smem, q_landed)
                plgpu.barrier_wait(q_landed)
                return matmul_transposed(q_smem, k_smem)

            return pl.run_scoped(through, tile_buffer(q.shape, q.dtype))

        return [score]
