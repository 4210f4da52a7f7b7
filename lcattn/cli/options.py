"""The options that commands share."""

from pathlib import Path
from typing import Annotated

import typer

from lcattn.attn.pattern_files import PatternSet, load_patterns

Model = Annotated[str, typer.Option("--model", help="A hub id or a Hugging Face folder.")]
Dtype = Annotated[
    str, typer.Option("--dtype", help="auto (the checkpoint's), bfloat16, float16 or float32.")
]
Attention = Annotated[
    str,
    typer.Option(
        "--attention",
        help="auto, dense, adaptive, vertical-slash, block-sparse, a-shape or sliding-window, "
        "with any arguments after a colon, as in adaptive:0.9 or sliding-window:4096,4.",
    ),
]
Patterns = Annotated[
    Path | None, typer.Option("--patterns", help="A per-head pattern file, in MInference's format.")
]
DualChunk = Annotated[
    str,
    typer.Option("--dual-chunk", help="CHUNK,LOCAL to read past the trained length; auto or off."),
]
MaxModelLen = Annotated[
    int | None, typer.Option("--max-model-len", help="The most tokens in a prompt and its answer.")
]
PrefillStep = Annotated[
    int | None,
    typer.Option(
        "--prefill-step", help="Prompt tokens per step; by default, what suits the memory."
    ),
]


def pattern(attention: str, patterns: Path | None) -> str | PatternSet:
    """What --attention and --patterns together ask for."""
    if patterns is None:
        return attention
    if attention != "auto":
        raise ValueError(f"--attention {attention} and --patterns both name a pattern; give one")
    return load_patterns(patterns)
