"""Gathers a tokenizer from the several files that Transformers spreads it over."""

from pathlib import Path
from typing import Any, NamedTuple

from lcattn.checkpoints.text import tekken
from lcattn.files import read_json, read_text

VOCABULARY = "tokenizer.json"
_CONFIG, _SPECIAL, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
PATTERNS = (VOCABULARY, _CONFIG, _SPECIAL, _ADDED, _TEMPLATE, _NAMED_TEMPLATES)

_TEKKEN, _PROCESSOR_TEMPLATE = "tekken.json", "chat_template.json"
FALLBACKS = (_TEKKEN, _PROCESSOR_TEMPLATE)
"""These are read only where the others have no vocabulary, or no template."""
HOW_TO_CONVERT = (
    "lcattn never runs a checkpoint's own code, so to make one from that, from vocab.json and "
    "merges.txt, or from tokenizer.model, run "
    "transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER), and pass "
    "tokenizer=FOLDER (--tokenizer)"
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

type Token = dict[str, Any]
"""An entry of `added_tokens`."""


class TokenizerFiles(NamedTuple):
    definition: dict[str, Any]  # for the `tokenizers` library
    special_tokens: dict[str, str]  # by role, such as "eos_token"
    chat_templates: dict[str, str]


def vocabulary_in(folder: Path) -> Path | None:
    return next((folder / x for x in (VOCABULARY, _TEKKEN) if (folder / x).exists()), None)


def read(folder: Path, *, add_listed_tokens: bool = True) -> TokenizerFiles:
    settings = _optional(folder / _SPECIAL) | _optional(folder / _CONFIG)
    if vocabulary_in(folder) == folder / _TEKKEN:
        definition, defaults = tekken.read(folder / _TEKKEN)
    else:
        definition, defaults = read_json(folder / VOCABULARY), {}
    # A file saved after training can carry settings that would cut or pad a prompt.
    definition |= {"truncation": None, "padding": None}
    defaults |= _optional(folder / _PROCESSOR_TEMPLATE)
    settings = defaults | {name: value for name, value in settings.items() if value is not None}
    try:
        named = {
            name: _token(value, special=True)
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        if add_listed_tokens:
            listed = _listed_tokens(settings, _optional(folder / _ADDED))
            definition["added_tokens"] = _merged(definition, [*listed, *named.values()])
        special_tokens = {name: token["content"] for name, token in named.items()}
        return TokenizerFiles(definition, special_tokens, _chat_templates(folder, settings))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"the tokenizer's files in {folder} are damaged ({error!r}); download them again"
        ) from None


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _token(value: str | Token, **fields: Any) -> Token:
    return ({"content": value} if isinstance(value, str) else value) | fields


def _listed_tokens(settings: dict[str, Any], added: dict[str, int]) -> list[Token]:
    """The tokens that the other files add: first those that have an id."""
    by_id = {n: _token(content, normalized=True) for content, n in added.items()}
    by_id |= {int(n): token for n, token in (settings.get("added_tokens_decoder") or {}).items()}
    tokens = [by_id[n] | {"id": n} for n in sorted(by_id)]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(key) or []
        values = extra.values() if isinstance(extra, dict) else extra
        tokens += [_token(value, special=True) for value in values]
    return tokens


def _merged(definition: dict[str, Any], listed: list[Token]) -> list[Token]:
    """The definition's added tokens, and those of `listed` that it lacks."""
    added = {token["content"]: token for token in definition.get("added_tokens") or []}
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram's pieces, with their scores
        vocabulary = {piece: n for n, (piece, _) in enumerate(vocabulary)}
    for token in listed:
        content = token["content"]
        if content in added:
            added[content]["special"] |= bool(token.get("special"))
        elif content:
            end = max(len(vocabulary), *(x["id"] + 1 for x in added.values()), 0)
            flags = {flag: bool(token.get(flag)) for flag in _FLAGS}
            number = vocabulary.get(content, token.get("id", end))
            added[content] = {"id": number, "content": content, **flags}
    return sorted(added.values(), key=lambda token: token["id"])


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Template files take the place of the config's templates."""
    paths = {"default": folder / _TEMPLATE} | {x.stem: x for x in folder.glob(_NAMED_TEMPLATES)}
    if found := {name: read_text(path) for name, path in paths.items() if path.exists()}:
        return found
    inline = settings.get("chat_template") or {}
    if isinstance(inline, list):
        return {named["name"]: named["template"] for named in inline}
    return {"default": inline} if isinstance(inline, str) else dict(inline)
