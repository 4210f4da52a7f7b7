"""A `config.json` for a model that was built in Python, and so has none from Hugging Face."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lcattn.attn.positions import DualChunk
from lcattn.attn.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling

MODEL_TYPE = "lcattn"
DUAL_CHUNK = "lcattn_dual_chunk"
"""The key, in any saved config, for a dual chunk setting that replaces the model's own."""
_SCALINGS = {"linear": LinearScaling, "llama3": Llama3Scaling, "yarn": YarnScaling}


def describe(config: Any) -> dict[str, Any]:
    """A `ModelConfig` as JSON content."""
    fields = dataclasses.asdict(config)
    for name, kind in _SCALINGS.items():
        if isinstance(config.rope.scaling, kind):
            fields["rope"]["scaling"] = {name: fields["rope"]["scaling"]}
    return {"model_type": MODEL_TYPE, **fields}


def describe_dual_chunk(chunks: DualChunk | None) -> dict[str, Any]:
    return {DUAL_CHUNK: chunks and dataclasses.asdict(chunks)}


def translate(content: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `ModelConfig`."""
    fields = {
        name: value for name, value in content.items() if name not in ("model_type", DUAL_CHUNK)
    }
    rope, chunks = fields["rope"], fields["dual_chunk"]
    scalings = (_SCALINGS[name](**x) for name, x in (rope["scaling"] or {}).items())
    return fields | {
        "rope": Rope(rope["theta"], scaling=next(scalings, None)),
        "dual_chunk": chunks and DualChunk(**chunks),
    }
