"""`lcattn generate` and `lcattn chat`."""

import contextlib
import datetime
import json
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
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
from lcattn.engine.request import Request
from lcattn.files import read_text


def generate(
    *,
    model_tag: options.ModelTag = None,
    context_file: options.ContextFile = None,
    prompt: Annotated[str | None, Option(help="The prompt.")] = None,
    prompt_file: Annotated[
        Path | None, Option(help="A text file with the prompt; - for standard input.")
    ] = None,
    raw: options.Raw = False,
    chat: options.Chat,
    model: options.Model,
    attention: options.Attention,
    cache: options.Cache,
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
        model.name(model_tag),
        model.options(pattern=pattern, deterministic=deterministic, **vars(cache)),
    )
    processor = engine.processor
    processor.prompts.tokenizer("generate")
    now = datetime.datetime.fromtimestamp(distributed.on_first(time.time))
    if context_file is not None and text:
        text = (
            options.context_text(processor.prompts, context_file, chat.allow_special_tokens) + text
        )
    ids = processor.prompts.question(text, raw, ChatOptions(**arguments, now=now))
    samples = processor.to_generate(ids, params, is_chat=processor.prompts.can_chat and not raw)
    if jax.process_count() > 1:  # Describing the model reads from all of its files.
        distributed.check_same(
            "options", [processor.describe(), repr(params), zlib.crc32(ids.data)]
        )
    engine.load(samples[0].max_length)
    _answer(engine, samples)


def chat(
    *,
    model_tag: options.ModelTag = None,
    context_file: options.ContextFile = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    template: options.Chat,
    model: options.Model,
    attention: options.Attention,
    cache: options.Cache,
    sampling: options.Sampling,
    deterministic: options.Deterministic = False,
) -> None:
    """Talk with a model, a line for each turn. Ctrl-C stops an answer, and Ctrl-D leaves."""
    if (params := sampling.params()).n not in (None, 1):
        raise ValueError(
            f"--n {params.n} gives several answers, and a chat takes one; leave it out"
        )
    args = model.options(pattern=attention.pattern(), deterministic=deterministic, **vars(cache))
    engine = Engine(model.name(model_tag), args)
    processor, prompts = engine.processor, engine.processor.prompts
    # A template may write the time, and the prefix must not change.
    settings = ChatOptions(**template.arguments(), now=datetime.datetime.now())
    history = [] if system is None else [{"role": "system", "content": system}]
    before = ""
    if context_file is not None:
        before = options.context_text(prompts, context_file, template.allow_special_tokens)

    def requests_for(turn: dict[str, str]) -> list[Request]:
        return processor.to_generate(prompts.chat([*history, turn], settings), params, is_chat=True)

    first = requests_for({"role": "user", "content": f"{before}?"})  # Mistakes show before loading.
    engine.planner.check_fits(first[0].max_length)
    engine.load()
    for line in _lines():
        turn = {"role": "user", "content": before + line}
        try:
            history += [turn, {"role": "assistant", "content": _answer(engine, requests_for(turn))}]
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            print("\nStopped; this turn is left out.", file=sys.stderr)
        else:
            before = ""


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # Windows has none.
            import readline  # noqa: F401  # It lifts the terminal's limit on a line's length.
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _answer(engine: Engine, samples: Sequence[Request]) -> str:
    """Prints it as it comes, and returns its text."""
    started = time.perf_counter()
    with contextlib.closing(Stream(engine, samples)) as answer:
        for piece in answer:
            if distributed.is_first():
                print(piece, end="", flush=True)
    if distributed.is_first():
        tokenizer = engine.processor.prompts.tokenizer("text")
        _print_the_rest(answer.result, tokenizer, time.perf_counter() - started)
    return answer.result.text or ""


def _print_the_rest(result: Result, tokenizer: Tokenizer, seconds: float) -> None:
    for number, sample in enumerate(result.samples, 1):
        print("" if number == 1 else f"\n--- Sample {number} ---\n{sample.text}", flush=True)
        if sample.logprobs is not None:
            _print_logprobs(sample, tokenizer)
    generated = sum(len(sample.token_ids) for sample in result.samples)
    estimate = result.estimated_recall
    recall = "" if estimate is None else f" and an estimated recall of {estimate:.2f}"
    cached = f" ({result.cached_tokens:,} cached)" if result.cached_tokens else ""
    was_cut = any(sample.finish_reason == "length" for sample in result.samples)
    print(
        f"{result.prompt_tokens:,} tokens in{cached}, {generated:,} out"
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
