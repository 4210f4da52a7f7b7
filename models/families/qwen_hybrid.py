"""Qwen3-Next and Qwen3.5 on: most layers are Gated DeltaNet, and the rest gated attention."""

import dataclasses
from typing import Any

from flax.core import FrozenDict

from lcattn.checks import real_number
from lcattn.models.families.hf_config import (
    Family,
    Fields,
    Wrapper,
    read_attention_bias,
    read_layer_types,
    read_rope,
    read_size,
    refuse_other,
    rope_setting,
)
from lcattn.models.families.qwen import MROPE_KEYS, read_qwen_experts
from lcattn.models.variants import DeltaNetConfig, ExpertConfig


def read_hybrid(
    config: Fields, *, by_key_head: bool = False, sigmoid_gate: bool = False
) -> dict[str, Any]:
    refuse_other(config, "attn_output_gate", True)
    refuse_other(config, "output_gate_type", "swish", "silu", *["sigmoid"] * sigmoid_gate)
    refuse_other(config, "use_sliding_window", False)
    layers, kinds = (
        range(read_size(config, "num_hidden_layers")),
        read_layer_types(config, "linear_attention"),
    )
    interval = read_size(config, "full_attention_interval", 4)
    recurrent = DeltaNetConfig(
        layers=tuple(
            n for n in layers if (kinds[n] != "full_attention" if kinds else (n + 1) % interval)
        ),
        num_key_heads=read_size(config, "linear_num_key_heads", 16),
        num_value_heads=read_size(config, "linear_num_value_heads", 32),
        key_dim=read_size(config, "linear_key_head_dim", 128),
        value_dim=read_size(config, "linear_value_head_dim", 128),
        conv_size=read_size(config, "linear_conv_kernel_dim", 4),
        by_key_head=by_key_head,
        sigmoid_gate=sigmoid_gate,
    )
    share = real_number(key := "partial_rotary_factor", rope_setting(config, key), at_most=1)
    rotary_dim = int(read_size(config, "head_dim") * share)
    return read_attention_bias(config) | {
        "recurrent": recurrent,
        "rope": dataclasses.replace(read_rope(config)[0], rotary_dim=rotary_dim),
        "windows": (),
        **dict.fromkeys(["qk_norm", "gated_attention", "zero_centred_norms"], True),
    }


def read_hybrid_experts(config: Fields) -> ExpertConfig:
    shared_width = read_size(config, "shared_expert_intermediate_size")
    return read_qwen_experts(config, shared_width=shared_width, has_shared_gate=True)


def _next(config: Fields) -> dict[str, Any]:
    return read_hybrid(config, by_key_head=True) | {"experts": read_hybrid_experts(config)}


def _moe(config: Fields) -> dict[str, Any]:
    for key, value in (
        ("norm_topk_prob", True),
        ("mlp_only_layers", []),
        ("decoder_sparse_step", 1),
    ):
        refuse_other(config, key, value)
    return read_hybrid(config) | {
        "experts": read_hybrid_experts({**config, "norm_topk_prob": True})
    }


_DEFAULTS = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
_MOE = _DEFAULTS | {"num_key_value_heads": 2, "norm_topk_prob": True, "intermediate_size": 5632}
NAMES = FrozenDict[str, str](shared_experts="shared_expert")
ROPE_KEYS = ("partial_rotary_factor", *MROPE_KEYS)

FAMILIES = (
    Family("qwen3_next", _next, _MOE, NAMES, rope_keys=ROPE_KEYS),
    Family(
        "qwen3_5_text", read_hybrid, _DEFAULTS | {"num_key_value_heads": 4}, rope_keys=ROPE_KEYS
    ),
    Family("qwen3_5_moe_text", _moe, _MOE, NAMES, rope_keys=ROPE_KEYS),
)
WRAPPERS = tuple(Wrapper(x, f"{x}_text") for x in ("qwen3_5", "qwen3_5_moe"))
