"""Flax NNX modules for Qwen-, Mistral- and Llama-style decoders."""

if __name__ != "lcattn.models":  # A second name would load every class twice.
    raise ImportError(f"import this package as lcattn.models, not as {__name__}")

from lcattn.models.attention import Attention
from lcattn.models.config import ModelConfig
from lcattn.models.decoder import Decoder

__all__ = ["Attention", "Decoder", "ModelConfig"]
