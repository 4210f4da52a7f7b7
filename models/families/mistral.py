"""Mistral and Ministral, Mixtral, and Mistral 4, which has DeepSeek's attention and experts."""

from typing import Any

from flax.core import FrozenDict

from lcattn.attn.positions.rope import QueryScale
from lcattn.checks import real_number
from lcattn.models.families.deepseek import read_deepseek_experts, read_mla
from lcattn.models.families.hf_config import (
    Family,
    Fields,
    Wrapper,
    read_experts,
    read_section,
    read_size,
    read_switch,
    read_windows,
    refuse_other,
    rope_fields,
    rope_setting,
)


def _mistral(config: Fields) -> dict[str, Any]:
    return {"windows": read_windows(config, config["sliding_window"])}


def _mixtral(config: Fields) -> dict[str, Any]:
    width = read_size(config, "intermediate_size")
    return _mistral(config) | {"experts": read_experts(config, width=width, normalizes=True)}


def _ministral3(config: Fields) -> dict[str, Any]:
    return _mistral(config) | {"query_scale": _query_scale(config)}


def _mistral4(config: Fields) -> dict[str, Any]:
    refuse_other(config, "n_group", 1)
    fields = read_mla(config, interleaved=read_switch(config, "rope_interleave"))
    share = fields["latent"].rope_dim / fields["head_dim"]
    if (given := rope_setting(config, "partial_rotary_factor")) not in (None, share):
        raise ValueError(
            f"partial_rotary_factor={given!r} must be {share}, that of qk_rope_head_dim"
        )
    experts = read_deepseek_experts(config, has_groups=False, sigmoid_scores=False)
    return fields | {"experts": experts, "query_scale": _query_scale(config)}


def _query_scale(config: Fields) -> QueryScale | None:
    if not config.get("rope_parameters") and not config.get("rope_scaling"):
        raise ValueError(
            f"the config has no rope_parameters, which {config['model_type']} requires"
        )
    fields = rope_fields(config)
    if not (beta := fields.get(key := "llama_4_scaling_beta")):
        return None
    return QueryScale(real_number(key, beta), read_size(fields, "original_max_position_embeddings"))


def with_native_settings(config: Fields, params: Fields) -> dict[str, Any]:
    """Mistral 4's `params.json` may turn off YaRN's softmax scale, which its config cannot say.

    The result says the same to Transformers, which does not read that file.
    """
    text = config.get("text_config") or config
    if text.get("model_type") != "mistral4" or read_section(params, "yarn").get(
        "apply_scale", True
    ):
        return dict(config)
    rope = rope_fields(text) | {"mscale": 0.0, "mscale_all_dim": 0.0, "attention_factor": 1.0}
    own = {key: x for key, x in text.items() if key != "rope_scaling"} | {"rope_parameters": rope}
    return own if text is config else {**config, "text_config": own}


_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_MINISTRAL_3 = {
    "max_position_embeddings": 262144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_MISTRAL_4 = {
    "max_position_embeddings": 1048576,
    "q_lora_rank": 1024,
    "rope_interleave": True,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}
_ROPE_KEYS = ("llama_4_scaling_beta", "max_position_embeddings")

WRAPPERS = (Wrapper("mistral3", "mistral", ties_by_default=True),)
FAMILIES = (
    Family("mistral", _mistral, _DEFAULTS | {"sliding_window": 4096}),
    Family("ministral", _mistral, _DEFAULTS | {"sliding_window": 4096}),
    Family("ministral3", _ministral3, _MINISTRAL_3, rope_keys=_ROPE_KEYS),
    Family(
        "mistral4",
        _mistral4,
        _MISTRAL_4,
        rope_keys=(*_ROPE_KEYS, "partial_rotary_factor"),
        stacks_experts=True,
    ),
    Family(
        "mixtral",
        _mixtral,
        _DEFAULTS | {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        FrozenDict(mlp="block_sparse_moe", gate_proj="w1", up_proj="w3", down_proj="w2"),
    ),
)
