"""Tensor parallelism: which device holds which heads, MLP features, experts and vocabulary rows.

Parameters name logical axes, and `MESH_AXES` maps those to the mesh. A module's arithmetic is
written for one device and runs under `Shards.on_each`. Sizes that do not divide are padded.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding

from lcattn.attn.parallel.context_parallel import CONTEXT_AXIS
from lcattn.attn.parallel.head_split import PADDING, HeadSplit
from lcattn.attn.parallel.shard_map_rules import HEAD_AXIS, on_mesh
from lcattn.models.config import ModelConfig, value_dim
from lcattn.models.variants import DeltaNetConfig
from lcattn.shapes import round_up

MESH_AXES: dict[str | None, str | None] = {
    "qkv": HEAD_AXIS,  # the features of a device's query, key and value heads, end to end
    "heads": HEAD_AXIS,  # the features that its query heads put out
    "q": HEAD_AXIS,  # under MLA, its heads' queries
    "kv": HEAD_AXIS,  # and their keys and values, head by head
    # A recurrent layer's projections. The last two are Qwen3-Next's, in the order of its key heads.
    **{f"delta_{name}": HEAD_AXIS for name in ("qkv", "z", "heads", "out", "qkvz", "ba")},
    "mlp": HEAD_AXIS,
    "experts": HEAD_AXIS,
    "expert_mlp": HEAD_AXIS,
    "shared_mlp": HEAD_AXIS,
    "vocab": HEAD_AXIS,
    "devices": HEAD_AXIS,  # an entry for each
    None: None,
}


class Groups(NamedTuple):
    """The logical axis of the groups of `size` entries along `axis`, as quantized weights have."""

    axis: str
    size: int


class Stage(NamedTuple):
    layers: range
    mesh: Mesh | None = None


type Axis = str | Groups | None


def spec(*axes: Axis) -> jax.P:
    return jax.P(*(MESH_AXES[x.axis if isinstance(x, Groups) else x] for x in axes))


def valid_counts(config: ModelConfig) -> range:
    """The numbers of devices that a model can be split over."""
    return range(1, config.num_q_heads + 1)


@dataclasses.dataclass(frozen=True)
class Shards:
    """A model split `count` ways. With no `mesh` it is a plain module, or only a plan.

    Under context parallelism each part lies on `context_count` devices, which share its cache.
    Under pipeline parallelism it has `stages`, and each of its `parts` has only some `layers`.
    """

    config: ModelConfig
    count: int = 1
    mesh: Mesh | None = None
    ordered_sums: bool = False
    context_count: int = 1
    stages: tuple[Stage, ...] = ()
    layers: range | None = None

    def __post_init__(self) -> None:
        if self.count not in (counts := valid_counts(self.config)):
            raise ValueError(
                f"{self.config.num_q_heads} query heads cannot be split over "
                f"tensor_parallel={self.count} devices; use {counts[0]} to {counts[-1]}"
            )

    @functools.cached_property
    def parts(self) -> tuple["Shards", ...]:
        """One for each stage, in order."""
        own = (dataclasses.replace(self, stages=(), **x._asdict()) for x in self.stages)
        return tuple(own) or (self,)

    @property
    def held_layers(self) -> range:
        return self.layers or range(self.config.num_layers)

    @property
    def is_first(self) -> bool:
        return 0 in self.held_layers

    @property
    def is_last(self) -> bool:
        return self.config.num_layers - 1 in self.held_layers

    @functools.cached_property
    def local(self) -> ModelConfig:
        """The sizes that one device holds, padding included."""
        config = self.config
        return dataclasses.replace(
            config,
            num_kv_heads=self.attention.local_groups,
            num_q_heads=self.attention.local_heads,
            mlp_size=self._share(config.mlp_size),
            vocab_size=self._share(config.vocab_size),
        )

    @property
    def splits_by_expert(self) -> bool:
        """Whether devices hold whole experts. If not, each holds a slice of every expert's width.

        Slices give every device the same work, but narrow ones fill the matrix unit badly.
        """
        experts = self.config.experts
        if experts is None or self.count == 1:
            return False
        return experts.num_experts % self.count == 0 and experts.width % (128 * self.count) != 0

    @functools.cached_property
    def attention(self) -> HeadSplit:
        """The query heads, by their KV heads."""
        return HeadSplit(self.config.num_q_heads, self.config.num_kv_heads, self.count)

    @functools.cached_property
    def delta_net(self) -> HeadSplit:
        """A recurrent layer's value heads, by their key heads."""
        spec = self.config.recurrent
        assert spec is not None
        return HeadSplit(spec.num_value_heads, spec.num_key_heads, self.count)

    def sources(self, axis: str | Groups) -> np.ndarray:
        """Where each device's entries along a logical axis come from: [count, local size].

        An entry is an index into the whole model's axis, or PADDING for a zero.
        """
        return self._group_sources(axis) if isinstance(axis, Groups) else self._sources[axis]

    def _group_sources(self, groups: Groups) -> np.ndarray:
        """Where devices cut through groups, each group is repeated for equal, shorter runs."""
        entries = self._sources[groups.axis]
        numbers = entries // groups.size  # PADDING stays PADDING.
        begins = (np.diff(numbers) != 0) & (entries[:, 1:] != PADDING)
        run = np.gcd.reduce([entries.shape[1], *(np.nonzero(begins)[1] + 1)])
        return numbers[:, ::run]

    @functools.cached_property
    def _sources(self) -> dict[str, np.ndarray]:
        config = self.config
        sizes = {"mlp": config.mlp_size, "vocab": config.vocab_size}
        if (experts := config.experts) is not None:
            sizes["experts"] = experts.num_experts
            sizes |= {"expert_mlp": experts.width, "shared_mlp": experts.shared_width}
        sources = {axis: self._in_runs(size) for axis, size in sizes.items()}

        size, heads = config.head_dim, self.attention
        q = (heads.computed, size * (1 + config.gated_attention))
        sources["qkv"] = _end_to_end(q, (heads.groups, size), (heads.groups, size))
        sources["heads"] = _features(self.attention.heads, value_dim(config))
        if (latent := config.latent) is not None:
            size = config.head_dim - latent.rope_dim + latent.value_dim
            sources["q"] = _features(self.attention.computed, config.head_dim)
            sources["kv"] = _features(self.attention.computed, size)
        return sources | ({} if config.recurrent is None else self._delta_sources(config.recurrent))

    def _delta_sources(self, config: DeltaNetConfig) -> dict[str, np.ndarray]:
        heads, key_dim, value_dim = self.delta_net, config.key_dim, config.value_dim
        keys, values = (heads.groups, key_dim), (heads.computed, value_dim)
        group_size = config.num_value_heads // config.num_key_heads
        members = (heads.computed % group_size).reshape(*heads.groups.shape, -1)

        def by_key_head(num_shared: int, size: int) -> np.ndarray:
            """Each key head's own features, and then two parts with `size` for each value head."""
            own = (members[..., None] * size + np.arange(size)).reshape(*heads.groups.shape, -1)
            shared = np.broadcast_to(np.arange(num_shared), (*heads.groups.shape, num_shared))
            parts = [shared, num_shared + own, num_shared + group_size * size + own]
            starts = heads.groups[..., None] * (num_shared + 2 * group_size * size)
            return (starts + np.concatenate(parts, axis=2)).reshape(self.count, -1)

        return {
            "delta_qkv": _end_to_end(keys, keys, values),
            "delta_z": _features(*values),
            "delta_heads": heads.computed,
            "delta_out": _features(heads.heads, value_dim),
            "delta_qkvz": by_key_head(2 * key_dim, value_dim),
            "delta_ba": by_key_head(0, 1),
        }

    def _in_runs(self, size: int) -> np.ndarray:
        index = np.arange(self.count * self._share(size)).reshape(self.count, self._share(size))
        return np.where(index < size, index, PADDING)

    def _share(self, size: int) -> int:
        """Padded shares stay aligned for the matrix unit."""
        return round_up(-(-size // self.count), 8 if size % self.count else 1)

    @property
    def local_devices(self) -> list[jax.Device]:
        """Those of this process."""
        return [x for part in self.parts if part.mesh is not None for x in part.mesh.local_devices]

    @property
    def num_devices(self) -> int:
        return self.count * self.context_count

    @property
    def cache_partition(self) -> jax.P:
        """Every device has slots of its own, so its KV heads stand beside all the others'."""
        return jax.P(None, (CONTEXT_AXIS, HEAD_AXIS) if self.context_count > 1 else HEAD_AXIS, None)

    def sharding(self, *axes: Axis) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, spec(*axes))

    def on_each(
        self,
        function: Callable[..., Any],
        module: nnx.Module,
        in_specs: tuple = (jax.P(),),
        out_specs: Any = jax.P(),  # noqa: B008
    ) -> Callable[..., Any]:
        """`function(module, ...)`, to be called on each device's share of the module's weights."""
        is_within_call = HEAD_AXIS in jax.sharding.get_abstract_mesh().manual_axes
        if self.mesh is None or is_within_call:
            return functools.partial(function, module)
        weights = jax.tree.map(lambda p: spec(*axes_of(p)), module, is_leaf=_is_variable)
        if self.count > 1:
            module = jax.tree.map(self._with_one_gradient, module, is_leaf=_is_variable)
        mapped = on_mesh(self.mesh, function, (weights, *in_specs), out_specs)
        return functools.partial(mapped, module)

    def splits(self, axis: str) -> bool:
        """Of the two ways to split an MoE, only one is used."""
        return axis != ("expert_mlp" if self.splits_by_expert else "experts")

    def _with_one_gradient(self, parameter: nnx.Variable) -> nnx.Variable:
        """Gives each copy of an entry the sum of their gradients, and padding none.

        An optimizer then keeps copies equal and padding zero. The forward pass is unchanged.
        """
        if not axes_of(parameter) or not jnp.issubdtype(parameter.dtype, jnp.floating):
            return parameter
        for dimension, axis in enumerate(axes_of(parameter)):
            if axis is not None and self.sources(axis).size != self.whole_size(axis):
                tie = functools.partial(_tied, self, axis, dimension)
                parameter = jax.tree.map(tie, parameter)
        return parameter

    def whole_size(self, axis: str | Groups) -> int:
        """The axis's length in the whole model, with no copies and no padding."""
        return int(self.sources(axis).max()) + 1

    def share_of(self, whole: jax.Array, axis: str, dimension: int) -> jax.Array:
        """Within `on_each`, this device's entries of an array that every device has."""
        return _take(whole, self.mine(self.sources(axis)), dimension)

    def first_copies(self, axis: str | Groups) -> np.ndarray:
        """Where each entry of the whole model's axis lies among the devices' parts, end to end."""
        entries, places = np.unique(self.sources(axis), return_index=True)
        return places[entries != PADDING]

    def whole_of(self, part: jax.Array, axis: str) -> jax.Array:
        """Within `on_each`, the inverse of `share_of` for the last dimension."""
        return self.join(part, part.ndim - 1)[..., self.first_copies(axis)]

    def mine(self, table: np.ndarray) -> jax.Array:
        """Within `on_each`, this device's row of `table` [count, ...]."""
        return jnp.asarray(table)[0 if self.mesh is None else lax.axis_index(HEAD_AXIS)]

    def sum(self, x: jax.Array) -> jax.Array:
        """Within `on_each`, the sum over devices."""
        if self.mesh is None:
            return x
        if self.ordered_sums and self.count > 2:
            # The order in which an all-reduce adds depends on an element's place in the batch.
            parts = lax.all_gather(x, HEAD_AXIS).astype(jnp.float32)
            return functools.reduce(jnp.add, parts).astype(x.dtype)
        return lax.psum(x, HEAD_AXIS)

    def join(self, x: jax.Array, axis: int) -> jax.Array:
        """Within `on_each`, the devices' parts side by side."""
        return x if self.mesh is None else lax.all_gather(x, HEAD_AXIS, axis=axis, tiled=True)


def axes_of(parameter: Any) -> tuple[Axis, ...]:
    """A parameter that a user has added has none, and lies whole on every device."""
    return parameter.get_metadata().get("axes", ()) if _is_variable(parameter) else ()


def _features(heads: np.ndarray, size: int) -> np.ndarray:
    features = heads[..., None] * size + np.arange(size)
    return np.maximum(features, PADDING).reshape(len(heads), -1)


def _end_to_end(*parts: tuple[np.ndarray, int]) -> np.ndarray:
    """The features of a matrix that has several kinds of heads, each with its size."""
    columns, start = [], 0
    for heads, size in parts:
        columns.append(start + _features(heads, size))
        start += (int(heads.max()) + 1) * size
    return np.hstack(columns)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _take(x: jax.Array, sources: jax.Array | np.ndarray, dimension: int) -> jax.Array:
    past_the_end = jnp.where(sources == PADDING, x.shape[dimension], sources)
    return jnp.take(x, past_the_end, dimension, mode="fill", fill_value=0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _tied(shards: Shards, axis: str | Groups, dimension: int, x: jax.Array) -> jax.Array:
    return x


def _tied_backward(
    shards: Shards, axis: str | Groups, dimension: int, _: None, gradient: jax.Array
) -> tuple[jax.Array]:
    sources, by_entry = shards.sources(axis).ravel(), jnp.moveaxis(gradient, dimension, 0)
    sums = jax.ops.segment_sum(by_entry, sources, shards.whole_size(axis))  # It drops PADDING.
    return (jnp.moveaxis(_take(sums, sources, 0), 0, dimension),)


_tied.defvjp(lambda shards, axis, dimension, x: (x, None), _tied_backward)
