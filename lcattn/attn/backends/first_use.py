"""Checks the portable kernels on each kind of card, before "auto" first trusts them there."""

import concurrent.futures
import contextlib
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np

from lcattn.files import cache_folder
from lcattn.version import __version__

_KEYS, _QUERIES = 700, (300, 1)  # prefill and decode
_TOLERANCE = 3e-2


@functools.cache
def check(attention: Callable[..., Any], name: str, dtype: str, head_dim: int, device: Any) -> None:
    """Raises RuntimeError if they differ from XLA. A pass is remembered on disk."""
    versions = (__version__, jax.__version__, jaxlib.__version__, device.client.platform_version)
    key = repr((name, dtype, head_dim, device.device_kind, versions))
    passed = cache_folder() / "checked" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if passed.exists():
        return
    # The caller may be tracing, and another thread is not.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        error = thread.submit(_largest_error, attention, name, dtype, head_dim, device).result()
    if not error <= _TOLERANCE:
        raise RuntimeError(
            f"lcattn's kernels are wrong on this {device.device_kind}, by {error:.2g} of a row; "
            'use backend="xla", and report the output of `lcattn check`'
        )
    with contextlib.suppress(OSError):  # It is then checked in each process.
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _largest_error(
    attention: Callable[..., Any], name: str, dtype: str, head_dim: int, device: Any
) -> float:
    rng, errors = np.random.default_rng(0), []
    for num_queries in _QUERIES:
        shapes = [(1, num_queries, 8, head_dim), *[(1, _KEYS, 2, head_dim)] * 2]
        arrays = jax.device_put([rng.normal(size=x).astype(dtype) for x in shapes], device)
        got, want = (np.float32(attention(*arrays, backend=x)) for x in (name, "xla"))
        errors.append(np.max(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)))
    return float(np.max(errors))
