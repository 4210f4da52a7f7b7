"""What a family is, and the parts of a Hugging Face `config.json` that all families share."""

import dataclasses
import math
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from flax.core import FrozenDict

from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.attn.positions.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from lcattn.checks import real_number, whole_number
from lcattn.models.variants import ExpertConfig

type Fields = Mapping[str, Any]


def read_size(fields: Fields, key: str, default: int | None = None) -> int:
    value = default if fields.get(key) is None else fields[key]
    if value is None:
        raise ValueError(f"the config has no {key}, which is required")
    return whole_number(key, value, 1)


def read_switch(fields: Fields, key: str) -> bool:
    if fields.get(key) not in (None, False, True):
        raise ValueError(f"{key}={fields[key]!r} must be true or false")
    return bool(fields.get(key))


def read_section(config: Fields, key: str) -> dict[str, Any]:
    """A nested object, without its null entries."""
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key}={section!r} must be an object")
    return {name: value for name, value in section.items() if value is not None}


def refuse_unknown(where: str, fields: Fields, known: tuple[str, ...]) -> None:
    if unknown := sorted(set(fields) - set(known)):
        raise ValueError(f"{where} has {', '.join(unknown)}, which is not supported")


def refuse_other(fields: Fields, key: str, *allowed: Any) -> None:
    """An absent or null field means the first of `allowed`."""
    if fields.get(key) not in (None, *allowed):
        raise ValueError(
            f"{key}={fields[key]!r} is not supported for {fields['model_type']}; use "
            + " or ".join(map(repr, allowed))
        )


DUAL_CHUNK, INLINE_PATTERNS = "dual_chunk_attention_config", "sparse_attention_config"

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate", "finetuned", "attn_factor"),
    ),
}
_ANY_ROPE_KEYS = (
    *("type", "rope_type", "rope_theta"),
    *("original_max_position_embeddings", "partial_rotary_factor"),
)
_DUAL_CHUNK_KEYS = (
    *("chunk_size", "local_size", "original_max_position_embeddings"),
    *("sparse_attention_enabled", "sparse_attention_threshold", "sparse_attention_last_q"),
    INLINE_PATTERNS,
)


_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")


@dataclasses.dataclass(frozen=True)
class Family:
    """The models of one `model_type`. See `register_family`."""

    model_type: str
    read_config: Callable[[Fields], dict[str, Any]]
    defaults: Fields = dataclasses.field(compare=False)  # what Transformers assumes for absent keys
    names: FrozenDict[str, str] = dataclasses.field(default_factory=FrozenDict)
    layer: Any = None
    decoder: Any = None
    draft_layers: Callable[[Fields], range] = lambda _: range(0)
    """The layers that predict further tokens, which a checkpoint may also hold."""
    rope_keys: tuple[str, ...] = ()
    """Beyond the usual ones, the RoPE settings that it reads, or knows not to affect text."""
    stacks_experts: bool = False
    """Whether Transformers reads its experts only as stacks."""

    def translate(self, config: Fields) -> dict[str, Any]:
        """The keyword arguments of `ModelConfig`."""
        _refuse_unsupported(config)
        config = {**self.defaults, **config}
        _check_rope(config, self.rope_keys)
        fields = _shared_fields(config) | self.read_config(config)
        if "windows" not in fields:
            fields["windows"] = read_windows(config, None)
        if "experts" not in fields and (key := _key_of_experts(config)):
            raise ValueError(
                f"{key}={config[key]!r} makes a mixture of experts, and model_type="
                f"{self.model_type!r} has none; use an MoE family, such as qwen3_moe or mixtral"
            )
        is_special = self.names or self.layer or self.decoder or self.stacks_experts
        return fields | {"family": self if is_special else None}


