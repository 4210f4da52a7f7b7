"""The probes' matmuls on `mma.sync`."""

import dataclasses
import functools
from typing import Any

import jax
from jax.experimental import pallas as pl

from lcattn.pallas_kernels.attention.common.probes import KeyTile, Score
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives.layouts import Ref, tile_buffer
from lcattn.pallas_kernels.primitives.mma_sync import matmul_transposed

_PART = 64

_MAX_HELD = 192 * 128
"""More features of keys than this would not fit in 99 KiB beside the weights of `line_sums`."""


@dataclasses.dataclass(frozen=True)
class PortableProbes:
    """Keys go through registers to shared memory, and probes straight to registers."""

    card: Card

    def scratch(self, width: int, piece: int, q: jax.Array) -> tuple[Any, ...]:
        head_dim = q.shape[-1]
        num_held = width // _PART if width * head_dim <= _MAX_HELD else 0
        return (tile_buffer((_PART, head_dim), q.dtype),) * num_held

    def hold(self, keys: KeyTile, *scratch: Ref) -> list[Score]:
        pieces_per_part = _PART // keys.piece

        def load(part: int, k_smem: Ref) -> None:
            for n in range(pieces_per_part):
                piece = keys.read(self.card, part * pieces_per_part + n)
                k_smem[pl.ds(n * keys.piece, keys.piece)] = piece

        def reload_and_score(part: int, q: Ref) -> jax.Array:
            def through(k_smem: Ref) -> jax.Array:
                load(part, k_smem)
                return _qk(k_smem, q)

            return pl.run_scoped(through, tile_buffer((_PART, q.shape[1]), q.dtype))

        if not scratch:
            num_parts = len(keys.firsts) // pieces_per_part
            return [functools.partial(reload_and_score, part) for part in range(num_parts)]

        @pl.when(keys.has_keys)
        def _() -> None:
            for part, k_smem in enumerate(scratch):
                load(part, k_smem)

        return [functools.partial(_qk, k_smem) for k_smem in scratch]


def _qk(k_smem: Ref, q: Ref) -> jax.Array:
    return matmul_transposed(q, k_smem, unroll=False, a_in_smem=False)
