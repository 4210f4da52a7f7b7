"""At which positions queries and keys meet: plain RoPE, or dual chunk attention."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lcattn.attn.positions.rope import Rope, mix, rotate
from lcattn.checks import set_fields, whole_number
from lcattn.shapes import pad_axis, static


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class DualChunk:
    """Dual chunk attention: no query is rotated further than `chunk_size` from any key.

    Tokens are grouped into chunks of `chunk_size - local_size`. Distances are true within a chunk
    and for at least the nearest `local_size` keys, and are capped beyond. No key is dropped.
    Past `original_max_position` tokens, q and k are each scaled by
    `1 + 0.1 * ln(length / original_max_position)`; 0 turns that scale off.
    """

    chunk_size: int
    local_size: int
    original_max_position: int = 0

    def __post_init__(self) -> None:
        set_fields(
            self,
            chunk_size=whole_number("chunk_size", self.chunk_size, 1, 2**28),
            local_size=whole_number("local_size", self.local_size, 0),
            original_max_position=whole_number(
                "original_max_position", self.original_max_position, 0
            ),
        )
        if self.local_size >= self.chunk_size:
            raise ValueError(
                f"local_size={self.local_size} must be less than chunk_size={self.chunk_size}; "
                "about a sixth of it is usual"
            )

    @property
    def chunk_len(self) -> int:
        """The number of tokens in a chunk."""
        return self.chunk_size - self.local_size


class Rotation(NamedTuple):
    """Queries placed at `seen_from` [B, n], for keys that lie `chunks_back` chunks earlier."""

    seen_from: jax.Array
    chunks_back: jax.Array | int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Positions:
    """Turns token indices [B, n] into rotations of q or k [B, n, heads, D]."""

    rope: Rope | None = static()
    dual_chunk: DualChunk | None = static()
    head_dim: int = static()  # later features are padding, and stay zero
    prompt_lens: jax.Array  # [B]; the whole prompt sets the length scale, from its first step on
    mixes: bool = static(default=False)  # whether a Hadamard matrix follows, for an fp8 cache

    @classmethod
    def of(
        cls, rope: Rope | None, chunks: DualChunk | None, prompt_lens: jax.Array, head_dim: int
    ) -> "Positions":
        """In a layer with no RoPE, all that dual chunk does is its length scale."""
        matters = rope is not None or (chunks is not None and chunks.original_max_position > 0)
        chunks = chunks if matters else None
        return cls(rope=rope, dual_chunk=chunks, head_dim=head_dim, prompt_lens=prompt_lens)

    def rotate_keys(self, k: jax.Array, index: jax.Array) -> jax.Array:
        """Keys are rotated once, whichever query reads them."""
        chunks = self.dual_chunk
        position = index if chunks is None else index % chunks.chunk_len
        return self._mixed(self._rotate(k, position, index))

    def rotate_queries(
        self, q: jax.Array, index: jax.Array, rotations: Iterable[Rotation]
    ) -> jax.Array:
        """Each rotation of tokens `index`, on a new first axis."""
        rotated = [self._rotate(q, self._position(x), index) for x in rotations]
        return self._mixed(jnp.stack(rotated))

    def rotate_probes(self, q: jax.Array, index: jax.Array, chunks_back: int) -> jax.Array:
        """Rotates queries for pattern estimation.

        These positions are not capped. They advance with the query in every chunk, which keeps
        diagonals visible.
        """
        if self.dual_chunk is None:
            return self._mixed(self._rotate(q, index, index))
        chunk_len = self.dual_chunk.chunk_len
        shift = (0, chunk_len, self.dual_chunk.chunk_size)[chunks_back]
        return self._mixed(self._rotate(q, index % chunk_len + shift, index))

    def _position(self, rotation: Rotation) -> jax.Array:
        seen_from, chunks_back = rotation
        if self.dual_chunk is None:
            return seen_from
        chunk_len, cap = self.dual_chunk.chunk_len, self.dual_chunk.chunk_size
        intra = seen_from % chunk_len
        successive = jnp.minimum(intra + chunk_len, cap)
        inter = min(2 * chunk_len - 1, cap)
        return jnp.where(chunks_back >= 2, inter, jnp.where(chunks_back == 1, successive, intra))

    def _mixed(self, x: jax.Array) -> jax.Array:
        return pad_axis(mix(x[..., : self.head_dim]), -1, x.shape[-1]) if self.mixes else x

    def _rotate(self, x: jax.Array, position: jax.Array, index: jax.Array) -> jax.Array:
        return pad_axis(self._turn(x[..., : self.head_dim], position, index), -1, x.shape[-1])

    def _turn(self, x: jax.Array, position: jax.Array, index: jax.Array) -> jax.Array:
        if self.dual_chunk is None or not self.dual_chunk.original_max_position:
            return x if self.rope is None else rotate(x, position, self.rope, 1.0)
        length = jnp.maximum(self.prompt_lens[:, None], index + 1).astype(jnp.float32)
        gain = 1 + 0.1 * jnp.log(jnp.maximum(length / self.dual_chunk.original_max_position, 1))
        if self.rope is None:
            return (x * gain[..., None, None]).astype(x.dtype)
        return rotate(x, position, self.rope, gain)
