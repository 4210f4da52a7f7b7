"""Translates a Hugging Face `config.json` to the fields of `ModelConfig`, or refuses it by name."""

import math
from collections.abc import Container
from typing import Any

from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.attn.positions.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from lcattn.checks import real_number, whole_number
from lcattn.models import hf_variants
from lcattn.models.families.hf_fields import (
    Fields,
    read_section,
    read_size,
    read_switch,
    refuse_unknown,
)

DUAL_CHUNK, INLINE_PATTERNS = "dual_chunk_attention_config", "sparse_attention_config"

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_FAMILIES: dict[str, dict[str, Any]] = {  # What Transformers assumes where a key is absent.
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "mistral": {
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
    },
    "llama": {"max_position_embeddings": 2048},
    "smollm3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "sliding_window": None,
        "no_rope_layer_interval": 4,
    },
    "qwen2_moe": _QWEN | {"num_key_value_heads": 16, "qkv_bias": True},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4},
    "mixtral": {
        "max_position_embeddings": 131072,
        "sliding_window": None,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
    },
    "deepseek_v2": {"max_position_embeddings": 2048, "q_lora_rank": 1536, "n_shared_experts": 2},
    "deepseek_v3": {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate", "finetuned", "attn_factor"),
    ),
}
_ANY_ROPE_KEYS = (
    *("type", "rope_type", "rope_theta"),
    *("original_max_position_embeddings", "partial_rotary_factor"),
)
_DUAL_CHUNK_KEYS = (
    *("chunk_size", "local_size", "original_max_position_embeddings"),
    *("sparse_attention_enabled", "sparse_attention_threshold", "sparse_attention_last_q"),
    INLINE_PATTERNS,
)


def translate(config: Fields) -> dict[str, Any]:
    """The keyword arguments of `ModelConfig`."""
    _refuse_unsupported(config)
    family = config["model_type"]
    config = _FAMILIES[family] | dict(config)
    hidden_size, num_q_heads = (
        read_size(config, "hidden_size"),
        read_size(config, "num_attention_heads"),
    )
    rope, max_position = _rope(config)
    is_qwen2, is_qwen3 = family in ("qwen2", "qwen2_moe"), family in ("qwen3", "qwen3_moe")
    has_no_switch = is_qwen2 or family in ("mistral", "mixtral")
    attention_bias = not has_no_switch and read_switch(config, "attention_bias")
    qkv_bias = family == "qwen2" or (is_qwen2 and read_switch(config, "qkv_bias"))
    return {
        "vocab_size": read_size(config, "vocab_size"),
        "hidden_size": hidden_size,
        "mlp_size": read_size(config, "intermediate_size"),
        "num_layers": read_size(config, "num_hidden_layers"),
        "num_q_heads": num_q_heads,
        "num_kv_heads": read_size(config, "num_key_value_heads", num_q_heads),
        "head_dim": read_size(config, "head_dim", hidden_size // num_q_heads),
        "max_position": max_position,
        "rope": rope,
        "rms_norm_eps": config.get("rms_norm_eps", 1e-6),
        "qkv_bias": qkv_bias or attention_bias,
        "out_bias": attention_bias,
        "mlp_bias": family in ("llama", "smollm3", "deepseek_v2")
        and read_switch(config, "mlp_bias"),
        "qk_norm": is_qwen3,
        "tied_embeddings": read_switch(config, "tie_word_embeddings"),
        "windows": _windows(config),
        "no_rope_layers": _no_rope_layers(config),
        "dtype": config.get("dtype") or config.get("torch_dtype") or "float32",
        "experts": hf_variants.experts(config),
        **hf_variants.latent_attention(config, rope),
        **_dual_chunk(config),
    }


def _refuse_unsupported(config: Fields) -> None:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise ValueError(
            f"model_type={family!r} is not supported; use one of {', '.join(_FAMILIES)}"
        )
    for name in config.get("architectures") or ():
        if not str(name).endswith("ForCausalLM"):
            raise ValueError(
                f"architecture {name} is not supported; use a ...ForCausalLM checkpoint"
            )
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"hidden_act={config['hidden_act']!r} is not supported; only silu is")
    for key in ("use_mrope", "rope_interleaved", "attn_logit_softcapping"):
        if config.get(key):
            raise ValueError(f"{key}={config[key]!r} is not supported")


