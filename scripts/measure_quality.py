"""Measures what patterns and positions do to a real model: SmolLM2, in float32, on any device.

The text is the language reference that ships with Python, so it varies a little with its version.
"""

import argparse
import dataclasses
import functools
import json
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import lcattn
from lcattn.checkpoints.checkpoint import DEFAULT_MODEL, Checkpoint
from lcattn.models.decoder import DecoderLayer

BAND = 2048
load = functools.partial(lcattn.LLM, DEFAULT_MODEL, dtype="float32", progress=False)


def reference_text(length: int) -> np.ndarray:
    """The first `length` tokens of the reference's topics, each paragraph once."""
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    tokenizer = Checkpoint.open(DEFAULT_MODEL).tokenizer
    assert tokenizer is not None
    return np.array(tokenizer.encode("\n\n".join(paragraphs))[:length])


def adaptive() -> Iterator[dict[str, Any]]:
    """Recall and density on the dense model's own q and k, then the sparse model's perplexity."""
    tokens, pattern, dense = reference_text(8192), lcattn.Adaptive(recall=0.95), load()
    x, recalls = dense.model.embed_tokens.weight[...][tokens][None], []
    for layer in dense.model.layers:
        x, recall = _dense_layer(layer, x, pattern)
        recalls.append(recall)
    yield {"mean_recall": float(np.mean(recalls)), "lowest_head": float(np.min(recalls))}
    sparse = lcattn.LLM(dense.model, pattern=pattern, progress=False)
    yield {"density": sparse.generate(tokens[:-1], lcattn.SamplingParams(max_tokens=1))[0].density}
    yield {
        "dense_perplexity": _perplexity(dense.score(tokens)),
        "adaptive_perplexity": _perplexity(sparse.score(tokens)),
    }


def positions() -> Iterator[dict[str, Any]]:
    """Perplexity by band of 2,048 tokens, past the 8,192 that the model was trained on."""
    tokens = reference_text(7 * BAND)
    settings: dict[str, dict[str, Any]] = {
        "DualChunk(6144, 1024)": {"dual_chunk": lcattn.DualChunk(6144, 1024)},
        "SlidingWindow(1024, sinks=4)": {"pattern": lcattn.SlidingWindow(1024, sinks=4)},
        "SlidingWindow(1024)": {"pattern": lcattn.SlidingWindow(1024)},
    }
    for name, options in settings.items():
        yield _by_band(name, load(max_model_len=len(tokens), **options), tokens)
    # lcattn refuses plain RoPE past the trained length, so the config has to claim a longer one.
    model = load().model
    model.config = dataclasses.replace(model.config, max_position=len(tokens))
    yield _by_band("plain RoPE", lcattn.LLM(model, progress=False), tokens)


@jax.jit
def _dense_layer(
    layer: DecoderLayer, x: jax.Array, pattern: lcattn.Adaptive
) -> tuple[jax.Array, jax.Array]:
    """The layer's dense output, and the mean share of each head's attention that `pattern` keeps."""
    module = layer.self_attn
    attend = functools.partial(
        lcattn.attention,
        *module._project(layer.input_layernorm(x)),
        rope=module.config.rope,
        return_lse=True,
    )
    (out, lse), (_, kept) = attend(), attend(pattern)
    x += module.o_proj(out.reshape(*x.shape[:2], -1))
    return layer.add_mlp(x), jnp.exp(kept - lse).mean((0, 1))


def _by_band(name: str, llm: lcattn.LLM, tokens: np.ndarray) -> dict[str, Any]:
    bands = np.split(llm.score(tokens), range(BAND - 1, len(tokens) - 1, BAND))
    assert llm._engine is not None
    cache_mib = round(llm._engine.layout.cache_bytes / 2**20)
    return {"setting": name, "perplexity": list(map(_perplexity, bands)), "cache_MiB": cache_mib}


def _perplexity(log_probabilities: np.ndarray) -> float:
    return round(float(np.exp(-log_probabilities.mean())), 3)


if __name__ == "__main__":
    cases = {"adaptive": adaptive, "positions": positions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    for row in cases[parser.parse_args().case]():
        print(json.dumps(row), flush=True)
