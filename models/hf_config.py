"""Translates a Hugging Face `config.json` to the fields of `ModelConfig`, or refuses it by name."""

import math
from collections.abc import Container, Mapping
from typing import Any

from lcattn.attn.positions import DualChunk
from lcattn.attn.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from lcattn.checks import real_number, whole_number
from lcattn.models import hf_quantization
from lcattn.models.weight_format import WeightFormats, linear_modules

type _Fields = Mapping[str, Any]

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
)


def translate(config: _Fields) -> dict[str, Any]:
    """The keyword arguments of `ModelConfig`."""
    _refuse_unsupported(config)
    family = config["model_type"]
    config = _FAMILIES[family] | dict(config)
    hidden_size, num_q_heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    rope, max_position = _rope(config)
    attention_bias = family in ("llama", "qwen3", "smollm3") and _switch(config, "attention_bias")
    return {
        "vocab_size": _size(config, "vocab_size"),
        "hidden_size": hidden_size,
        "mlp_size": _size(config, "intermediate_size"),
        "num_layers": _size(config, "num_hidden_layers"),
        "num_q_heads": num_q_heads,
        "num_kv_heads": _size(config, "num_key_value_heads", num_q_heads),
        "head_dim": _size(config, "head_dim", hidden_size // num_q_heads),
        "max_position": max_position,
        "rope": rope,
        "rms_norm_eps": config.get("rms_norm_eps", 1e-6),
        "qkv_bias": family == "qwen2" or attention_bias,
        "out_bias": attention_bias,
        "mlp_bias": family in ("llama", "smollm3") and _switch(config, "mlp_bias"),
        "qk_norm": family == "qwen3",
        "tied_embeddings": _switch(config, "tie_word_embeddings"),
        "windows": _windows(config),
        "no_rope_layers": _no_rope_layers(config),
        "dtype": config.get("dtype") or config.get("torch_dtype") or "float32",
        "weight_formats": _weight_formats(config),
        **_dual_chunk(config),
    }


def _weight_formats(config: _Fields) -> WeightFormats:
    if (schemes := hf_quantization.read(config)) is None:
        return ()
    with_head = not _switch(config, "tie_word_embeddings")
    modules = linear_modules(_size(config, "num_hidden_layers"), with_head=with_head)
    return hf_quantization.formats(schemes.expected, modules)


def _refuse_unsupported(config: _Fields) -> None:
    family = config.get("model_type")
    for key in ("num_experts", "num_local_experts", "n_routed_experts"):
        if config.get(key):
            raise ValueError(
                f"a mixture of experts (model_type={family!r}, {key}={config[key]}) is not "
                "supported; use a dense model"
            )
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


def _size(fields: _Fields, key: str, default: int | None = None) -> int:
    value = default if fields.get(key) is None else fields[key]
    if value is None:
        raise ValueError(f"the config has no {key}, which is required")
    return whole_number(key, value, 1)


def _switch(fields: _Fields, key: str) -> bool:
    if fields.get(key) not in (None, False, True):
        raise ValueError(f"{key}={fields[key]!r} must be true or false")
    return bool(fields.get(key))


def _section(config: _Fields, key: str) -> dict[str, Any]:
    """A nested object, without its null entries."""
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key}={section!r} must be an object")
    return {name: value for name, value in section.items() if value is not None}


def _refuse_unknown(where: str, fields: _Fields, known: tuple[str, ...]) -> None:
    if unknown := sorted(set(fields) - set(known)):
        raise ValueError(f"{where} has {', '.join(unknown)}, which is not supported")


def _rope(config: _Fields) -> tuple[Rope, int]:
    """The rotation, and the longest sequence that it is meant for."""
    current, legacy = _section(config, "rope_parameters"), _section(config, "rope_scaling")
    # Model cards tell users to add `rope_scaling` to a config, so that block has the last word.
    fields = current | legacy
    named = legacy or current
    kind = named.get("rope_type", named.get("type", "default"))
    if not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise ValueError(f"rope_type={kind!r} is not supported; use one of {', '.join(_ROPE_KEYS)}")
    _refuse_unknown(f"the config's {kind} RoPE", fields, _ANY_ROPE_KEYS + _ROPE_KEYS[kind])
    if (
        partial := fields.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    ) not in (None, 1):
        raise ValueError(f"partial_rotary_factor={partial!r} is not supported; only 1 is")
    theta: Any = fields.get("rope_theta", config.get("rope_theta", 10000.0))
    length = _size(config, "max_position_embeddings")
    if kind == "default":
        return Rope(theta), length

    def number(key: str, default: float | None = None) -> float:
        return real_number(f"{kind} RoPE: {key}", fields.get(key, default))

    trained = _size(fields, "original_max_position_embeddings", length)
    if kind != "linear":  # As in Transformers, a value at the top level comes first.
        trained = _size(config, "original_max_position_embeddings", trained)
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


def _no_rope_layers(config: _Fields) -> tuple[int, ...]:
    if config["model_type"] != "smollm3":
        return ()
    num_layers = _size(config, "num_hidden_layers")
    if (rotates := config.get("no_rope_layers")) is None:  # Despite its name, 1 means RoPE.
        interval = _size(config, "no_rope_layer_interval")
        return tuple(range(interval - 1, num_layers, interval))
    if (
        not isinstance(rotates, list)
        or len(rotates) < num_layers
        or any(x not in (0, 1) for x in rotates)
    ):
        raise ValueError(f"no_rope_layers must list 0 or 1 for each of the {num_layers} layers")
    return tuple(layer for layer in range(num_layers) if not rotates[layer])


def _windows(config: _Fields) -> tuple[int | None, ...]:
    family, num_layers = config["model_type"], _size(config, "num_hidden_layers")
    window = None
    windowed: Container[int] = range(num_layers)
    if family == "mistral":
        window = config["sliding_window"]
    elif family != "llama" and _switch(config, "use_sliding_window"):
        window = config["sliding_window"]
        if family == "smollm3":
            windowed = _no_rope_layers(config)
        else:
            first = whole_number("max_window_layers", config["max_window_layers"], 0)
            windowed = range(first, num_layers)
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


def _dual_chunk(config: _Fields) -> dict[str, Any]:
    if not (fields := _section(config, "dual_chunk_attention_config")):
        return {}
    _refuse_unknown("dual_chunk_attention_config", fields, _DUAL_CHUNK_KEYS)
    if (last_q := fields.get("sparse_attention_last_q", 64)) != 64:
        raise ValueError(f"sparse_attention_last_q={last_q!r} is not supported; only 64 is")
    enabled = "sparse_attention_enabled"
    return {
        "dual_chunk": DualChunk(
            fields.get("chunk_size", 8192),
            fields.get("local_size", 1024),
            fields.get("original_max_position_embeddings", 0),
        ),
        "sparse_enabled": _switch(fields, enabled) if enabled in fields else None,
        "sparse_threshold": fields.get("sparse_attention_threshold", 32768),
    }
