"""What a page on disk must have in common with an engine, apart from its hash."""

import dataclasses
import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jaxlib
import numpy as np

from lcattn.checkpoints import orbax_folder
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.engine.config import EngineConfig
from lcattn.models import module_tree
from lcattn.models.decoder import Decoder
from lcattn.models.families.registry import is_registered
from lcattn.version import __version__

_READERS = 4


def identity(model: Decoder, config: EngineConfig, source: Checkpoint | None) -> dict[str, Any]:
    """`source` is the checkpoint that `model` was read from, unless it has changed since."""
    if own := module_tree.user_modules(model):
        raise ValueError(
            f"cache_dir could not tell when the code of your {own[0]} changes; leave it out"
        )
    policy, device = config.policy, config.shards.local_devices[0]
    families = [
        source and source.fields.get("model_type"),
        policy.config.family and policy.config.family.model_type,
    ]
    if any(map(is_registered, families)):
        source = None  # A user's family may read the same files in another way tomorrow.
    rounding = (
        *(__version__, jax.__version__, jaxlib.__version__, device.device_kind),
        *(config.shards.context_count, config.prefill_step),
    )
    rare = {"prediction_head": bool(config.head), "fp8_attention": config.in_fp8}
    return {name: True for name, is_on in rare.items() if is_on} | {
        "model": _digest(model) if source is None else source.fingerprint(config.progress),
        "dtype": policy.config.dtype,
        "quantized": bool(policy.config.weight_formats),
        "fp8_cache": config.cache_dtype is not None,
        "dual_chunk": policy.dual_chunk and dataclasses.astuple(policy.dual_chunk),
        "backend": config.backend.name,
        "tensor_parallel": config.shards.count,
        "deterministic": config.deterministic and rounding,
    }


def _digest(model: Decoder) -> str:
    """Of the modules' settings, and of every weight."""
    arrays, structure = jax.tree.flatten(model)
    arrays += [x for table in model.ngram_tables for x in table.tensors.values()]
    with ThreadPoolExecutor(_READERS) as readers:
        checksums = list(readers.map(_described, arrays))
    return hashlib.sha256(repr((structure, checksums)).encode()).hexdigest()


def _described(x: Any) -> tuple:
    # JAX keeps an array's copy on the host for as long as the array, so it is copied first.
    values = np.asarray(x.copy() if isinstance(x, jax.Array) else x)
    return values.shape, values.dtype.name, orbax_folder.checksum(values)
