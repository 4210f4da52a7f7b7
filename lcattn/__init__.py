"""Long-context attention for JAX on GPUs. The names here and in `lcattn.models` are public."""

from lcattn import models
from lcattn.analysis.report import Analysis
from lcattn.analysis.ruler import Evaluation
from lcattn.attn.api import attention, attention_mask
from lcattn.attn.backends import choose_backend
from lcattn.attn.dot_product import dot_product_attention
from lcattn.attn.flax_attention import flax_attention
from lcattn.attn.merge import merge_states
from lcattn.attn.patterns import (
    Adaptive,
    AShape,
    Band,
    Blocks,
    BlockSparse,
    Dense,
    Lines,
    Mixed,
    Pattern,
    PatternSet,
    QueryBlocks,
    SlidingWindow,
    VerticalSlash,
    load_patterns,
)
from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.attn.positions.rope import Rope
from lcattn.attn.recurrent.api import gated_delta_rule
from lcattn.batch.api import run_batch
from lcattn.batch.summary import BatchSummary
from lcattn.engine.frontend.params import Result, SamplingParams
from lcattn.llm import LLM
from lcattn.version import __version__ as __version__

__all__ = [
    "LLM",
    "AShape",
    "Adaptive",
    "Analysis",
    "Band",
    "BatchSummary",
    "BlockSparse",
    "Blocks",
    "Dense",
    "DualChunk",
    "Evaluation",
    "Lines",
    "Mixed",
    "Pattern",
    "PatternSet",
    "QueryBlocks",
    "Result",
    "Rope",
    "SamplingParams",
    "SlidingWindow",
    "VerticalSlash",
    "attention",
    "attention_mask",
    "choose_backend",
    "dot_product_attention",
    "flax_attention",
    "gated_delta_rule",
    "load_patterns",
    "merge_states",
    "models",
    "run_batch",
]
