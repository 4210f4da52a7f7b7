"""Tokens a second with each proposer against none, for SmolLM3-3B on real text."""

import argparse
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timing
import vllm_peer
import workloads
from timing import Row

import lcattn
from lcattn.analysis.haystack import Haystack

NEW_TOKENS = 512
SUMMARIZE = "Summarize the text above in detail, in about 500 words."
NGRAMS = {
    "method": "ngram",
    "num_speculative_tokens": 15,
    "prompt_lookup_min": 3,
    "prompt_lookup_max": 8,
}


class Work(NamedTuple):
    question: str
    length: int
    documents: int = 1
    temperature: float = 0.7
    quotes: bool = False  # If so, the answer is begun with words from the document's middle.


WORKS = {
    "quote": Work(
        "Copy out the rest of the text above, word for word, from here:",
        60_000,
        temperature=0,
        quotes=True,
    ),
    "long": Work(SUMMARIZE, 120_000),
    "eight": Work(SUMMARIZE, 60_000, documents=8),
    "chat": Work("Tell me a story about a lighthouse keeper.", 0),
}


def prompts_for(llm: lcattn.LLM, work: Work) -> Iterator[np.ndarray]:
    tokenizer, haystack = llm.tokenizer, Haystack(llm._prompts, "", 0, 0)
    ids = tokenizer.encode(workloads.long_text(6 * work.length * work.documents))
    for n in range(work.documents):
        document = ids[n * work.length :][: work.length]
        start = tokenizer.decode(document[work.length // 2 :][: 32 * work.quotes])
        yield haystack.ask(tokenizer.decode(document), f"{work.question} {start}".strip(), start)


def timed(llm: lcattn.LLM, prompts: Sequence[np.ndarray], work: Work) -> Row:
    """Leaves out the time to the first token. The documents are cached by the first call."""
    params = lcattn.SamplingParams(max_tokens=NEW_TOKENS, temperature=work.temperature, seed=0)
    seconds = []
    for own in (dataclasses.replace(params, max_tokens=1), params):
        started = time.perf_counter()
        results = llm.generate(list(prompts), own)
        seconds.append(time.perf_counter() - started)
    answers = [x.token_ids for x in results]
    runs = [[tuple(x[n : n + 8]) for n in range(len(x) - 7)] for x in answers]
    return {
        "tokens/s": sum(len(x) - 1 for x in answers) / (seconds[1] - seconds[0]),
        "tokens": sum(map(len, answers)),
        "drafts": sum(x.draft_tokens for x in results),
        "accepted": sum(x.accepted_tokens for x in results),
        "repeated_8_grams": 1 - sum(len(set(x)) for x in runs) / sum(map(len, runs)),
    }


def case(name: str) -> Iterator[Row]:
    work, rates = WORKS[name], {}
    longest = work.length + 2 * NEW_TOKENS
    with workloads.smollm3(arguments.model, longest) as folder, contextlib.ExitStack() as stack:
        if has_peer := work.quotes and arguments.vllm_python:
            options = {"max_model_len": longest, "max_num_seqs": 4, "speculative_config": NGRAMS}
            peer = stack.enter_context(
                vllm_peer.started(arguments.vllm_python, folder, 6, **options)
            )
        model: Path | lcattn.models.Decoder = folder
        for proposer in ("off", *arguments.proposers):
            llm = lcattn.LLM(model, speculation=proposer, max_model_len=longest, progress=False)
            model, prompts = llm.model, list(prompts_for(llm, work))
            _, row = (timed(llm, prompts, work) for _ in range(2))  # The first turn compiles.
            rates[proposer] = row["tokens/s"]
            yield {"work": f"{name}, {proposer}", "speedup": rates[proposer] / rates["off"]} | row
            llm._engine.unload()
        if has_peer:
            params = {"max_tokens": row["tokens"], "temperature": 0}
            _, theirs = (peer.generate(prompts, [params], is_cold=False) for _ in range(2))
            rate = (row["tokens"] - 1) / (theirs.seconds - theirs.first_tokens)
            yield {"work": f"{name}, vLLM {peer.version}", "tokens/s": rate}


if __name__ == "__main__":
    cases = {name: lambda name=name: case(name) for name in WORKS}
    parser = timing.parser_for(__doc__, cases)
    parser.add_argument("--model", type=Path, required=True, help="a folder that holds SmolLM3-3B")
    parser.add_argument("--proposers", nargs="+", default=["auto"])
    parser.add_argument("--vllm-python", help="a Python that has vLLM, to quote beside it")
    arguments: argparse.Namespace = parser.parse_args()
    timing.report(cases, arguments.cases or list(cases), arguments.json)
