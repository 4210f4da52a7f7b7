"""Attention patterns: which keys a query sees. Each family has a file."""

from lcattn.attn.patterns.adaptive import Adaptive
from lcattn.attn.patterns.bands import AShape, SlidingWindow
from lcattn.attn.patterns.base import Dense, ModelPattern, Pattern
from lcattn.attn.patterns.block_sparse import Blocks, BlockSparse
from lcattn.attn.patterns.custom.hook import Band
from lcattn.attn.patterns.mixed import Mixed
from lcattn.attn.patterns.pattern_set import PatternSet, load_patterns
from lcattn.attn.patterns.query_blocks import QueryBlocks
from lcattn.attn.patterns.vertical_slash import Lines, VerticalSlash

__all__ = [
    "AShape",
    "Adaptive",
    "Band",
    "BlockSparse",
    "Blocks",
    "Dense",
    "Lines",
    "Mixed",
    "ModelPattern",
    "Pattern",
    "PatternSet",
    "QueryBlocks",
    "SlidingWindow",
    "VerticalSlash",
    "load_patterns",
]
