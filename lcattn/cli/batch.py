"""`lcattn batch`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from lcattn import distributed
from lcattn.batch.api import run_batch
from lcattn.cli import options


def batch(
    *,
    input: Annotated[Path, Option(help="JSON lines, plain or OpenAI's; - for standard input.")],
    output: Annotated[Path, Option(help="The file to append results to. A rerun resumes it.")],
    keep_field: Annotated[
        list[str] | None, Option(help="A field of your own to copy to the result; repeatable.")
    ] = None,
    raw: options.Raw = False,
    chat: options.Chat,
    parsers: options.Parsers,
    model: options.Model,
    attention: options.Attention,
    cache: options.Cache,
    sampling: options.Sampling,
    deterministic: options.Deterministic = False,
    processes: options.Hosts,
) -> None:
    """Answer many requests. The exit status is 1 if any of them failed."""
    params = sampling.params()
    chosen = model.options(pattern=attention.pattern(), deterministic=deterministic, **vars(cache))
    arguments = vars(chosen) | chat.arguments() | vars(parsers)
    processes.join()
    summary = run_batch(
        input, output, model.model, params, raw=raw, keep_fields=keep_field or (), **arguments
    )
    if distributed.is_first():
        print(summary, flush=True)
        if summary.failed:
            print(f'Each failure has its cause under "error" in {output}', file=sys.stderr)
    if summary.failed:
        raise typer.Exit(1)