class Wrapper(NamedTuple):
    """A model that takes images too. Its text model is loaded, which is `text_type` by default."""

    model_type: str
    text_type: str
    ties_by_default: bool = False

    def text_config(self, config: Fields) -> dict[str, Any]:
        _check_architectures(config, "ForConditionalGeneration", "ForCausalLM")
        own = config.get("text_config") or {**config, "model_type": None}
        if not isinstance(own, dict):
            raise ValueError(f"text_config={own!r:.60} must be an object")
        if (outer := rope_fields(config)["rope_type"]) not in (
            "default",
            rope_fields(own)["rope_type"],
        ):
            raise ValueError(f"{outer} RoPE is set beside text_config; move it into that section")
        ties = [x["tie_word_embeddings"] for x in (config, own) if "tie_word_embeddings" in x]
        dtypes = (x.get(key) for x in (config, own) for key in ("dtype", "torch_dtype"))
        return own | {
            "model_type": own.get("model_type") or self.text_type,
            "architectures": None,
            "tie_word_embeddings": any(ties) if ties else self.ties_by_default,
            "dtype": next(filter(None, dtypes), None),
        }


def _shared_fields(config: Fields) -> dict[str, Any]:
    hidden_size = read_size(config, "hidden_size")
    num_q_heads = read_size(config, "num_attention_heads")
    rope, max_position = read_rope(config)
    return {
        "vocab_size": read_size(config, "vocab_size"),
        "hidden_size": hidden_size,
        "mlp_size": read_size(config, "intermediate_size"),
        "num_layers": read_size(config, "num_hidden_layers"),
        "num_q_heads": num_q_heads,
        "num_kv_heads": read_size(config, "num_key_value_heads", num_q_heads),
        "head_dim": read_size(config, "head_dim", hidden_size // num_q_heads),
        "max_position": max_position,
        "rope": rope,
        "rms_norm_eps": config.get("rms_norm_eps", 1e-6),
        "tied_embeddings": read_switch(config, "tie_word_embeddings"),
        "dtype": config.get("dtype") or config.get("torch_dtype") or "float32",
        **_dual_chunk(config),
    }


def read_attention_bias(config: Fields) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), read_switch(config, "attention_bias"))


def read_experts(config: Fields, **settings: Any) -> ExpertConfig:
    return ExpertConfig(
        num_experts=read_size(config, _key_of_experts(config) or "num_experts"),
        top_k=read_size(config, "num_experts_per_tok"),
        **settings,
    )


def _key_of_experts(config: Fields) -> str | None:
    return next((key for key in _EXPERT_COUNTS if config.get(key)), None)


def _check_architectures(config: Fields, *endings: str) -> None:
    for name in config.get("architectures") or ():
        if not str(name).endswith(endings):
            raise ValueError(
                f"architecture {name} is not supported; use a ...{endings[0]} checkpoint"
            )


def _refuse_unsupported(config: Fields) -> None:
    _check_architectures(config, "ForCausalLM")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"hidden_act={config['hidden_act']!r} is not supported; only silu is")
    for key in ("use_mrope", "rope_interleaved", "attn_logit_softcapping"):
        if config.get(key):
            raise ValueError(f"{key}={config[key]!r} is not supported")


def rope_fields(config: Fields) -> dict[str, Any]:
    """Model cards tell users to add `rope_scaling` to a config, so that block has the last word."""
    current, legacy = read_section(config, "rope_parameters"), read_section(config, "rope_scaling")
    named = legacy or current
    kind = named.get("rope_type", named.get("type", "default"))
    # Multimodal RoPE gives text one position on all of its axes.
    kind = "default" if kind == "mrope" and "mrope_section" in named else kind
    fields = current | legacy | {"rope_type": kind}
    return {key: value for key, value in fields.items() if key != "type"}


def rope_setting(config: Fields, key: str) -> Any:
    """One that may also stand beside the RoPE section."""
    return rope_fields(config).get(key, config.get(key))


