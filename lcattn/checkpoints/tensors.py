"""Moves a model between devices and whole tensors under Hugging Face's names, one at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lcattn.distributed import to_host
from lcattn.fp8 import FP8, FP8_MAX
from lcattn.models.config import ModelConfig
from lcattn.models.decoder import Decoder, abstract_decoder
from lcattn.models.layers import lora
from lcattn.models.layers.lora import Adapters
from lcattn.models.names import checkpoint_names, is_stacked
from lcattn.models.sharding import PADDING, Shards, axes_of
from lcattn.progress import progress_bar

type Shape = tuple[int, ...]
type Parts = dict[str, slice | int]
"""A parameter's tensors, and where each lies on its first axis: some rows, or one expert."""
type Read = Callable[[str], np.ndarray]
"""Fetches one whole tensor by name."""

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_FLOAT_TYPES = ("bf16", "f16", "f32", "f64", "bfloat16", "float16", "float32")


class Stored(NamedTuple):
    shape: Shape
    dtype: str


def layout(config: ModelConfig) -> dict[str, Stored]:
    """Every tensor of a model, in the order in which `place` reads them.

    A quantized matrix `P` has `P.weight` for its codes, and those of `P.scaling.scales`, `.zeros`
    and `.groups` that its format calls for.
    """
    shards, found = Shards(config), {}
    for parameter, parts in _parameters(abstract_decoder(shards)):
        sizes = zip(parameter.shape, parameter.axes, strict=True)
        shape = [size if axis is None else shards.whole_size(axis) for size, axis in sizes]
        dtype = parameter.dtype.name
        for name, place in parts.items():
            rows = [] if isinstance(place, int) else [len(range(shape[0])[place])]
            found[name] = Stored((*rows, *shape[1:]), dtype)
    return found


def shapes(config: ModelConfig) -> dict[str, Shape]:
    return {name: tensor.shape for name, tensor in layout(config).items()}


def is_float(dtype: str) -> bool:
    return dtype.lower() in _FLOAT_TYPES


def check(stored: Mapping[str, Stored], expected: Mapping[str, Stored]) -> None:
    """Raises ValueError unless names, shapes and types agree. Any float may stand for another."""
    problems = []
    for name, found in stored.items():
        if name not in expected:
            # Old checkpoints store RoPE's frequencies, and some tied ones a copy of the embeddings.
            if name != HEAD and not name.endswith("rotary_emb.inv_freq"):
                problems.append(f"{name} is unexpected")
        elif is_float(expected[name].dtype) and not is_float(found.dtype):
            problems.append(
                f"{name} is {found.dtype}, and quantized weights are not expected there"
            )
        elif not is_float(expected[name].dtype) and found.dtype != expected[name].dtype:
            problems.append(f"{name} is {found.dtype}, not {expected[name].dtype}")
        elif found.shape != expected[name].shape:
            problems.append(
                f"{name} has shape {list(found.shape)}, not {list(expected[name].shape)}"
            )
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
        arrays = [read(x)[None] if isinstance(at, int) else read(x) for x, at in parts.items()]
        parameter.set_value(_distribute(arrays, parameter, shards))
        del arrays
    return model


def moved(model: Decoder, shards: Shards, progress: bool) -> Decoder:
    """`model` on `shards.mesh`. Weights that are already in place are shared and not copied."""
    plain, found = lora.split(model)
    if is_in_place(plain, shards):
        new = abstract_decoder(shards)
        for (target, _), (source, _) in zip(_parameters(new), _parameters(plain), strict=True):
            target.set_value(jax.device_put(source.get_value(), shards.sharding(*target.axes)))
    else:
        new = place(quantized(reader(plain), plain.config, shards.config), shards, progress)
    for adapter in found.values():
        for matrix in (adapter.lora_a, adapter.lora_b):
            matrix.set_value(jax.device_put(matrix.get_value(), shards.sharding()))
    lora.attach(new, found)
    return new


def is_in_place(model: Decoder, shards: Shards) -> bool:
    same_formats = model.config.weight_formats == shards.config.weight_formats
    return same_formats and model.shards.count == shards.count


