"""Moves a model between devices and whole tensors under Hugging Face's names, one at a time."""

import functools
import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lcattn.attn.parallel.head_split import PADDING
from lcattn.distributed import to_host
from lcattn.fp8 import FP8, FP8_MAX
from lcattn.models import changes, module_tree, ngram_table, stages
from lcattn.models.config import ModelConfig
from lcattn.models.decoder import Decoder, abstract_decoder
from lcattn.models.layers.linear import Linear
from lcattn.models.module_tree import Adapters
from lcattn.models.names import checkpoint_names, is_stacked
from lcattn.models.ngram_table import NgramTable
from lcattn.models.quantization.formats import WeightFormat
from lcattn.models.sharding import Shards, axes_of
from lcattn.progress import progress_bar

type Shape = tuple[int, ...]
type Parts = dict[str, slice | int]
"""A parameter's tensors, and where each lies on its first axis: some rows, or one expert."""
type Read = Callable[[str], np.ndarray]
"""Fetches one whole tensor by name."""

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_WEIGHTS_TO_A_THREAD = 2**18
_SPELLINGS = {"I64": "int64"}
_FLOAT_TYPES = ("bf16", "f16", "f32", "f64", "bfloat16", "float16", "float32")


class Stored(NamedTuple):
    shape: Shape
    dtype: str


def layout(config: ModelConfig) -> dict[str, Stored]:
    """Every tensor of a model, in the order in which `shard_weights` reads them.

    A quantized matrix `P` has `P.weight` for its quantized values, and those of `P.scaling.scales`,
    `.zeros` and `.groups` that its format calls for.
    """
    shards, found = Shards(config), {}
    for path, parameter in _parameters(abstract_decoder(shards)):
        shape, dtype = list(parameter.shape), parameter.dtype.name
        for n, axis in enumerate(axes_of(parameter)):
            shape[n] = shape[n] if axis is None else shards.whole_size(axis)
        for name, place in parts_of(path, config).items():
            rows = [] if isinstance(place, int) else [len(range(shape[0])[place])]
            found[name] = Stored((*rows, *shape[1:]), dtype)
    if (ngrams := config.ngrams) is not None:
        for layer in ngrams.layers:
            found |= {
                name: Stored(*x)
                for name, x in ngram_table.layout(ngrams, layer, config.dtype).items()
            }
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
        elif (
            not is_float(expected[name].dtype)
            and _SPELLINGS.get(found.dtype, found.dtype) != expected[name].dtype
        ):
            problems.append(f"{name} is {found.dtype}, not {expected[name].dtype}")
        elif found.shape != expected[name].shape:
            problems.append(
                f"{name} has shape {list(found.shape)}, not {list(expected[name].shape)}"
            )
    problems += [f"{name} is missing" for name in expected if name not in stored]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(f"the weights do not match config.json: {'; '.join(problems[:5])}{more}")


def shard_weights(read: Read, shards: Shards, progress: bool) -> Decoder:
    """A decoder on `shards.mesh`. Each device is sent only its own part of each tensor."""
    if shards.stages:
        return _by_stage(shards, lambda part: shard_weights(read, part, progress))

    def whole(path: str) -> np.ndarray:
        parts = parts_of(path, shards.config).items()
        arrays = [read(x)[None] if isinstance(at, int) else read(x) for x, at in parts]
        return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]

    _fill(model := abstract_decoder(shards), whole, shards, progress)
    if (ngrams := shards.config.ngrams) is not None:
        dtype = shards.config.dtype
        model.ngram_tables = tuple(NgramTable.read(ngrams, n, dtype, read) for n in ngrams.layers)
    return model


