"""Llama, and SmolLM3, which leaves RoPE out of some layers."""

from typing import Any

from lcattn.models.families.hf_config import (
    Family,
    Fields,
    read_attention_bias,
    read_size,
    read_switch,
    read_windows,
)


def _llama(config: Fields) -> dict[str, Any]:
    return read_attention_bias(config) | {"mlp_bias": read_switch(config, "mlp_bias")}


def _smollm3(config: Fields) -> dict[str, Any]:
    window = config["sliding_window"] if read_switch(config, "use_sliding_window") else None
    layers = _no_rope_layers(config)
    return _llama(config) | {
        "no_rope_layers": layers,
        "windows": read_windows(config, window, layers),
    }


def _no_rope_layers(config: Fields) -> tuple[int, ...]:
    num_layers = read_size(config, "num_hidden_layers")
    if (rotates := config.get("no_rope_layers")) is None:  # Despite its name, 1 means RoPE.
        interval = read_size(config, "no_rope_layer_interval")
        return tuple(range(interval - 1, num_layers, interval))
    if (
        not isinstance(rotates, list)
        or len(rotates) < num_layers
        or any(x not in (0, 1) for x in rotates)
    ):
        raise ValueError(f"no_rope_layers must list 0 or 1 for each of the {num_layers} layers")
    return tuple(layer for layer in range(num_layers) if not rotates[layer])


_SMOLLM3 = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "sliding_window": None,
    "no_rope_layer_interval": 4,
}
FAMILIES = (
    Family("llama", _llama, {"max_position_embeddings": 2048}),
    Family("smollm3", _smollm3, _SMOLLM3),
)
