"""A checkpoint in a folder or on the hub. Opening one fetches no weights."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from tqdm.auto import tqdm

from lcattn.attn.patterns import PatternSet, load_patterns
from lcattn.attn.patterns.pattern_set import to_json
from lcattn.checkpoints import orbax_folder, safetensors_files
from lcattn.checkpoints.orbax_folder import Manifest
from lcattn.checkpoints.tensors import Read
from lcattn.checkpoints.tokenizer import Tokenizer
from lcattn.files import read_json
from lcattn.models import own_config
from lcattn.models.config import ModelConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PATTERNS = "sparse_attention_config.json"
_COMPANIONS = ("config.json", "generation_config.json", _PATTERNS, *Tokenizer.FILES)
_SAMPLES, _SAMPLE_BYTES = 256, 4096


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    on_hub: bool
    config: ModelConfig
    manifest: Manifest | None  # only for a folder that lcattn wrote

    @classmethod
    def open(cls, model: str | os.PathLike[str]) -> "Checkpoint":
        """Reads the config of a folder or hub id, and refuses a model that is not supported."""
        name, folder = os.fspath(model), Path(model).expanduser()
        if folder.is_file():
            raise ValueError(f"model {name} is a file; give the folder that holds config.json")
        on_hub = not folder.is_dir()
        if on_hub:
            if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
                raise ValueError(
                    f"model {name!r} is neither a folder nor a hub id like {DEFAULT_MODEL}"
                )
            folder = _download(name, [*_COMPANIONS, _INDEX, orbax_folder.MANIFEST], progress=False)
        manifest = Manifest.find(folder)
        path = folder / "config.json"
        fields = read_json(path)
        try:
            return cls(name, folder, on_hub, ModelConfig.from_dict(fields), manifest)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.folder) if (self.folder / "tokenizer.json").exists() else None

    @functools.cached_property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() else {}

    @functools.cached_property
    def patterns(self) -> PatternSet | None:
        """The pattern file beside the checkpoint, unless the config switches it off."""
        path = self.folder / _PATTERNS
        if self.config.sparse_enabled and not path.exists():
            raise ValueError(
                f"{self.name} sets sparse_attention_enabled but has no {_PATTERNS}; "
                "name a pattern or a pattern file, or ask for dense attention"
            )
        wanted = path.exists() and self.config.sparse_enabled is not False
        return load_patterns(path) if wanted else None

    @functools.cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """Every token that the config, the generation config or the tokenizer says ends a text."""
        ids = set() if self.tokenizer is None else set(self.tokenizer.eos_ids)
        for fields in (read_json(self.folder / "config.json"), self.generation_config):
            value = fields.get("eos_token_id")
            named = [] if value is None else value if isinstance(value, list) else [value]
            if not all(isinstance(token, int) for token in named):
                raise ValueError(
                    f"{self.name}: eos_token_id={value!r} must be an id or a list of ids"
                )
            ids.update(token for token in named if token >= 0)
        return tuple(sorted(ids))

    def reader(self, progress: bool) -> Read:
        """Fetches the weights if need be, checks them against the config, and opens them."""
        if self.manifest is None:
            return safetensors_files.reader(self.weight_files(progress), self.config)
        if self.on_hub:
            files = [f"{orbax_folder.WEIGHTS}/*"]
            _download(self.name, files, progress=progress, revision=self.folder.name)
        return self.manifest.reader(self.config)

    def companions(self) -> dict[str, bytes]:
        """The content of the config, tokenizer and pattern files."""
        paths = (self.folder / name for name in _COMPANIONS)
        return {path.name: path.read_bytes() for path in paths if path.exists()}

    def fingerprint(self) -> str:
        """Tells one model from another wherever it lies, from a sample of its weights."""
        digest = hashlib.sha256(b"".join(self.companions().values()))
        if self.manifest is not None:
            digest.update(repr(sorted(self.manifest.checksums.items())).encode())
        elif self.on_hub:
            digest.update(self.folder.name.encode())
        else:
            for path in sorted(self.folder.glob("*.safetensors")):
                with path.open("rb") as file:
                    for n in range(_SAMPLES):
                        file.seek(path.stat().st_size * n // _SAMPLES)
                        digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:16]

    def weight_files(self, progress: bool) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        names = [_WEIGHTS]
        if (self.folder / _INDEX).exists() and not (self.folder / _WEIGHTS).exists():
            weight_map = read_json(self.folder / _INDEX).get("weight_map")
            if not isinstance(weight_map, dict):
                raise ValueError(f"{self.folder / _INDEX} has no weight_map")
            names = sorted(set(map(str, weight_map.values())))
        if self.on_hub:  # The folder's name is the commit that the config came from.
            missing = [name for name in names if not (self.folder / name).is_file()]
            if missing:
                _download(self.name, missing, progress=progress, revision=self.folder.name)
        for name in names:
            if not (self.folder / name).is_file():
                raise ValueError(
                    f"{self.name} has no {name}; only safetensors weights are read, so download "
                    "it again, or convert other formats with Transformers' save_pretrained"
                )
        return [self.folder / name for name in names]


def companions(
    checkpoint: Checkpoint | None, config: ModelConfig, patterns: PatternSet | None
) -> dict[str, bytes]:
    """The files to save beside the weights of `config`, with `patterns` for the checkpoint's."""
    files, fields = {}, own_config.describe(config)
    if checkpoint is not None:
        files, fields = checkpoint.companions(), read_json(checkpoint.folder / "config.json")
        fields.pop("torch_dtype", None)
    files["config.json"] = json.dumps(fields | {"dtype": config.dtype}, indent=2).encode()
    return files | ({} if patterns is None else {_PATTERNS: to_json(patterns).encode()})


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **(kwargs | {"disable": True}))


def _download(repo: str, files: list[str], *, progress: bool, revision: str | None = None) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=files, tqdm_class=None if progress else _NoBar
        )
        return Path(folder)
    except Exception as error:  # The hub's client raises its HTTP library's errors as well.
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise ValueError(
            f"model {repo!r} is not a folder, and the hub did not serve it ({cause}); check the "
            "name and the network, and run `hf auth login` for a gated model"
        ) from error
