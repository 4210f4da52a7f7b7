"""The XLA back end, which runs on any device."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from lcattn.attn.backends.protocol import Tile
from lcattn.attn.backends.xla import backward, forward, probes, query_blocks
from lcattn.pallas_kernels.plan import KEY_ALIGNMENT, State
from lcattn.shapes import round_up


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    name = "xla"
    mma = None

    prefill = staticmethod(forward.prefill)
    prefill_in_fp8 = staticmethod(forward.prefill_in_fp8)
    decode = staticmethod(forward.decode)
    backward = staticmethod(backward.backward)
    block_lse = staticmethod(probes.block_lse)
    line_sums = staticmethod(probes.line_sums)
    best_blocks = staticmethod(query_blocks.best_blocks)
    attend_blocks = staticmethod(query_blocks.attend_blocks)

    def max_decode_heads(self, head_dim: int) -> int:
        return 64

    def max_cascade_heads(self, head_dim: int) -> int:
        return 128

    def padded_head_dim(self, head_dim: int) -> int:
        return head_dim

    def prefill_tile(self, q_len: int, kv_capacity: int) -> Tile:
        return min(q_len, 128), min(round_up(kv_capacity, KEY_ALIGNMENT), 256)

    def decode_tile(self, kv_capacity: int) -> Tile:
        return self.prefill_tile(1, kv_capacity)

    def parallel_walks(self, device: jax.Device) -> int:
        return 0 if device.platform == "cpu" else getattr(device, "core_count", 1)

    def is_batch_invariant(self, device: jax.Device) -> bool:
        # A CPU walks one tile at a time. An accelerator batches their matmuls.
        return device.platform == "cpu"

    def merge(self, outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> State:
        out, lse = forward.merge(jnp.stack(outs), jnp.stack(lses))
        return out.astype(outs[0].dtype), lse


XLA = XlaBackend()
