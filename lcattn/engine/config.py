"""The engine's settings: as the user gives them, and resolved for a model and its devices."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence

import jax
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from lcattn.attn import backends
from lcattn.attn.api import check_at_first_use, uses_fp8
from lcattn.attn.backends import Chosen
from lcattn.attn.backends.protocol import Backend
from lcattn.attn.backends.xla import XLA
from lcattn.attn.paged.spec import PAGE_SIZE, CacheSpec, LayerCache
from lcattn.attn.parallel.context_parallel import ONE_DEVICE, ContextParallel
from lcattn.attn.patterns import ModelPattern
from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.attn.recurrent.delta_net import State
from lcattn.attn.recurrent.state_cache import StateSpec
from lcattn.checks import whole_number
from lcattn.distributed import is_first
from lcattn.engine.batching import CPU_TUNING, GPU_TUNING, Batching, InvariantBatching, Tuning
from lcattn.engine.layout import choose_replicas
from lcattn.engine.scheduler.policy import Policy
from lcattn.fp8 import FP8_BITS
from lcattn.models.config import ModelConfig, head_sizes
from lcattn.models.decoder import Decoder, cache_specs, weight_bytes
from lcattn.models.sharding import Shards


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineArgs:
    """The keyword arguments of `LLM`."""

    revision: str | None = None
    tokenizer: str | os.PathLike[str] | None = None
    adapter: str | os.PathLike[str] | None = None
    dtype: DTypeLike = "auto"
    quantization: str = "auto"
    kv_cache_dtype: str = "auto"
    attention_dtype: str = "auto"
    pattern: ModelPattern | str | None = "auto"
    dual_chunk: DualChunk | str | None = "auto"
    max_model_len: int | None = None
    prefill_step: int | None = None
    tensor_parallel: int | Mesh = 1
    context_parallel: int = 1
    data_parallel: int = 1
    pipeline_parallel: int = 1
    cache_dir: str | os.PathLike[str] | None = None
    cache_dir_gib: float | None = None
    host_cache_gib: float | None = None
    speculation: str = "auto"
    deterministic: bool = False
    backend: str = "auto"
    progress: bool = True


SPECULATIONS = ("auto", "off", "lookup", "self", "mtp")
_MIN_SNAPSHOTS, _MAX_SNAPSHOTS = 8, 64
GPU_STRIPE, CPU_STRIPE = 6144, 256
"""The keys in a stripe of context parallelism. Every kernel's tile divides the GPU's."""


def cache_dtype(kv_cache_dtype: str) -> str | None:
    if kv_cache_dtype not in ("auto", "fp8", "fp8_e4m3"):  # vLLM has both names.
        raise ValueError(
            f"kv_cache_dtype={kv_cache_dtype!r} must be 'auto', for the model's dtype, or 'fp8'"
        )
    return None if kv_cache_dtype == "auto" else FP8_BITS


def _speculation(args: EngineArgs) -> str:
    name = args.speculation
    if name not in SPECULATIONS:
        raise ValueError(
            f"speculation={name!r} must be one of {', '.join(map(repr, SPECULATIONS))}"
        )
    if args.deterministic and name not in ("auto", "off"):
        raise ValueError(
            f"speculation={name!r} rounds a token by the drafts beside it, which "
            "deterministic=True forbids; leave out one of them"
        )
    if name in ("self", "mtp") and args.data_parallel > 1 and jax.process_count() > 1:
        raise ValueError(
            f"speculation={name!r} drafts on a replica's devices, and every process must know the "
            "drafts; use 'lookup', or a job for each replica"
        )
    if name in ("self", "mtp") and args.pipeline_parallel > 1:
        raise ValueError(
            f"speculation={name!r} needs the first and last layers on one device, and "
            f"pipeline_parallel={args.pipeline_parallel} parts them; use 'lookup'"
        )
    return "off" if args.deterministic else name


def _in_fp8(args: EngineArgs, model: ModelConfig, backend: Backend) -> bool:
    obstacles = {
        "deterministic=True": args.deterministic,
        "this model's latent attention": model.latent,
        "this model's indexer": model.indexer,
    }
    if args.attention_dtype == "fp8" and (found := [name for name, x in obstacles.items() if x]):
        raise ValueError(f"attention_dtype='fp8' cannot serve {found[0]}; leave it at 'auto'")
    return uses_fp8(args.attention_dtype, backend)


def backend_for(model: ModelConfig, name: str, device: jax.Device) -> Chosen:
    head_dim, latent_dim = head_sizes(model)
    return backends.resolve(name, model.dtype, head_dim, device, latent_dim=latent_dim)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """What decides how a model runs, whatever the lengths."""

    policy: Policy
    shards: Shards  # of one replica; at first, of this process's first
    cache_specs: tuple[CacheSpec | StateSpec, ...]  # of each layer
    replicas: tuple[Shards, ...] = ()
    on_gpu: bool
    chosen: Chosen = Chosen(XLA, "the default")  # noqa: RUF009
    cache_dtype: str | None = None  # the model's own by default
    in_fp8: bool = False  # whether long chunks are attended in fp8
    max_model_len: int | None = None
    prefill_step: int | None = None
    speculation: str = "off"
    head: ModelConfig | None = None  # Its layer's spec is the last of `cache_specs`.
    deterministic: bool = False
    progress: bool = False

    @classmethod
    def resolve(cls, args: EngineArgs, policy: Policy, decoder: Decoder | None) -> "EngineConfig":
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
        specs = cache_specs(model if decoder is None else decoder)
        if len(specs) != model.num_layers:
            raise ValueError(
                f"the Decoder has {len(specs)} layers, and its config {model.num_layers}; build it "
                "from a config with that num_layers"
            )
        counts = args.tensor_parallel, args.context_parallel, args.data_parallel
        replicas = choose_replicas(
            model,
            *counts,
            args.pipeline_parallel,
            ordered_sums=args.deterministic,
            length=max_model_len,
        )
        shards = next(shards for shards in replicas if shards.local_devices)
        device = shards.local_devices[0]
        cache = cache_dtype(args.kv_cache_dtype)
        chosen = backend_for(model, args.backend, device)
        backends.warn_if_slow(args.backend, chosen, device)
        head_dim, has_indexer = head_sizes(model)[0], model.indexer is not None
        check_at_first_use(args.backend, chosen.backend, model.dtype, head_dim, has_indexer)
        return cls(
            policy=policy,
            shards=shards,
            cache_specs=specs,
            replicas=replicas,
            on_gpu=device.platform == "gpu",
            chosen=chosen,
            cache_dtype=cache,
            in_fp8=_in_fp8(args, model, chosen.backend),
            max_model_len=max_model_len,
            prefill_step=prefill_step,
            speculation=_speculation(args),
            deterministic=args.deterministic,
            progress=args.progress and is_first(),
        )

    def with_head(self, head: ModelConfig) -> "EngineConfig":
        return dataclasses.replace(
            self, head=head, cache_specs=self.cache_specs + cache_specs(head)
        )

    @property
    def layer_specs(self) -> tuple[CacheSpec | StateSpec, ...]:
        return self.cache_specs if self.head is None else self.cache_specs[:-1]

    @property
    def head_shards(self) -> Shards | None:
        return None if self.head is None else dataclasses.replace(self.shards, config=self.head)

    @functools.cached_property
    def weight_bytes(self) -> int:
        """What a device holds."""
        return sum(map(weight_bytes, filter(None, (self.shards, self.head_shards))))

    @property
    def backend(self) -> Backend:
        return self.chosen.backend

    @property
    def head_dim(self) -> int:
        """The features that attention holds for a head, padding included."""
        return self.backend.padded_head_dim(max(head_sizes(self.policy.config)))

    @functools.cached_property
    def cache_groups(self) -> tuple[CacheSpec, ...]:
        """The distinct specs of pages. What is kept for each group of layers is in this order."""
        return tuple(dict.fromkeys(x for x in self.cache_specs if isinstance(x, CacheSpec)))

    @functools.cached_property
    def cache_bytes_per_token(self) -> tuple[int, ...]:
        """For each group, what a device keeps of a token that it holds."""
        return tuple(self._most_bytes([x]) for x in self.cache_groups)

    @functools.cached_property
    def state_bytes(self) -> int:
        """What a device keeps of a sequence for the recurrent layers; 0 if there are none."""
        return self._most_bytes([x for x in self.cache_specs if isinstance(x, StateSpec)])

    def specs_of(self, part: Shards) -> tuple[CacheSpec | StateSpec, ...]:
        """Those of one stage."""
        return tuple(self.cache_specs[n] for n in part.layers or range(len(self.cache_specs)))

    def _most_bytes(self, specs: Sequence[CacheSpec | StateSpec]) -> int:
        """A slot of each such layer, in the stage that has the most."""
        sizes = {x: self.slot_bytes(x) for x in dict.fromkeys(specs)}
        return max(sum(sizes.get(x, 0) for x in self.specs_of(part)) for part in self.shards.parts)

    @property
    def num_stages(self) -> int:
        return len(self.shards.parts)

    @property
    def num_snapshots(self) -> int:
        """The states that are kept for prefix reuse."""
        fitting = self.state_bytes and self.tuning.snapshot_bytes // self.state_bytes
        return min(max(fitting, _MIN_SNAPSHOTS), _MAX_SNAPSHOTS) if self.state_bytes else 0

    def slot_bytes(self, spec: CacheSpec | StateSpec) -> int:
        arrays = jax.tree.leaves(self.cache_shapes(spec, PAGE_SIZE))
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays) // PAGE_SIZE

    def cache_shapes(
        self, spec: CacheSpec | StateSpec, num_slots: int, sharding: NamedSharding | None = None
    ) -> LayerCache | State:
        if isinstance(spec, StateSpec):
            return spec.shapes(num_slots, self.policy.config.dtype, self.shards.count, sharding)
        dtype = self.cache_dtype or self.policy.config.dtype
        return spec.shapes(
            num_slots, self.backend, dtype, self.shards.count, sharding, self.policy.config.dtype
        )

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

    @functools.cached_property
    def batching(self) -> Batching:
        return (InvariantBatching if self.deterministic else Batching)(self.tuning)
