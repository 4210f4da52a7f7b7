"""How a model is laid out over devices: split by head, split by sequence, and copied."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from lcattn.attn.parallel.context_parallel import CONTEXT_AXIS
from lcattn.attn.parallel.shard_map_rules import HEAD_AXIS
from lcattn.checks import whole_number
from lcattn.distributed import default_device
from lcattn.models.config import ModelConfig
from lcattn.models.sharding import Shards, valid_counts

MAX_DEVICES = 2**16
_MOST_NAMED = 6


class Layout(NamedTuple):
    tensor_parallel: int = 1
    context_parallel: int = 1
    data_parallel: int = 1

    @classmethod
    def checked(cls, *counts: int) -> "Layout":
        named = zip(cls._fields, counts, strict=True)
        return cls(*(whole_number(name, count, 1, MAX_DEVICES) for name, count in named))

    @property
    def num_devices(self) -> int:
        return self.tensor_parallel * self.context_parallel * self.data_parallel

    def shards(self, config: ModelConfig, ordered_sums: bool = False) -> Shards:
        """The split of one replica, as a plan with no devices."""
        return Shards(config, self.tensor_parallel, None, ordered_sums, self.context_parallel)

    def __str__(self) -> str:
        settings = [f"{name}={count}" for name, count in self._asdict().items() if count > 1]
        return " with ".join(settings) or "tensor_parallel=1"


def layouts_of(config: ModelConfig, num_devices: int) -> list[Layout]:
    """Every way to use exactly that many devices, those with the most replicas first."""
    divisors = [n for n in range(1, num_devices + 1) if num_devices % n == 0]
    return [
        Layout(tensor, each // tensor, num_devices // each)
        for each in divisors
        for tensor in reversed(divisors)
        if each % tensor == 0 and tensor in valid_counts(config)
    ]


def choose_replicas(
    config: ModelConfig,
    tensor_parallel: int | Mesh,
    context_parallel: int = 1,
    data_parallel: int = 1,
    *,
    ordered_sums: bool = False,
) -> tuple[Shards, ...]:
    """Each copy of the model, split over devices of its own.

    Neighbouring devices split the heads, since they exchange the most.
    """
    mesh = tensor_parallel if isinstance(tensor_parallel, Mesh) else None
    count = tensor_parallel.size if isinstance(tensor_parallel, Mesh) else tensor_parallel
    layout = Layout.checked(count, context_parallel, data_parallel)
    layout.shards(config)
    devices = _first_devices(config, layout) if mesh is None else _devices_of(mesh, layout)
    if not _suits_processes(layout, devices):
        everything = jax.devices(devices[0].platform)
        usable = (x for x in layouts_of(config, len(everything)) if _suits_processes(x, everything))
        raise ValueError(
            f"{layout} leaves some of the {jax.process_count()} processes with no device, or with "
            f"part of a replica beside another; use {_list(usable)}"
        )

    def replica(grid: np.ndarray) -> Shards:
        names = (CONTEXT_AXIS, HEAD_AXIS)
        mesh = Mesh(grid, names) if len(grid) > 1 else Mesh(grid[0], names[1:])
        return Shards(config, layout.tensor_parallel, mesh, ordered_sums, layout.context_parallel)

    return tuple(map(replica, np.array(devices).reshape(layout[::-1])))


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
    """Every process must have whole replicas, or a part of just one."""
    processes = np.reshape([x.process_index for x in devices], (layout.data_parallel, -1))
    holders = [set(replica) for replica in processes.tolist()]
    return len(set().union(*holders)) == jax.process_count() and all(
        len(first | second) == 1 or not first & second
        for n, first in enumerate(holders)
        for second in holders[:n]
    )


def _list(layouts: Iterable[Layout]) -> str:
    """Those that use the fewest axes come first."""
    simplest = sorted(layouts, key=lambda layout: -layout.count(1))
    return ", or ".join(map(str, simplest[:_MOST_NAMED]))
