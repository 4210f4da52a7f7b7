"""A checkpoint in a folder or on the hub. Opening one fetches no weights."""

import dataclasses
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from lcattn.attn.patterns import PatternSet, load_patterns
from lcattn.attn.patterns.pattern_set import as_vllm_runs, to_json
from lcattn.checkpoints import fused_experts, orbax_folder, packed, peft, safetensors_files, tensors
from lcattn.checkpoints.hub import NO_GGUF, Source
from lcattn.checkpoints.orbax_folder import Manifest
from lcattn.checkpoints.peft import Adapter
from lcattn.checkpoints.safetensors_files import INDEX, WEIGHTS
from lcattn.checkpoints.tensors import Read
from lcattn.checkpoints.text import tokenizer_files
from lcattn.checkpoints.text.tokenizer import Tokenizer
from lcattn.files import read_json
from lcattn.models import saved_config
from lcattn.models.config import ModelConfig
from lcattn.models.families import hf_config
from lcattn.models.families.mistral import with_native_settings
from lcattn.models.families.registry import find_family, is_wrapped, text_config
from lcattn.models.module_tree import Adapters
from lcattn.models.names import VISION, without_wrapper
from lcattn.models.quantization import hf_quantization

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
PATTERNS = "sparse_attention_config.json"
_GPTQ_CONFIG = "quantize_config.json"  # Old GPTQ models have this for a quantization_config.
_NATIVE_CONFIG = "params.json"
_REMARKS = ("transformers_version", "_name_or_path", "use_cache")  # These change no answer.


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    source: Source
    fields: dict[str, Any]  # of config.json
    config: ModelConfig
    manifest: Manifest | None  # only for a folder that lcattn wrote
    tokenizer_folder: Path
    adapter: Adapter | None = None

    @classmethod
    def open(
        cls,
        model: str | os.PathLike[str],
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> "Checkpoint":
        """Reads the config of a folder or hub id, and refuses a model that is not supported."""
        source = _find_model(model, revision)
        own = Adapter.open(model, revision) if (source.folder / peft.CONFIG).exists() else None
        if own is not None and adapter is not None:
            raise ValueError(
                f"{source.name} has an adapter of its own; give adapter= to its base model"
            )
        if own is not None and not (source.folder / CONFIG).exists():
            if not (base := own.fields.get("base_model_name_or_path")):
                raise ValueError(
                    f"{source.name} names no base model; give one, with this as adapter="
                )
            if tokenizer is None and tokenizer_files.vocabulary_in(source.folder):
                tokenizer = source.folder
            source = _find_model(base, own.fields.get("revision"))
        _refuse_other_formats(source)
        manifest, fields = Manifest.find(source.folder), read_json(source.folder / CONFIG)
        if (source.folder / _GPTQ_CONFIG).exists() and not fields.get("quantization_config"):
            gptq = read_json(source.folder / _GPTQ_CONFIG)
            fields["quantization_config"] = {"quant_method": "gptq"} | gptq
        try:
            if (source.folder / _NATIVE_CONFIG).exists():
                fields = with_native_settings(fields, read_json(source.folder / _NATIVE_CONFIG))
            config = ModelConfig.from_dict(fields)
        except ValueError as error:
            raise ValueError(f"{source.name}: {error}") from None
        opened = cls(source, fields, config, manifest, source.folder).with_tokenizer(tokenizer)
        return opened._with_adapter(own or (None if adapter is None else Adapter.open(adapter)))

    def _with_adapter(self, adapter: Adapter | None) -> "Checkpoint":
        is_tied = self.config.tied_embeddings and not (adapter and adapter.unties())
        config = dataclasses.replace(self.config, tied_embeddings=is_tied)
        return dataclasses.replace(self, adapter=adapter, config=config)

    @classmethod
    def of_config(cls, config: ModelConfig, tokenizer: str | os.PathLike[str]) -> "Checkpoint":
        """For a model that was built in Python: the tokenizer's folder stands in for its own."""
        source = _find_tokenizer(tokenizer)
        return cls(source, saved_config.describe(config), config, None, source.folder)

    def with_tokenizer(self, tokenizer: str | os.PathLike[str] | None) -> "Checkpoint":
        if tokenizer is None:
            return self
        return dataclasses.replace(self, tokenizer_folder=_find_tokenizer(tokenizer).folder)

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def folder(self) -> Path:
        return self.source.folder

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        has_one = tokenizer_files.vocabulary_in(self.tokenizer_folder)
        return Tokenizer(self.tokenizer_folder) if has_one else None

    @functools.cached_property
    def generation_config(self) -> dict[str, Any]:
        """Older checkpoints keep these fields in the model's config."""
        path = self.folder / GENERATION_CONFIG
        return read_json(path) if path.exists() else self.fields

    @functools.cached_property
    def patterns(self) -> PatternSet | None:
        """The pattern file beside the checkpoint, or else the one in its config, if not off."""
        if self.config.sparse_enabled is False:
            return None
        if (self.folder / PATTERNS).exists():
            return self._pattern_file()
        inline = (self.fields.get(hf_config.DUAL_CHUNK) or {}).get(hf_config.INLINE_PATTERNS)
        if inline is not None:
            return as_vllm_runs(PatternSet(inline, f"{CONFIG}'s {hf_config.INLINE_PATTERNS}"))
        if self.config.sparse_enabled:
            raise ValueError(
                f"{self.name} sets sparse_attention_enabled but has no {PATTERNS}; "
                "name a pattern or a pattern file, or ask for dense attention"
            )
        return None

    @functools.cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """Every token that the config, the generation config or the tokenizer says ends a text."""
        ids = set() if self.tokenizer is None else set(self.tokenizer.eos_ids)
        for fields in (self.fields, text_config(self.fields), self.generation_config):
            value = fields.get("eos_token_id")
            named = [] if value is None else value if isinstance(value, list) else [value]
            if not all(isinstance(token, int) for token in named):
                raise ValueError(
                    f"{self.name}: eos_token_id={value!r} must be an id or a list of ids"
                )
            ids.update(token for token in named if token >= 0)
        return tuple(sorted(ids))

    def as_stored(self, progress: bool) -> "Checkpoint":
        """With the head and the formats that its tensors have, which may have to be fetched."""
        if self.manifest is not None:
            return self
        own = self._with_stored_head(progress) if is_wrapped(self.fields) else self
        if (schemes := hf_quantization.read(own.fields)) is None:
            return own
        stored = safetensors_files.contents(own.weight_files(progress)).stored
        stored = {name: x.stored for name, x in fused_experts.pieces(stored, own.config).items()}
        formats = packed.formats_of(stored, schemes, own.config)
        config = dataclasses.replace(own.config, weight_formats=formats)
        return own if config == own.config else dataclasses.replace(own, config=config)

    def _with_stored_head(self, progress: bool) -> "Checkpoint":
        """A wrapper's config says at two levels whether the head is tied, and often wrongly."""
        names = (
            self._weight_map(INDEX)
            or safetensors_files.contents(self.weight_files(progress)).stored
        )
        is_tied = not any(without_wrapper(name).startswith("lm_head.") for name in names)
        fields = with_text_fields(self.fields, tie_word_embeddings=is_tied)
        config = dataclasses.replace(self.config, tied_embeddings=is_tied)
        return dataclasses.replace(self, fields=fields, config=config)._with_adapter(self.adapter)

    def reader(self, target: ModelConfig, progress: bool) -> Read:
        """Fetches the weights if need be, checks them, and opens them as those of `target`."""
        is_tied = ModelConfig.from_dict(self.fields).tied_embeddings
        stored = dataclasses.replace(self.config, tied_embeddings=is_tied)
        if self.manifest is None:
            files, schemes = self.weight_files(progress), hf_quantization.read(self.fields)
            read = safetensors_files.reader(
                safetensors_files.contents(files), stored, schemes, self._unused
            )
        else:
            self.source.fetch([f"{orbax_folder.WEIGHTS}/*"], progress)
            read = self.manifest.reader(stored)

        def read_base(name: str) -> np.ndarray:
            return read(tensors.EMBEDDING if is_tied and name == tensors.HEAD else name)

        adapted = read_base if self.adapter is None else self.adapter.reader(read_base, self.config)
        return tensors.quantized(adapted, self.config, target)

    def lora_modules(self, target: ModelConfig) -> Adapters:
        """What the adapter wraps the matrices of `reader` in."""
        return {} if self.adapter is None else self.adapter.modules(target)

    def for_export(self, progress: bool) -> tuple[safetensors_files.Others, str]:
        """The tensors that loading passes over, and what the files have in place of `model.`."""
        if self.manifest is not None:
            if is_wrapped(self.fields):
                raise ValueError(
                    f"{self.name} has only the text model, and Transformers needs the vision tower "
                    "too; export from the original checkpoint"
                )
            return {}, "model."
        files, schemes = self.weight_files(progress), hf_quantization.read(self.fields)
        others = safetensors_files.unused_tensors(files, schemes, self._unused)
        return others, safetensors_files.contents(files).prefix

    @property
    def _unused(self) -> tuple[str, ...]:
        """How the names start of the layers that predict further tokens, and of a vision tower."""
        text = text_config(self.fields)
        drafts = find_family(text["model_type"]).draft_layers(text)
        return ("mtp.", *(f"model.layers.{n}." for n in drafts), *VISION * is_wrapped(self.fields))

    def companions(self) -> dict[str, bytes]:
        """The generation config, tokenizer and pattern files, as a saved folder holds them."""
        wanted = {GENERATION_CONFIG: self.folder}
        wanted |= dict.fromkeys(
            tokenizer_files.PATTERNS + tokenizer_files.FALLBACKS, self.tokenizer_folder
        )
        files = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for pattern, folder in wanted.items()
            for path in folder.glob(pattern)
        }
        if (self.folder / PATTERNS).exists():
            files[PATTERNS] = to_json(self._pattern_file()).encode()
        return files

    def fingerprint(self, progress: bool) -> str:
        """Tells one model from another wherever it lies, by its config and all of its weights."""
        if self.manifest is None:
            checksums = safetensors_files.checksums(self.weight_files(progress))
        else:
            checksums = self.manifest.checksums
        fields = {name: value for name, value in self.fields.items() if name not in _REMARKS}
        parts = [
            fields,
            self.eos_ids,
            checksums,
            *([self.adapter.fingerprint()] if self.adapter else []),
        ]
        content = json.dumps(parts, sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def weight_files(self, progress: bool) -> list[Path]:
        """The safetensors files that Transformers would choose, downloaded if need be."""
        first = str(self.fields.get("transformers_weights") or WEIGHTS)
        index = first if first.endswith(".index.json") else INDEX
        if not all((self.folder / name).is_file() for name in self._listed_in(index) or [first]):
            self.source.fetch([first], progress)
        has_whole = first != index and (self.folder / first).is_file()
        names = [first] if has_whole else self._listed_in(index) or [first]
        self.source.fetch(names, progress)
        for name in names:
            if not (self.folder / name).is_file():
                raise ValueError(
                    f"{self.name} has no {name}; only safetensors weights are read, so download "
                    "it again, or convert other formats with Transformers' save_pretrained"
                )
        return [self.folder / name for name in names]

    def _listed_in(self, index: str) -> list[str]:
        return sorted(set(map(str, self._weight_map(index).values())))

    def _weight_map(self, index: str) -> dict[str, Any]:
        if not (self.folder / index).exists():
            return {}
        weight_map = read_json(self.folder / index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise ValueError(f"{self.folder / index} has no weight_map")
        return weight_map

    def _pattern_file(self) -> PatternSet:
        """A folder that lcattn saved holds the budgets as they are run."""
        patterns = load_patterns(self.folder / PATTERNS)
        return as_vllm_runs(patterns) if self.manifest is None else patterns


def with_text_fields(config: dict[str, Any], **fields: Any) -> dict[str, Any]:
    """Sets fields that a wrapper's config has both for itself and for its text model."""
    inner = {"text_config": config["text_config"] | fields} if config.get("text_config") else {}
    return config | fields | inner


def _find_model(model: str | os.PathLike[str], revision: str | None) -> Source:
    files = [CONFIG, GENERATION_CONFIG, PATTERNS, INDEX, orbax_folder.MANIFEST, peft.CONFIG]
    files += tokenizer_files.PATTERNS
    return _find("model", model, revision, files, _GPTQ_CONFIG, _NATIVE_CONFIG)


def _find(
    what: str, given: str | os.PathLike[str], revision: str | None, files: list[str], *more: str
) -> Source:
    try:
        return Source.find(what, given, revision, [*files, *more, *tokenizer_files.FALLBACKS])
    except ValueError:  # Offline, a cache that Transformers filled lacks what it did not need.
        return Source.find(what, given, revision, files)


def _refuse_other_formats(source: Source) -> None:
    if (source.folder / CONFIG).exists():
        return
    if (source.folder / _NATIVE_CONFIG).exists():
        raise ValueError(
            f"{source.name} is in Mistral's or Meta's own format, with params.json; use the "
            "model's Hugging Face release, or convert it with Transformers' script"
        )
    if any(source.folder.glob("*.gguf")):
        raise ValueError(f"{source.name} {NO_GGUF}")


def _find_tokenizer(tokenizer: str | os.PathLike[str]) -> Source:
    files = [*tokenizer_files.PATTERNS, GENERATION_CONFIG]
    source = _find("tokenizer", tokenizer, None, files)
    if not tokenizer_files.vocabulary_in(source.folder):
        raise ValueError(f"{source.name} has no tokenizer.json; {tokenizer_files.HOW_TO_CONVERT}")
    return source
