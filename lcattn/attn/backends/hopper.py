"""The back end of the Pallas kernels for Hopper."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from lcattn.attn.backends.protocol import Tile
from lcattn.attn.backends.xla import XLA
from lcattn.pallas_kernels.hopper import attention, merge, primitives, probes
from lcattn.pallas_kernels.plan import State

_MULTIPROCESSORS = 132  # H100 SXM and H200; for programs that are traced with no GPU.


@dataclasses.dataclass(frozen=True)
class HopperBackend:
    name = "pallas"
    max_decode_heads = primitives.ROWS
    max_cascade_heads = attention.MAX_ROWS

    prefill = staticmethod(attention.prefill)
    decode = staticmethod(attention.decode)
    backward = staticmethod(XLA.backward)
    block_lse = staticmethod(probes.block_lse)
    line_sums = staticmethod(probes.line_sums)

    def obstacle(self, device: jax.Device | None, dtype: DTypeLike, head_dim: int) -> str | None:
        capability = str(getattr(device, "compute_capability", ""))
        if device is not None and not capability.startswith("9."):
            return f"the kernels need a Hopper GPU (H100, H200), not {device.device_kind}"
        if jnp.dtype(dtype) not in primitives.DTYPES:
            return f"the kernels take bfloat16 or float16, not {jnp.dtype(dtype)}"
        if head_dim not in primitives.HEAD_DIMS:
            return f"the kernels take head sizes 64 and 128, not {head_dim}"
        return None

    def prefill_tile(self, q_len: int, kv_capacity: int) -> Tile:
        return attention.prefill_tile(q_len)

    def decode_tile(self, kv_capacity: int) -> Tile:
        return attention.DECODE_TILE

    def parallel_walks(self, device: jax.Device) -> int:
        return getattr(device, "core_count", _MULTIPROCESSORS)

    def is_batch_invariant(self, device: jax.Device) -> bool:
        return True

    def merge(self, outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> State:
        return _merge(outs, lses)


@jax.custom_vjp
def _merge(outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> State:
    shape = outs[0].shape
    out, lse = merge.merge([x.reshape(-1, shape[-1]) for x in outs], [x.ravel() for x in lses])
    return out.reshape(shape), lse.reshape(shape[:-1])


_merge.defvjp(
    lambda *states: (_merge(*states), states),
    lambda states, cotangents: jax.vjp(XLA.merge, *states)[1](cotangents),
)

HOPPER = HopperBackend()
