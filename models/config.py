"""The architecture of a decoder. Every built-in family is one setting of these fields."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax.core import FrozenDict
from jax.typing import DTypeLike

from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.attn.positions.rope import QueryScale, Rope
from lcattn.checks import DTYPES, real_number, set_fields, whole_number
from lcattn.fp8 import FP8
from lcattn.models import saved_config
from lcattn.models.families.hf_config import Family
from lcattn.models.families.registry import find_family, text_config
from lcattn.models.names import has_experts, is_recurrent, linear_modules, stays_exact
from lcattn.models.quantization import hf_quantization
from lcattn.models.quantization.formats import WeightFormat, WeightFormats
from lcattn.models.variants import (
    DeltaNetConfig,
    ExpertConfig,
    IndexerConfig,
    LatentConfig,
    NgramConfig,
    StreamConfig,
)

_SIZES = (
    "vocab_size",
    "hidden_size",
    "mlp_size",
    "num_layers",
    "num_q_heads",
    "num_kv_heads",
    "head_dim",
    "max_position",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A decoder's shapes and settings. `from_dict` reads them from a Hugging Face config."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    max_position: int
    """The longest sequence that the checkpoint claims to handle."""
    rope: Rope = dataclasses.field(default_factory=Rope)
    rms_norm_eps: float = 1e-6
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    """Whether each query head has a sigmoid gate on its output."""
    zero_centred_norms: bool = False
    """Whether a norm multiplies by one plus its weight."""
    tied_embeddings: bool = False
    windows: tuple[int | None, ...] = ()
    """Each layer's sliding window, or None for full attention. Empty means no windows."""
    no_rope_layers: tuple[int, ...] = ()
    """The numbers of the layers whose q and k are not rotated."""
    dual_chunk: DualChunk | None = None
    sparse_enabled: bool | None = None
    """Whether the checkpoint asks for its pattern file to be used; None means if there is one."""
    sparse_threshold: int = 32768
    """Prompts up to this length stay dense, even with the checkpoint's pattern file."""
    dtype: str = "float32"
    dual_chunk_extends: bool = False
    """Whether `dual_chunk` was added to the checkpoint, so that it reads past `max_position`."""
    extras: Mapping[str, Any] = dataclasses.field(default_factory=FrozenDict, repr=False)
    """The settings of a registered family's own modules: numbers, strings, or lists of them."""
    family: Family | None = dataclasses.field(default=None, repr=False)
    """Internal. None unless it has modules or tensor names of its own."""
    weight_formats: WeightFormats = dataclasses.field(default=(), repr=False)
    """Internal. The matrices that are quantized, and how."""
    experts: ExpertConfig | None = dataclasses.field(default=None, repr=False)
    """Internal."""
    latent: LatentConfig | None = dataclasses.field(default=None, repr=False)
    """Internal."""
    recurrent: DeltaNetConfig | None = dataclasses.field(default=None, repr=False)
    """Internal."""
    query_scale: QueryScale | None = dataclasses.field(default=None, repr=False)
    """Internal."""
    streams: StreamConfig | None = dataclasses.field(default=None, repr=False)
    """Internal."""
    indexer: IndexerConfig | None = dataclasses.field(default=None, repr=False)
    """Internal."""
    ngrams: NgramConfig | None = dataclasses.field(default=None, repr=False)
    """Internal."""

    def __post_init__(self) -> None:
        set_fields(self, **{name: whole_number(name, getattr(self, name), 1) for name in _SIZES})
        set_fields(self, windows=tuple(self.windows) or (None,) * self.num_layers)
        set_fields(
            self, extras=FrozenDict({name: _frozen(name, x) for name, x in self.extras.items()})
        )
        last = self.num_layers - 1
        unrotated = (whole_number("no_rope_layers", n, 0, last) for n in self.no_rope_layers)
        set_fields(self, no_rope_layers=tuple(unrotated))
        real_number("rms_norm_eps", self.rms_norm_eps)
        whole_number("sparse_threshold", self.sparse_threshold, 0)
        for window in self.windows:
            if window is not None:
                whole_number("sliding_window", window, 1)
        if len(self.windows) != self.num_layers:
            raise ValueError(
                f"{len(self.windows)} windows for {self.num_layers} layers; give one each"
            )
        if self.num_q_heads % self.num_kv_heads:
            raise ValueError(
                f"{self.num_q_heads} query heads must be a multiple of {self.num_kv_heads} KV heads"
            )
        if self.head_dim % 2:
            raise ValueError(f"head_dim={self.head_dim} must be even, since RoPE rotates pairs")
        self.rope.rotated(self.head_dim)
        if all(is_recurrent(self, n) for n in range(self.num_layers)):
            raise ValueError("every layer is linear_attention; at least one must be full_attention")
        if self.indexer and self.dual_chunk:
            raise ValueError(
                "this model's indexer was trained on true positions; turn dual_chunk off"
            )
        if self.latent and self.dual_chunk and self.dual_chunk.original_max_position:
            raise ValueError(
                f"{self.dual_chunk} scales the keys, and latent attention caches keys and values "
                "as one; leave original_max_position at 0"
            )
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype={self.dtype!r} must be one of {', '.join(DTYPES)}")

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Reads the content of a `config.json`. Raises ValueError for anything unsupported."""
        is_own = config.get("model_type") == saved_config.MODEL_TYPE
        text = text_config(config)
        result = None if is_own else cls(**find_family(text.get("model_type")).translate(text))
        if result and (schemes := hf_quantization.read(config)):
            formats = hf_quantization.formats(schemes.expected, result)
            result = dataclasses.replace(result, weight_formats=formats)
        try:
            result = result or cls(**saved_config.translate(config))
            if saved_config.WEIGHT_FORMATS in config:
                result = dataclasses.replace(result, weight_formats=saved_config.formats_in(config))
            if saved_config.DUAL_CHUNK not in config:
                return result
            chunks = config[saved_config.DUAL_CHUNK]
            return with_dual_chunk(result, chunks and DualChunk(**chunks))
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"the config is not as lcattn wrote it: {error!r}") from None

    def with_dtype(self, dtype: DTypeLike) -> "ModelConfig":
        """This config in another type; "auto" keeps its own."""
        if isinstance(dtype, str) and dtype == "auto":
            return self
        try:
            return dataclasses.replace(self, dtype=jnp.dtype(dtype).name)
        except (TypeError, ValueError):
            raise ValueError(f"dtype={dtype!r} must be auto, {', '.join(DTYPES)}") from None

    @property
    def num_parameters(self) -> int:
        hidden = self.hidden_size
        if self.latent is None:
            q_heads = self.num_q_heads * (1 + self.gated_attention)
            qkv = (q_heads + 2 * self.num_kv_heads) * self.head_dim
            attention = (hidden + self.qkv_bias) * qkv + self.qk_norm * 2 * self.head_dim
        else:
            sizes = (hidden, self.num_q_heads, self.head_dim)
            attention = self.latent.num_parameters(*sizes, self.qkv_bias)
        attention += (self.num_q_heads * value_dim(self) + self.out_bias) * hidden
        attention += self.indexer.num_parameters(hidden) if self.indexer else 0
        dense = 3 * hidden * self.mlp_size + self.mlp_bias * (2 * self.mlp_size + hidden)
        mixture = self.experts.num_parameters(hidden, self.mlp_bias) if self.experts else 0
        mlps = sum(mixture if has_experts(self, n) else dense for n in range(self.num_layers))
        embeddings = (2 - self.tied_embeddings) * self.vocab_size * hidden
        delta_net = self.recurrent.num_parameters(hidden) if self.recurrent else 0
        mixers = sum(
            delta_net if is_recurrent(self, n) else attention for n in range(self.num_layers)
        )
        others = (2 * self.num_layers + 1) * hidden  # the norms, or what takes their place
        if (streams := self.streams) is not None:
            others = 2 * self.num_layers * streams.num_parameters(hidden, injects=True)
            others += streams.num_parameters(hidden, injects=False)
            if (ngrams := self.ngrams) is not None:
                others += len(ngrams.layers) * ngrams.num_parameters(hidden, streams.count)
        return mixers + mlps + embeddings + others


def _frozen(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_frozen(name, x) for x in value)
    if not isinstance(value, int | float | str | None):
        raise ValueError(
            f"extras[{name!r}]={value!r} must be a number, a string, or a list of them"
        )
    return value


def residual_size(config: ModelConfig) -> int:
    """The features that pass from layer to layer."""
    return config.hidden_size * (config.streams.count if config.streams else 1)


def value_dim(config: ModelConfig) -> int:
    return config.head_dim if config.latent is None else config.latent.value_dim


def cached_heads(config: ModelConfig) -> int:
    return config.num_kv_heads if config.latent is None else 1


def cached_head_dim(config: ModelConfig) -> int:
    return config.head_dim if config.latent is None else config.latent.rank + config.latent.rope_dim


def head_sizes(config: ModelConfig) -> tuple[int, int]:
    """What a back end must serve: the widest head, and the latent, or 0 if there is none."""
    latent_dim = 0 if config.latent is None else cached_head_dim(config)
    return max(config.head_dim, value_dim(config)), latent_dim


def trained_length(config: ModelConfig) -> int:
    """The longest sequence for plain RoPE. A dual chunk checkpoint's limit assumes dual chunk."""
    if (chunks := config.dual_chunk) is None or config.dual_chunk_extends:
        return config.max_position
    return min(config.max_position, max(chunks.original_max_position, chunks.chunk_size))


