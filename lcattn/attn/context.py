"""How a model's layer reaches attention, whether it trains, generates or is analyzed."""

import dataclasses
from typing import Any, NamedTuple, Protocol, Self

import jax
from jax.typing import ArrayLike

from lcattn.attn.api import Lengths, check_kind, check_lengths, check_segment_ids, self_attention
from lcattn.attn.mla import Expansion
from lcattn.attn.paged.fp8_cache import KeyStatistics
from lcattn.attn.patterns import Pattern
from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.attn.positions.rope import Rope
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

    def expanded(self, qkv: QKV) -> QKV:
        """With keys and values in place of any latents."""
        return qkv if self.expansion is None else (qkv[0], *self.expansion.expand(qkv[1]))


class AttentionOutput(NamedTuple):
    out: jax.Array  # [B, T, H, D]
    cache: Any = None
    report: Any = None  # arrays for whoever made the context, which gets them from every device


class AttentionContext(Protocol):
    """Where the tokens of a forward pass stand, and what they attend. It is a pytree."""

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
        out = self_attention(
            *layer.expanded(qkv),
            pattern,
            rope=layer.rope,
            dual_chunk=layer.dual_chunk,
            lens=self.lens,
            segment_ids=self.segment_ids,
            backend=self.backend,
            window=layer.window,
            scale=layer.scale,
            heads=layer.heads,
            all_heads=layer.all_heads,
        )
        return AttentionOutput(out)
