"""`lcattn generate`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from lcattn.attn.files import decode_text, read_text
from lcattn.checkpoints.checkpoint import DEFAULT_MODEL, Checkpoint
from lcattn.cli import options
from lcattn.generation.llm import LLM, describe, with_dtype
from lcattn.generation.memory import bucket
from lcattn.generation.params import Sampling, SamplingParams
from lcattn.generation.policy import Policy
from lcattn.generation.prompts import token_ids


def generate(
    prompt: Annotated[str | None, typer.Option(help="The prompt.")] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(help="A text file with the prompt; - for standard input.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, with no chat template.")
    ] = False,
    model: options.Model = DEFAULT_MODEL,
    dtype: options.Dtype = "auto",
    attention: options.Attention = "auto",
    patterns: options.Patterns = None,
    dual_chunk: options.DualChunk = "auto",
    max_model_len: options.MaxModelLen = None,
    prefill_step: options.PrefillStep = None,
    backend: Annotated[str, typer.Option(help="auto, pallas or xla.")] = "auto",
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to generate.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 picks the likeliest token.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much probability.")] = None,
    top_k: Annotated[
        int | None, typer.Option(help="Sample from this many tokens; 0 for all.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="Above 1 discourages repeats.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Fixes the random draws.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="A string that ends the answer; repeatable.")
    ] = None,
) -> None:
    """Stream one answer. Sampling options left unset come from the checkpoint."""
    text = _read_prompt(prompt, prompt_file)
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
    )
    pattern = options.pattern(attention, patterns)
    checkpoint = Checkpoint.open(model)
    if (tokenizer := checkpoint.tokenizer) is None:
        raise ValueError(
            f"{model} has no tokenizer.json; add one, or use lcattn.LLM with token ids"
        )
    as_chat = tokenizer.chat_template is not None and not raw
    encoded = (
        tokenizer.encode_chat([{"role": "user", "content": text}])
        if as_chat
        else tokenizer.encode(text)
    )
    ids = token_ids(encoded, checkpoint.config.vocab_size)

    # The prompt is measured against the model, and the cache sized for it, before any weight loads.
    config = with_dtype(checkpoint.config, dtype)
    policy = Policy.choose(config, pattern, dual_chunk, lambda: checkpoint.patterns)
    room = (max_model_len or policy.max_length) - len(ids)
    sampling = Sampling.from_generation_config(checkpoint.generation_config).for_request(
        params, room
    )
    length = len(ids) + sampling.max_tokens
    policy.check_length(length, describe(len(ids), sampling), max_model_len)
    if max_model_len is None:
        # Rounded up a little, so that prompts of a similar length reuse the compiled programs.
        grain = max(2048, bucket(length) // 64)
        max_model_len = min(-(-length // grain) * grain, policy.max_length)
    llm = LLM(
        checkpoint,  # type: ignore[arg-type]
        dtype=dtype,
        pattern=pattern,
        dual_chunk=dual_chunk,
        max_model_len=max_model_len,
        prefill_step=prefill_step,
        backend=backend,
    )
    started = time.perf_counter()
    answer = llm.stream(ids, params)
    for piece in answer:
        print(piece, end="", flush=True)
    print()
    result = answer.result
    ending = " (cut at --max-tokens)" if result.finish_reason == "length" else ""
    print(
        f"{result.prompt_tokens:,} tokens in, {len(result.token_ids):,} out{ending}, "
        f"{time.perf_counter() - started:.1f} s; {result.pattern} at density {result.density:.2f} "
        f"on {result.backend}",
        file=sys.stderr,
    )


def _read_prompt(prompt: str | None, prompt_file: Path | None) -> str:
    if (prompt is None) == (prompt_file is None):
        raise ValueError("give exactly one of --prompt TEXT and --prompt-file FILE")
    if prompt_file == Path("-"):
        prompt = decode_text(sys.stdin.buffer.read(), "standard input")
    elif prompt_file is not None:
        prompt = read_text(prompt_file.expanduser())
    if not prompt:
        raise ValueError("the prompt is empty; give some text")
    return prompt
