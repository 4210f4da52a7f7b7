"""How a model is laid out over devices: split by head, by sequence and by layer, and copied."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from lcattn.attn.parallel.context_parallel import CONTEXT_AXIS
from lcattn.attn.parallel.shard_map_rules import HEAD_AXIS
from lcattn.checks import whole_number
from lcattn.distributed import default_device
from lcattn.models.config import ModelConfig, cached_head_dim, cached_heads
from lcattn.models.decoder import layer_bytes
from lcattn.models.names import is_recurrent
from lcattn.models.sharding import Shards, Stage, valid_counts
from lcattn.models.stages import balanced

MAX_DEVICES = 2**16
_MOST_NAMED = 6
_USUAL_LENGTH = 32768


class Layout(NamedTuple):
    tensor_parallel: int = 1
    context_parallel: int = 1
    data_parallel: int = 1
    pipeline_parallel: int = 1

    @classmethod
    def checked(cls, *counts: int) -> "Layout":
        named = zip(cls._fields, counts, strict=True)
        return cls(*(whole_number(name, count, 1, MAX_DEVICES) for name, count in named))

    @property
    def num_devices(self) -> int:
        return math.prod(self)

    def shards(
        self, config: ModelConfig, ordered_sums: bool = False, length: int | None = None
    ) -> Shards:
        """The split of one replica, as a plan with no devices.

        Stages are balanced by their weights, with the cache of one sequence of `length` tokens.
        """
        shards = Shards(config, self.tensor_parallel, None, ordered_sums, self.context_parallel)
        if self.pipeline_parallel == 1:
            return shards
        whole_number("pipeline_parallel", self.pipeline_parallel, 1, config.num_layers)
        token = cached_heads(shards.local) * cached_head_dim(config) * (1 if config.latent else 2)
        token *= jnp.dtype(config.dtype).itemsize
        sizes, length = list(layer_bytes(Shards(config, shards.count))), length or _USUAL_LENGTH
        for n, window in enumerate(config.windows):
            if not is_recurrent(config, n):
                sizes[n] += token * min(length, window or length) // self.context_parallel
        runs = balanced(sizes, self.pipeline_parallel)
        return dataclasses.replace(shards, stages=tuple(map(Stage, runs)))

    def __str__(self) -> str:
        settings = [f"{name}={count}" for name, count in self._asdict().items() if count > 1]
        return " with ".join(settings) or "tensor_parallel=1"


def layouts_of(config: ModelConfig, num_devices: int) -> list[Layout]:
    """Every way to use exactly that many devices, those with the most replicas first."""
    divisors = [n for n in range(1, num_devices + 1) if num_devices % n == 0]
    return [
        Layout(tensor, each // stages // tensor, num_devices // each, stages)
        for each in divisors
        for stages in divisors
        for tensor in reversed(divisors)
        if each % (stages * tensor) == 0
        and tensor in valid_counts(config)
        and stages <= config.num_layers
    ]


def choose_replicas(
    config: ModelConfig,
    tensor_parallel: int | Mesh,
    context_parallel: int = 1,
    data_parallel: int = 1,
    pipeline_parallel: int = 1,
    *,
    ordered_sums: bool = False,
    length: int | None = None,
) -> tuple[Shards, ...]:
    """Each copy of the model, split over devices of its own.

    Neighbouring devices split the heads, since they exchange the most.
    """
    mesh = tensor_parallel if isinstance(tensor_parallel, Mesh) else None
    count = tensor_parallel.size if isinstance(tensor_parallel, Mesh) else tensor_parallel
    layout = Layout.checked(count, context_parallel, data_parallel, pipeline_parallel)
    plan = layout.shards(config, ordered_sums, length)
    devices = _first_devices(config, layout) if mesh is None else _devices_of(mesh, layout)
    if not _suits_processes(layout, devices):
        everything = jax.devices(devices[0].platform)
        usable = (x for x in layouts_of(config, len(everything)) if _suits_processes(x, everything))
        raise ValueError(
            f"{layout} leaves some of the {jax.process_count()} processes with no device, or with "
            f"part of a replica or stage beside another; use {_list(usable)}"
        )

    def mesh_of(grid: np.ndarray) -> Mesh:
        names = (CONTEXT_AXIS, HEAD_AXIS)
        return Mesh(grid, names) if len(grid) > 1 else Mesh(grid[0], names[1:])

    def replica(grids: np.ndarray) -> Shards:
        stages = (x._replace(mesh=mesh_of(grids[n])) for n, x in enumerate(plan.stages))
        return dataclasses.replace(plan, mesh=mesh_of(grids[0]), stages=tuple(stages))

    shape = (layout.data_parallel, layout.pipeline_parallel, layout.context_parallel, -1)
    return tuple(map(replica, np.array(devices).reshape(shape)))


def _first_devices(config: ModelConfig, layout: Layout) -> list[jax.Device]:
    alone = layout.num_devices == 1 and jax.process_count() == 1
    devices = [default_device()] if alone else jax.devices(default_device().platform)
    if layout.num_devices > len(devices):
        raise ValueError(
            f"{layout} needs {layout.num_devices} devices, and JAX has {len(devices)} "
            f"({devices[0].device_kind}); use {_list(layouts_of(config, len(devices)))}"
        )
    return devices[: layout.num_devices]


def _devices_of(mesh: Mesh, layout: Layout) -> list[jax.Device]:
    if sum(size > 1 for size in mesh.shape.values()) > 1:
        raise ValueError(
            f"the mesh has shape {dict(mesh.shape)}, and a model is split along one axis; pass a "
            "mesh of just that axis"
        )
    if layout.num_devices > mesh.size:
        raise ValueError(
            f"{layout} needs {layout.num_devices} devices, and the mesh has {mesh.size}; give "
            "tensor_parallel as a number"
        )
    return list(mesh.devices.flat)


def _suits_processes(layout: Layout, devices: list[jax.Device]) -> bool:
    """Every process must have whole replicas, or a part of just one. So too with stages."""
    processes = [x.process_index for x in devices]
    counts = (layout.data_parallel, layout.data_parallel * layout.pipeline_parallel)
    holders = (map(set, np.reshape(processes, (count, -1)).tolist()) for count in counts)
    return len(set(processes)) == jax.process_count() and all(
        len(first | second) == 1 or not first & second
        for own in holders
        for first, second in itertools.combinations(own, 2)
    )


def _list(layouts: Iterable[Layout]) -> str:
    """Those that use the fewest axes come first."""
    simplest = sorted(layouts, key=lambda layout: (-layout.count(1), layout.pipeline_parallel))
    return ", or ".join(map(str, simplest[:_MOST_NAMED]))
