"""Walks a decoder's tree of modules, in which a user may have wrapped or replaced any."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from lcattn.attn.parallel.shard_map_rules import HEAD_AXIS
from lcattn.models.config import ModelConfig
from lcattn.models.layers.linear import Linear, Size, wrapped_linear
from lcattn.models.quantization.formats import WeightFormat
from lcattn.models.sharding import Shards

_SIZES = (
    *("hidden_size", "mlp_size", "vocab_size", "num_q_heads", "num_kv_heads", "head_dim"),
    *("experts", "latent", "recurrent", "streams", "indexer", "ngrams", "gated_attention", "dtype"),
)


def modules[M](root: Any, kind: type[M]) -> Iterator[tuple[str, M]]:
    """With their paths, as in `layers.0.mlp.up_proj`."""
    for steps, node in nnx.iter_graph(root):
        if isinstance(node, kind):
            yield ".".join(map(str, steps)), node


def user_modules(root: Any) -> list[str]:
    """Names the modules and functions that are not lcattn's own, nor LoRA."""
    found = []
    for steps, node in nnx.iter_graph(root):
        code = node if hasattr(node, "__qualname__") else type(node)
        is_own = str(code.__module__).startswith("lcattn.") or code in (nnx.List, nnx.LoRA)
        is_own |= isinstance(node, type) or node is promote_dtype  # These are LoRA's settings.
        if callable(node) and not isinstance(node, nnx.Variable) and not is_own:
            found.append(f"{code.__name__} at {'.'.join(map(str, steps))}".removesuffix(" at "))
    return found


def split_for(linear: Linear) -> int:
    """The number of devices that the weight is laid out for, whichever module it came from."""
    sharding = getattr(linear.weight.get_value(), "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and HEAD_AXIS in sharding.spec:
        return max(linear.weight.devices, sharding.mesh.shape[HEAD_AXIS])
    return linear.weight.devices


def set_shards(root: Any, shards: Shards) -> None:
    """Tells each of lcattn's modules how its weights are split. The weights stay as they are."""
    for path, module in modules(root, nnx.Module):
        own = vars(module)
        if isinstance(own.get("shards"), Shards):
            _check_sizes(path, own["shards"].config, shards.config)
            vars(module)["shards"] = shards
        if type(own.get("config")) is ModelConfig:
            vars(module)["config"] = shards.config


def lay_out(linear: Linear, shards: Shards, format: WeightFormat | None) -> None:
    """Gives `linear` the axes for `shards`, and shapes in place of its weights."""
    like = jax.tree.map(lambda x: x, _abstract(linear.sizes, shards, format))
    linear.format, linear.row_axis, linear.column_axis = format, like.row_axis, like.column_axis
    linear.scaling = nnx.data(like.scaling)
    for own, new in ((linear.weight, like.weight), (linear.bias, like.bias)):
        if own is not None and new is not None:
            own.set_metadata(axes=new.axes)
            own.set_value(new.get_value())
    linear.weight.set_metadata(devices=shards.count)


def with_matching_shards[M: nnx.Module](root: M, shards: Shards) -> M:
    """`root`, or a copy of it if a new module in it was given weights that are already split."""
    linears = [x for _, x in modules(root, Linear)]
    counts = {vars(x)["shards"].count for _, x in modules(root, nnx.Module) if "shards" in vars(x)}
    if len(counts | {x.weight.devices for x in linears}) == 1:
        return root
    root = nnx.clone(root, variables=False)  # What a module sets must reach the caller's model.
    for path, module in modules(root, nnx.Module):
        if module is root or "shards" not in vars(module):
            continue
        found = {x.weight.devices for _, x in modules(module, Linear)}
        if found == {shards.count}:
            set_shards(module, shards)
        elif found - {1} or vars(module)["shards"].count > 1:
            raise ValueError(
                f"model.{path} has weights for {' and '.join(map(str, sorted(found)))} devices, "
                f"and the model is split over {shards.count}; use the .model of a new LLM(model, "
                f"tensor_parallel={shards.count}), which splits them all"
            )
    return root


@functools.lru_cache(maxsize=256)
def _abstract(sizes: tuple[Size, ...], shards: Shards, format: WeightFormat | None) -> Linear:
    return nnx.eval_shape(lambda: Linear(sizes, shards, nnx.Rngs(0), format, bias=True))


def _check_sizes(path: str, own: ModelConfig, config: ModelConfig) -> None:
    for name in _SIZES:
        if getattr(own, name) != getattr(config, name):
            raise ValueError(
                f"model.{path} was built for {name}={getattr(own, name)}, and the model has "
                f"{getattr(config, name)}; build it from the model's own config"
            )


type Adapters = Mapping[str, nnx.LoRA]
"""By their paths, as in `layers.0.mlp.up_proj`."""


def without_lora[M: nnx.Module](model: M) -> tuple[M, Adapters]:
    """The decoder without its adapters, on the same weights, and the adapters."""
    plain = nnx.clone(model)
    adapters, owners = dict(modules(plain, nnx.LoRA)), dict(modules(plain, nnx.Module))
    adapters = {path: x for path, x in adapters.items() if type(x) is nnx.LoRA}
    for path, adapter in adapters.items():
        owner, _, name = path.rpartition(".")
        setattr(owners[owner], name, wrapped_linear(adapter))
    return plain, adapters


def wrap_in_lora(model: nnx.Module, adapters: Adapters) -> None:
    owners = dict(modules(model, nnx.Module))
    for path, adapter in adapters.items():
        owner, _, name = path.rpartition(".")
        adapter.base_module = nnx.data(owners[path])
        setattr(owners[owner], name, adapter)
