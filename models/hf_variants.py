"""Reads a Hugging Face config's experts and latent attention, or refuses them by name."""

import math
from typing import Any

from lcattn.attn.positions.rope import Rope
from lcattn.checks import real_number, whole_number
from lcattn.models.families.hf_fields import (
    Fields,
    read_section,
    read_size,
    read_switch,
    refuse_other,
)
from lcattn.models.variants import ExpertConfig, LatentConfig

_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")
_DEEPSEEK = ("deepseek_v2", "deepseek_v3")


def experts(config: Fields) -> ExpertConfig | None:
    readers = {"mixtral": _mixtral, "qwen2_moe": _qwen, "qwen3_moe": _qwen}
    readers |= dict.fromkeys(_DEEPSEEK, _deepseek)
    family = config["model_type"]
    key = next((key for key in _COUNTS if config.get(key)), None)
    if family in readers:
        return ExpertConfig(
            num_experts=read_size(config, key or "num_experts"),
            top_k=read_size(config, "num_experts_per_tok"),
            **readers[family](config),
        )
    if key is not None:
        raise ValueError(
            f"{key}={config[key]!r} makes a mixture of experts, and model_type={family!r} has "
            f"none; use one of {', '.join(readers)}"
        )
    return None


def latent_attention(config: Fields, rope: Rope) -> dict[str, Any]:
    """The keyword arguments of `ModelConfig` that it sets."""
    if config["model_type"] not in _DEEPSEEK:
        return {}
    refuse_other(config, "num_key_value_heads", config["num_attention_heads"])
    scaling = read_section(config, "rope_parameters") | read_section(config, "rope_scaling")
    gain = 1.0
    if rope.scaling is not None and scaling.get("mscale_all_dim"):
        mscale = real_number("mscale_all_dim", scaling["mscale_all_dim"])
        gain += 0.1 * mscale * math.log(max(rope.scaling.factor, 1))
    latent = LatentConfig(
        rank=read_size(config, "kv_lora_rank"),
        rope_dim=read_size(config, "qk_rope_head_dim"),
        value_dim=read_size(config, "v_head_dim"),
        q_rank=None if config["q_lora_rank"] is None else read_size(config, "q_lora_rank"),
        interleaved=config["model_type"] == "deepseek_v2" or read_switch(config, "rope_interleave"),
        score_gain=gain**2,
    )
    return {"latent": latent, "head_dim": read_size(config, "qk_nope_head_dim") + latent.rope_dim}


def draft_layers(config: Fields) -> range:
    """The numbers of the layers that predict further tokens, which a checkpoint may also hold."""
    if config["model_type"] != "deepseek_v3":
        return range(0)
    key = "num_nextn_predict_layers"
    count = whole_number(key, config.get(key, config.get("num_mtp_layers", 1)) or 0, 0)
    return range(config["num_hidden_layers"], config["num_hidden_layers"] + count)


def _mixtral(config: Fields) -> dict[str, Any]:
    width = read_size(config, "intermediate_size")
    return {"width": width, "normalizes": True, "mixtral_names": True}


def _qwen(config: Fields) -> dict[str, Any]:
    step, listed = read_size(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(listed, list) or not all(isinstance(n, int) for n in listed):
        raise ValueError(f"mlp_only_layers={listed!r} must be a list of layers' numbers")
    layers = range(read_size(config, "num_hidden_layers"))
    shares = config["model_type"] == "qwen2_moe"
    return {
        "width": read_size(config, "moe_intermediate_size"),
        "dense_layers": tuple(n for n in layers if n in listed or (n + 1) % step),
        "shared_width": read_size(config, "shared_expert_intermediate_size") if shares else 0,
        "has_shared_gate": shares,
        "normalizes": read_switch(config, "norm_topk_prob"),
    }


def _deepseek(config: Fields) -> dict[str, Any]:
    is_v3 = config["model_type"] == "deepseek_v3"
    refuse_other(config, "moe_layer_freq", 1)
    if is_v3:
        refuse_other(config, "scoring_func", "sigmoid")
        refuse_other(config, "topk_method", "noaux_tc")
    else:
        refuse_other(config, "scoring_func", "softmax")
        refuse_other(config, "topk_method", "greedy", "group_limited_greedy")
        refuse_other(config, "norm_topk_prob", False)  # Transformers ignores it, and vLLM does not.
    has_groups = is_v3 or config.get("topk_method") == "group_limited_greedy"
    width = read_size(config, "moe_intermediate_size")
    num_dense = whole_number("first_k_dense_replace", config.get("first_k_dense_replace") or 0, 0)
    scale = config.get("routed_scaling_factor", 1)
    return {
        "width": width,
        "dense_layers": tuple(range(min(num_dense, read_size(config, "num_hidden_layers")))),
        "shared_width": width
        * whole_number("n_shared_experts", config["n_shared_experts"] or 0, 0),
        "sigmoid_scores": is_v3,
        "num_groups": read_size(config, "n_group") if has_groups else 1,
        "top_groups": read_size(config, "topk_group") if has_groups else 1,
        "normalizes": read_switch(config, "norm_topk_prob"),
        "scale": real_number("routed_scaling_factor", scale),
    }
