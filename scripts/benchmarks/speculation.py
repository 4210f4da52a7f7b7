"""Tokens a second with each proposer against none, for a trained model on real text."""

import argparse
import time
from collections.abc import Iterator

import timing
import workloads
from timing import Row

import lcattn

QUOTE = "Copy out the first ten paragraphs of the text above, word for word."
SUMMARIZE = "Summarize the text above in about 300 words."
CHAT = "Tell me a story about a lighthouse keeper."


def case(work: str, question: str, length: int, count: int, temperature: float) -> Iterator[Row]:
    """The documents are cached by a first turn, which also compiles."""
    plain, rates = lcattn.LLM(arguments.model, speculation="off", progress=False), {}
    ids = plain.tokenizer.encode(workloads.long_text(5 * length * count))
    documents = (plain.tokenizer.decode(ids[n * length :][:length]) for n in range(count))
    chats = [[{"role": "user", "content": f"{x}\n\n{question}".strip()}] for x in documents]
    params = lcattn.SamplingParams(max_tokens=384, temperature=temperature, seed=0)
    model = plain.model
    del plain
    for name in ("off", *arguments.proposers):
        llm = lcattn.LLM(model, speculation=name, progress=False)
        for _ in range(2):
            started = time.perf_counter()
            results = llm.chat(chats, params, chat_template_kwargs={"enable_thinking": False})
        answers = [x.token_ids for x in results]
        rates[name] = sum(map(len, answers)) / (time.perf_counter() - started)
        runs = [tuple(x[n : n + 8]) for x in answers for n in range(len(x) - 7)]
        yield {
            "work": f"{work}, {name}",
            "tokens/s": rates[name],
            "speedup": rates[name] / rates["off"],
            "drafts": sum(x.draft_tokens for x in results),
            "accepted": sum(x.accepted_tokens for x in results),
            "repeated_8_grams": 1 - len(set(runs)) / max(len(runs), 1),
        }
        del llm


if __name__ == "__main__":
    cases = {
        "quote": lambda: case("quoting from 60K", QUOTE, 60_000, 1, 0),
        "long": lambda: case("summary of 120K", SUMMARIZE, 120_000, 1, 0.7),
        "eight": lambda: case("eight summaries of 60K", SUMMARIZE, 60_000, 8, 0.7),
        "chat": lambda: case("chat", CHAT, 0, 1, 0.7),
    }
    parser = timing.parser_for(__doc__, cases)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="with YaRN, for 120K")
    parser.add_argument("--proposers", nargs="+", default=["auto"])
    arguments: argparse.Namespace = parser.parse_args()
    timing.report(cases, arguments.cases or list(cases), arguments.json)
