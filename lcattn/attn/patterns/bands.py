"""Patterns that are bands at fixed distances, and need no estimate."""

import dataclasses

import jax

from lcattn.attn.patterns.base import (
    Pattern,
    Window,
)
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.planning.planner import Band, Selection
from lcattn.checks import set_fields, whole_number


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SlidingWindow(Pattern):
    """The last `window` keys, the query's own included, and the first `sinks` keys.

    With RoPE the sinks stand just before the window, as in a cache that has dropped what lay
    between: they are seen from position `min(i, sinks + window - 1)`. With no causal mask, the
    window reaches as far ahead as back, and every key keeps its position.
    """

    window: int
    sinks: int = 0
    causal_only = False

    def __post_init__(self) -> None:
        window = whole_number("window", self.window, 1)
        set_fields(self, window=window, sinks=whole_number("sinks", self.sinks, 0))

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        bands = [Band(farthest=self.window)]
        if self.sinks:
            is_moved = inputs.positions.rope is not None and inputs.causal
            cap = self.sinks + self.window - 1 if is_moved else None
            bands.insert(0, Band(key_limit=self.sinks, nearest=self.window, position_cap=cap))
        return [Selection(bands=tuple(bands))]

    @property
    def decode_pattern(self) -> Pattern:
        return self

    @property
    def cache_window(self) -> Window:
        return Window(self.window, self.sinks)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AShape(Pattern):
    """The first `initial` keys and the last `local` keys, all at their true positions."""

    initial: int = 128
    local: int = 3968
    causal_only = False

    def __post_init__(self) -> None:
        initial = whole_number("initial", self.initial, 0)
        set_fields(self, initial=initial, local=whole_number("local", self.local, 1))

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        return [a_shape(self.initial, self.local)]


def a_shape(initial: int | jax.Array, local: int | jax.Array) -> Selection:
    return Selection(bands=(Band(key_limit=initial, nearest=local), Band(farthest=local)))
