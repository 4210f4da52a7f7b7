"""`lcattn check`."""

import functools
import platform
import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jaxlib
import typer
from typer import Option

from lcattn import distributed, version
from lcattn.analysis import kernel_checks
from lcattn.analysis.kernel_checks import CHECKS, FEATURE_CHECKS, TOLERANCE, Setting, Trial
from lcattn.attn import backends
from lcattn.attn.api import attention
from lcattn.attn.backends import pallas
from lcattn.attn.backends.xla import XLA
from lcattn.checks import whole_number
from lcattn.engine.memory.prediction import gib
from lcattn.pallas_kernels.card import Card

_TIMED = {"dense prefill, 16K": (16384, 16384), "decode, 256K": (1, 262144)}
_CALLS = 10


def check(
    *,
    backend: Annotated[
        str | None, Option(help="pallas, pallas-portable or xla; by default, this card's kernels.")
    ] = None,
    dtype: Annotated[str, Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    head_dim: Annotated[int, Option(help="The head size.")] = 128,
    length: Annotated[int, Option(help="The tokens that each check attends.")] = 3000,
) -> None:
    """Check each kernel on this card against plain attention, and time them beside cuDNN."""
    if dtype not in TOLERANCE:
        raise ValueError(f"--dtype {dtype!r} must be one of {', '.join(TOLERANCE)}")
    if whole_number("--head-dim", head_dim, 2) % 2:
        raise ValueError(f"--head-dim {head_dim} must be even, since RoPE rotates pairs")
    whole_number("--length", length, 128, 8192)
    device = distributed.default_device()
    card = Card.of(device)
    obstacle = pallas.obstacle(card, device, dtype, head_dim)
    chosen = backends.resolve(backend or ("xla" if obstacle else "pallas"), dtype, head_dim, device)

    packages = [f"lcattn {version.__version__}", f"jax {jax.__version__}"]
    packages.append(f"jaxlib {jaxlib.__version__}")
    _show("Versions", ", ".join([*packages, f"Python {platform.python_version()}"]))
    _show("Platform", " ".join([platform.platform(), *device.client.platform_version.split()]))
    capability = "" if card is None else f", compute capability {card}"
    free = gib(distributed.free_bytes([device]))
    _show("Device", f"{device.device_kind}{capability}, {free} free")
    _show("auto picks", ": ".join(backends.resolve("auto", dtype, head_dim, device).choice))
    _show("Checking", f"{chosen.backend.name}, for {dtype} heads of {head_dim}")

    setting = Setting(backend=chosen.backend, dtype=dtype, head_dim=head_dim, length=length)
    checks = CHECKS if chosen.backend.name == XLA.name else CHECKS | FEATURE_CHECKS
    failed = [name for name, trial in checks.items() if not _passes(name, trial, setting)]
    if failed:
        print(f"FAILED: {', '.join(failed)}. Do not use this back end here; report this output.")
        raise typer.Exit(1)
    if device.platform == "gpu":
        for name, lengths in _TIMED.items():
            _show(name, _race(setting, *lengths))
    print(f"All {len(checks)} checks passed.")


def _show(label: str, text: str, end: str = "\n") -> None:
    print(f"{label:20}{text}", end=end, flush=True)


def _passes(name: str, trial: Callable[[Setting], Trial], setting: Setting) -> bool:
    _show(name, "", end="")  # First, so that a kernel that hangs is named.
    try:
        error, repeats = kernel_checks.judge(trial(setting))
    except Exception as problem:  # The report must still say how the other kernels fare.
        if "out of memory" in str(problem).lower():
            print("not checked")
            raise ValueError(
                f"the device ran out of memory at --length {setting.length}, since plain attention "
                "holds every score; stop other programs on it, or pass a smaller --length"
            ) from problem
        print(f"FAILED  {type(problem).__name__}: {problem}")
        return False
    tolerance = TOLERANCE[setting.dtype]
    passed = error <= tolerance and repeats
    bits = "the same bits each time" if repeats else "other bits from run to run"
    print(f"{'ok' if passed else 'FAILED':8}error {error:.1e} of {tolerance:.0e} allowed, {bits}")
    return passed


def _race(setting: Setting, q_len: int, kv_len: int) -> str:
    arrays = setting.qkv(q_len, kv_len)
    ours = _seconds(functools.partial(attention, backend=setting.backend.name), arrays)
    cudnn = functools.partial(
        jax.nn.dot_product_attention, is_causal=q_len > 1, implementation="cudnn"
    )
    try:
        theirs = _seconds(cudnn, arrays)
    except (RuntimeError, ValueError) as refusal:
        return f"{ours * 1e3:.3f} ms; cuDNN cannot run this: {refusal}"
    return f"{ours * 1e3:.3f} ms; cuDNN {theirs * 1e3:.3f} ms; {theirs / ours:.2f} times its speed"


def _seconds(function: Callable[..., Any], arrays: tuple[jax.Array, ...]) -> float:
    """The median time of a call. Calls are chained, since decode is quicker than its dispatch."""

    @jax.jit
    def chain(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, _CALLS, lambda _, q: function(q, k, v), q, unroll=True)

    times = []
    for _ in range(4):
        started = time.perf_counter()
        chain(*arrays).block_until_ready()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:]) / _CALLS
