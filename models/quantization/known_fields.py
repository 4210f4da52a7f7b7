"""Each field of a `quantization_config`, and each tensor, is understood, harmless or refused.

The lists follow the sources of AutoAWQ 0.2.9, GPTQModel 7.7, compressed-tensors 0.21 and
Transformers 5. A field that is on none of them is refused, unless its value is empty.
"""

from collections.abc import Mapping
from typing import Any

UNDERSTOOD = {
    "fp8": "fmt scale_fmt expert_dtype activation_scheme weight_block_size modules_to_not_convert "
    "ignored_layers",
    "awq": "bits group_size zero_point version format checkpoint_format backend pack_dtype "
    "modules_to_not_convert",
    "gptq": "bits group_size sym desc_act format checkpoint_format is_marlin_format pack_dtype "
    "lm_head dynamic",
    "compressed-tensors": "config_groups format ignore sparsity_config",
    "config_groups": "targets weights format",
    "weights": "num_bits type symmetric strategy group_size block_structure dynamic actorder",
}

# How a checkpoint was calibrated, and which kernel another program should take.
_CALIBRATION = """
    act_group_aware batch_size block_name_to_quantize cache_block_outputs damp_auto_increment
    damp_percent dataset max_input_length meta model_file_base_name model_name_or_path model_seqlen
    module_name_preceding_first_block modules_in_block_to_quantize mse pad_token_id static_groups
    tokenizer true_sequential
    backend disable_exllama do_fuse exllama_config fuse_max_seq_len modules_to_fuse use_cuda_fp16
    use_exllama
"""
_ANY_METHOD = " quant_method method"
HARMLESS = {
    # Activations and the cache take no scales from a checkpoint, and its tensors say which
    # matrices are quantized. `packed.py` holds zeros and groups to what the format implies.
    "fp8": "dequantize modules_to_convert kv_cache_scheme is_checkpoint_fp8_serialized"
    + _ANY_METHOD,
    "awq": _CALIBRATION + "desc_act sym lm_head" + _ANY_METHOD,
    "gptq": _CALIBRATION + _ANY_METHOD,
    "compressed-tensors": "version quantization_status global_compression_ratio kv_cache_scheme "
    "run_compressed dequantize" + _ANY_METHOD,
    "config_groups": "input_activations output_activations",
    "weights": "observer observer_kwargs scale_dtype zp_dtype",  # A tensor's own type is checked.
}
HARMLESS_TENSORS = (
    *(f".{x}_{y}" for x in ("input", "output", "q", "k", "v") for y in ("scale", "zero_point")),
    *(".activation_scale", ".kv_scale", ".prob_scale", ".weight_shape"),
)

REFUSED = {
    "adapter": "it adds a low-rank correction",
    "moe_sparsity_config": "it prunes experts",
    "rotation": "it rotates the weights and their inputs",
    "sub_block_structure": "it has scales within blocks",
    "transform_config": "it rotates the weights and their inputs",
    "weight_scale_method": "GPTQModel's fp8 divides by its scales",
    "weight_scale_semantics": "GPTQModel's fp8 divides by its scales",
}


def check_fields(section: str, fields: Mapping[str, Any]) -> None:
    known = f"{UNDERSTOOD[section]} {HARMLESS[section]}".split()
    for key, value in fields.items():
        if key not in known and value not in (None, False, "", [], {}):
            reason = REFUSED.get(key, "lcattn does not know what it does to the weights")
            raise ValueError(
                f"quantized weights with {key}={value!r:.80} are not supported, since {reason}; "
                "use a checkpoint without it, or the model's 16-bit one"
            )
