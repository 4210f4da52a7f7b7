"""The families of models that can be loaded, by the `model_type` of their configs."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx
from flax.core import FrozenDict

from lcattn.models.families import deepseek, llama, mistral, qwen, qwen4, qwen_hybrid
from lcattn.models.families.hf_config import Family, Fields

_BUILT_IN = {
    family.model_type: family
    for module in (qwen, qwen_hybrid, qwen4, mistral, llama, deepseek)
    for family in module.FAMILIES
}
_families = dict(_BUILT_IN)
_WRAPPERS = {
    x.model_type: x for module in (qwen, qwen_hybrid, qwen4, mistral) for x in module.WRAPPERS
}


def is_wrapped(config: Fields) -> bool:
    """Whether it is the config of a model that takes images too."""
    return isinstance(name := config.get("model_type"), str) and name in _WRAPPERS


def text_config(config: Fields) -> Fields:
    """The config of the text model alone."""
    return _WRAPPERS[config["model_type"]].text_config(config) if is_wrapped(config) else config


def find_family(model_type: Any) -> Family:
    if not isinstance(model_type, str) or model_type not in _families:
        raise ValueError(
            f"model_type={model_type!r} is not supported; use one of "
            f"{', '.join([*_families, *_WRAPPERS])}, or add it with lcattn.models.register_family"
        )
    return _families[model_type]


def is_built_in(family: Family) -> bool:
    return family.model_type in _BUILT_IN


def is_registered(model_type: Any) -> bool:
    """Whether a user has added it."""
    return model_type in _families and model_type not in _BUILT_IN


def register_family(
    model_type: str,
    *,
    like: str = "llama",
    read_config: Callable[[Fields], Mapping[str, Any]] = lambda _: {},
    names: Mapping[str, str] | None = None,
    layer: type[nnx.Module] | None = None,
    decoder: type[nnx.Module] | None = None,
) -> None:
    """Lets checkpoints of `model_type` load in this process. A second call replaces the first.

    Args:
        like: the family that it takes everything else from.
        read_config: given the content of a `config.json`, returns the fields of `ModelConfig` that
            differ. Settings of the family's own go in its `extras`.
        names: the checkpoint's words for those in a tensor's path, such as `{"mlp": "ffn"}`.
        layer: a subclass of `DecoderLayer`, built as `layer(config, number, rngs=rngs)`.
        decoder: a subclass of `Decoder`, which may override `embed` and `logits`.
    """
    if not isinstance(model_type, str) or model_type in (*_BUILT_IN, *_WRAPPERS, "lcattn"):
        raise ValueError(f"model_type={model_type!r} must be a string that lcattn does not use")
    for name, kind in (("layer", layer), ("decoder", decoder)):
        if kind is not None and not (isinstance(kind, type) and issubclass(kind, nnx.Module)):
            raise ValueError(f"{name}={kind!r} must be a class of Flax NNX module")
    base = find_family(like)
    _families[model_type] = dataclasses.replace(
        base,
        model_type=model_type,
        read_config=lambda config: {**base.read_config(config), **read_config(config)},
        names=FrozenDict({**base.names, **(names or {})}),
        layer=layer or base.layer,
        decoder=decoder or base.decoder,
    )
