"""LoRA adapters in PEFT's folders: reads one onto a model, and writes a model's own."""

import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import nnx
from jax.scipy.linalg import block_diag

from lcattn.checkpoints import safetensors_files, tensors
from lcattn.checkpoints.hub import Source
from lcattn.checkpoints.tensors import EMBEDDING, HEAD, Read
from lcattn.checks import real_number, whole_number
from lcattn.files import read_json
from lcattn.models.config import ModelConfig
from lcattn.models.module_tree import Adapters
from lcattn.models.names import (
    VISION,
    checkpoint_names,
    is_stacked,
    linear_modules,
    with_wrapper,
    without_wrapper,
)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")

_UNDERSTOOD = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
_HARMLESS = (  # The tensors say which modules there are. The rest only matters in training.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
    "runtime_config",
)
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # Others change the base model.
}

type _Factors = tuple[np.ndarray, np.ndarray]
"""[in, rank] and [rank, out], whose product is added to a matrix."""


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    source: Source
    fields: dict[str, Any]

    @classmethod
    def open(cls, given: str | os.PathLike[str], revision: str | None = None) -> "Adapter":
        source = Source.find("adapter", given, revision, [CONFIG, WEIGHTS])
        for name in (CONFIG, WEIGHTS):
            if not (source.folder / name).is_file():
                raise ValueError(
                    f"adapter {source.name} has no {name}; give a folder from PEFT's "
                    "save_pretrained, with safetensors weights"
                )
        fields = read_json(source.folder / CONFIG)
        for key, value in fields.items():
            is_known = key in (*_UNDERSTOOD, *_HARMLESS) or value in _ALLOWED.get(key, ())
            if not is_known and value not in (None, False, [], {}):
                raise ValueError(
                    f"adapter {source.name} has {key}={value!r:.60}, which is not supported; "
                    "merge it with PEFT's merge_and_unload, and load the result"
                )
        return cls(source, fields)

    def unties(self) -> bool:
        """Whether it changes the head or the embeddings, which PEFT then keeps apart."""
        factors, replaced = self._tensors
        return bool({HEAD, EMBEDDING} & {*replaced, *(f"{name}.weight" for name in factors)})

    def modules(self, config: ModelConfig) -> Adapters:
        """LoRA for each matrix that can be wrapped. Merged, 16 bits would round much of it away."""
        factors, shapes, found = self._tensors[0], tensors.shapes(config), {}
        for path, names in _wrappable(config).items():
            if factors.keys() & names:
                sizes = (shapes[f"{name}.weight"] for name in names)
                unchanged = [(np.zeros((n, 0)), np.zeros((0, m))) for m, n in sizes]
                a, b = zip(*map(factors.get, names, unchanged), strict=True)
                found[path] = _lora(np.hstack(a), np.asarray(block_diag(*b)), config.dtype)
        return found

    def reader(self, read: Read, config: ModelConfig) -> Read:
        """The tensors that it replaces, and those that cannot be wrapped with their LoRA merged."""
        (factors, replaced), layout = self._tensors, tensors.layout(config)
        wrapped = {name for names in _wrappable(config).values() for name in names}
        merged = {f"{name}.weight": x for name, x in factors.items() if name not in wrapped}
        shapes = {f"{name}.weight": (b.shape[1], len(a)) for name, (a, b) in factors.items()}
        for name, shape in [*shapes.items(), *((name, x.shape) for name, x in replaced.items())]:
            if name not in layout or layout[name].shape != shape:
                own = f"has {list(layout[name].shape)}" if name in layout else "has none"
                raise ValueError(
                    f"adapter {self.source.name} is for a {name} of {list(shape)}, and the model "
                    f"{own}; load it on the model that it was trained on"
                )
            if (name in merged or name in replaced) and not tensors.is_float(layout[name].dtype):
                raise ValueError(
                    f"adapter {self.source.name} changes {name}, which is quantized and cannot be "
                    "wrapped; load it on the model's 16-bit checkpoint"
                )

        def read_adapted(name: str) -> np.ndarray:
            tensor = replaced[name] if name in replaced else read(name)
            if name not in merged:
                return tensor
            return tensor.astype(np.float32) + np.matmul(*merged[name]).T

        return read_adapted

    def changes_weights(self, config: ModelConfig) -> bool:
        wrapped = {name for names in _wrappable(config).values() for name in names}
        return bool(self._tensors[1] or self._tensors[0].keys() - wrapped)

    def fingerprint(self) -> Any:
        settings = {key: self.fields.get(key) for key in _UNDERSTOOD}
        return [settings, safetensors_files.checksums([self.source.folder / WEIGHTS])]

    @functools.cached_property
    def _tensors(self) -> tuple[dict[str, _Factors], dict[str, np.ndarray]]:
        """The scaled factors of each matrix, and whole tensors, under the model's names."""
        path = self.source.folder / WEIGHTS
        safetensors_files.contents([path])  # This names a damaged file.
        halves: dict[str, dict[str, np.ndarray]] = {}
        replaced = {}
        for name, tensor in safetensors.numpy.load_file(path).items():
            if (name := name.removeprefix(_PREFIX)).startswith(VISION):
                continue
            if match := _FACTOR.fullmatch(name):
                halves.setdefault(match[1], {})[match[2] or match[3]] = tensor.astype(np.float32)
            else:
                replaced[without_wrapper(name).replace(".base_layer.", ".")] = tensor
        return {
            without_wrapper(name): self._factors(name, x) for name, x in halves.items()
        }, replaced

    def _factors(self, name: str, halves: Mapping[str, np.ndarray]) -> _Factors:
        rank = whole_number("the adapter's r", self._setting(name, "rank_pattern", "r"), 1)
        alpha = real_number("lora_alpha", self._setting(name, "alpha_pattern", "lora_alpha"))
        if halves.keys() != {"A", "B"} or not len(halves["A"]) == halves["B"].shape[-1] == rank:
            raise ValueError(
                f"adapter {self.source.name} lacks A and B of rank {rank} for {name}; save it again"
            )
        scale = alpha / (math.sqrt(rank) if self.fields.get("use_rslora") else rank)
        is_table = f"{without_wrapper(name)}.weight" == EMBEDDING  # Its rows are its inputs.
        a, b = halves["A"].T, halves["B"].T * scale
        return (b.T, a.T) if is_table else (a, b)

    def _setting(self, name: str, by_pattern: str, default: str) -> Any:
        for pattern, value in (self.fields.get(by_pattern) or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", name):
                return value
        return self.fields.get(default, 8)


def write(
    folder: Path, adapters: Adapters, config: ModelConfig, base: str | None, prefix: str
) -> None:
    """q, k and v get the same A, each with its own columns of B."""
    arrays, ranks = {}, {}
    for path, adapter in adapters.items():
        a, b = (np.asarray(x[...], np.float32) for x in (adapter.lora_a, adapter.lora_b))
        for weight, rows in tensors.parts_of(f"{path}.weight", config).items():
            name = with_wrapper(weight.removesuffix(".weight"), prefix)
            ranks[name] = len(b)
            arrays[f"{_PREFIX}{name}.lora_A.weight"] = np.ascontiguousarray(a.T)
            arrays[f"{_PREFIX}{name}.lora_B.weight"] = np.ascontiguousarray(b[:, rows].T)
    rank = max(ranks.values())
    others = {name: own for name, own in ranks.items() if own != rank}
    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
    sizes = {"r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others}
    content = json.dumps({**fields, **sizes, "target_modules": list(ranks)}, indent=2)
    (folder / CONFIG).write_text(content, encoding="utf-8")
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(arrays, metadata={"format": "pt"}))


def _wrappable(config: ModelConfig) -> dict[str, list[str]]:
    paths = (x for x in linear_modules(config) if x.startswith("layers.") and not is_stacked(x))
    return {x: checkpoint_names(x, config) for x in paths if not x.endswith("kv_b_proj")}


def _lora(a: np.ndarray, b: np.ndarray, dtype: str) -> nnx.LoRA:
    sizes = len(a), len(b), b.shape[1]
    module = nnx.eval_shape(lambda: nnx.LoRA(*sizes, dtype=dtype, rngs=nnx.Rngs(0)))
    module.lora_a.set_value(a.astype(np.float32))
    module.lora_b.set_value(b.astype(np.float32))
    return module
