"""Saves a model to a new folder, which appears only when it is complete."""

import contextlib
import dataclasses
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from lcattn.attn.patterns import PatternSet
from lcattn.attn.patterns.pattern_set import to_json
from lcattn.checkpoints import orbax_folder, peft, safetensors_files, tensors
from lcattn.checkpoints.checkpoint import CONFIG, PATTERNS, Checkpoint, with_text_fields
from lcattn.checkpoints.tensors import Read
from lcattn.files import writing
from lcattn.models import saved_config
from lcattn.models.config import ModelConfig
from lcattn.models.decoder import Decoder, abstract_decoder
from lcattn.models.families import hf_config
from lcattn.models.families.registry import is_wrapped
from lcattn.models.module_tree import Adapters
from lcattn.models.names import WRAPPED_PREFIXES
from lcattn.models.quantization import hf_quantization

_SETTINGS = ("window", "rope", "scale", "eps")


def check_target(target: Path, format: str) -> None:
    if format not in ("orbax", "safetensors", "peft"):
        raise ValueError(f"format={format!r} must be 'orbax', 'safetensors' or 'peft'")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"{target} already exists, and is never overwritten; name a new folder")


def check_modules(model: Decoder) -> None:
    """A folder holds a config and weights, so the model must be the one that its config builds."""
    stock = dict(nnx.iter_graph(abstract_decoder(model.shards)))
    for steps, node in nnx.iter_graph(model):
        like = stock.get(steps)
        if isinstance(node, nnx.Variable):
            differs = like is None
        elif callable(node) or isinstance(like, nnx.Module):
            differs = type(node) is not type(like)
        else:
            differs = steps[-1] in _SETTINGS and node != like
        if differs:
            raise ValueError(
                f"model.{'.'.join(map(str, steps))} ({type(node).__name__}) is not what the "
                "model's config builds, and a folder could not restore it; of added modules only "
                "nnx.LoRA can be saved, so register a family, or save nnx.state(model) with Orbax"
            )


def save(
    target: Path,
    format: str,
    read: Read,
    config: ModelConfig,
    *,
    checkpoint: Checkpoint | None,
    patterns: PatternSet | None,
    adapters: Adapters,
    progress: bool,
) -> None:
    """Adapters are merged into the weights, unless they are saved alone, for PEFT.

    With several processes all call this, since reading a sharded tensor takes all of them, and the
    first one writes.
    """
    if format == "peft":
        return _save_adapter(target, config, checkpoint, adapters)
    if format == "safetensors":
        if checkpoint is None or checkpoint.fields["model_type"] == saved_config.MODEL_TYPE:
            raise ValueError(
                "this model was built from a ModelConfig, and Transformers knows no such "
                "architecture; use format='orbax'"
            )
        read = tensors.dequantized(read, config)
        config = dataclasses.replace(config, weight_formats=())
    if quantized := sorted(adapters.keys() & dict(config.weight_formats)):
        raise ValueError(
            f"the LoRA of {quantized[0]} cannot be merged into quantized weights; use "
            "format='safetensors', which dequantizes them"
        )
    read, files = tensors.merged(read, adapters, config), _companions(checkpoint, config, patterns)
    if jax.process_index():
        for name in tensors.layout(config):
            read(name)
        return
    with _new_folder(target, format) as folder:
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        if format == "orbax":
            orbax_folder.write(folder, read, config, files, progress)
        else:
            assert checkpoint is not None
            safetensors_files.write(
                folder, read, config, *checkpoint.for_export(progress), progress
            )


def _save_adapter(
    target: Path, config: ModelConfig, checkpoint: Checkpoint | None, adapters: Adapters
) -> None:
    if not adapters:
        raise ValueError("format='peft' saves only LoRA, and the model has none; use 'safetensors'")
    if checkpoint and checkpoint.adapter and checkpoint.adapter.changes_weights(config):
        raise ValueError(
            "the model's adapter also changed some of its weights, which format='peft' would "
            "lose; use 'safetensors'"
        )
    base = checkpoint and (
        checkpoint.name if checkpoint.source.on_hub else checkpoint.folder.resolve()
    )
    prefix = WRAPPED_PREFIXES[0] if checkpoint and is_wrapped(checkpoint.fields) else "model."
    if not jax.process_index():
        with _new_folder(target, "peft") as folder:
            peft.write(folder, adapters, config, None if base is None else str(base), prefix)


@contextlib.contextmanager
def _new_folder(target: Path, format: str) -> Iterator[Path]:
    """Yields a folder beside `target`, which takes its name once it is complete."""
    check_target(target := target.resolve(), format)
    staging = target.with_name(f"{target.name}.partial-{secrets.token_hex(4)}")
    staging.mkdir(parents=True)
    try:
        with writing(target):
            yield staging
            for path in filter(Path.is_file, staging.rglob("*")):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        staging.replace(target)  # This fails, and harms nothing, if the target has filled since.
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise


def _companions(
    checkpoint: Checkpoint | None, config: ModelConfig, patterns: PatternSet | None
) -> dict[str, bytes]:
    """The files to save beside the weights of `config`, with `patterns` for the checkpoint's."""
    files, fields = {}, saved_config.describe(config)
    if checkpoint is not None:
        files = checkpoint.companions()
        outdated = (
            "auto_map",  # It names the checkpoint's own code, and these families need none.
            "torch_dtype",
            "transformers_weights",
            saved_config.WEIGHT_FORMATS,
            *hf_quantization.KEYS,
        )
        fields = {name: x for name, x in checkpoint.fields.items() if name not in outdated}
        fields |= saved_config.describe_formats(config.weight_formats)
        fields = _with_one_rope(fields)
        if fields.get("text_config"):
            fields["text_config"] = _with_one_rope(fields["text_config"])
        if checkpoint.adapter is not None and fields["model_type"] != saved_config.MODEL_TYPE:
            fields = with_text_fields(fields, tie_word_embeddings=config.tied_embeddings)
        if config.dual_chunk != checkpoint.config.dual_chunk:
            fields |= saved_config.describe_dual_chunk(config.dual_chunk)
    files[CONFIG] = json.dumps(with_text_fields(fields, dtype=config.dtype), indent=2).encode()
    return files | ({} if patterns is None else {PATTERNS: to_json(patterns).encode()})


def _with_one_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """Transformers would read `rope_scaling` in place of `rope_parameters`, and lose its theta."""
    if not (fields.get("rope_parameters") and fields.get("rope_scaling")):
        return fields
    others = {name: x for name, x in fields.items() if name != "rope_scaling"}
    return others | {"rope_parameters": hf_config.rope_fields(fields)}
