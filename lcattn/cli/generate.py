"""`lcattn generate`."""

import datetime
import json
import sys
import time
import zlib
from pathlib import Path
from typing import Annotated

import jax
from typer import Option

from lcattn import distributed
from lcattn.checkpoints.text.chat_template import ChatOptions
from lcattn.checkpoints.text.tokenizer import Tokenizer
from lcattn.cli import options
from lcattn.engine.engine import Engine
from lcattn.engine.frontend.calls import Stream
from lcattn.engine.frontend.params import Result
from lcattn.files import read_text


def generate(
    *,
    model_tag: options.ModelTag = None,
    context_file: Annotated[
        Path | None, Option(help="A document to put before the prompt.")
    ] = None,
    prompt: Annotated[str | None, Option(help="The prompt.")] = None,
    prompt_file: Annotated[
        Path | None, Option(help="A text file with the prompt; - for standard input.")
    ] = None,
    raw: options.Raw = False,
    chat: options.Chat,
    model: options.Model,
    attention: options.Attention,
    sampling: options.Sampling,
    deterministic: options.Deterministic = False,
    processes: options.Hosts,
) -> None:
    """Stream one answer. Sampling options left unset come from the checkpoint."""
    if (prompt is None) == (prompt_file is None):
        raise ValueError(
            "give exactly one of --prompt TEXT and --prompt-file FILE; "
            "a document to ask about goes in --context-file"
        )
    params, pattern = sampling.params(), attention.pattern()
    arguments = chat.arguments()
    processes.join()
    text = distributed.on_first(lambda: prompt if prompt_file is None else read_text(prompt_file))
    engine = Engine(
        model.name(model_tag), model.options(pattern=pattern, deterministic=deterministic)
    )
    processor = engine.processor
    tokenizer = processor.prompts.tokenizer("generate")
    now = datetime.datetime.fromtimestamp(distributed.on_first(time.time))
    if context_file is not None and text:
        document = distributed.on_first(lambda: read_text(context_file))
        if not document.strip():
            raise ValueError(f"--context-file {context_file} is empty; give a file with some text")
        text = f"{processor.prompts.document(document, chat.allow_special_tokens)}\n\n{text}"
    ids = processor.prompts.question(text, raw, ChatOptions(**arguments, now=now))
    samples = processor.to_generate(ids, params, is_chat=processor.prompts.can_chat and not raw)
    if jax.process_count() > 1:  # Describing the model reads from all of its files.
        distributed.check_same(
            "options", [processor.describe(), repr(params), zlib.crc32(ids.data)]
        )
    engine.load(samples[0].max_length)

    started, answer = time.perf_counter(), Stream(engine, samples)
    for piece in answer:
        if distributed.is_first():
            print(piece, end="", flush=True)
    if distributed.is_first():
        _print_the_rest(answer.result, tokenizer, time.perf_counter() - started)


def _print_the_rest(result: Result, tokenizer: Tokenizer, seconds: float) -> None:
    for number, sample in enumerate(result.samples, 1):
        print("" if number == 1 else f"\n--- Sample {number} ---\n{sample.text}", flush=True)
        if sample.logprobs is not None:
            _print_logprobs(sample, tokenizer)
    generated = sum(len(sample.token_ids) for sample in result.samples)
    estimate = result.estimated_recall
    recall = "" if estimate is None else f" and an estimated recall of {estimate:.2f}"
    was_cut = any(sample.finish_reason == "length" for sample in result.samples)
    print(
        f"{result.prompt_tokens:,} tokens in, {generated:,} out"
        f"{' (cut at --max-tokens)' if was_cut else ''}, {seconds:.1f} s; "
        f"{result.pattern} at density {result.density:.2f}{recall} on {result.backend}",
        file=sys.stderr,
    )


def _print_logprobs(sample: Result, tokenizer: Tokenizer) -> None:
    """A line for each token: itself, and then the likeliest ones, with tabs between."""

    def cell(token: int, logprob: float) -> str:
        text = tokenizer.token_bytes(token).decode(errors="replace")
        return f"{json.dumps(text, ensure_ascii=False)} {logprob:.3f}"

    assert sample.logprobs is not None and sample.top_logprobs is not None
    print()
    for token, own, top in zip(sample.token_ids, sample.logprobs, sample.top_logprobs, strict=True):
        print(cell(token, own), *(cell(*other) for other in top.items()), sep="\t", flush=True)
