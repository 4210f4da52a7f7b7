"""Flax NNX modules for Qwen-, Mistral- and Llama-style decoders."""

if __name__ != "lcattn.models":  # A second name would load every class twice.
    raise ImportError(f"import this package as lcattn.models, not as {__name__}")

from lcattn.models.config import ModelConfig
from lcattn.models.decoder import Decoder
from lcattn.models.families.registry import register_family
from lcattn.models.layers.attention import Attention
from lcattn.models.layers.decoder_layer import DecoderLayer
from lcattn.models.layers.mlp import MLP
from lcattn.models.layers.norm import RMSNorm

__all__ = [
    "MLP",
    "Attention",
    "Decoder",
    "DecoderLayer",
    "ModelConfig",
    "RMSNorm",
    "register_family",
]
