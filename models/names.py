"""What a decoder calls its matrices, and what Hugging Face's checkpoints call them."""

from collections.abc import Iterator
from typing import Protocol

from lcattn.models.families.hf_config import Family
from lcattn.models.variants import (
    DeltaNetConfig,
    ExpertConfig,
    IndexerConfig,
    LatentConfig,
    NgramConfig,
    StreamConfig,
)

HEAD = "lm_head"
WRAPPED_PREFIXES = ("model.language_model.", "language_model.model.")
VISION = tuple(
    f"{x}{y}." for x in ("", "model.") for y in ("visual", "vision_tower", "multi_modal_projector")
)
STREAM_MATRICES = ("input_mix_weight_down", "input_mix_weight_up", "block_inject_weight")
MLP_MATRICES = ("gate_proj", "up_proj", "down_proj")


class Architecture(Protocol):
    """The fields of `ModelConfig` that decide which matrices there are."""

    @property
    def tied_embeddings(self) -> bool: ...

    @property
    def num_layers(self) -> int: ...

    @property
    def experts(self) -> ExpertConfig | None: ...

    @property
    def latent(self) -> LatentConfig | None: ...
    @property
    def recurrent(self) -> DeltaNetConfig | None: ...
    @property
    def streams(self) -> StreamConfig | None: ...
    @property
    def indexer(self) -> IndexerConfig | None: ...
    @property
    def ngrams(self) -> NgramConfig | None: ...
    @property
    def family(self) -> Family | None: ...


def has_experts(config: Architecture, layer: int) -> bool:
    return config.experts is not None and layer not in config.experts.dense_layers


def is_recurrent(config: Architecture, layer: int) -> bool:
    return config.recurrent is not None and layer in config.recurrent.layers


def has_ngrams(config: Architecture, layer: int) -> bool:
    return config.ngrams is not None and layer in config.ngrams.layers


def stays_exact(module: str) -> bool:
    """Whether quantizing at load passes a matrix over.

    Those are the head, the ones that gate or select, and that of q, k and v, which for its size
    costs the most answers.
    """
    gates = ("in_proj_a", "in_proj_b", "in_proj_ba", "index_qk_proj", "key_proj", *STREAM_MATRICES)
    return module == HEAD or module.endswith(("qkv_proj", *gates))


def linear_modules(config: Architecture) -> Iterator[str]:
    """The paths of the matrices that may be quantized, as in `layers.0.mlp.up_proj`."""
    attention = ["qkv_proj", "o_proj"]
    if config.latent is not None:
        queries = ["q_a_proj", "q_b_proj"] if config.latent.q_rank else ["q_proj"]
        attention = [*queries, "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    attention += ["indexer.index_qk_proj"] * (config.indexer is not None)
    mixture = ["mlp.experts"]
    if config.experts is not None and config.experts.shared_width:
        mixture.append("mlp.shared_experts")
    for layer in range(config.num_layers):
        if config.recurrent is not None and is_recurrent(config, layer):
            names = [*config.recurrent.inputs, "out_proj"]
            yield from (f"layers.{layer}.linear_attn.{name}" for name in names)
        else:
            yield from (f"layers.{layer}.self_attn.{name}" for name in attention)
        for mlp in mixture if has_experts(config, layer) else ["mlp"]:
            yield from (f"layers.{layer}.{mlp}.{name}" for name in MLP_MATRICES)
        for part in ("attn", "mlp") if config.streams else ():
            yield from (f"layers.{layer}.{part}_hyper_connection.{x}" for x in STREAM_MATRICES)
        if has_ngrams(config, layer):
            yield from (f"layers.{layer}.ple.{name}" for name in ("key_proj", "value_proj"))
    if config.streams is not None:
        yield from (f"hyper_connection_mixer.{name}" for name in STREAM_MATRICES[:2])
    if not config.tied_embeddings:
        yield HEAD


def without_wrapper(name: str) -> str:
    """A tensor's name in a model that takes images too, as a model of text alone has it."""
    for prefix in WRAPPED_PREFIXES:
        if name.startswith(prefix):
            return f"model.{name.removeprefix(prefix)}"
    return name.removeprefix("language_model.")


def with_wrapper(name: str, prefix: str) -> str:
    """The inverse, for one of `WRAPPED_PREFIXES`."""
    if name.startswith(HEAD):
        return prefix.removesuffix("model.") + name if prefix.startswith("language") else name
    return prefix + name.removeprefix("model.") if name.startswith("model.") else name


def is_stacked(path: str) -> bool:
    """Whether a module or parameter has an axis of experts, where checkpoints have many tensors."""
    return ".experts." in path


def checkpoint_names(path: str, config: Architecture) -> list[str]:
    """Hugging Face's names for the parts of a module or parameter."""
    paths = [path if path.startswith(HEAD) else f"model.{path}"]
    if "qkv_proj" in path and not path.endswith("groups"):  # q, k and v have one order of columns.
        paths = [paths[0].replace("qkv", x) for x in "qkv"]
    elif is_stacked(path) and config.experts is not None:
        count = config.experts.num_experts
        paths = [paths[0].replace(".experts.", f".experts.{n}.") for n in range(count)]
    if config.family is None:
        return paths
    words = config.family.names
    return [".".join(words.get(word, word) for word in x.split(".")) for x in paths]
