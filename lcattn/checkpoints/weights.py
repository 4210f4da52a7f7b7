"""Loads safetensors files into a decoder, one tensor at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import safetensors
from flax import nnx
from tqdm.auto import tqdm

from lcattn.models.config import ModelConfig
from lcattn.models.decoder import Decoder

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class _Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


def load_decoder(files: Sequence[Path], config: ModelConfig, progress: bool) -> Decoder:
    """Checks every tensor's name, shape and type against `config`, then loads them."""
    model = nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))
    parameters = [
        (parameter, _sources(path, parameter.shape, config))
        for path, parameter in nnx.iter_graph(model)
        if isinstance(parameter, nnx.Param)
    ]
    stored = _read_headers(files)
    _check(stored, {name: shape for _, parts in parameters for name, shape in parts.items()})

    def read(name: str) -> np.ndarray:
        with safetensors.safe_open(stored[name].path, framework="numpy") as file:
            return file.get_tensor(name)

    if (
        config.tied_embeddings
        and _HEAD in stored
        and not np.array_equal(read(_HEAD), read(_EMBEDDING))
    ):
        raise ValueError(
            f"the config ties the embeddings, but {_HEAD} differs from {_EMBEDDING}; "
            "set tie_word_embeddings to false"
        )
    bar = tqdm(
        parameters, "Loading weights", unit="tensor", disable=not progress, delay=0.5, leave=False
    )
    for parameter, parts in bar:
        first, *rest = (read(name).astype(parameter.dtype, copy=False) for name in parts)
        whole = np.concatenate([first, *rest]) if rest else first
        # Waiting keeps a single tensor on the host.
        parameter.set_value(jax.device_put(whole).block_until_ready())
    return model


def _sources(
    path: tuple, shape: tuple[int, ...], config: ModelConfig
) -> dict[str, tuple[int, ...]]:
    """The checkpoint tensors that a parameter is stacked from, with their shapes."""
    name = ".".join(map(str, path))
    name = name if name == _HEAD else f"model.{name}"
    if "qkv_proj" not in path:
        return {name: shape}
    heads = {"q": config.num_q_heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
    return {name.replace("qkv", x): (n * config.head_dim, *shape[1:]) for x, n in heads.items()}


def _read_headers(files: Sequence[Path]) -> dict[str, _Stored]:
    stored: dict[str, _Stored] = {}
    for path in files:
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    if name in stored:
                        raise ValueError(f"{name} is in both {stored[name].path} and {path}")
                    header = file.get_slice(name)
                    stored[name] = _Stored(path, tuple(header.get_shape()), header.get_dtype())
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{path} is cut short or damaged ({error}); download it again"
            ) from None
    return stored


def _check(stored: dict[str, _Stored], expected: dict[str, tuple[int, ...]]) -> None:
    problems = []
    for name, found in stored.items():
        if found.dtype not in _FLOAT_TYPES:
            problems.append(f"{name} is {found.dtype}, and quantized weights are not supported")
        elif name in expected and found.shape != expected[name]:
            problems.append(f"{name} has shape {list(found.shape)}, not {list(expected[name])}")
        # Old checkpoints store RoPE's frequencies, and some tied ones a copy of the embeddings.
        elif name not in expected and name != _HEAD and not name.endswith("rotary_emb.inv_freq"):
            problems.append(f"{name} is unexpected")
    problems += [f"{name} is missing" for name in expected if name not in stored]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(f"the weights do not match config.json: {'; '.join(problems[:5])}{more}")
