"""`lcattn generate`."""

import sys
import time
import zlib
from pathlib import Path
from typing import Annotated

import jax
from typer import Option

from lcattn.cli import options
from lcattn.files import read_text
from lcattn.generation import hosts
from lcattn.generation.runner import Runner
from lcattn.generation.stream import Stream


def generate(
    *,
    prompt: Annotated[str | None, Option(help="The prompt.")] = None,
    prompt_file: Annotated[
        Path | None, Option(help="A text file with the prompt; - for standard input.")
    ] = None,
    raw: options.Raw = False,
    model: options.Model,
    attention: options.Attention,
    sampling: options.Sampling,
    deterministic: options.Deterministic = False,
    processes: options.Hosts,
) -> None:
    """Stream one answer. Sampling options left unset come from the checkpoint."""
    if (prompt is None) == (prompt_file is None):
        raise ValueError("give exactly one of --prompt TEXT and --prompt-file FILE")
    params, pattern = sampling.params(), attention.pattern()
    processes.join()
    text = hosts.on_first(lambda: prompt if prompt_file is None else read_text(prompt_file))
    runner = Runner(model.model, model.options(pattern=pattern, deterministic=deterministic))
    request = runner.request(runner.prompts.question(text, raw), params)
    if jax.process_count() > 1:  # Describing the model reads from all of its files.
        job = [runner.describe(), repr(params), zlib.crc32(request.prompt.data)]
        hosts.check_same("options", job)
    runner.load(request.max_length)

    started, answer = time.perf_counter(), Stream(runner, request)
    for piece in answer:
        if hosts.is_first():
            print(piece, end="", flush=True)
    if hosts.is_first():
        result = answer.result
        ending = " (cut at --max-tokens)" if result.finish_reason == "length" else ""
        print(flush=True)
        print(
            f"{result.prompt_tokens:,} tokens in, {len(result.token_ids):,} out{ending}, "
            f"{time.perf_counter() - started:.1f} s; {result.pattern} at density "
            f"{result.density:.2f} on {result.backend}",
            file=sys.stderr,
        )
