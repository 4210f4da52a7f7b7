"""A `config.json` for a model that was built in Python, and so has none from Hugging Face."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.attn.positions.rope import LinearScaling, Llama3Scaling, QueryScale, Rope, YarnScaling
from lcattn.models.families.registry import find_family, is_built_in
from lcattn.models.quantization.formats import WeightFormat, WeightFormats
from lcattn.models.variants import (
    DeltaNetConfig,
    ExpertConfig,
    IndexerConfig,
    LatentConfig,
    NgramConfig,
    StreamConfig,
)

MODEL_TYPE = "lcattn"
DUAL_CHUNK = "lcattn_dual_chunk"
"""The key, in any saved config, for a dual chunk setting that replaces the model's own."""
WEIGHT_FORMATS = "lcattn_weight_formats"
"""Likewise for the formats of quantized weights, which replace those of `quantization_config`."""
_SCALINGS = {"linear": LinearScaling, "llama3": Llama3Scaling, "yarn": YarnScaling}
_VARIANTS = {
    "experts": ExpertConfig,
    "latent": LatentConfig,
    "recurrent": DeltaNetConfig,
    "query_scale": QueryScale,
    "streams": StreamConfig,
    "indexer": IndexerConfig,
    "ngrams": NgramConfig,
}
_SWITCHES = ("gated_attention", "zero_centred_norms")


def describe(config: Any) -> dict[str, Any]:
    """A `ModelConfig` as JSON content."""
    fields = dataclasses.asdict(dataclasses.replace(config, family=None))
    for name, kind in _SCALINGS.items():
        if isinstance(config.rope.scaling, kind):
            fields["rope"]["scaling"] = {name: fields["rope"]["scaling"]}
    # A batch output holds a hash of this, so a model without them must be described as ever.
    unused = [name for name in (*_VARIANTS, *_SWITCHES) if not fields[name]]
    for name in ("weight_formats", "family", "extras", *unused):
        del fields[name]
    if config.rope.rotary_dim is None:
        del fields["rope"]["rotary_dim"]
    model_type = config.family and config.family.model_type
    if config.experts is not None:
        fields["experts"]["mixtral_names"] = model_type == "mixtral"
    if has_own_family(config):
        fields |= {"family": model_type, "extras": dict(config.extras)}
    return {"model_type": MODEL_TYPE, **fields, **describe_formats(config.weight_formats)}


def has_own_family(config: Any) -> bool:
    return bool(config.extras) or (config.family is not None and not is_built_in(config.family))


def is_past_version_2(config: Any) -> bool:
    """Whether it has a family or a setting that readers of older folders do not know."""
    names = ("recurrent", "query_scale", *_SWITCHES)
    settings = [config.rope.rotary_dim, *(getattr(config, name) for name in names)]
    return has_own_family(config) or any(settings)


def describe_formats(formats: WeightFormats) -> dict[str, Any]:
    return {WEIGHT_FORMATS: {name: dataclasses.asdict(x) for name, x in formats}} if formats else {}


def formats_in(content: Mapping[str, Any]) -> WeightFormats:
    return tuple((name, WeightFormat(**x)) for name, x in content[WEIGHT_FORMATS].items())


def describe_dual_chunk(chunks: DualChunk | None) -> dict[str, Any]:
    return {DUAL_CHUNK: chunks and dataclasses.asdict(chunks)}


def translate(content: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `ModelConfig`."""
    apart = ("model_type", DUAL_CHUNK, WEIGHT_FORMATS)
    fields = {name: value for name, value in content.items() if name not in apart}
    rope, chunks = fields["rope"], fields["dual_chunk"]
    scalings = (_SCALINGS[name](**x) for name, x in (rope["scaling"] or {}).items())
    model_type = fields.get("family")
    if "experts" in fields:  # Two built-in families have names of their own, and are known so.
        fields["experts"] = experts = dict(fields["experts"])
        if experts.pop("mixtral_names"):
            model_type = "mixtral"
        elif experts["has_shared_gate"]:
            model_type = model_type or "qwen2_moe"
    return fields | {
        "family": model_type and find_family(model_type),
        "rope": Rope(
            rope["theta"], scaling=next(scalings, None), rotary_dim=rope.get("rotary_dim")
        ),
        "dual_chunk": chunks and DualChunk(**chunks),
        **{name: kind(**fields[name]) for name, kind in _VARIANTS.items() if name in fields},
    }
