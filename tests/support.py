"""Paths and small models that several test files use."""

import functools
import json
import shutil
import string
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

BOS, EOS = 62, 63
ALPHABET = string.ascii_letters + " .,:?!\n012"


def greedy(max_tokens, **fields):
    return lcattn.SamplingParams(max_tokens=max_tokens, temperature=0, **fields)


def random_prompt(length, seed=0, vocab_size=62):
    return np.random.default_rng(seed).integers(vocab_size, size=length).tolist()


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def load(model, **options):
    model = FIXTURES / model if isinstance(model, str) else model
    return lcattn.LLM(model, **{"progress": False, "backend": "xla"} | options)


shared_llm = functools.cache(load)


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
