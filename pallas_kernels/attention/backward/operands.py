"""The backward pass's inputs, laid out so that every tile is one copy from inside an array."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.plan import MAX_OVERHANG, PagedKV, State, TilePlan
from lcattn.pallas_kernels.primitives.layouts import MAX_NARROW_HEAD, ROWS, aligned, tile_buffer
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.mma_sync import FEATURES, Buffer
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles, fetch_all, wait_for_all
from lcattn.pallas_kernels.scores import Scoring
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
    # If k and v hold only some pages of each sequence, as this device's stripes:
    places: jax.Array | None  # [pages]: where each lies in them
    pages: jax.Array | None  # and which lies in each place
    page_size: int = static()
    head_dim: int = static()
    scoring: Scoring = static()

    @classmethod
    def of(
        cls,
        q: jax.Array,
        kv: PagedKV,
        plan: TilePlan,
        scoring: Scoring,
        state: State,
        cotangents: State,
    ) -> "Operands":
        # A plan for decode has a single tile, of one row.
        plan = dataclasses.replace(plan, block_q=round_up(plan.block_q, ROWS))
        q_len = plan.key_runs.shape[2] * plan.block_q
        _, q, d_out, d_shift = live_rows(q, state, cotangents)
        keys, places, pages = jnp.arange(kv.page_size), None, None
        if skipped := spare_slots(kv):
            places, count = kv.page_table[0] - 1, (len(kv.k) // kv.page_size - 1) // len(kv.lens)
            pages = jnp.argsort(places)[-count:].astype(jnp.int32)
            keys = (pages[:, None] * kv.page_size + keys).ravel()
        is_real = keys < kv.lens[:, None]

        def with_margins(x: jax.Array) -> jax.Array:
            x = jnp.where(is_real[..., None], x[skipped:].reshape(*is_real.shape, -1), 0)
            return jnp.pad(x, ((0, 0), (MARGIN, MARGIN), (0, 0)))

        return cls(
            q=pad_axis(q.reshape(*q.shape[:3], -1), 2, q_len),
            k=with_margins(kv.k),
            v=with_margins(kv.v),
            d_out=pad_axis(d_out.reshape(*d_out.shape[:2], -1), 1, q_len),
            d_shift=pad_axis(d_shift.swapaxes(1, 2), 2, q_len),
            plan=plan,
            places=places,
            pages=pages,
            page_size=kv.page_size,
            head_dim=q.shape[-1],
            scoring=scoring,
        )

    def place_of(self, key: jax.Array, beside: jax.Array) -> jax.Array:
        """Where `key` lies in k and v, if it is near a key that is there."""
        return MARGIN + self._moved(self.places, key, beside)

    def key_at(self, place: jax.Array) -> jax.Array:
        """For a place counted from the margin's end."""
        return self._moved(self.pages, place, place)

    def _moved(self, table: Any, x: jax.Array, beside: jax.Array) -> jax.Array:
        if table is None:
            return x
        page = lax.div(beside, jnp.int32(self.page_size))
        return x + (table[page] - page) * self.page_size

    @property
    def num_keys(self) -> int:
        return self.k.shape[1] - 2 * MARGIN

    @property
    def num_q_heads(self) -> int:
        return self.q.shape[3] // self.head_dim

    @property
    def num_kv_heads(self) -> int:
        return self.k.shape[2] // self.head_dim


def spare_slots(kv: PagedKV) -> int:
    """`kv` is from `PagedKV.from_dense`, or has stripes behind a page of zeros."""
    return 0 if kv.page_table.shape[1] == 1 else kv.page_size


def live_rows(q: jax.Array, state: State, cotangents: State) -> tuple[jax.Array, ...]:
    """Which rows saw a key, their q and d_out, and what is added to their weights' gradients.

    An empty row passes nothing back, whatever its query and its cotangents hold.
    """
    out, lse = state
    live = lse != -jnp.inf
    q, d_out = (jnp.where(live[..., None], x, 0) for x in (q, cotangents[0]))
    precision = "highest" if out.dtype == jnp.float32 else None
    through_out = jnp.einsum(
        "bthd,bthd->bth", d_out, out, precision=precision, preferred_element_type=jnp.float32
    )
    return live, q, d_out, jnp.where(live, cotangents[1], 0) - through_out


class BackwardTiling(NamedTuple):
    groups: int  # the warpgroups that compute, each for 64 rows
    step: int  # the rows of a streamed tile
    stages: int

    @classmethod
    def choose(cls, mma: Mma, head_dim: int, *, shares: bool, most: int) -> "BackwardTiling":
        """`shares` is whether 128 rows walk alike, and a step has `most` rows or fewer."""
        if head_dim > MAX_NARROW_HEAD:
            step = min(most, ROWS if mma.uses_wgmma else ROWS // 2)
            return cls(
                1, step, 2 if 4 * head_dim * (ROWS + 2 * step) < mma.card.shared_bytes() else 1
            )
        if mma.uses_wgmma and shares:
            return cls(2, most, 4 * ROWS // most)
        # `mma.sync` needs registers for its operands too.
        return cls(1, min(most, ROWS if mma.uses_wgmma or head_dim <= 64 else ROWS // 2), 2)

    @property
    def rows(self) -> int:
        return self.groups * ROWS

    def streamed(self, head_dim: int, dtype: jnp.dtype) -> list[Any]:
        return [tile_buffer((self.stages, self.step, head_dim), dtype)] * 2

    def held(self, mma: Mma, head_dim: int, dtype: jnp.dtype) -> tuple[Buffer, Buffer]:
        landed = plgpu.Barrier(num_barriers=self.groups) if mma.card.has_tma else None
        buffer = Buffer(tile_buffer((self.groups, ROWS, head_dim), dtype), landed)
        return buffer, buffer


def hold(
    pipe: Pipeline, buffers: tuple[Buffer, Buffer], sources: Tiles, *, together: bool = False
) -> Tiles:
    """Loads this warpgroup's own tiles, or those that all hold `together`."""
    own = jax.tree.map(lambda ref: ref.at[0 if together else pipe.group], buffers)
    pl.when(pipe.group == 0 if together else True)(lambda: fetch_all(own, sources))
    return wait_for_all(own)


def features(head: jax.Array, head_dim: int) -> pl.Slice:
    """One head, in an array that has its heads side by side."""
    return aligned(head * head_dim, head_dim, FEATURES)
