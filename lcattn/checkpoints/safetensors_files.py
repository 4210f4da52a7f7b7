"""Reads a checkpoint's safetensors files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors

from lcattn.checkpoints import tensors
from lcattn.checkpoints.tensors import EMBEDDING, HEAD, Read, Stored
from lcattn.models.config import ModelConfig


def reader(files: Sequence[Path], config: ModelConfig) -> Read:
    """Checks every tensor's name, shape and type against `config` before any is read."""
    paths: dict[str, Path] = {}
    stored: dict[str, Stored] = {}
    for path in files:
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    if paths.setdefault(name, path) != path:
                        raise ValueError(f"{name} is in both {paths[name]} and {path}")
                    header = file.get_slice(name)
                    stored[name] = Stored(tuple(header.get_shape()), header.get_dtype())
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{path} is cut short or damaged ({error}); download it again"
            ) from None
    tensors.check(stored, config)

    def read(name: str) -> np.ndarray:
        with safetensors.safe_open(paths[name], framework="numpy") as file:
            return file.get_tensor(name)

    has_both = config.tied_embeddings and HEAD in stored
    if has_both and not np.array_equal(read(HEAD), read(EMBEDDING)):
        raise ValueError(
            f"the config ties the embeddings, but {HEAD} differs from {EMBEDDING}; "
            "set tie_word_embeddings to false"
        )
    return read
