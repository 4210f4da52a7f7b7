"""Devices, and what keeps several processes in step.

Every process runs the same host code on the same input. The few facts that could differ between
them, such as random seeds and free memory, are agreed here.
"""

import itertools
import json
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import psutil
from jax._src.distributed import global_state
from jax.experimental import multihost_utils

from lcattn.checks import whole_number

_LONGEST_WAIT_MS = 24 * 3600 * 1000
"""JAX's heartbeat ends a job that has lost a process much sooner."""
_exchanges = itertools.count()
_SLURM_VARIABLES = [
    f"SLURM_{x}" for x in ("PROCID", "JOB_ID", "STEP_NODELIST", "NTASKS", "LOCALID")
]


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Connects to the other processes, if there is a `coordinator`: HOST:PORT or "slurm"."""
    if coordinator in (None, "slurm"):
        if (num_processes, process_id) != (None, None):
            raise ValueError("--num-processes and --process-id need --coordinator HOST:PORT")
        if coordinator is not None:
            _join_slurm()
        return
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal():
        raise ValueError(f"--coordinator {coordinator} must be HOST:PORT or slurm")
    num_processes = whole_number("--num-processes", num_processes, 1)
    jax.distributed.initialize(
        coordinator,
        num_processes,
        whole_number("--process-id", process_id, 0, num_processes - 1),
        cluster_detection_method="deactivate",
        # A job on one machine is not opened to the network.
        coordinator_bind_address=coordinator if host in ("localhost", "127.0.0.1") else None,
    )


def _join_slurm() -> None:
    if missing := [name for name in _SLURM_VARIABLES if name not in os.environ]:
        raise ValueError(f"--coordinator slurm needs Slurm's {missing[0]}; start it with srun")
    # JAX takes the GPU of the task's number, but under --gpus-per-task a task sees only its own.
    visible = [x for x in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if x]
    has_own = "SLURM_GPUS_PER_TASK" in os.environ or len(visible) == 1
    own = list(range(len(visible))) if has_own and visible else None
    jax.distributed.initialize(cluster_detection_method="slurm", local_device_ids=own)


def default_device() -> jax.Device:
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def free_bytes(devices: list[jax.Device]) -> int:
    """What JAX can still allocate on the fullest of `devices`, over all processes."""

    def on(device: jax.Device) -> int:
        if (stats := device.memory_stats()) and stats.get("bytes_limit"):
            return stats["bytes_limit"] - stats["bytes_in_use"]
        return psutil.virtual_memory().available // len(devices)

    return min(itertools.chain(*from_all(list(map(on, devices)))))


def is_first() -> bool:
    """Whether this is the process that prints and writes."""
    return jax.process_index() == 0


def from_all(value: Any) -> list[Any]:
    """Every process's `value`, which is JSON content."""
    if jax.process_count() == 1:
        return [value]
    # It goes through the coordinator. A collective would wait for all that the devices have queued.
    client, number, own = global_state.client, next(_exchanges), jax.process_index()
    assert client is not None
    client.key_value_set(f"lcattn/{number}/{own}", json.dumps(value))
    keys = (f"lcattn/{number}/{n}" for n in range(jax.process_count()))
    found = [json.loads(client.blocking_key_value_get(key, _LONGEST_WAIT_MS)) for key in keys]
    client.key_value_delete(f"lcattn/{number - 1}/{own}")  # All have read that one by now.
    return found


def to_host(x: jax.Array) -> np.ndarray:
    """The whole of an array. Every process that holds a part of it must call this."""
    whole = x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(whole)


def check_same(what: str, digest: Any) -> None:
    if any(other != digest for other in from_all(digest)):
        raise ValueError(f"the processes were given different {what}; give all of them the same")


def on_first(action: Callable[[], Any]) -> Any:
    """Runs `action` in the first process. All get its result, or its complaint about the input."""
    if jax.process_count() == 1:
        return action()
    result = complaint = None
    try:
        result = action() if is_first() else None
    except (ValueError, OSError) as error:
        complaint = str(error)
    result, complaint = from_all([result, complaint])[0]
    if complaint is not None:
        raise ValueError(complaint)
    return result
