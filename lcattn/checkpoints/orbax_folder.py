"""The folder that `lcattn convert` and `LLM.save` write.

Its tensors are whole and carry Hugging Face's names, so it does not depend on a mesh. Each layer is
an Orbax checkpoint of its own, which keeps one layer on the host at a time in both directions.
"""

import dataclasses
import functools
import itertools
import json
import logging
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lcattn.checkpoints import tensors
from lcattn.checkpoints.tensors import Read, Stored
from lcattn.files import read_json
from lcattn.models import saved_config
from lcattn.models.config import ModelConfig
from lcattn.models.ngram_table import TABLE
from lcattn.progress import progress_bar

MANIFEST, WEIGHTS = "lcattn.json", "orbax"
FORMAT_VERSION = 3
"""Version 2 adds quantized tensors, and 3 hybrids and registered families. A folder gets the
lowest that it can."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a complete folder holds."""

    folder: Path
    stored: dict[str, Stored]
    checksums: dict[str, int]

    @classmethod
    def find(cls, folder: Path) -> "Manifest | None":
        """The manifest of a folder in this format, checked; None for any other folder."""
        if not (folder / MANIFEST).exists():
            if (folder / WEIGHTS).is_dir() and not any(folder.glob("*.safetensors")):
                raise _damaged(folder, f"it has no {MANIFEST}, so its save did not finish")
            return None
        fields = read_json(folder / MANIFEST)
        if isinstance(version := fields.get("version"), int) and version > FORMAT_VERSION:
            raise ValueError(
                f"{folder} has format version {version}, and this lcattn reads up to "
                f"{FORMAT_VERSION}; upgrade lcattn"
            )
        try:
            entries = fields["tensors"].items()
            stored = {name: Stored(tuple(x["shape"]), str(x["dtype"])) for name, x in entries}
            missing = [name for name in fields["files"] if not (folder / name).is_file()]
            manifest = cls(folder, stored, {name: x["crc32"] for name, x in entries})
        except (AttributeError, KeyError, TypeError):
            manifest = None
        if manifest is None or version not in range(1, FORMAT_VERSION + 1):
            raise _damaged(folder, f"{MANIFEST} is not a manifest")
        if missing:
            raise _damaged(folder, f"{missing[0]} is missing")
        return manifest

    def reader(self, config: ModelConfig) -> Read:
        tensors.check(self.stored, tensors.layout(config))

        @functools.lru_cache(maxsize=1)
        def restore(group: str) -> Mapping[str, np.ndarray]:
            restore.cache_clear()
            try:
                with _checkpointer() as checkpointer:
                    return checkpointer.restore((self.folder / WEIGHTS / group).resolve())
            except MemoryError:
                raise
            except Exception as error:  # Orbax raises many kinds, plain Exception among them.
                raise _damaged(self.folder, f"{WEIGHTS}/{group} cannot be read") from error

        def read(name: str) -> np.ndarray:
            tensor = restore(_group(name)).get(name)
            if tensor is None or checksum(tensor) != self.checksums[name]:
                raise _damaged(self.folder, f"{name} does not match its checksum")
            return tensor

        return read


def write(
    folder: Path, read: Read, config: ModelConfig, files: Iterable[str], progress: bool
) -> None:
    """Writes the weights, and a manifest that also lists the folder's other `files`."""
    layout, entries = tensors.layout(config), dict[str, Any]()
    groups = [(group, list(members)) for group, members in itertools.groupby(layout, _group)]
    (folder / WEIGHTS).mkdir()
    for group, members in progress_bar(progress, groups, desc="Saving weights"):
        arrays = {name: np.asarray(read(name), layout[name].dtype) for name in members}
        for name, x in arrays.items():
            entries[name] = {"shape": x.shape, "dtype": x.dtype.name, "crc32": checksum(x)}
        _save(folder / WEIGHTS / group, arrays)
    version = 3 if saved_config.is_past_version_2(config) else 2 if config.weight_formats else 1
    manifest = {"version": version, "files": sorted(files), "tensors": entries}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def _save(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    checkpointer = _checkpointer()

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    # Each of Orbax's threads logs the error that is then raised here.
    (logger := logging.getLogger("absl")).addFilter(has_no_traceback)
    try:
        with checkpointer:
            checkpointer.save(folder, arrays)
    except ValueError as error:  # TensorStore reports the system's errors so, at great length.
        if not (code := re.search(r"os_error_code='(\d+)'", str(error))):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
    finally:
        logger.removeFilter(has_no_traceback)


def _checkpointer() -> Any:
    """One that waits for no other process."""
    import orbax.checkpoint as ocp  # It takes a second to import, and most runs never need it.

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"lcattn{me}"
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _group(name: str) -> str:
    layer = None if TABLE in name else re.match(r"model\.layers\.\d+", name)
    return (layer[0] if layer else tensors.split_name(name)[0]).removeprefix("model.")


def checksum(tensor: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(tensor).view(np.uint8).data)


def _damaged(folder: Path, cause: str) -> ValueError:
    return ValueError(f"the checkpoint {folder} is damaged: {cause}; copy or convert it again")