def reshard(model: Decoder, shards: Shards, progress: bool) -> Decoder:
    """A copy of `model` on `shards.mesh`, with all that a user has changed in it.

    Weights that are already in place are shared, and a user's own lie whole on each device.
    """
    if shards.stages:
        return _by_stage(shards, lambda part: reshard(model, part, progress))
    new = nnx.clone(stages.part_of(model, shards))
    quantizes = shards.config.weight_formats != model.config.weight_formats
    module_tree.set_shards(new, shards)
    changes.note_plain_values(new)
    moving = [
        linear
        for _, linear in module_tree.modules(new, Linear)
        if module_tree.split_for(linear) != shards.count or (quantizes and linear.quantizable)
    ]
    for linear in progress_bar(progress and bool(moving), moving, desc="Loading weights"):
        source = Shards(shards.config, module_tree.split_for(linear))
        arrays = {path: fetch() for path, fetch in _fetchers(linear, source).items()}
        format = linear.format
        if quantizes and linear.quantizable:
            arrays, format = arrays | _to_fp8(arrays["weight"]), WeightFormat(FP8)
        module_tree.lay_out(linear, shards, format)
        _fill(linear, arrays.pop, shards)

    def put(x: Any) -> Any:
        sharding = shards.sharding(*axes_of(x))
        return jax.tree.map(lambda array: jax.device_put(array, sharding), x)

    return jax.tree.map(put, new, is_leaf=lambda x: isinstance(x, nnx.Variable))


def is_in_place(model: Decoder, shards: Shards) -> bool:
    same_formats = model.config.weight_formats == shards.config.weight_formats
    same_split = (model.shards.count, model.shards.stages) == (shards.count, shards.stages)
    return same_formats and same_split


def _by_stage(shards: Shards, make: Callable[[Shards], Decoder]) -> Decoder:
    return stages.joined([make(part) for part in shards.parts if part.local_devices], shards)


def quantized(read: Read, source: ModelConfig, target: ModelConfig) -> Read:
    """Reads the tensors of `source` as those of `target`, which may have fp8 in place of floats."""
    modules = dict(target.weight_formats).keys() - dict(source.weight_formats).keys()
    matrices = {name for module in modules for name in checkpoint_names(module, target)}

    @functools.lru_cache(maxsize=3)  # q, k and v give their scales before their weights.
    def to_fp8(matrix: str) -> dict[str, np.ndarray]:
        return _to_fp8(read(f"{matrix}.weight"))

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
        for name, rows in parts_of(f"{module}.weight", config).items():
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
    fetchers = _fetchers(model, model.shards)
    places = {
        name: (path, place)
        for path in fetchers
        for name, place in parts_of(path, model.config).items()
    }

    def fetch(path: str) -> np.ndarray:
        return fetchers[path]()

    fetch_stack = functools.lru_cache(maxsize=4)(fetch)  # weights, scales, zeros and groups

    on_host = {name: x for table in model.ngram_tables for name, x in table.tensors.items()}

    def read(name: str) -> np.ndarray:
        if name in on_host:
            return on_host[name]
        path, place = places[name]
        return (fetch_stack if isinstance(place, int) else fetch)(path)[place]

    return read


def _parameters(root: nnx.Module) -> list[tuple[str, nnx.Param]]:
    """Those that files hold. The order of a matrix's columns follows from its groups."""
    found = module_tree.modules(root, nnx.Param)
    return [(path, x) for path, x in found if not path.endswith("scaling.order")]


def _sorted_matrices(root: nnx.Module) -> dict[int, Any]:
    """The `Scaling` of each matrix with sorted columns, by the ids of its weight and its groups."""
    linears = (x for _, x in module_tree.modules(root, Linear))
    return {
        id(parameter): x.scaling
        for x in linears
        if x.scaling is not None and x.scaling.order is not None
        for parameter in (x.weight, x.scaling.groups)
    }


