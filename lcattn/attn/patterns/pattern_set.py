"""Per-head patterns for a whole model, in MInference's file format."""

import dataclasses
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lcattn.attn.patterns import block_sparse, vertical_slash
from lcattn.attn.patterns.bands import a_shape
from lcattn.attn.patterns.base import ArrayPattern, ModelPattern, check_heads
from lcattn.attn.planning.inputs import AttentionInputs, Workload
from lcattn.attn.planning.planner import Selection
from lcattn.checks import whole_number
from lcattn.files import local_path, read_json, writing

VERTICAL_SLASH, _A_SHAPE, _BLOCK_SPARSE = _KINDS = (
    "vertical_and_slash",
    "stream_llm",
    "block_sparse",
)
# MInference runs every block-sparse head with these, whatever numbers its entry holds.
_TOP_K, _BLOCK_SIZE = 100, 64


class HeadPattern(NamedTuple):
    """One head's entry: (verticals, slashes), or (initial, local) for an A-shape."""

    kind: str
    first: int
    second: int
    score: float = 1.0


class LayerPattern(ArrayPattern):
    """One layer of a `PatternSet`: a kind and a budget for each query head."""

    arrays = ("kinds", "firsts", "seconds")

    def __init__(self, heads: Sequence[HeadPattern], max_verticals: int, max_slashes: int) -> None:
        self.kinds = np.array([_KINDS.index(head.kind) for head in heads], np.int32)
        self.firsts = np.array([head.first for head in heads], np.int32)
        self.seconds = np.array([head.second for head in heads], np.int32)
        self.present = tuple(kind for kind in _KINDS if any(h.kind == kind for h in heads))
        self.max_verticals, self._max_slashes = max_verticals, max_slashes

    def check_shape(self, q_len: int, num_q_heads: int) -> None:
        check_heads("the pattern file", len(self.kinds), num_q_heads)

    def select(self, inputs: AttentionInputs) -> list[Selection]:
        firsts, seconds, kinds = map(inputs.per_head, (self.firsts, self.seconds, self.kinds))
        select = {
            VERTICAL_SLASH: lambda: vertical_slash.estimate(
                inputs, firsts, seconds, self.max_verticals, self._max_slashes
            ),
            _A_SHAPE: lambda: a_shape(firsts[:, None], seconds[:, None]),
            _BLOCK_SPARSE: lambda: block_sparse.estimate_top_k(inputs, _TOP_K, _BLOCK_SIZE),
        }
        return [
            dataclasses.replace(select[kind](), heads=kinds == _KINDS.index(kind))
            for kind in self.present
        ]


class PatternSet(ModelPattern):
    """A pattern for every layer and head. `patterns[layer]` is a pattern for `attention`.

    `layers` has the structure of a pattern file: a list with, for each layer, a dict from the
    head's number as a string to `[kind, first budget, second budget, score]`.
    """

    def __init__(self, layers: Any, name: str = "patterns") -> None:
        if not isinstance(layers, list) or not layers:
            raise ValueError(f"{name} must hold a list with one object for each layer")
        self._name = name
        self._layers = [_parse_layer(f"{name}, layer {n}", x) for n, x in enumerate(layers)]
        # One bound for all layers, so that they share a compiled program.
        heads = [head for layer in self._layers for head in layer if head.kind == VERTICAL_SLASH]
        self.max_verticals = max((head.first for head in heads), default=0)
        self._max_slashes = max((head.second for head in heads), default=0)
        self.looks_ahead = bool(heads)
        self.dense_end = any(x.kind != _A_SHAPE for layer in self._layers for x in layer)

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, layer: int) -> LayerPattern:
        return LayerPattern(self._layers[layer], self.max_verticals, self._max_slashes)

    def __iter__(self) -> Iterator[LayerPattern]:
        return (self[layer] for layer in range(len(self)))

    def __repr__(self) -> str:
        return f"PatternSet({Path(self._name).name})"

    def check_model(self, num_layers: int, num_q_heads: int) -> None:
        """Raises ValueError unless there is an entry for exactly each of a model's heads."""
        counts = sorted({len(layer) for layer in self._layers})
        if len(self) != num_layers or counts != [num_q_heads]:
            raise ValueError(
                f"{self._name} has {len(self)} layers of {' or '.join(map(str, counts))} heads, "
                f"but the model has {num_layers} layers of {num_q_heads} query heads; use a file "
                "made for this model, or the Adaptive pattern, which needs none"
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that both `load_patterns` and MInference read."""
        with writing(target := local_path(path)):
            target.write_text(to_json(self) + "\n", encoding="utf-8")

    def for_layer(self, layer: int) -> LayerPattern:
        return self[layer]

    def fingerprint(self) -> str:
        return f"PatternSet({zlib.crc32(to_json(self).encode()):08x})"

    def workspace_bytes(self, work: Workload) -> int:
        return vertical_slash.workspace_bytes(work, self.max_verticals)


def to_json(patterns: PatternSet) -> str:
    return json.dumps([dict(enumerate(layer)) for layer in patterns._layers])


def as_vllm_runs(patterns: PatternSet) -> PatternSet:
    """Checkpoints ship their files for vLLM, which runs 130 verticals where one says 30."""

    def adjusted(head: HeadPattern) -> HeadPattern:
        return head._replace(first=130) if head[:2] == (VERTICAL_SLASH, 30) else head

    layers = [{str(n): adjusted(x) for n, x in enumerate(layer)} for layer in patterns._layers]
    return PatternSet(layers, patterns._name)


def load_patterns(path: str | os.PathLike[str]) -> PatternSet:
    """Reads an MInference pattern file, such as Qwen's `sparse_attention_config.json`."""
    return PatternSet(read_json(local_path(path), list), name=str(path))


def _parse_layer(where: str, layer: Any) -> list[HeadPattern]:
    if not isinstance(layer, dict) or not layer:
        raise ValueError(f'{where} must be an object like {{"0": ["{VERTICAL_SLASH}", 1000, ...]}}')
    if missing := [n for n in range(len(layer)) if str(n) not in layer]:
        raise ValueError(f'{where} has no head "{missing[0]}"; number the heads from 0 with no gap')
    return [_parse_head(f"{where}, head {n}", layer[str(n)]) for n in range(len(layer))]


def _parse_head(where: str, entry: Any) -> HeadPattern:
    if not isinstance(entry, list | tuple) or len(entry) not in (3, 4) or entry[0] not in _KINDS:
        raise ValueError(
            f"{where} is {entry!r}; write [kind, budget, budget, score], with a kind from "
            + ", ".join(_KINDS)
        )
    kind, first, second, *score = entry
    first = whole_number(f"{where}: first budget", first, 0)
    second = whole_number(f"{where}: second budget", second, int(kind == _A_SHAPE))
    return HeadPattern(kind, first, second, *score)
