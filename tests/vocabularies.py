"""Small tokenizers of the two kinds that real models have, and a model for one of them."""

import dataclasses
import json

from flax import nnx
from support import WIDE, load

from lcattn.models import Decoder

FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>"]


def byte_names():
    """GPT-2's character for each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {x: chr(x) for x in printable} | {x: chr(256 + n) for n, x in enumerate(others)}


def byte_level(folder, pieces=(), **config):
    """Token `n` is byte `n`. The special tokens follow, and then `pieces`, which are bytes."""
    names = byte_names()
    words = ["".join(names[byte] for byte in piece) for piece in pieces]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    parts = {"pre_tokenizer": level | {"use_regex": False}, "decoder": level}
    return _write(folder, [*(names[x] for x in range(256)), *SPECIAL, *words], parts, {}, config)


def byte_fallback(folder, **config):
    """As Mistral's: a space before every text, and token `n` for byte `n` of a rare character."""
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    parts = {"pre_tokenizer": space, "decoder": {"type": "Sequence", "decoders": steps}}
    tokens = [*(f"<0x{x:02X}>" for x in range(256)), *SPECIAL, *"▁abok中", "▁o", "▁ok"]
    model = {"byte_fallback": True, "merges": [["▁", "o"], ["▁o", "k"]]}
    return _write(folder, tokens, parts, model, config)


HERMES = (
    "{% for tool in tools or [] %}{{ tool.function.name }}<tool_call>{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}{{ opening }}"
)


def byte_model(folder, **sizes):
    """Saves a tiny random model that writes bytes, and takes tools."""
    sizes = {"vocab_size": 260, "head_dim": 16, "max_position": 2048} | sizes
    model = Decoder(dataclasses.replace(WIDE, **sizes), rngs=nnx.Rngs(0))
    tokenizer = byte_level(folder / "tokenizer", chat_template=HERMES)
    load(model, tokenizer=tokenizer).save(folder / "model")
    return folder / "model"


def _write(folder, tokens, parts, model, config):
    folder.mkdir(exist_ok=True)
    added = [{"id": 256 + n, "content": x, "special": True} | FLAGS for n, x in enumerate(SPECIAL)]
    model = {"type": "BPE", "vocab": {x: n for n, x in enumerate(tokens)}, "merges": []} | model
    content = {"version": "1.0", "added_tokens": added, "model": model} | parts
    (folder / "tokenizer.json").write_text(json.dumps(content))
    config = {"bos_token": "<s>", "eos_token": "</s>"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
