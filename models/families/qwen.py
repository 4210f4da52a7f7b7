"""Qwen2 and Qwen2.5, Qwen3, their MoE models, and the text models of their VL releases."""

from typing import Any

from flax.core import FrozenDict

from lcattn.checks import whole_number
from lcattn.models.families.hf_config import (
    Family,
    Fields,
    Wrapper,
    read_attention_bias,
    read_experts,
    read_size,
    read_switch,
    read_windows,
    refuse_other,
)
from lcattn.models.variants import ExpertConfig


def _qwen2(config: Fields) -> dict[str, Any]:
    return {"qkv_bias": True, "windows": _upper_windows(config)}


def _qwen3(config: Fields) -> dict[str, Any]:
    return read_attention_bias(config) | {"qk_norm": True, "windows": _upper_windows(config)}


def _qwen2_moe(config: Fields) -> dict[str, Any]:
    window, edge = _window(config)
    shared_width = read_size(config, "shared_expert_intermediate_size")
    return {
        "qkv_bias": read_switch(config, "qkv_bias"),
        "windows": read_windows(config, window, range(0, edge, 2)),
        "experts": read_qwen_experts(config, shared_width=shared_width, has_shared_gate=True),
    }


def _qwen3_moe(config: Fields) -> dict[str, Any]:
    window = config["sliding_window"] if read_switch(config, "use_sliding_window") else None
    return read_attention_bias(config) | {
        "qk_norm": True,
        "windows": read_windows(config, window),
        "experts": read_qwen_experts(config),
    }


def _qwen3_vl_moe(config: Fields) -> dict[str, Any]:
    refuse_other(config, "norm_topk_prob", True)
    return _qwen3_moe({**config, "norm_topk_prob": True})


def _window(config: Fields) -> tuple[int | None, int]:
    if not read_switch(config, "use_sliding_window"):
        return None, 0
    return config["sliding_window"], whole_number(
        "max_window_layers", config["max_window_layers"], 0
    )


def _upper_windows(config: Fields) -> tuple[int | None, ...]:
    window, edge = _window(config)
    return read_windows(config, window, range(edge, read_size(config, "num_hidden_layers")))


def read_qwen_experts(config: Fields, **settings: Any) -> ExpertConfig:
    step, listed = read_size(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(listed, list) or not all(isinstance(n, int) for n in listed):
        raise ValueError(f"mlp_only_layers={listed!r} must be a list of layers' numbers")
    layers = range(read_size(config, "num_hidden_layers"))
    return read_experts(
        config,
        width=read_size(config, "moe_intermediate_size"),
        dense_layers=tuple(n for n in layers if n in listed or (n + 1) % step),
        normalizes=read_switch(config, "norm_topk_prob"),
        **settings,
    )


_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_VL_2_5 = _DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
_VL_3 = _DEFAULTS | {"rope_theta": 5e5, "max_position_embeddings": 128000}
MROPE_KEYS = ("mrope_section", "mrope_interleaved")
"""They share the frequencies among time, height and width, which are all the same for text."""

FAMILIES = (
    Family("qwen2", _qwen2, _DEFAULTS),
    Family("qwen3", _qwen3, _DEFAULTS | {"head_dim": 128}),
    Family(
        "qwen2_moe",
        _qwen2_moe,
        _DEFAULTS | {"num_key_value_heads": 16, "qkv_bias": True},
        FrozenDict(shared_experts="shared_expert"),
    ),
    Family("qwen3_moe", _qwen3_moe, _DEFAULTS | {"num_key_value_heads": 4}),
    Family("qwen2_5_vl_text", _qwen2, _VL_2_5, rope_keys=MROPE_KEYS),
    Family("qwen3_vl_text", _qwen3, _VL_3 | {"head_dim": 128}, rope_keys=MROPE_KEYS),
    Family("qwen3_vl_moe_text", _qwen3_vl_moe, _VL_3, rope_keys=MROPE_KEYS, stacks_experts=True),
)
WRAPPERS = tuple(Wrapper(x, f"{x}_text") for x in ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"))
