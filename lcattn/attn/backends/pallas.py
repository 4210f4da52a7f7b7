"""The two back ends of Pallas kernels: Hopper's, and the portable ones."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from lcattn.attn.backends.protocol import Tile
from lcattn.attn.backends.xla import XLA
from lcattn.attn.backends.xla.backward import with_gradient_of
from lcattn.pallas_kernels.attention import merge, query_blocks
from lcattn.pallas_kernels.attention.backward import gradients
from lcattn.pallas_kernels.attention.common import launch, mod_tiles, probes
from lcattn.pallas_kernels.attention.common.launch import Launch
from lcattn.pallas_kernels.attention.decode import transposed
from lcattn.pallas_kernels.attention.hopper import attention as hopper
from lcattn.pallas_kernels.attention.hopper import in_fp8
from lcattn.pallas_kernels.attention.hopper.probes import HopperProbes
from lcattn.pallas_kernels.attention.portable import attention as portable
from lcattn.pallas_kernels.attention.portable.probes import PortableProbes
from lcattn.pallas_kernels.card import Card, multiprocessors
from lcattn.pallas_kernels.indexer import best_blocks as indexer
from lcattn.pallas_kernels.plan import (
    BlockLists,
    Differentiated,
    Fp8Operands,
    IndexQueries,
    PagedKV,
    Probes,
    State,
    TilePlan,
)
from lcattn.pallas_kernels.primitives.layouts import DTYPES, HEAD_DIMS, MAX_NARROW_HEAD, ROWS
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.wgmma import CARD
from lcattn.pallas_kernels.scores import Scoring
from lcattn.shapes import UNBOUNDED, pad_axis, round_up


def obstacle(
    card: Card | None, device: jax.Device, dtype: DTypeLike, head_dim: int, latent_dim: int = 0
) -> str | None:
    """Why no kernel can serve, if none can."""
    if card is None or card.major < 8:
        return f"the kernels need an NVIDIA GPU from Ampere on, not {device.device_kind}"
    return unsupported(dtype, head_dim, latent_dim)


def unsupported(dtype: DTypeLike, head_dim: int, latent_dim: int = 0) -> str | None:
    """Why no kernel takes such heads on any card, if none does."""
    if jnp.dtype(dtype) not in DTYPES:
        return f"the kernels take bfloat16 or float16, not {jnp.dtype(dtype)}"
    if head_dim > HEAD_DIMS[-1]:
        return f"the kernels take head sizes up to {HEAD_DIMS[-1]}, not {head_dim}"
    if latent_dim > HEAD_DIMS[-1] and round_up(latent_dim, 64) != transposed.LATENT_DIM:
        sizes = f"up to {HEAD_DIMS[-1]}, or DeepSeek's {transposed.LATENT_DIM}"
        return f"the kernels take latents of {sizes}, not {latent_dim}"
    return None


class _PallasBackend:
    launch: Launch

    @property
    def probe_matmul(self) -> probes.ProbeMatmul:
        raise NotImplementedError

    @property
    def mma(self) -> Mma:
        raise NotImplementedError

    def padded_head_dim(self, head_dim: int) -> int:
        return round_up(head_dim, HEAD_DIMS[0])

    def max_decode_heads(self, head_dim: int) -> int:
        return ROWS if head_dim <= HEAD_DIMS[-1] else UNBOUNDED

    def is_batch_invariant(self, device: jax.Device) -> bool:
        return True

    def prefill(self, q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring) -> State:
        if _goes_to_xla(kv) or _mods_go_to_xla(plan):
            return XLA.prefill(q, kv, plan, scoring)
        return launch.prefill(self.launch, q, kv, plan, scoring)

    def prefill_in_fp8(self, operands: Fp8Operands, scoring: Scoring, dtype: Any) -> State:
        check_fp8(self.mma)
        is_too_hard = _mods_go_to_xla(operands.plan)
        return (XLA.prefill_in_fp8 if is_too_hard else in_fp8.prefill)(operands, scoring, dtype)

    def decode(self, q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring) -> State:
        if plan.mods.given and (_mods_go_to_xla(plan) or _goes_to_xla(kv)):
            return XLA.decode(q, kv, plan, scoring)
        if transposed.serves(q, kv) and not plan.mods.given:
            return transposed.decode(self.mma, q, kv, plan, scoring)
        return launch.decode(self.launch, q, kv, plan, scoring)

    def backward(
        self,
        inputs: Differentiated,
        kv: PagedKV,
        plan: TilePlan,
        scoring: Scoring,
        state: State,
        cotangents: State,
    ) -> Differentiated:
        arguments = (inputs, kv, plan, scoring, state, cotangents)
        if learns_tables := any(x is not None for x in inputs.tables):
            message = "lcattn's backward pass is XLA's for the gradient of a bias or a score_mod"
            warnings.warn(message, stacklevel=2)
        if learns_tables or _mods_go_to_xla(plan):
            return XLA.backward(*arguments)
        return gradients.gradients(self.mma, *arguments)

    def block_lse(self, queries: Probes, kv: PagedKV) -> jax.Array:
        if _goes_to_xla(kv):
            return XLA.block_lse(queries, kv)
        return probes.block_lse(self.probe_matmul, queries, kv)

    def line_sums(
        self, queries: Probes, kv: PagedKV, lse: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if _goes_to_xla(kv):
            return XLA.line_sums(queries, kv, lse)
        return probes.line_sums(self.probe_matmul, queries, kv, lse)

    def best_blocks(
        self, queries: IndexQueries, keys: PagedKV, count: int
    ) -> tuple[jax.Array, jax.Array]:
        if reason := indexer.obstacle(queries, keys, count):
            warnings.warn(f"lcattn's indexer is XLA's for {reason}", stacklevel=2)
            return XLA.best_blocks(queries, keys, count)
        return indexer.best_blocks(self.mma, queries, keys, count)

    def attend_blocks(
        self, q: jax.Array, kv: PagedKV, lists: BlockLists, scoring: Scoring
    ) -> State:
        in_kernel = functools.partial(query_blocks.attend, self.mma, scoring=scoring)
        in_xla = functools.partial(XLA.attend_blocks, scoring=scoring)
        if reason := query_blocks.obstacle(kv):
            warnings.warn(f"lcattn's QueryBlocks is XLA's for {reason}", stacklevel=2)
            return in_xla(q, kv, lists)
        return with_gradient_of(in_xla, in_kernel, q, kv, lists)

    def merge(self, outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> State:
        if outs[0].shape[-1] > HEAD_DIMS[-1]:  # sums of latents
            return XLA.merge(outs, lses)
        return with_gradient_of(XLA.merge, self._merge, outs, lses)

    def _merge(self, outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> State:
        *shape, head_dim = outs[0].shape
        width = self.padded_head_dim(head_dim)
        rows = [pad_axis(out.reshape(-1, head_dim), 1, width) for out in outs]
        out, lse = merge.merge(rows, [lse.ravel() for lse in lses])
        return out[:, :head_dim].reshape(*shape, head_dim), lse.reshape(shape)


def check_fp8(mma: Mma | None) -> None:
    if mma is not None and not mma.uses_wgmma:
        raise NotImplementedError(
            "attention_dtype='fp8' needs the Hopper kernels, and these are the portable ones, for "
            f"compute capability {mma.card}; leave it at 'auto'"
        )


def _goes_to_xla(kv: PagedKV) -> bool:
    """No kernel reads latents for many queries, or with a list of tiles."""
    if is_absorbed := transposed.holds_latents(kv):
        warnings.warn(
            "lcattn's attention is XLA's for MLA with your pattern, or a decode's mod or blocks",
            stacklevel=2,
        )
    return is_absorbed


def _mods_go_to_xla(plan: TilePlan) -> bool:
    if reason := mod_tiles.obstacle(plan):
        warnings.warn(f"lcattn's attention is XLA's for {reason}", stacklevel=2)
    return bool(reason)


@dataclasses.dataclass(frozen=True)
class HopperBackend(_PallasBackend):
    name = "pallas"
    probe_matmul = HopperProbes()
    mma = Mma(CARD, uses_wgmma=True)

    def launch(
        self, q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring, *, split_keys: bool
    ) -> State:
        if kv.centres is not None and q.shape[-1] > MAX_NARROW_HEAD:  # No room to stage fp8.
            return portable.launch(CARD, q, kv, plan, scoring, split_keys=split_keys)
        return hopper.launch(q, kv, plan, scoring, split_keys=split_keys)

    def max_cascade_heads(self, head_dim: int) -> int:
        return hopper.MAX_ROWS if head_dim <= MAX_NARROW_HEAD else ROWS

    def prefill_tile(self, q_len: int, kv_capacity: int) -> Tile:
        return hopper.prefill_tile(q_len)

    def decode_tile(self, kv_capacity: int) -> Tile:
        return hopper.DECODE_TILE

    def parallel_walks(self, device: jax.Device) -> int:
        return multiprocessors(device)


@dataclasses.dataclass(frozen=True)
class PortableBackend(_PallasBackend):
    card: Card

    name = "pallas-portable"

    @property
    def probe_matmul(self) -> PortableProbes:
        return PortableProbes(self.card)

    @property
    def mma(self) -> Mma:
        return Mma(self.card, uses_wgmma=False)

    def launch(
        self, q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring, *, split_keys: bool
    ) -> State:
        return portable.launch(self.card, q, kv, plan, scoring, split_keys=split_keys)

    def max_cascade_heads(self, head_dim: int) -> int:
        return portable.PortableTiling.choose(
            self.card, 2 * ROWS, self.padded_head_dim(head_dim)
        ).rows

    def prefill_tile(self, q_len: int, kv_capacity: int) -> Tile:
        return portable.PREFILL_TILE

    def decode_tile(self, kv_capacity: int) -> Tile:
        return portable.DECODE_TILE

    def parallel_walks(self, device: jax.Device) -> int:
        return multiprocessors(device) * portable.BLOCKS_PER_MULTIPROCESSOR


HOPPER = HopperBackend()
