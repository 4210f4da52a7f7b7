"""Mistral, and its MoE model, Mixtral."""

from typing import Any

from flax.core import FrozenDict

from lcattn.models.families.hf_config import (
    Family,
    Fields,
    read_experts,
    read_size,
    read_windows,
)


def _mistral(config: Fields) -> dict[str, Any]:
    return {"windows": read_windows(config, config["sliding_window"])}


def _mixtral(config: Fields) -> dict[str, Any]:
    width = read_size(config, "intermediate_size")
    return _mistral(config) | {"experts": read_experts(config, width=width, normalizes=True)}


_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
FAMILIES = (
    Family("mistral", _mistral, _DEFAULTS | {"sliding_window": 4096}),
    Family(
        "mixtral",
        _mixtral,
        _DEFAULTS | {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        FrozenDict(mlp="block_sparse_moe", gate_proj="w1", up_proj="w3", down_proj="w2"),
    ),
)
