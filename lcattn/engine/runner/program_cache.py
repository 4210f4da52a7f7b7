"""Keeps compiled programs on disk, under names that can be worked out without tracing them.

JAX's own cache is keyed by the lowered program, and lowering the kernels takes most of a warm
start. These names cover lcattn's source and not a caller's, so only the command line turns this on.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import secrets
import zlib
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
from jax.experimental import serialize_executable
from jax.sharding import Mesh
from jax.stages import Compiled

type Serialized = tuple[bytes, Any, Any]

PLATFORMS = ("gpu",)
"""A CPU program that came from JAX's cache loses its machine code if it is written out again."""

_folder: Path | None = None


def use_folder(folder: Path | None) -> None:
    global _folder
    _folder = folder


def name_of(program: Any, static: Any, structure: Any, shapes: Any, mesh: Mesh) -> Path | None:
    """The file for a program, or None if programs are not kept."""
    if _folder is None or jax.process_count() > 1 or mesh.devices.flat[0].platform not in PLATFORMS:
        return None
    devices = [(x.id, x.device_kind, x.client.platform_version) for x in mesh.devices.flat]
    switches = os.environ.get("XLA_FLAGS"), jax.config.values
    environment = (_source_hash(), devices, switches)
    description = repr((environment, program.__name__, static, structure, shapes))
    return _folder / hashlib.sha256(description.encode()).hexdigest()


def read(name: Path | None) -> Serialized | None:
    try:
        return None if name is None else pickle.loads(zlib.decompress(name.read_bytes()))
    except (OSError, zlib.error):  # It is missing or damaged, and is compiled again.
        return None


def write(name: Path | None, compiled: Compiled) -> None:
    if name is None:
        return
    content = zlib.compress(pickle.dumps(serialize_executable.serialize(compiled)), 1)
    partial = name.with_suffix(f".{secrets.token_hex(4)}")
    with contextlib.suppress(OSError):  # JAX warns of a cache that it cannot write.
        name.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(name)


@functools.cache
def _source_hash() -> str:
    digest = hashlib.sha256(f"{jax.__version__} {jaxlib.__version__} {flax.__version__}".encode())
    for folder, _, names in sorted(Path(__file__).parents[2].walk(follow_symlinks=True)):
        for name in sorted(name for name in names if name.endswith(".py")):
            digest.update((folder / name).read_bytes())
    return digest.hexdigest()
