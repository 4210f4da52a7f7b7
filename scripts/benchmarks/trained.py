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
FP8: dict[str, Any] = {"attention_dtype": "fp8", "quantization": "fp8", "kv_cache_dtype": "fp8"}
SETTINGS: dict[str, tuple[Any, dict[str, Any]]] = {
    "dense": ("dense", {}),
    "adaptive": ("adaptive", {}),
    "vertical-slash": ("vertical-slash", {}),
    "block-sparse": ("block-sparse", {}),
    "imposed": (workloads.IMPOSED, {}),
    "fp8-attention": ("dense", {"attention_dtype": "fp8"}),
    "fp8-weights": ("dense", {"quantization": "fp8"}),
    "fp8-cache": ("dense", {"kv_cache_dtype": "fp8"}),
    "adaptive-in-fp8": ("adaptive", FP8),
}


def settings(folder: Path, length: int, names: Sequence[str]) -> Iterator[ruler.Setting]:
    """One engine is loaded at a time."""
    for options, alike in itertools.groupby(names, lambda name: SETTINGS[name][1]):
        engine = lcattn.LLM(folder, max_model_len=length, **COMMON, **options)._engine
        for name in alike:
            yield ruler.Setting(name, engine, engine.processor.policy(SETTINGS[name][0]))
        engine.unload()


def workload(folder: Path, arguments: argparse.Namespace) -> tuple[Haystack, ruler.Workload]:
    prompts = Engine(folder, EngineArgs(progress=False)).processor.prompts
    work = ruler.Workload.checked(
        list(MANY_QUESTIONS), arguments.length, arguments.trials, arguments.questions
    )
    return Haystack(prompts, read_text(arguments.text), arguments.length, arguments.seed), work


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder that holds SmolLM3-3B")
    parser.add_argument("text", type=Path, help="the text that the documents are made from")
    parser.add_argument("output", type=Path, help="a folder for ruler.json")
    parser.add_argument("--length", type=int, default=60_000)
    parser.add_argument("--trials", type=int, default=3, help="the documents of each task")
    parser.add_argument("--questions", type=int, default=48, help="on each document")
    parser.add_argument("--seed", type=int, default=300)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments = parser.parse_args()
    os.environ.setdefault(ASYNC_DISPATCH_VARIABLE, "1")  # as the commands do
    names, length = list(dict.fromkeys(["dense", *arguments.settings])), arguments.length
    with workloads.smollm3(arguments.model, length) as folder:
        haystack, work = workload(folder, arguments)
        results = ruler.run(settings(folder, length, names), haystack, work)
    print(found := ruler.Evaluation({"model": "SmolLM3-3B"} | results))
    found.save(arguments.output)
