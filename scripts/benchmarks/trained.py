"""Times the first token of a trained model on 256K tokens of the long text, under each pattern."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timing
import workloads
from timing import Row, medians

import lcattn
from lcattn.checkpoints.hub import DEFAULT_MODEL

LENGTH = 2**18
PATTERNS = ("dense", "adaptive:0.91", "adaptive", "vertical-slash")


def prefill(model: str) -> Iterator[Row]:
    llm = lcattn.LLM(model, dual_chunk="6144,1024", max_model_len=LENGTH + 1, progress=False)
    prompt, results = llm.tokenizer.encode(workloads.long_text())[:LENGTH], {}

    def first_token(pattern: str) -> None:
        llm.clear_cache()
        (results[pattern],) = llm.generate(prompt, lcattn.SamplingParams(max_tokens=1), pattern)

    times = medians({name: functools.partial(first_token, name) for name in PATTERNS}, 2)
    for name, seconds in times.items():
        speedup, density = times["dense"] / seconds, results[name].density
        yield {"work": f"256K, {name}", "s": seconds, "speedup": speedup, "density": density}


if __name__ == "__main__":
    cases = {"prefill": lambda: prefill(arguments.model)}
    parser = timing.parser_for(__doc__, cases)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder that holds SmolLM2")
    parser.add_argument("--save-text", type=Path, help="only write the long text to this file")
    arguments: Any = parser.parse_args()
    if arguments.save_text is None:
        timing.report(cases, list(cases), arguments.json)
    else:
        arguments.save_text.write_text(workloads.long_text(), encoding="utf-8")
