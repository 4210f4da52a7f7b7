"""`lcattn convert`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lcattn.attn.patterns import load_patterns
from lcattn.checkpoints import saving
from lcattn.cli import options
from lcattn.files import check_writable


def convert(
    *,
    output: Annotated[Path, Option(help="A new folder to write.")],
    patterns: Annotated[Path | None, Option(help="A pattern file to ship with the model.")] = None,
    format: Annotated[str, Option(help="orbax, or safetensors for Transformers.")] = "orbax",
    source: options.Source,
) -> None:
    """Write a self-contained checkpoint. It needs no GPU, and holds a part of it at a time."""
    saving.check_target(output, format)
    check_writable(output)
    checkpoint = source.open().as_stored(progress=True)
    config = source.config_of(checkpoint)
    if (shipped := None if patterns is None else load_patterns(patterns)) is not None:
        shipped.check_model(config.num_layers, config.num_q_heads)
    read = checkpoint.reader(config, progress=True)
    saving.save(
        output,
        format,
        read,
        config,
        checkpoint=checkpoint,
        patterns=shipped,
        adapters=checkpoint.lora_modules(config),
        progress=True,
    )
    print(f"Wrote {output}; use it with --model {output}", file=sys.stderr)
