"""Checks kernels on a kind of card where they have never run, before "auto" trusts them there."""

import concurrent.futures
import contextlib
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np

from lcattn.attn.backends.pallas import PortableBackend
from lcattn.attn.backends.protocol import Backend
from lcattn.distributed import default_device
from lcattn.files import cache_folder
from lcattn.pallas_kernels.card import Card, stand_in
from lcattn.version import __version__

type Trial = Callable[..., jax.Array]
"""Called with random arrays and `backend=`. Returns rows [..., n]."""

type Shapes = tuple[tuple[int, ...], ...]

_TOLERANCE = 3e-2


def check(asked: str, trial: Trial, chosen: Backend, dtype: str, *calls: Shapes) -> None:
    """Raises RuntimeError if "auto" has chosen portable kernels that differ from XLA in those
    calls."""
    is_untried = asked == "auto" and isinstance(chosen, PortableBackend)
    if is_untried and (device := default_device()).platform == "gpu":
        compare(trial, chosen.name, dtype, calls, device, stand_in.value)


@functools.cache
def compare(
    trial: Trial,
    name: str,
    dtype: str,
    calls: tuple[Shapes, ...],
    device: Any,
    card: Card | None = None,
) -> None:
    """A pass is remembered on disk. `card` is one that the device stands in for."""
    versions = (__version__, jax.__version__, jaxlib.__version__, device.client.platform_version)
    key = repr((trial.__name__, name, dtype, calls, device.device_kind, card, versions))
    passed = cache_folder() / "checked" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if passed.exists():
        return

    def largest_error() -> float:
        with stand_in(card):
            return _largest_error(trial, name, dtype, calls, device)

    # The caller may be tracing, and another thread is not.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        error = thread.submit(largest_error).result()
    if not error <= _TOLERANCE:
        raise RuntimeError(
            f"lcattn's kernels are wrong on this {device.device_kind}, by {error:.2g} of a row; "
            'use backend="xla", and report the output of `lcattn check`'
        )
    with contextlib.suppress(OSError):  # It is then checked in each process.
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _largest_error(
    trial: Trial, name: str, dtype: str, calls: tuple[Shapes, ...], device: Any
) -> float:
    rng, errors = np.random.default_rng(0), []
    for shapes in calls:
        arrays = jax.device_put([rng.normal(size=x).astype(dtype) for x in shapes], device)
        got, want = (np.float32(trial(*arrays, backend=x)) for x in (name, "xla"))
        errors.append(np.max(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)))
    return float(np.max(errors))
