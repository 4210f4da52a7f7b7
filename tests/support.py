"""Paths and small models that several test files use."""

import functools
import json
import os
import shutil
import string
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import lcattn

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
PUBLISHED = ROOT.parent / "shared"
"""Published configs and pattern files, which are not ours to ship. Tests skip without them."""
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason=f"{PUBLISHED} is absent")
ON_HOPPER = str(getattr(jax.devices()[0], "compute_capability", "")).startswith("9.")

needs_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")

WIDE = lcattn.models.ModelConfig(
    vocab_size=64,
    hidden_size=64,
    mlp_size=64,
    num_layers=2,
    num_q_heads=4,
    num_kv_heads=2,
    head_dim=64,
    max_position=2**18,
)
"""Small, with heads that the kernels take."""

BOS, EOS = 62, 63
ALPHABET = string.ascii_letters + " .,:?!\n012"


def greedy(max_tokens, **fields):
    return lcattn.SamplingParams(max_tokens=max_tokens, temperature=0, **fields)


def random_prompt(length, seed=0, vocab_size=62):
    return np.random.default_rng(seed).integers(vocab_size, size=length).tolist()


def expected(name, file="expected.json"):
    return json.loads((FIXTURES / name / file).read_text())


def load(model, **options):
    model = FIXTURES / model if isinstance(model, str) else model
    return lcattn.LLM(model, **{"progress": False, "backend": "xla"} | options)


shared_llm = functools.cache(load)


def tokens(results):
    return [result.token_ids for result in results]


def process(*arguments, cache, **variables):
    """The arguments of `subprocess.run` for a Python that keeps every program in `cache`."""
    variables = {
        "PYTHONPATH": ROOT,
        "XDG_CACHE_HOME": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_NUM_CPU_DEVICES": 1,
    } | variables
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return {"args": [sys.executable, *map(str, arguments)], "env": environment, "text": True}


def write_lines(path, lines):
    path.write_text("".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in lines))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def edit_json(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def copy_model(name, folder, **config):
    shutil.copytree(FIXTURES / name, folder)
    edit_json(folder / "config.json", **config)
    return folder


def add_tokenizer(folder, *, adds_bos=False, template=None):
    """Gives a tiny model a tokenizer with one token per character."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    text = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
    bos = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text[0]],
        "pair": text,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    }
    edit_json(
        folder / "tokenizer.json",
        version="1.0",
        truncation={"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        added_tokens=[
            {"id": n, "content": token, "special": True} | flags
            for n, token in ((BOS, "<s>"), (EOS, "</s>"))
        ],
        post_processor=bos if adds_bos else None,
        decoder={"type": "Fuse"},
        model={
            "type": "BPE",
            "vocab": {c: n for n, c in enumerate([*ALPHABET, "<s>", "</s>"])},
            "merges": [],
        },
    )
    edit_json(
        folder / "tokenizer_config.json", bos_token={"content": "<s>"}, chat_template=template
    )
    return folder
