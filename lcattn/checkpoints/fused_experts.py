"""Reads and writes experts that are saved as stacks, with the gate and up projections in one."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from lcattn.checkpoints.tensors import Read, Stored
from lcattn.models.config import ModelConfig
from lcattn.models.names import checkpoint_names, has_experts

_STACK = re.compile(r"model\.(layers\.\d+\.mlp)\.experts\.(gate_up|down)_proj(_\w*scale\w*)?")


class Piece(NamedTuple):
    """Where a tensor lies in the files: in `name`, at `part` if it is not the whole."""

    name: str
    stored: Stored
    part: tuple[int | slice, ...] | None = None
    is_transposed: bool = False


def pieces(stored: Mapping[str, Stored], config: ModelConfig) -> dict[str, Piece]:
    """Every tensor, under the name that it has when each expert is saved on its own."""
    found = {name: Piece(name, tensor) for name, tensor in stored.items()}
    if config.experts is None:
        return found
    count, width, hidden = config.experts.num_experts, config.experts.width, config.hidden_size
    for match in filter(None, map(_STACK.fullmatch, stored)):
        name, (mlp, kind, suffix), tensor = match[0], match.groups(), stored[match[0]]
        del found[name]
        if suffix == "_activation_scale":  # Activations take no scales from a checkpoint.
            continue
        matrices = kind.split("_")
        wanted = (count, hidden, width) if kind == "down" else (count, 2 * width, hidden)
        if suffix and len(tensor.shape) == 3:  # Scales are checked by the matrix.
            wanted = (count, *tensor.shape[1:])
        is_transposed = tensor.shape != wanted  # Qwen3-VL has the inputs first.
        if is_transposed and tensor.shape != (count, wanted[2], wanted[1]):
            raise ValueError(
                f"the weights do not match config.json: {name} has shape {list(tensor.shape)}, "
                f"not {list(wanted)}"
            )
        size = -(-wanted[1] // len(matrices))  # One scale may serve both matrices.
        own = Stored((size, wanted[2]), tensor.dtype)
        for matrix, first in zip(matrices, (0, wanted[1] - size), strict=False):
            part = (slice(None),) * is_transposed + (slice(first, first + size),)
            names = checkpoint_names(f"{mlp}.experts.{matrix}_proj.weight{suffix or ''}", config)
            for expert, own_name in enumerate(names):
                found[own_name] = Piece(name, own, (expert, *part), is_transposed)
        if router := found.pop(f"model.{mlp}.gate.weight", None):  # Mixtral's has another name.
            found[checkpoint_names(f"{mlp}.gate.weight", config)[0]] = router
    return found


def stacks(read: Read, config: ModelConfig) -> dict[str, tuple[Stored, Callable[[], np.ndarray]]]:
    """The inverse of `pieces` for float weights: each stack, with a function that builds it."""
    assert config.experts is not None
    count, width, hidden = config.experts.num_experts, config.experts.width, config.hidden_size

    def build(mlp: str, kind: str) -> np.ndarray:
        names = (
            checkpoint_names(f"{mlp}.experts.{x}_proj.weight", config) for x in kind.split("_")
        )
        return np.concatenate([np.stack(list(map(read, each))) for each in names], axis=1)

    shapes = {"gate_up": (count, 2 * width, hidden), "down": (count, hidden, width)}
    mlps = [f"layers.{n}.mlp" for n in range(config.num_layers) if has_experts(config, n)]
    return {
        f"model.{mlp}.experts.{kind}_proj": (
            Stored(shape, config.dtype),
            functools.partial(build, mlp, kind),
        )
        for mlp in mlps
        for kind, shape in shapes.items()
    }
