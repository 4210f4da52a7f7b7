"""Qwen4 and Qwen3.8-Flash-Next: hybrids with residual streams, an indexer and n-gram embeddings."""

from typing import Any

from lcattn.checks import whole_number
from lcattn.models.families.hf_config import Family, Fields, Wrapper, read_size, refuse_other
from lcattn.models.families.qwen_hybrid import NAMES, ROPE_KEYS, read_hybrid, read_hybrid_experts
from lcattn.models.variants import IndexerConfig, NgramConfig, StreamConfig

_SPARSE = ("indexed_attention", "qwen_sparse_attention")  # Here full_attention means that too.


def _dense(config: Fields) -> dict[str, Any]:
    if isinstance(kinds := config.get("layer_types"), list):
        config = {**config, "layer_types": ["full_attention" if x in _SPARSE else x for x in kinds]}
    fields = read_hybrid(config, sigmoid_gate=config.get("output_gate_type") == "sigmoid")
    streams = StreamConfig(
        count=read_size(config, "hc_count", 4), rank=read_size(config, "hc_lowrank", 320)
    )
    if (indexer := _indexer(config)) is not None:
        fields["rope"].rotated(indexer.head_dim)
    ngrams = _ngrams(config, fields["recurrent"].layers)
    return fields | {"streams": streams, "indexer": indexer, "ngrams": ngrams}


def _moe(config: Fields) -> dict[str, Any]:
    refuse_other(config, "mlp_only_layers", [])
    refuse_other(config, "decoder_sparse_step", 1)
    return _dense(config) | {"experts": read_hybrid_experts(config)}


def _indexer(config: Fields) -> IndexerConfig | None:
    if all(config.get(key) is None for key in _INDEXER):
        return None
    refuse_other(config, "indexer_kv_heads", 1)
    return IndexerConfig(
        num_heads=read_size(config, "indexer_n_heads"),
        head_dim=read_size(config, "indexer_head_dim"),
        block_size=read_size(config, "indexer_compress_ratio"),
        budget=read_size(config, "indexer_budget"),
    )


def _ngrams(config: Fields, recurrent: tuple[int, ...]) -> NgramConfig | None:
    if not (numbers := config.get("ple_layer_ids")):
        return None
    if not isinstance(numbers, list) or any(n not in [x + 1 for x in recurrent] for n in numbers):
        raise ValueError(
            f"ple_layer_ids={numbers!r} must list linear_attention layers, counted from 1"
        )
    end = config.get("eos_token_id")
    return NgramConfig(
        layers=tuple(sorted({int(n) - 1 for n in numbers})),
        size=read_size(config, "ngram_size", 3),
        heads_per_ngram=read_size(config, "heads_per_ngram", 8),
        embed_dim=read_size(config, "ple_embed_dim", config["hidden_size"]),
        conv_size=read_size(config, "ple_conv_kernel_size", 4),
        end_token=whole_number("eos_token_id", end[0] if end and isinstance(end, list) else end, 0),
        least_rows=read_size(config, "ngram_vocab_size_base", 20_000_000),
        row_multiple=read_size(config, "make_ngram_vocab_size_divisible_by", 128),
        num_shards=read_size(config, "split_ngram_parts", 512),
    )


_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_DEFAULTS = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1.0,
    "intermediate_size": 12288,
}
_MOE = _DEFAULTS | {"norm_topk_prob": True, "intermediate_size": 512}

FAMILIES = (
    Family(
        "qwen4_text", _dense, _DEFAULTS | _INDEXER | {"indexer_n_heads": 16}, rope_keys=ROPE_KEYS
    ),
    Family("qwen4_moe_text", _moe, _MOE | _INDEXER, NAMES, rope_keys=ROPE_KEYS),
    Family("qwen4_exp_text", _moe, _MOE, NAMES, rope_keys=ROPE_KEYS),
)
WRAPPERS = tuple(Wrapper(x, f"{x}_text") for x in ("qwen4", "qwen4_moe", "qwen4_exp"))
