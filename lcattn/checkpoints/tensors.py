"""Moves a model between devices and whole tensors under Hugging Face's names, one at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from lcattn.models.config import ModelConfig
from lcattn.models.decoder import Decoder, abstract_decoder
from lcattn.models.sharding import PADDING, Shards
from lcattn.progress import progress_bar

type Shape = tuple[int, ...]
type Read = Callable[[str], np.ndarray]
"""Fetches one whole tensor by name."""

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_FLOAT_TYPES = ("bf16", "f16", "f32", "f64", "bfloat16", "float16", "float32")


class Stored(NamedTuple):
    shape: Shape
    dtype: str


def shapes(config: ModelConfig) -> dict[str, Shape]:
    """Every tensor of a checkpoint, in the order in which `place` reads them."""
    found = {}
    for parameter, parts in _parameters(abstract_decoder(Shards(config))):
        for name, rows in parts.items():
            found[name] = (rows or parameter.shape[0], *parameter.shape[1:])
    return found


def check(stored: dict[str, Stored], config: ModelConfig) -> None:
    """Raises ValueError unless the names, shapes and types are those that `config` calls for."""
    problems, expected = [], shapes(config)
    for name, found in stored.items():
        if found.dtype.lower() not in _FLOAT_TYPES:
            problems.append(f"{name} is {found.dtype}, and quantized weights are not supported")
        elif name in expected and found.shape != expected[name]:
            problems.append(f"{name} has shape {list(found.shape)}, not {list(expected[name])}")
        # Old checkpoints store RoPE's frequencies, and some tied ones a copy of the embeddings.
        elif name not in expected and name != HEAD and not name.endswith("rotary_emb.inv_freq"):
            problems.append(f"{name} is unexpected")
    problems += [f"{name} is missing" for name in expected if name not in stored]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(f"the weights do not match config.json: {'; '.join(problems[:5])}{more}")


def place(read: Read, shards: Shards, progress: bool) -> Decoder:
    """A decoder on `shards.mesh`. Each device is sent only its own part of each tensor."""
    model = abstract_decoder(shards)
    for parameter, parts in progress_bar(
        progress, list(_parameters(model)), desc="Loading weights"
    ):
        parameter.set_value(_distribute([read(name) for name in parts], parameter, shards))
    return model


def moved(model: Decoder, shards: Shards, progress: bool) -> Decoder:
    """`model` on `shards.mesh`. Weights that are already in place are shared and not copied."""
    if model.shards.count != shards.count:
        return place(reader(model), shards, progress)
    new = abstract_decoder(shards)
    for (target, _), (source, _) in zip(_parameters(new), _parameters(model), strict=True):
        target.set_value(jax.device_put(source.get_value(), shards.sharding(*target.axes)))
    return new


def reader(model: Decoder) -> Read:
    """Reads a model's tensors back from its devices, without their padding."""
    holders = {name: entry for entry in _parameters(model) for name in entry[1]}

    def read(name: str) -> np.ndarray:
        parameter, parts = holders[name]
        # JAX keeps what it has brought to the host, so it is given a copy to keep it on.
        copy = jnp.copy(parameter.get_value())
        whole = np.asarray(multihost_utils.process_allgather(copy, tiled=True))
        for axis, logical in enumerate(parameter.axes):
            if logical is not None:
                index, first = np.unique(model.shards.sources(logical), return_index=True)
                whole = _take(whole, first[index != PADDING], axis)
        if len(parts) == 1:
            return whole
        return np.split(whole, np.cumsum(list(parts.values())))[list(parts).index(name)]

    return read


def _parameters(model: Decoder) -> Iterator[tuple[nnx.Param, dict[str, int]]]:
    """Each parameter, with the tensors that it is stacked from and, if several, their rows."""
    config = model.config
    heads = {"q": config.num_q_heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
    for path, parameter in nnx.iter_graph(model):
        if isinstance(parameter, nnx.Param):
            name = ".".join(map(str, path))
            name = name if name == HEAD else f"model.{name}"
            stacked = {name.replace("qkv", x): n * config.head_dim for x, n in heads.items()}
            yield parameter, stacked if "qkv_proj" in path else {name: 0}


def _distribute(parts: list[np.ndarray], like: nnx.Param, shards: Shards) -> jax.Array:
    whole = np.concatenate(parts) if len(parts) > 1 else parts[0]

    def part_at(index: tuple[slice, ...] | None) -> np.ndarray:
        part = whole
        for axis, (logical, span) in enumerate(zip(like.axes, index or (), strict=False)):
            if logical is not None:
                part = _take(part, shards.sources(logical).ravel()[span], axis)
        return part.astype(like.dtype, copy=False)

    # Waiting keeps a single tensor on the host.
    sharding = shards.sharding(*like.axes)
    return jax.make_array_from_callback(like.shape, sharding, part_at).block_until_ready()


def _take(x: np.ndarray, index: np.ndarray, axis: int) -> np.ndarray:
    """Indexes one axis, with zeros for PADDING, and with no copy where the index is a range."""
    before = (slice(None),) * axis
    if index[0] != PADDING and (np.diff(index) == 1).all():
        return x[*before, index[0] : index[-1] + 1]
    taken = x.take(index, axis)
    taken[*before, index == PADDING] = 0
    return taken
