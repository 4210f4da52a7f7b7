"""Finds a checkpoint's head for multi-token prediction, and reads it as a decoder of one layer."""

import dataclasses
from typing import NamedTuple

from lcattn.checkpoints import fused_experts, packed, safetensors_files, tensors
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.checkpoints.safetensors_files import Contents
from lcattn.models.config import ModelConfig, with_quantization
from lcattn.models.decoder import Decoder
from lcattn.models.families.registry import find_family, text_config
from lcattn.models.prediction_head import head_config
from lcattn.models.quantization import hf_quantization
from lcattn.models.quantization.hf_quantization import Schemes
from lcattn.models.sharding import Shards

_DEEPSEEK_NAMES = {
    "enorm.": "pre_fc_norm_embedding.",
    "hnorm.": "pre_fc_norm_hidden.",
    "eh_proj.": "fc.",
    "shared_head.norm.": "norm.",
    "": "layers.0.",
}
_COPIES = ("embed_tokens.", "shared_head.head.")  # of the model's own


class StoredHead(NamedTuple):
    config: ModelConfig  # as it will run
    stored: ModelConfig
    contents: Contents
    schemes: Schemes | None

    @classmethod
    def find(
        cls, checkpoint: Checkpoint | None, model: ModelConfig, quantization: str, progress: bool
    ) -> "StoredHead":
        """For `model`, as it will run. Raises ValueError if there is none."""
        found = Contents({}, {})
        if checkpoint is not None and checkpoint.manifest is None:
            text = text_config(checkpoint.fields)
            family = find_family(text["model_type"])
            prefix = next((f"model.layers.{n}." for n in family.draft_layers(text)), "mtp.")
            found = _renamed(safetensors_files.contents(checkpoint.weight_files(progress)), prefix)
        if checkpoint is None or not found.stored:
            raise ValueError(
                "speculation='mtp' reads a prediction head from a checkpoint's safetensors files, "
                f"and {checkpoint.name if checkpoint else 'a Decoder'} has none; use 'auto'"
            )
        config = head_config(model, family)
        if (schemes := hf_quantization.read(checkpoint.fields)) is not None:
            pieces = fused_experts.pieces(found.stored, config)
            formats = packed.formats_of({k: x.stored for k, x in pieces.items()}, schemes, config)
            config = dataclasses.replace(config, weight_formats=formats)
        return cls(with_quantization(config, quantization), config, found, schemes)

    def load(self, shards: Shards) -> Decoder:
        read = safetensors_files.reader(self.contents, self.stored, self.schemes, ())
        return tensors.shard_weights(
            tensors.quantized(read, self.stored, self.config), shards, False
        )


def _renamed(contents: Contents, prefix: str) -> Contents:
    found, names = Contents({}, {}), {"": ""} if prefix == "mtp." else _DEEPSEEK_NAMES
    for name, tensor in contents.stored.items():
        if name.startswith(prefix) and not (own := name.removeprefix(prefix)).startswith(_COPIES):
            start = next(x for x in names if own.startswith(x))
            new = f"model.{names[start]}{own.removeprefix(start)}"
            found.stored[new], found.places[new] = tensor, contents.places[name]
    return found
