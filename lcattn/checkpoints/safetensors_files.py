"""Reads a checkpoint's safetensors files."""

import json
import mmap
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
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
            raise _damaged(path, error) from None
    aliases = {}
    if config.tied_embeddings and HEAD in stored and EMBEDDING not in stored:
        aliases[EMBEDDING] = HEAD  # A tied matrix may be saved under either of its names.
        stored[EMBEDDING] = stored.pop(HEAD)
    tensors.check(stored, config)

    def read(name: str) -> np.ndarray:
        name = aliases.get(name, name)
        with safetensors.safe_open(paths[name], framework="numpy") as file:
            return file.get_tensor(name)

    has_both = config.tied_embeddings and HEAD in stored
    if has_both and not np.array_equal(read(HEAD), read(EMBEDDING)):
        raise ValueError(
            f"the config ties the embeddings, but {HEAD} differs from {EMBEDDING}; "
            "set tie_word_embeddings to false"
        )
    return read


def checksums(files: Sequence[Path]) -> dict[str, int]:
    """The CRC-32 of each tensor, on every core and with no copy."""
    found: dict[str, int] = {}
    for path in files:
        try:
            with safetensors.safe_open(path, framework="numpy"):  # This checks the header.
                found |= _checksums_in(path)
        except safetensors.SafetensorError as error:
            raise _damaged(path, error) from None
    return found


def _checksums_in(path: Path) -> dict[str, int]:
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ThreadPoolExecutor() as threads,
    ):
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        header.pop("__metadata__", None)

        def checksum(name: str) -> int:
            first, last = header[name]["data_offsets"]
            return zlib.crc32(memoryview(data)[start + first : start + last])

        return dict(zip(header, threads.map(checksum, header), strict=True))


def _damaged(path: Path, cause: Exception) -> ValueError:
    return ValueError(f"{path} is cut short or damaged ({cause}); download it again")
