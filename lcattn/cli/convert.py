"""`lcattn convert`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lcattn.attn.patterns import load_patterns
from lcattn.checkpoints import orbax_folder
from lcattn.checkpoints.checkpoint import companions
from lcattn.cli import options
from lcattn.files import check_writable


def convert(
    *,
    output: Annotated[Path, Option(help="A new folder to write.")],
    patterns: Annotated[Path | None, Option(help="A pattern file to ship with the model.")] = None,
    source: options.Source,
) -> None:
    """Write a self-contained Orbax checkpoint. It needs no GPU, and holds one layer at a time."""
    orbax_folder.check_target(output)
    check_writable(output)
    checkpoint = source.open().as_stored(progress=True)
    config = source.config_of(checkpoint)
    if (shipped := None if patterns is None else load_patterns(patterns)) is not None:
        shipped.check_model(config.num_layers, config.num_q_heads)
    files = companions(checkpoint, config, shipped)
    read = checkpoint.reader(config, progress=True)
    orbax_folder.write(output, read, config, files, progress=True)
    print(f"Wrote {output}; use it with --model {output}", file=sys.stderr)