def quantized(read: Read, source: ModelConfig, target: ModelConfig) -> Read:
    """Reads the tensors of `source` as those of `target`, which may have fp8 in place of floats."""
    modules = dict(target.weight_formats).keys() - dict(source.weight_formats).keys()
    matrices = {name for module in modules for name in checkpoint_names(module, target)}

    @functools.lru_cache(maxsize=3)  # q, k and v give their scales before their codes.
    def to_fp8(matrix: str) -> dict[str, np.ndarray]:
        weight = read(f"{matrix}.weight").astype(np.float32)
        peaks = np.maximum(weight.max(axis=1), -weight.min(axis=1))[:, None]
        scales = np.where(peaks > 0, peaks / FP8_MAX, np.float32(1))
        weight /= scales
        codes = np.clip(weight, -FP8_MAX, FP8_MAX, out=weight).astype(FP8)  # Past it lies NaN.
        return {"weight": codes, "scaling.scales": scales}

    def read_quantized(name: str) -> np.ndarray:
        matrix, part = split_name(name)
        return to_fp8(matrix)[part] if matrix in matrices and part != "bias" else read(name)

    return read_quantized


def dequantized(read: Read, config: ModelConfig) -> Read:
    """Reads the tensors of `config` as those of the same model with float weights."""
    formats = dict(config.weight_formats)
    modules = {name: x for x in formats for name in checkpoint_names(x, config)}

    def read_float(name: str) -> np.ndarray:
        matrix, part = split_name(name)
        if matrix not in modules or part != "weight":
            return read(name)
        module, weight = modules[matrix], read(name).astype(np.float32)
        format, columns = formats[module], np.arange(weight.shape[1])
        groups = columns // (format.group_size or len(columns))
        if format.has_order:
            owner = f"model.{module}" if module.endswith("qkv_proj") else matrix
            groups = read(f"{owner}.scaling.groups")
        if format.has_zeros:
            weight -= read(f"{matrix}.scaling.zeros")[:, groups]
        return weight * read(f"{matrix}.scaling.scales")[:, groups]

    return read_float


def merged(read: Read, found: Adapters, config: ModelConfig) -> Read:
    """Adds each adapter's product to the float matrix that it wraps."""
    places = {}
    for module, adapter in found.items():
        if is_stacked(module):
            raise ValueError(f"{module} is wrapped in LoRA, and cannot be; unwrap it")
        for name, rows in _parts(f"{module}.weight", config).items():
            places[name] = adapter, rows

    def read_merged(name: str) -> np.ndarray:
        if name not in places:
            return read(name)
        adapter, rows = places[name]
        a, b = (np.asarray(x[...], np.float32) for x in (adapter.lora_a, adapter.lora_b))
        return read(name).astype(np.float32) + b[:, rows].T @ a.T

    return read_merged


def split_name(name: str) -> tuple[str, str]:
    """A tensor's module, and its name within it."""
    module, _, part = name.rpartition(".")
    if module.endswith(".scaling"):
        return module.removesuffix(".scaling"), f"scaling.{part}"
    return module, part


def reader(model: Decoder) -> Read:
    """Reads a model's tensors back from its devices, without their padding."""
    parameters = list(_parameters(model))
    holders = {name: n for n, (_, parts) in enumerate(parameters) for name in parts}

    def fetch(number: int) -> np.ndarray:
        parameter, _ = parameters[number]
        # JAX keeps what it has brought to the host, so it is given a copy to keep it on.
        copy = jnp.copy(parameter.get_value())
        whole = to_host(copy)
        for axis, logical in enumerate(parameter.axes):
            if logical is not None:
                index, first = np.unique(model.shards.sources(logical), return_index=True)
                whole = _take(whole, first[index != PADDING], axis)
        return whole

    fetch_stack = functools.lru_cache(maxsize=4)(fetch)  # codes, scales, zeros and groups

    def read(name: str) -> np.ndarray:
        place = parameters[holders[name]][1][name]
        return (fetch_stack if isinstance(place, int) else fetch)(holders[name])[place]

    return read


def _parameters(model: Decoder) -> Iterator[tuple[nnx.Param, Parts]]:
    for steps, parameter in nnx.iter_graph(model):
        if isinstance(parameter, nnx.Param):
            path = ".".join(map(str, steps))
            if not axes_of(parameter):
                raise ValueError(
                    f"model.{path} is no part of a Decoder, and of added modules only nnx.LoRA can "
                    "be run by LLM or saved; merge it into the weights"
                )
            yield parameter, _parts(path, model.config)


def _parts(path: str, config: ModelConfig) -> Parts:
    names = checkpoint_names(path, config)
    if is_stacked(path):
        return {name: expert for expert, name in enumerate(names)}
    if len(names) == 1:
        return {names[0]: slice(None)}
    heads = [0, config.num_q_heads, config.num_kv_heads, config.num_kv_heads]
    edges = [n * config.head_dim for n in itertools.accumulate(heads)]
    return dict(zip(names, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))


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