def with_dual_chunk(config: ModelConfig, chunks: DualChunk | None) -> ModelConfig:
    if chunks == config.dual_chunk:
        return config
    return dataclasses.replace(
        config,
        dual_chunk=chunks,
        dual_chunk_extends=chunks is not None,
        max_position=trained_length(config),
    )


def with_quantization(config: ModelConfig, quantization: str) -> ModelConfig:
    """With "fp8", the layers' matrices get a scale for each row; "auto" changes nothing."""
    if quantization not in ("auto", "fp8"):
        raise ValueError(
            f"quantization={quantization!r} must be 'auto' or 'fp8'; 'auto' reads GPTQ, AWQ and "
            "the other quantized checkpoints as they are"
        )
    if quantization == "auto":
        return config
    if others := [x for _, x in config.weight_formats if x.dtype != FP8]:
        raise ValueError(
            f"quantization='fp8' takes unquantized weights, and these are {others[0]}; "
            "leave it at 'auto'"
        )
    modules = (module for module in linear_modules(config) if not stays_exact(module))
    formats = config.weight_formats or tuple((module, WeightFormat(FP8)) for module in modules)
    return dataclasses.replace(config, weight_formats=formats)


def formats_under(config: ModelConfig, path: str) -> dict[str, WeightFormat]:
    """The formats of the modules inside `path`, by their paths from there."""
    inside = ((name, x) for name, x in config.weight_formats if name.startswith(f"{path}."))
    return {name.removeprefix(f"{path}."): x for name, x in inside}
