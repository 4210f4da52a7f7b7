"""The backward pass's inputs, laid out so that every tile is one copy from inside an array."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from lcattn.pallas_kernels.backward.rows import live_rows
from lcattn.pallas_kernels.common.primitives import ROWS
from lcattn.pallas_kernels.plan import MAX_OVERHANG, PagedKV, State, TilePlan
from lcattn.shapes import pad_axis, round_up, static

MARGIN = MAX_OVERHANG
"""The zeros before and after a sequence's keys."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Operands:
    """Heads lie side by side, T is padded to whole tiles, and all padding is zero."""

    q: jax.Array  # [R, B, T, H * D]
    k: jax.Array  # [B, MARGIN + S + MARGIN, K * D]
    v: jax.Array
    d_out: jax.Array  # [B, T, H * D]
    d_shift: jax.Array  # [B, H, T]: added to the gradient of each of a row's weights
    plan: TilePlan
    head_dim: int = static()
    scale: float = static()

    @classmethod
    def of(
        cls,
        q: jax.Array,
        kv: PagedKV,
        plan: TilePlan,
        scale: float,
        state: State,
        cotangents: State,
    ) -> "Operands":
        # A plan for decode has a single tile, of one row.
        plan = dataclasses.replace(plan, block_q=round_up(plan.block_q, ROWS))
        q_len = plan.segments.shape[2] * plan.block_q
        _, q, d_out, d_shift = live_rows(q, state, cotangents)
        is_real = jnp.arange(kv.page_size) < kv.lens[:, None]

        def with_margins(x: jax.Array) -> jax.Array:
            x = jnp.where(is_real[..., None], x.reshape(*is_real.shape, -1), 0)
            return jnp.pad(x, ((0, 0), (MARGIN, MARGIN), (0, 0)))

        return cls(
            q=pad_axis(q.reshape(*q.shape[:3], -1), 2, q_len),
            k=with_margins(kv.k),
            v=with_margins(kv.v),
            d_out=pad_axis(d_out.reshape(*d_out.shape[:2], -1), 1, q_len),
            d_shift=pad_axis(d_shift.swapaxes(1, 2), 2, q_len),
            plan=plan,
            head_dim=q.shape[-1],
            scale=scale,
        )

    @property
    def num_q_heads(self) -> int:
        return self.q.shape[3] // self.head_dim

    @property
    def num_kv_heads(self) -> int:
        return self.k.shape[2] // self.head_dim

    @property
    def log2_scale(self) -> float:
        return self.scale * math.log2(math.e)
