"""Finds the folder of a model or a tokenizer: the user's own, or a download from the hub."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

from lcattn.files import local_path
from lcattn.progress import bar_class

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_GGUF = (
    "is in llama.cpp's GGUF format, which lcattn does not read; use the model's safetensors "
    "release, in 16 bits, fp8, GPTQ or AWQ"
)


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    folder: Path  # From the hub, it is named for its commit and holds what has been fetched.
    on_hub: bool

    @classmethod
    def find(
        cls, what: str, given: str | os.PathLike[str], revision: str | None, files: Sequence[str]
    ) -> "Source":
        """Fetches those of `files` that a hub repository has. `what` names the argument."""
        if not isinstance(given, str | os.PathLike):
            raise ValueError(
                f"{what}={given!r:.80} must be a folder or a hub id like {DEFAULT_MODEL}"
            )
        name, folder = os.fspath(given), local_path(given)
        if name.lower().endswith("gguf") and not folder.is_dir():
            raise ValueError(f"{what} {name} {NO_GGUF}")
        if folder.is_file():
            raise ValueError(f"{what} {name} is a file; give the folder that holds it")
        if folder.is_dir():
            if revision is not None:
                raise ValueError(
                    f"revision={revision!r} is for a hub id, and {name} is a folder; leave it out"
                )
            return cls(name, folder, on_hub=False)
        if not isinstance(given, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            raise ValueError(
                f"{what} {name!r} is neither a folder nor a hub id like {DEFAULT_MODEL}"
            )
        return cls(name, _download(name, revision, files, progress=False), on_hub=True)

    def fetch(self, files: Sequence[str], progress: bool) -> None:
        """Adds `files` to the folder, from the same commit, if the hub has them."""
        missing = [name for name in files if not (self.folder / name).is_file()]
        if self.on_hub and missing:
            _download(self.name, self.folder.name, missing, progress=progress)


def _download(repo: str, revision: str | None, files: Sequence[str], *, progress: bool) -> Path:
    try:
        return Path(_snapshot(repo, revision, files, progress))
    except Exception as error:  # The hub's client raises its HTTP library's errors as well.
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise ValueError(
            f"model {repo!r} is not a folder, and the hub did not serve it ({cause}); check the "
            "name, the revision and the network, and run `hf auth login` for a gated model"
        ) from error


def _snapshot(repo: str, revision: str | None, files: Sequence[str], progress: bool) -> str:
    options: dict[str, Any] = {"allow_patterns": list(files), "tqdm_class": bar_class(progress)}
    try:
        return huggingface_hub.snapshot_download(repo, revision=revision, **options)
    except HfHubHTTPError as error:
        if error.response.status_code != 404 or "/tree/" not in error.response.url.path:
            raise
    # Some mirrors name a commit for a branch, and cannot list it. They can list a file's commit.
    commit = Path(huggingface_hub.hf_hub_download(repo, files[0], revision=revision)).parent.name
    return huggingface_hub.snapshot_download(repo, revision=commit, **options)
