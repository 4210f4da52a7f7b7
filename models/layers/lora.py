"""Finds the `nnx.LoRA` modules that a user has wrapped a decoder's matrices in."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from lcattn.models.decoder import Decoder
from lcattn.models.layers.linear import wrapped_linear

type Adapters = Mapping[str, nnx.LoRA]
"""By their paths, as in `layers.0.mlp.up_proj`."""


def split(model: Decoder) -> tuple[Decoder, Adapters]:
    """The decoder without its adapters, on the same weights, and the adapters."""
    plain = nnx.clone(model)
    adapters = {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(plain)
        if type(node) is nnx.LoRA
    }
    for path, adapter in adapters.items():
        _replace(plain, path, wrapped_linear(adapter))
    return plain, adapters


def _find(node: Any, names: list[str]) -> nnx.Module:
    for name in names:
        node = node[int(name)] if name.isdigit() else getattr(node, name)
    return node


def _replace(model: Decoder, path: str, module: nnx.Module) -> None:
    *parents, name = path.split(".")
    setattr(_find(model, parents), name, module)