def _check_rope(config: Fields, own_keys: tuple[str, ...]) -> None:
    kind = (fields := rope_fields(config))["rope_type"]
    if not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise ValueError(f"rope_type={kind!r} is not supported; use one of {', '.join(_ROPE_KEYS)}")
    refuse_unknown(
        f"the config's {kind} RoPE", fields, _ANY_ROPE_KEYS + _ROPE_KEYS[kind] + own_keys
    )
    key = "partial_rotary_factor"
    if key not in own_keys and (partial := rope_setting(config, key)) not in (None, 1):
        raise ValueError(
            f"{key}={partial!r} is not supported for {config['model_type']}; only 1 is"
        )


def read_rope(config: Fields) -> tuple[Rope, int]:
    """The rotation, and the longest sequence that it is meant for."""
    kind = (fields := rope_fields(config))["rope_type"]
    theta: Any = fields.get("rope_theta", config.get("rope_theta", 10000.0))
    length = read_size(config, "max_position_embeddings")
    if kind == "default":
        return Rope(theta), length

    def number(key: str, default: float | None = None) -> float:
        return real_number(f"{kind} RoPE: {key}", fields.get(key, default))

    trained = read_size(fields, "original_max_position_embeddings", length)
    if kind != "linear":  # As in Transformers, a value at the top level comes first.
        trained = read_size(config, "original_max_position_embeddings", trained)
    if kind == "linear":
        stretched = max(length, int(trained * number("factor")))
        return Rope(theta, scaling=LinearScaling(factor=number("factor"))), stretched
    if kind == "llama3":
        numbers = {key: number(key) for key in _ROPE_KEYS[kind]}
        return Rope(theta, scaling=Llama3Scaling(original_max_position=trained, **numbers)), length

    factor = number("factor", length / trained)
    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        gain = (1 + growth * number("mscale")) / (1 + growth * number("mscale_all_dim"))
    scaling = YarnScaling(
        factor=factor,
        original_max_position=trained,
        gain=number("attention_factor", gain) * number("attn_factor", 1),
        beta_fast=number("beta_fast", 32),
        beta_slow=number("beta_slow", 1),
        truncate=bool(fields.get("truncate", True)),
    )
    return Rope(theta, scaling=scaling), max(length, int(trained * factor))


def read_layer_types(config: Fields, other: str) -> list[str] | None:
    """Each is full_attention or `other`."""
    kinds, num_layers = config.get("layer_types"), read_size(config, "num_hidden_layers")
    if kinds is not None and (not isinstance(kinds, list) or len(kinds) != num_layers):
        raise ValueError(f"layer_types must list one type for each of the {num_layers} layers")
    for kind in kinds or ():
        if kind not in ("full_attention", other):
            raise ValueError(f"layer type {kind!r} is not supported; use full_attention or {other}")
    return kinds


def read_windows(
    config: Fields, window: int | None, windowed: Container[int] | None = None
) -> tuple[int | None, ...]:
    """`window` for the layers that `layer_types` names, or else for those `windowed`, or all."""
    num_layers = read_size(config, "num_hidden_layers")
    windowed = range(num_layers) if windowed is None else windowed
    if (kinds := read_layer_types(config, "sliding_attention")) is None:
        return tuple(window if layer in windowed else None for layer in range(num_layers))
    if window is None and "sliding_attention" in kinds:
        raise ValueError(
            "layer_types has sliding_attention, but no window is in force; "
            "set sliding_window, and for Qwen use_sliding_window"
        )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _dual_chunk(config: Fields) -> dict[str, Any]:
    if not (fields := read_section(config, DUAL_CHUNK)):
        return {}
    refuse_unknown(DUAL_CHUNK, fields, _DUAL_CHUNK_KEYS)
    if (last_q := fields.get("sparse_attention_last_q", 64)) != 64:
        raise ValueError(f"sparse_attention_last_q={last_q!r} is not supported; only 64 is")
    enabled = "sparse_attention_enabled"
    return {
        "dual_chunk": DualChunk(
            fields.get("chunk_size", 8192),
            fields.get("local_size", 1024),
            fields.get("original_max_position_embeddings", 0),
        ),
        "sparse_enabled": read_switch(fields, enabled) if enabled in fields else None,
        "sparse_threshold": fields.get("sparse_attention_threshold", 32768),
    }
