"""`Mixed`: patterns that differ between layers, or between prefill and decode."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lcattn.attn.patterns.bands import AShape, SlidingWindow
from lcattn.attn.patterns.base import Dense, InLayer, ModelPattern, Pattern
from lcattn.attn.planning.inputs import Workload


@jax.tree_util.register_static
class Mixed(ModelPattern):
    """`prefill` attends a model's prompts, and `decode` the tokens after them.

    Each is a pattern, or a list with one for each layer. By default, a layer decodes as its prefill
    pattern would alone. At decode, each query is a block of its own. A layer's own window still
    limits every pattern, and the cache frees no other keys.
    """

    def __init__(
        self,
        prefill: Pattern | Sequence[Pattern] = Dense(),  # noqa: B008
        decode: Pattern | Sequence[Pattern] | None = None,
    ) -> None:
        self._prefill = _as_tuple("prefill", prefill)
        own: Any = [x.decode_pattern for x in self._prefill]
        self._decode = _as_tuple("decode", own if decode is None else decode)
        self._per_query = False
        if ahead := [x for x in self._decode if x.looks_ahead]:
            raise ValueError(
                f"{ahead[0]} chooses for a whole prompt at once, and so cannot decode; use "
                "Adaptive, BlockSparse, a window or a pattern of your own"
            )
        self.looks_ahead = any(x.looks_ahead for x in self._prefill)
        self.dense_end = any(x.dense_end for x in self._prefill)
        if any(definitions := tuple(x.definition for x in self._all)):
            self.definition = hash(definitions)

    def as_it_stands(self) -> ModelPattern:
        if not self.definition:
            return self
        return Mixed(*([x.as_it_stands() for x in own] for own in (self._prefill, self._decode)))

    def for_layer(self, layer: int) -> Pattern:
        own = self._prefill[layer % len(self._prefill)]
        is_band = type(own) in (SlidingWindow, AShape)
        per_query = self._per_query and not is_band
        return own if own == Dense() else InLayer(own, np.int32(layer), per_query)

    def check_model(self, num_layers: int, num_q_heads: int) -> None:
        for patterns in (self._prefill, self._decode):
            if len(patterns) not in (1, num_layers):
                raise ValueError(
                    f"Mixed has a list of {len(patterns)} patterns, and the model has {num_layers} "
                    "layers; give one for each, the recurrent ones included"
                )
        for pattern in self._all:
            pattern.check_model(num_layers, num_q_heads)

    def fingerprint(self) -> str:
        parts = [[x.fingerprint() for x in own] for own in (self._prefill, self._decode)]
        return f"Mixed({zlib.crc32(repr(parts).encode()):08x})"

    @functools.cached_property
    def decode_pattern(self) -> ModelPattern:
        if all(x == Dense() for x in self._decode):
            return Dense()
        decoding = Mixed(self._decode, self._decode)
        decoding._per_query = True
        return decoding

    @property
    def is_sparse(self) -> bool:
        return not self._per_query and any(x.is_sparse for x in self._prefill)

    @property
    def is_built_in(self) -> bool:
        return all(x.is_built_in for x in self._all)

    def workspace_bytes(self, work: Workload) -> int:
        return max(x.workspace_bytes(work) for x in self._all)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mixed) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        names = (" | ".join(dict.fromkeys(map(str, x))) for x in (self._prefill, self._decode))
        return "Mixed({}, decode={})".format(*names)

    @property
    def _all(self) -> tuple[Pattern, ...]:
        return self._prefill + self._decode

    @property
    def _key(self) -> tuple[str, bool]:
        return self._keys_of_parts, self._per_query

    @functools.cached_property
    def _keys_of_parts(self) -> str:
        return repr([[x.cache_key() for x in own] for own in (self._prefill, self._decode)])


def _as_tuple(name: str, given: Pattern | Sequence[Pattern]) -> tuple[Pattern, ...]:
    patterns = tuple(given) if isinstance(given, Sequence) else (given,)
    if not patterns or not all(isinstance(x, Pattern) for x in patterns):
        raise ValueError(
            f"{name}={given!r:.80} must be a pattern such as lcattn.Dense(), or a list with one "
            "for each layer"
        )
    return patterns
