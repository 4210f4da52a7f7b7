"""Reads experts that Transformers saved as stacks, with `save_original_format=False`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from lcattn.checkpoints.tensors import Stored
from lcattn.models.config import ModelConfig
from lcattn.models.names import checkpoint_names

_STACK = re.compile(r"model\.(layers\.\d+\.mlp)\.experts\.(gate_up_proj|down_proj)")


class Piece(NamedTuple):
    """Where a tensor lies in the files: in `name`, at `part` if it is not the whole."""

    name: str
    stored: Stored
    part: tuple[int, slice] | None = None


def pieces(stored: Mapping[str, Stored], config: ModelConfig) -> dict[str, Piece]:
    """Every tensor, under the name that it has when each expert is saved on its own."""
    found = {name: Piece(name, tensor) for name, tensor in stored.items()}
    if config.experts is None:
        return found
    count, width, hidden = config.experts.num_experts, config.experts.width, config.hidden_size
    for match in filter(None, map(_STACK.fullmatch, stored)):
        name, mlp, tensor = match[0], match[1], stored[match[0]]
        matrices, shape = ["gate_proj", "up_proj"], (width, hidden)
        if match[2] == "down_proj":
            matrices, shape = ["down_proj"], (hidden, width)
        if tensor.shape != (wanted := (count, len(matrices) * shape[0], shape[1])):
            raise ValueError(
                f"the weights do not match config.json: {name} has shape {list(tensor.shape)}, "
                f"not {list(wanted)}"
            )
        del found[name]
        for n, matrix in enumerate(matrices):
            rows = slice(n * shape[0], (n + 1) * shape[0])
            names = checkpoint_names(f"{mlp}.experts.{matrix}.weight", config)
            for expert, own_name in enumerate(names):
                found[own_name] = Piece(name, Stored(shape, tensor.dtype), (expert, rows))
        if router := found.pop(f"model.{mlp}.gate.weight", None):  # Mixtral's has another name.
            found[checkpoint_names(f"{mlp}.gate.weight", config)[0]] = router
    return found
