"""The engine's settings: as the user gives them, and resolved for a model and its devices."""

import dataclasses
import os

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from lcattn.attn import backends
from lcattn.attn.backends import Chosen
from lcattn.attn.backends.protocol import Backend
from lcattn.attn.backends.xla import XLA
from lcattn.attn.parallel.context_parallel import ONE_DEVICE, ContextParallel
from lcattn.attn.patterns import ModelPattern
from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.checks import whole_number
from lcattn.distributed import is_first
from lcattn.engine.layout import choose_replicas
from lcattn.engine.scheduler.policy import Policy
from lcattn.fp8 import FP8_BITS
from lcattn.models.config import ModelConfig, head_sizes
from lcattn.models.decoder import cache_bytes_per_token
from lcattn.models.sharding import Shards


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineArgs:
    """The keyword arguments of `LLM`."""

    revision: str | None = None
    tokenizer: str | os.PathLike[str] | None = None
    dtype: DTypeLike = "auto"
    quantization: str = "auto"
    kv_cache_dtype: str = "auto"
    pattern: ModelPattern | str | None = "auto"
    dual_chunk: DualChunk | str | None = "auto"
    max_model_len: int | None = None
    prefill_step: int | None = None
    tensor_parallel: int | Mesh = 1
    context_parallel: int = 1
    data_parallel: int = 1
    deterministic: bool = False
    backend: str = "auto"
    progress: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """Sizes that suit one kind of device. They count tokens, unless their names say otherwise."""

    dense_step: int  # It fills the device. A window's cache grows with it.
    sparse_step: int  # Estimation is paid once a step, so this one is longer.
    mlp_slice: int  # This is also the budget of a packed step.
    max_running: int  # requests
    decode_layers: int  # to a compiled program; more cost compilation, and fewer cost dispatches
    worth_cascade: int  # the key reads that cascade attention must save
    # In deterministic mode each kind of step has one shape, whatever the work:
    exact_step: int
    exact_last_pages: int  # the tokens of a step of prompts' last pages
    exact_running: int
    exact_cascade_grain: int

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if size.bit_count() != 1:
                raise ValueError(f"{name}={size} must be a power of two, as compiled shapes are")


GPU_TUNING = Tuning(  # Measured on an H100.
    dense_step=16384,
    sparse_step=65536,
    mlp_slice=8192,
    max_running=512,
    decode_layers=8,
    worth_cascade=32768,
    exact_step=4096,
    exact_last_pages=1024,
    exact_running=32,
    exact_cascade_grain=2048,
)
CPU_TUNING = Tuning(
    dense_step=1024,
    sparse_step=8192,
    mlp_slice=1024,
    max_running=64,
    decode_layers=1,
    worth_cascade=1024,
    exact_step=512,
    exact_last_pages=256,
    exact_running=8,
    exact_cascade_grain=256,
)

GPU_STRIPE, CPU_STRIPE = 6144, 256
"""The keys in a stripe of context parallelism. Every kernel's tile divides the GPU's."""


def cache_dtype(kv_cache_dtype: str) -> str | None:
    if kv_cache_dtype not in ("auto", "fp8", "fp8_e4m3"):  # vLLM has both names.
        raise ValueError(
            f"kv_cache_dtype={kv_cache_dtype!r} must be 'auto', for the model's dtype, or 'fp8'"
        )
    return None if kv_cache_dtype == "auto" else FP8_BITS


def backend_for(model: ModelConfig, name: str, device: jax.Device) -> Chosen:
    head_dim, latent_dim = head_sizes(model)
    return backends.resolve(name, model.dtype, head_dim, device, latent_dim=latent_dim)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """What decides how a model runs, whatever the lengths."""

    policy: Policy
    shards: Shards  # of one replica; at first, of this process's first
    replicas: tuple[Shards, ...] = ()
    on_gpu: bool
    chosen: Chosen = Chosen(XLA, "the default")  # noqa: RUF009
    cache_dtype: str | None = None  # the model's own by default
    max_model_len: int | None = None
    prefill_step: int | None = None
    deterministic: bool = False
    progress: bool = False

    @classmethod
    def resolve(cls, args: EngineArgs, policy: Policy) -> "EngineConfig":
        """Checks `args`, and chooses the devices and the back end."""
        if not isinstance(args.deterministic, bool):
            raise ValueError(f"deterministic={args.deterministic!r} must be True or False")
        max_model_len, prefill_step = args.max_model_len, args.prefill_step
        if max_model_len is not None:
            max_model_len = whole_number("max_model_len", max_model_len, 2)
            policy.check_length(max_model_len, f"max_model_len={max_model_len:,}")
        if prefill_step is not None:
            prefill_step = whole_number("prefill_step", prefill_step, 1)
        model = policy.config
        counts = args.tensor_parallel, args.context_parallel, args.data_parallel
        replicas = choose_replicas(model, *counts, ordered_sums=args.deterministic)
        shards = next(shards for shards in replicas if shards.local_devices)
        device = shards.local_devices[0]
        cache = cache_dtype(args.kv_cache_dtype)
        chosen = backend_for(model, args.backend, device)
        backends.warn_if_slow(args.backend, chosen, device)
        return cls(
            policy=policy,
            shards=shards,
            replicas=replicas,
            on_gpu=device.platform == "gpu",
            chosen=chosen,
            cache_dtype=cache,
            max_model_len=max_model_len,
            prefill_step=prefill_step,
            deterministic=args.deterministic,
            progress=args.progress and is_first(),
        )

    @property
    def backend(self) -> Backend:
        return self.chosen.backend

    @property
    def head_dim(self) -> int:
        """The features that attention holds for a head, padding included."""
        return self.backend.padded_head_dim(max(head_sizes(self.policy.config)))

    @property
    def cache_bytes_per_token(self) -> int:
        return cache_bytes_per_token(self.shards, self.backend, self.cache_dtype)

    @property
    def cp(self) -> ContextParallel:
        count = self.shards.context_count
        return (
            ONE_DEVICE
            if count == 1
            else ContextParallel(count, GPU_STRIPE if self.on_gpu else CPU_STRIPE)
        )

    @property
    def tuning(self) -> Tuning:
        return GPU_TUNING if self.on_gpu else CPU_TUNING

    @property
    def max_running(self) -> int:
        """The most requests that run together on a replica, memory allowing."""
        return self.tuning.exact_running if self.deterministic else self.tuning.max_running