def _fill(root: nnx.Module, whole: Read, shards: Shards, progress: bool = False) -> None:
    """Gives each parameter, which has only a shape, the tensor that `whole` has for its path."""
    scalings, order = _sorted_matrices(root), None
    for path, parameter in progress_bar(progress, _parameters(root), desc="Loading weights"):
        tensor, scaling = whole(path), scalings.get(id(parameter))
        if scaling is not None and parameter is scaling.groups:  # These come before their weight.
            order = np.argsort(tensor, kind="stable")
            size = tensor.shape[-1] // scaling.scales.shape[-1]
            if (np.sort(tensor) == np.arange(tensor.shape[-1]) // size).all():
                _distribute(order, scaling.order, shards)
            else:
                scaling.order = nnx.data(None)
        elif scaling is not None and scaling.order is not None:
            tensor = _take_columns(tensor, order)
        _distribute(tensor, parameter, shards)
        del tensor


def _fetchers(root: nnx.Module, shards: Shards) -> dict[str, Callable[[], np.ndarray]]:
    """The reverse: for each path, what fetches its whole tensor."""
    scalings = _sorted_matrices(root)

    def fetch(parameter: nnx.Param) -> np.ndarray:
        tensor, scaling = _gather(parameter, shards), scalings.get(id(parameter))
        if scaling is None or parameter is scaling.groups:
            return tensor
        return _take_columns(tensor, np.argsort(_gather(scaling.order, shards)))

    return {path: functools.partial(fetch, x) for path, x in _parameters(root)}


def _take_columns(matrix: np.ndarray, columns: Any) -> np.ndarray:
    if matrix.ndim == 2:
        return matrix.take(columns, axis=1)
    return np.stack(list(map(_take_columns, matrix, columns)))


def parts_of(path: str, config: ModelConfig) -> Parts:
    names = checkpoint_names(path, config)
    if is_stacked(path):
        return {name: expert for expert, name in enumerate(names)}
    if len(names) == 1:
        return {names[0]: slice(None)}
    heads = [
        0,
        config.num_q_heads * (1 + config.gated_attention),
        config.num_kv_heads,
        config.num_kv_heads,
    ]
    edges = [n * config.head_dim for n in itertools.accumulate(heads)]
    return dict(zip(names, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))


def _to_fp8(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """With a scale for each row. One thread would take minutes for a large model."""

    def of_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weight = rows.astype(np.float32)
        peaks = np.maximum(weight.max(axis=-1), -weight.min(axis=-1))[..., None]
        scales = np.where(peaks > 0, peaks / FP8_MAX, np.float32(1))
        weight /= scales
        return np.clip(weight, -FP8_MAX, FP8_MAX, out=weight).astype(FP8), scales  # Past it is NaN.

    parts = np.array_split(matrix, min(len(matrix), -(-matrix.size // _WEIGHTS_TO_A_THREAD)))
    with ThreadPoolExecutor() as threads:
        weight, scales = map(np.concatenate, zip(*threads.map(of_rows, parts), strict=True))
    return {"weight": weight, "scaling.scales": scales}


def _gather(parameter: nnx.Param, shards: Shards) -> np.ndarray:
    """The whole tensor on the host, with no copies and no padding."""
    # JAX keeps what it has brought to the host, so it is given a copy to keep it on.
    whole = to_host(jnp.copy(parameter.get_value()))
    for axis, logical in enumerate(axes_of(parameter)):
        if logical is not None:
            whole = _take(whole, shards.first_copies(logical), axis)
    return whole


def _distribute(whole: np.ndarray, parameter: nnx.Param, shards: Shards) -> None:
    """Gives its value to a parameter that has only a shape."""
    axes = axes_of(parameter)

    def part_at(index: tuple[slice, ...] | None) -> np.ndarray:
        part = whole
        for axis, (logical, span) in enumerate(zip(axes, index or (), strict=False)):
            if logical is not None:
                part = _take(part, shards.sources(logical).ravel()[span], axis)
        return part.astype(parameter.dtype, copy=False)

    array = jax.make_array_from_callback(parameter.shape, shards.sharding(*axes), part_at)
    parameter.set_value(array.block_until_ready())  # Waiting keeps a single tensor on the host.


def _take(x: np.ndarray, index: np.ndarray, axis: int) -> np.ndarray:
    """Indexes one axis, with zeros for PADDING, and with no copy where the index is a range."""
    before = (slice(None),) * axis
    if index[0] != PADDING and (np.diff(index) == 1).all():
        return x[*before, index[0] : index[-1] + 1]
    taken = x.take(index, axis)
    taken[*before, index == PADDING] = 0
    return taken
