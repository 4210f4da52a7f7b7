"""DeepSeek-V2 and V3: multi-head latent attention (MLA) and a mixture of experts (MoE)."""

import math
from typing import Any

from lcattn.checks import real_number, whole_number
from lcattn.models.families.hf_config import (
    Family,
    Fields,
    read_attention_bias,
    read_experts,
    read_rope,
    read_size,
    read_switch,
    refuse_other,
    rope_fields,
)
from lcattn.models.variants import ExpertConfig, LatentConfig


def _v2(config: Fields) -> dict[str, Any]:
    refuse_other(config, "scoring_func", "softmax")
    refuse_other(config, "topk_method", "greedy", "group_limited_greedy")
    refuse_other(config, "norm_topk_prob", False)  # Transformers ignores it, and vLLM does not.
    has_groups = config.get("topk_method") == "group_limited_greedy"
    return read_mla(config, interleaved=True) | {
        "mlp_bias": read_switch(config, "mlp_bias"),
        "experts": read_deepseek_experts(config, has_groups=has_groups, sigmoid_scores=False),
    }


def _v3(config: Fields) -> dict[str, Any]:
    refuse_other(config, "scoring_func", "sigmoid")
    refuse_other(config, "topk_method", "noaux_tc")
    experts = read_deepseek_experts(config, has_groups=True, sigmoid_scores=True)
    return read_mla(config, interleaved=read_switch(config, "rope_interleave")) | {
        "experts": experts
    }


def read_mla(config: Fields, *, interleaved: bool) -> dict[str, Any]:
    refuse_other(config, "num_key_value_heads", config["num_attention_heads"])
    scaling = rope_fields(config)
    (rope, _), gain = read_rope(config), 1.0
    if rope.scaling is not None and scaling.get("mscale_all_dim"):
        mscale = real_number("mscale_all_dim", scaling["mscale_all_dim"])
        gain += 0.1 * mscale * math.log(max(rope.scaling.factor, 1))
    latent = LatentConfig(
        rank=read_size(config, "kv_lora_rank"),
        rope_dim=read_size(config, "qk_rope_head_dim"),
        value_dim=read_size(config, "v_head_dim"),
        q_rank=None if config["q_lora_rank"] is None else read_size(config, "q_lora_rank"),
        interleaved=interleaved,
        score_gain=gain**2,
    )
    head_dim = read_size(config, "qk_nope_head_dim") + latent.rope_dim
    return read_attention_bias(config) | {"latent": latent, "head_dim": head_dim}


def read_deepseek_experts(
    config: Fields, *, has_groups: bool, sigmoid_scores: bool
) -> ExpertConfig:
    refuse_other(config, "moe_layer_freq", 1)
    width = read_size(config, "moe_intermediate_size")
    num_dense = whole_number("first_k_dense_replace", config.get("first_k_dense_replace") or 0, 0)
    num_shared = whole_number("n_shared_experts", config["n_shared_experts"] or 0, 0)
    return read_experts(
        config,
        width=width,
        dense_layers=tuple(range(min(num_dense, read_size(config, "num_hidden_layers")))),
        shared_width=width * num_shared,
        sigmoid_scores=sigmoid_scores,
        num_groups=read_size(config, "n_group") if has_groups else 1,
        top_groups=read_size(config, "topk_group") if has_groups else 1,
        normalizes=read_switch(config, "norm_topk_prob"),
        scale=real_number("routed_scaling_factor", config.get("routed_scaling_factor", 1)),
    )


def _draft_layers(config: Fields) -> range:
    key = "num_nextn_predict_layers"
    count = whole_number(key, config.get(key, config.get("num_mtp_layers", 1)) or 0, 0)
    return range(config["num_hidden_layers"], config["num_hidden_layers"] + count)


_V2 = {"max_position_embeddings": 2048, "q_lora_rank": 1536, "n_shared_experts": 2}
_V3 = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
FAMILIES = (
    Family("deepseek_v2", _v2, _V2),
    Family("deepseek_v3", _v3, _V3, draft_layers=_draft_layers),
)
