"""How a model's layer reaches attention, whether it trains, generates or is analyzed."""

import dataclasses
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from lcattn.attn import backends
from lcattn.attn.api import Lengths, check_kind, check_lengths, check_segment_ids, self_attention
from lcattn.attn.indexer import Index
from lcattn.attn.mla import Expansion
from lcattn.attn.mods.options import ScoreOptions
from lcattn.attn.paged.fp8_cache import KeyStatistics
from lcattn.attn.patterns import Dense, Pattern
from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.attn.positions.rope import QueryScale, Rope, positions_in_segments
from lcattn.attn.recurrent.state_cache import Recurrence
from lcattn.shapes import static

type QKV = tuple[jax.Array, jax.Array, jax.Array]
"""Un-rotated q [B, T, H, D], and k and v [B, T, K, D], for the heads of one device.

In a layer with an `Expansion`, both k and v are its latents.
"""


class LayerAttention(NamedTuple):
    """What a layer declares about its attention on one device."""

    rope: Rope | None
    dual_chunk: DualChunk | None = None
    window: int | None = None
    heads: jax.Array | None = None  # [H]: the model's numbers for this device's query heads
    is_real_head: jax.Array | None = None  # [H]: false for those that pad the device's share
    all_heads: int | None = None
    scale: float | None = None  # `D ** -0.5` by default
    expansion: Expansion | None = None
    key_statistics: KeyStatistics | None = None
    query_scale: QueryScale | None = None
    indexer: Index | None = None  # If there is one, it selects the keys.
    options: ScoreOptions = ScoreOptions()

    def scaled(self, q: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """For q [B, T, H, D], at `positions` or else from 0 on."""
        if self.query_scale is None:
            return q
        return self.query_scale(q, jnp.arange(q.shape[1]) if positions is None else positions)

    def expanded(self, qkv: QKV) -> QKV:
        """With keys and values in place of any latents."""
        return qkv if self.expansion is None else (qkv[0], *self.expansion.expand(qkv[1]))


class AttentionOutput(NamedTuple):
    out: jax.Array  # [B, T, H, D]
    cache: Any = None
    report: Any = None  # arrays for whoever made the context, which gets them from every device


class AttentionContext(Protocol):
    """Where the tokens of a forward pass stand, and what they attend. It is a pytree.

    One that serves recurrent layers also has `recur`, as `WholeSequences` does.
    """

    @property
    def num_tokens(self) -> jax.Array | None:
        """Later tokens of the pass are padding. None means that any may be real."""

    def attend(
        self, qkv: QKV, cache: Any, pattern: Pattern | None, layer: LayerAttention
    ) -> AttentionOutput: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholeSequences:
    """Sequences with no cache, padded on the right past `lens` [B]."""

    lens: Lengths
    segment_ids: jax.Array | None
    backend: str = static()
    num_tokens = None

    @classmethod
    def checked(
        cls,
        x: jax.Array,
        pattern: Pattern | None,
        lens: Lengths,
        segment_ids: ArrayLike | None,
        backend: str,
    ) -> Self:
        """For tokens x [B, T, ...]. The arguments are checked before a layer traces them."""
        check_kind("pattern", pattern, Pattern)
        lens = check_lengths("lens", lens, *x.shape[:2])
        return cls(lens, check_segment_ids(segment_ids, *x.shape[:2]), backend)

    def attend(
        self, qkv: QKV, cache: None, pattern: Pattern | None, layer: LayerAttention
    ) -> AttentionOutput:
        q, k, v = layer.expanded(qkv)
        if layer.indexer is not None:
            if pattern not in (None, Dense()) or self.segment_ids is not None:
                raise ValueError(
                    "this model's indexer picks its keys, in blocks from the start of a row; leave "
                    "out pattern and segment_ids"
                )
            pattern = layer.indexer.of_whole_sequences(backends.for_arrays(self.backend, [q]))
        out = self_attention(
            layer.scaled(q, self._positions),
            k,
            v,
            pattern,
            rope=layer.rope,
            dual_chunk=layer.dual_chunk,
            lens=self.lens,
            segment_ids=self.segment_ids,
            backend=self.backend,
            window=layer.window,
            scale=layer.scale,
            score_options=layer.options,
            heads=layer.heads,
            all_heads=layer.all_heads,
        )
        return AttentionOutput(out)

    def recur(self, inputs: Any, cache: None, net: Recurrence) -> AttentionOutput:
        return AttentionOutput(net.whole(inputs, self.lens, self._positions))

    @property
    def _positions(self) -> jax.Array | None:
        return None if self.segment_ids is None else positions_in_segments(self.segment_ids)
