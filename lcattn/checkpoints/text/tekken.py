"""Reads Mistral's own `tekken.json`, for a folder that has no `tokenizer.json`."""

from pathlib import Path
from typing import Any

from lcattn.files import read_json

# Byte-level vocabularies write a printable byte as itself, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
CHARACTER_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + n) for n, byte in enumerate(_UNPRINTABLE)
}


def read(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A definition for the `tokenizers` library, and the settings of a `tokenizer_config.json`."""
    try:
        from mistral_common.integrations.chat_templates import chat_templates
        from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
        from mistral_common.tokens.tokenizers.tekken import Tekkenizer
    except ModuleNotFoundError:
        raise ValueError(f"{path} needs mistral-common; run: pip install mistral-common") from None
    try:
        tekken = Tekkenizer.from_file(path)
        template = chat_templates.convert_tokenizer_to_chat_template(
            path, plain_thinking_support=False
        )
    except Exception as error:  # The library checks the file with assertions, too.
        raise ValueError(f"{path} is not a tokenizer ({error!r:.200}); download it again") from None
    specials = [tekken.id_to_piece(n) for n in range(tekken.num_special_tokens)]
    pieces = (
        tekken.id_to_byte_piece(n, SpecialTokenPolicy.KEEP)
        for n in range(len(specials), tekken.n_words)
    )
    words = [piece.decode("latin-1").translate(CHARACTER_OF_BYTE) for piece in pieces]
    bos, eos = specials[tekken.bos_id], specials[tekken.eos_id]
    definition = _definition(specials, words, read_json(path)["config"]["pattern"], bos)
    return definition, {"bos_token": bos, "eos_token": eos, "chat_template": template}


def _definition(specials: list[str], words: list[str], pattern: str, bos: str) -> dict[str, Any]:
    """A word's rank is its priority, from whichever two words it is merged."""
    known = set(words)
    pairs = ((word[:n], word[n:]) for word in words for n in range(1, len(word)))
    merges = [[first, second] for first, second in pairs if first in known and second in known]
    vocabulary = {word: n for n, word in enumerate(specials + words)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    start, texts = (
        {"SpecialToken": {"id": bos, "type_id": 0}},
        [{"Sequence": {"id": x, "type_id": 0}} for x in "AB"],
    )
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": x, "special": True} | flags for n, x in enumerate(specials)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, level]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, texts[0]],
            "pair": [start, *texts],
            "special_tokens": {bos: {"id": bos, "ids": [vocabulary[bos]], "tokens": [bos]}},
        },
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": True},
    }
