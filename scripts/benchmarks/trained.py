"""SmolLM3-3B's answers and time to the first token under each setting, against dense attention."""

import argparse
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import workloads

import lcattn
from lcattn.analysis import ruler
from lcattn.analysis.haystack import Haystack
from lcattn.analysis.ruler_tasks import MANY_QUESTIONS
from lcattn.engine.config import EngineArgs
from lcattn.engine.engine import Engine
from lcattn.engine.runner.programs import ASYNC_DISPATCH_VARIABLE
from lcattn.files import read_text

COMMON: dict[str, Any] = {"speculation": "off", "host_cache_gib": 0}
OPTIONS: dict[str, dict[str, Any]] = {
    "fp8-attention": {"attention_dtype": "fp8"},
    "fp8-weights": {"quantization": "fp8"},
    "fp8-cache": {"kv_cache_dtype": "fp8"},
    "short-steps": {"prefill_step": 4096},  # Dense, it shows what rounding alone changes.
}
FP8 = [name for name in OPTIONS if name.startswith("fp8")]
SETTINGS = [
    *("adaptive", "vertical-slash", "block-sparse"),
    f"adaptive:{workloads.IMPOSED.recall},{workloads.IMPOSED.max_density}",
    *(f"dense+{name}" for name in OPTIONS),
    "+".join(["adaptive", *FP8]),
]


def parsed(setting: str) -> tuple[str, dict[str, Any]]:
    """Its pattern, and the options of its engine."""
    pattern, *names = setting.split("+")
    if unknown := [name for name in names if name not in OPTIONS]:
        raise ValueError(f"unknown option {unknown[0]!r} in {setting!r}; use {', '.join(OPTIONS)}")
    return pattern, {key: x for name in names for key, x in OPTIONS[name].items()}


def settings(folder: Path, length: int, names: Sequence[str]) -> Iterator[ruler.Setting]:
    """One engine is loaded at a time."""
    for options, alike in itertools.groupby(names, lambda name: parsed(name)[1]):
        engine = lcattn.LLM(folder, max_model_len=length, **COMMON, **options)._engine
        for name in alike:
            yield ruler.Setting(name, engine, engine.processor.policy(parsed(name)[0]))
        engine.unload()


def run(folder: Path, arguments: argparse.Namespace) -> None:
    """Saves after each setting, since each takes minutes."""
    names, length = list(dict.fromkeys(["dense", *arguments.settings])), arguments.length
    processor = Engine(folder, EngineArgs(progress=False)).processor
    for name in names:  # A bad one is refused before any runs.
        processor.policy(parsed(name)[0])
    work = ruler.Workload.checked(arguments.tasks, length, arguments.trials, arguments.questions)
    haystack = Haystack(processor.prompts, read_text(arguments.text), length, arguments.seed)
    for results in ruler.run_each(settings(folder, length, names), haystack, work):
        found = ruler.Evaluation({"model": "SmolLM3-3B"} | results)
        found.save(arguments.output)
    print(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder that holds SmolLM3-3B")
    parser.add_argument("text", type=Path, help="the text that the documents are made from")
    parser.add_argument("output", type=Path, help="a folder for ruler.json")
    parser.add_argument("--length", type=int, default=60_000)
    parser.add_argument("--trials", type=int, default=3, help="the documents of each task")
    parser.add_argument("--questions", type=int, default=48, help="on each document")
    parser.add_argument("--seed", type=int, default=300)
    parser.add_argument("--tasks", nargs="+", default=list(MANY_QUESTIONS))
    parser.add_argument(
        "--settings",
        nargs="+",
        default=SETTINGS,
        help=f"each a pattern as `--attention` takes it, and any of +{', +'.join(OPTIONS)}",
    )
    arguments = parser.parse_args()
    os.environ.setdefault(ASYNC_DISPATCH_VARIABLE, "1")  # as the commands do
    with workloads.smollm3(arguments.model, arguments.length) as folder:
        run(folder, arguments)


if __name__ == "__main__":
    main()