def _rope(config: Fields) -> tuple[Rope, int]:
    """The rotation, and the longest sequence that it is meant for."""
    current, legacy = read_section(config, "rope_parameters"), read_section(config, "rope_scaling")
    # Model cards tell users to add `rope_scaling` to a config, so that block has the last word.
    fields = current | legacy
    named = legacy or current
    kind = named.get("rope_type", named.get("type", "default"))
    if not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise ValueError(f"rope_type={kind!r} is not supported; use one of {', '.join(_ROPE_KEYS)}")
    refuse_unknown(f"the config's {kind} RoPE", fields, _ANY_ROPE_KEYS + _ROPE_KEYS[kind])
    if (
        partial := fields.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    ) not in (None, 1):
        raise ValueError(f"partial_rotary_factor={partial!r} is not supported; only 1 is")
    theta: Any = fields.get("rope_theta", config.get("rope_theta", 10000.0))
    length = read_size(config, "max_position_embeddings")
    if kind == "default":
        return Rope(theta), length

    def number(key: str, default: float | None = None) -> float:
        return real_number(f"{kind} RoPE: {key}", fields.get(key, default))

    trained = read_size(fields, "original_max_position_embeddings", length)
    if kind != "linear":  # As in Transformers, a value at the top level comes first.
        trained = read_size(config, "original_max_position_embeddings", trained)
    if kind == "linear":
        stretched = max(length, int(trained * number("factor")))
        return Rope(theta, scaling=LinearScaling(factor=number("factor"))), stretched
    if kind == "llama3":
        numbers = {key: number(key) for key in _ROPE_KEYS[kind]}
        return Rope(theta, scaling=Llama3Scaling(original_max_position=trained, **numbers)), length

    factor = number("factor", length / trained)
    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        gain = (1 + growth * number("mscale")) / (1 + growth * number("mscale_all_dim"))
    scaling = YarnScaling(
        factor=factor,
        original_max_position=trained,
        gain=number("attention_factor", gain) * number("attn_factor", 1),
        beta_fast=number("beta_fast", 32),
        beta_slow=number("beta_slow", 1),
        truncate=bool(fields.get("truncate", True)),
    )
    return Rope(theta, scaling=scaling), max(length, int(trained * factor))


def _no_rope_layers(config: Fields) -> tuple[int, ...]:
    if config["model_type"] != "smollm3":
        return ()
    num_layers = read_size(config, "num_hidden_layers")
    if (rotates := config.get("no_rope_layers")) is None:  # Despite its name, 1 means RoPE.
        interval = read_size(config, "no_rope_layer_interval")
        return tuple(range(interval - 1, num_layers, interval))
    if (
        not isinstance(rotates, list)
        or len(rotates) < num_layers
        or any(x not in (0, 1) for x in rotates)
    ):
        raise ValueError(f"no_rope_layers must list 0 or 1 for each of the {num_layers} layers")
    return tuple(layer for layer in range(num_layers) if not rotates[layer])


def _windows(config: Fields) -> tuple[int | None, ...]:
    family, num_layers = config["model_type"], read_size(config, "num_hidden_layers")
    window = None
    windowed: Container[int] = range(num_layers)
    if family in ("mistral", "mixtral"):
        window = config["sliding_window"]
    elif family.startswith(("qwen", "smollm")) and read_switch(config, "use_sliding_window"):
        window = config["sliding_window"]
        if family == "smollm3":
            windowed = _no_rope_layers(config)
        elif family != "qwen3_moe":
            edge = whole_number("max_window_layers", config["max_window_layers"], 0)
            windowed = range(0, edge, 2) if family == "qwen2_moe" else range(edge, num_layers)
    if (kinds := config.get("layer_types")) is None:
        return tuple(window if layer in windowed else None for layer in range(num_layers))
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        raise ValueError(f"layer_types must list one type for each of the {num_layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise ValueError(
                f"layer type {kind!r} is not supported; use full_attention or sliding_attention"
            )
    if window is None and "sliding_attention" in kinds:
        raise ValueError(
            "layer_types has sliding_attention, but no window is in force; "
            "set sliding_window, and for Qwen use_sliding_window"
        )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _dual_chunk(config: Fields) -> dict[str, Any]:
    if not (fields := read_section(config, DUAL_CHUNK)):
        return {}
    refuse_unknown(DUAL_CHUNK, fields, _DUAL_CHUNK_KEYS)
    if (last_q := fields.get("sparse_attention_last_q", 64)) != 64:
        raise ValueError(f"sparse_attention_last_q={last_q!r} is not supported; only 64 is")
    enabled = "sparse_attention_enabled"
    return {
        "dual_chunk": DualChunk(
            fields.get("chunk_size", 8192),
            fields.get("local_size", 1024),
            fields.get("original_max_position_embeddings", 0),
        ),
        "sparse_enabled": read_switch(fields, enabled) if enabled in fields else None,
        "sparse_threshold": fields.get("sparse_attention_threshold", 32768),
    }
