"""The benchmark workloads: seeded ones in the shapes of Qwen2.5-7B, and a long text."""

import argparse
import contextlib
import json
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import lcattn

NUM_Q_HEADS, NUM_KV_HEADS, HEAD_DIM = 28, 4, 128
LENGTHS = {"8K": 2**13, "32K": 2**15, "128K": 2**17, "1M": 2**20}
ROPE, CHUNKS = lcattn.Rope(1e6), lcattn.DualChunk(32768, 1024)


def draw_qkv(q_len: int, kv_len: int, batch: int = 1) -> list[jax.Array]:
    """Standard normal q, k and v in bfloat16."""
    shapes = [(batch, q_len, NUM_Q_HEADS, HEAD_DIM)] + [(batch, kv_len, NUM_KV_HEADS, HEAD_DIM)] * 2
    return [normal(seed, shape) for seed, shape in enumerate(shapes)]


def normal(seed: int, shape: tuple[int, ...]) -> jax.Array:
    # Drawn as float32 and rounded: JAX's bfloat16 sampler yields only 128 distinct values.
    draw = jax.jit(lambda key: jax.random.normal(key, shape).astype(jnp.bfloat16))
    return draw(jax.random.key(seed))


def blocks(length: int) -> lcattn.Blocks:
    """Each block of 128 queries takes itself and 49 earlier blocks at random, per head."""
    rng = np.random.default_rng(0)
    indices = np.full((NUM_Q_HEADS, length // 128, 50), -1)
    for block in range(length // 128):
        earlier = np.argsort(rng.random((NUM_Q_HEADS, block)))[:, :49]
        indices[:, block, 0], indices[:, block, 1 : 1 + earlier.shape[1]] = block, earlier
    return lcattn.Blocks(indices)


def lines(length: int, runs: int = 40, run_len: int = 50) -> lcattn.Lines:
    """Per head: columns 0..29 and 970 at random; offsets 0..4095 and random runs beyond."""
    rng = np.random.default_rng(0)
    columns, offsets = [], []
    for _ in range(NUM_Q_HEADS):
        columns.append(np.r_[:30, 30 + rng.choice(length - 30, 970, replace=False)])
        starts = 4096 + run_len * rng.choice((length - 4096) // run_len, runs, replace=False)
        offsets.append(np.r_[:4096, (starts[:, None] + np.arange(run_len)).ravel()])
    return lcattn.Lines(np.stack(columns), np.stack(offsets))


def expert_sizes() -> np.ndarray:
    """65,536 rows in 128 uneven groups."""
    rng = np.random.default_rng(0)
    return rng.multinomial(65536, rng.dirichlet(np.full(128, 2.0)))


QWEN_7B: dict[str, Any] = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": NUM_Q_HEADS,
    "num_key_value_heads": NUM_KV_HEADS,
    "max_position_embeddings": 2**18,
    "rope_theta": 1e7,
    "dtype": "bfloat16",
}
QWEN_7B_1M = QWEN_7B | {
    "max_position_embeddings": 1_010_000,
    "dual_chunk_attention_config": {
        "chunk_size": 262144,
        "local_size": 8192,
        "original_max_position_embeddings": 262144,
    },
}
QWEN_30B_A3B: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 2**18,
    "rope_theta": 1e7,
    "dtype": "bfloat16",
}
QWEN_30B_A3B_1M = QWEN_30B_A3B | {
    "max_position_embeddings": 1_010_000,
    "dual_chunk_attention_config": {
        "chunk_size": 131072,
        "local_size": 4096,
        "original_max_position_embeddings": 131072,
    },
}
QWEN3_5_9B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2**18,
    "rope_theta": 1e7,
    "dtype": "bfloat16",
}
_35B_A3B = QWEN3_5_9B | {
    "hidden_size": 2048,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2**20,
}
QWEN3_6_35B = _35B_A3B | {"model_type": "qwen3_5_moe_text"}
QWEN3_6_35B_1M = QWEN3_6_35B | {
    "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2**18},
}
QWEN4_35B = _35B_A3B | {
    "model_type": "qwen4_moe_text",
    "partial_rotary_factor": 0.25,
    "indexer_head_dim": 128,
    "hc_lowrank": 256,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 100_000,  # a hundredth of the real table
    "eos_token_id": 248044,
}
INT4 = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}}
AWQ = {
    "quantization_config": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 128,
        "zero_point": True,
        "version": "gemm",
    }
}
BLOCK_FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
_GATES = [
    f"model.language_model.layers.{n}.linear_attn.in_proj_{x}" for n in range(40) for x in "ab"
]
QWEN3_6_35B_FP8 = QWEN3_6_35B | {
    "quantization_config": BLOCK_FP8["quantization_config"] | {"modules_to_not_convert": _GATES}
}


def for_vllm(fields: dict[str, Any]) -> dict[str, Any]:
    """A config as the hub has it. vLLM loads a hybrid only with its vision wrapper."""
    if not (kind := fields["model_type"]).endswith("_text"):
        return fields | {"architectures": ["Qwen2ForCausalLM"]}
    kind, text = kind.removesuffix("_text"), dict(fields)
    outer = {k: text.pop(k) for k in ["quantization_config"] if k in text}
    rope = {
        "rope_type": "default",
        "rope_theta": text.pop("rope_theta"),
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    }
    return outer | {
        "architectures": [f"Qwen3_5{'Moe' * ('moe' in kind)}ForConditionalGeneration"],
        "model_type": kind,
        "vision_config": {"model_type": kind, "out_hidden_size": text["hidden_size"]},
        "text_config": text | {"mamba_ssm_dtype": "float32", "rope_parameters": rope},
    }


def prompt(length: int, seed: int = 0) -> np.ndarray:
    """Its ids are in both models' vocabularies."""
    return np.random.default_rng(seed).integers(QWEN_30B_A3B["vocab_size"], size=length)


def mixed_batch() -> tuple[list[int], list[lcattn.SamplingParams]]:
    """The lengths and sampling of 512 prompts: 297,650 tokens in, and 158,524 out."""
    rng = np.random.default_rng(0)
    prompts, answers = rng.integers(100, 1025, 512).tolist(), rng.integers(100, 513, 512).tolist()
    params = [
        lcattn.SamplingParams(max_tokens=n, temperature=0.7, top_p=0.9, top_k=20) for n in answers
    ]
    return prompts, params


IMPOSED = lcattn.Adaptive(0.95, max_density=0.02)
"""Random weights give attention no structure, so it is the cap that sets this density."""


def long_text(characters: int = 1_500_000) -> str:
    """The language reference that ships with Python, and then the standard library's source."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = [*dict.fromkeys(topics.values()), *(x.read_text(encoding="utf-8") for x in sources)]
    return "\n".join(parts)[:characters]


@contextlib.contextmanager
def smollm3(folder: Path, length: int) -> Iterator[Path]:
    """The checkpoint in `folder`. Past 65,536 tokens it has the YaRN setting of its model card."""
    config = json.loads((folder / "config.json").read_text())
    if length > (trained := config["max_position_embeddings"]):
        yarn = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": trained}
        config |= {"max_position_embeddings": 2 * trained, "rope_scaling": yarn}
    with tempfile.TemporaryDirectory() as name:
        for path in folder.iterdir():
            if path.name != "config.json":
                Path(name, path.name).symlink_to(path.resolve())
        Path(name, "config.json").write_text(json.dumps(config))
        yield Path(name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes the long text to a file.")
    parser.add_argument("file", type=Path)
    parser.parse_args().file.write_text(long_text(), encoding="utf-8")
