"""Times a model with Qwen2.5-7B's shapes and random weights on one GPU, through `lcattn.LLM`.

Peak memory is the process's, so run one case at a time.
"""

import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import timing
import workloads
from flax import nnx
from timing import Row, compared, medians
from workloads import LENGTHS, prompt

import lcattn
from lcattn.generation import memory
from lcattn.generation.engine import Engine
from lcattn.generation.params import Sampling
from lcattn.generation.request import Request

NEW_TOKENS = 129
FIRST_TOKEN = lcattn.SamplingParams(max_tokens=1)


def dense() -> Iterator[Row]:
    import peers  # PyTorch is needed only here.

    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event) if "backend_compile" in event else None
    )
    llm = _load(workloads.QWEN_7B, LENGTHS["128K"])
    two_tokens = lcattn.SamplingParams(max_tokens=2)
    first = _seconds(lambda: llm.generate(prompt(LENGTHS["32K"]), two_tokens))
    compilations.clear()
    again = _seconds(lambda: llm.generate(prompt(LENGTHS["32K"] - 999, seed=1), two_tokens))
    yield {
        "work": "first compile",
        "s": first - again,
        "compilations_for_a_new_prompt": len(compilations),
    }

    yield _decode(llm, "decode at 32K", LENGTHS["32K"])[1]
    peer = peers.transformers_prefill(workloads.QWEN_7B)
    for name, rounds in (("32K", 3), ("128K", 2)):
        ids = prompt(LENGTHS[name])
        runs = {
            "lcattn": functools.partial(llm.generate, ids, FIRST_TOKEN),
            "Transformers": functools.partial(peer, ids),
        }
        times = medians(runs, rounds, warm_up=name == "32K")
        yield {"work": f"prefill {name}", **compared(times, "Transformers")}
    yield _peak(llm, "memory at 128K")


def million() -> Iterator[Row]:
    length = 1_000_000
    fixed = workloads.lines(length)
    pattern = workloads.EstimatedThenFixed(fixed.columns, fixed.offsets)
    llm = _load(workloads.QWEN_7B_1M, length, pattern=pattern)
    # One step of each size, and a decode, on the programs that the whole prompt will use.
    engine = _engine(llm)
    started = time.perf_counter()
    for skipped in (0, length - length % engine.layout.prefill_step):
        request = Request(prompt=prompt(length), sampling=Sampling(max_tokens=2), cached=skipped)
        engine.add(request)
        engine.step()
        if request.prefilled:
            engine.step()
        engine.cancel(request)
    yield {"work": "compile and warm up", "s": time.perf_counter() - started}
    yield from _decode(llm, "decode at 1,000,000", length)
    yield _peak(llm, "memory at 1,000,000")


def pattern_file(path: Path | None) -> Iterator[Row]:
    """The file's real budgets. On random weights its lines scatter, so this shows only that it runs."""
    if path is None:
        raise SystemExit("the pattern_file case needs --patterns FILE, for 28 layers of 28 heads")
    llm = _load(workloads.QWEN_7B_1M, LENGTHS["128K"], pattern=lcattn.load_patterns(path))
    (result,) = llm.generate(prompt(LENGTHS["128K"]), FIRST_TOKEN)
    yield {
        "work": "prefill 128K",
        "pattern": result.pattern,
        "backend": result.backend,
        "density": result.density,
    }
    yield _peak(llm, "memory at 128K")


def _load(fields: dict[str, Any], length: int, **options: Any) -> lcattn.LLM:
    model = lcattn.models.Decoder(lcattn.models.ModelConfig.from_dict(fields), rngs=nnx.Rngs(0))
    return lcattn.LLM(
        model, max_model_len=length + NEW_TOKENS, backend="pallas", progress=False, **options
    )


def _engine(llm: lcattn.LLM) -> Engine:
    assert llm._engine is not None
    return llm._engine


def _decode(llm: lcattn.LLM, work: str, length: int) -> tuple[Row, Row]:
    """Times one `generate` call, noting when each of the engine's steps ends."""
    engine, ends = _engine(llm), []
    step = engine.step

    def timed_step(*args: Any) -> None:
        step(*args)
        ends.append(time.perf_counter())

    engine.step = timed_step  # type: ignore[method-assign, assignment]
    ids, started = prompt(length), time.perf_counter()
    (result,) = llm.generate(ids, lcattn.SamplingParams(max_tokens=NEW_TOKENS))
    del engine.step
    first_token = ends[-(-length // engine.layout.prefill_step) - 1]
    seconds = (ends[-1] - first_token) / (len(result.token_ids) - 1)
    # A decode step reads one row of the embedding table, and all of the other weights.
    weights = memory.weight_bytes(llm.config) - llm.model.embed_tokens.weight[...].nbytes
    read = weights + length * memory.cache_bytes_per_token(llm.config)
    return (
        {
            "work": f"first token at {length:,}",
            "s": first_token - started,
            "density": result.density,
        },
        {"work": work, "ms": seconds * 1e3, **timing.bandwidth(read, seconds)},
    )


def _peak(llm: lcattn.LLM, work: str) -> Row:
    layout, stats = _engine(llm).layout, jax.devices()[0].memory_stats()
    peaks = np.array([stats["peak_bytes_in_use"], layout.peak_bytes]) / 2**30
    return {
        "work": work,
        "peak_GiB": peaks[0],
        "predicted_GiB": peaks[1],
        "step": layout.prefill_step,
    }


def _seconds(run: Any) -> float:
    return medians({"once": run}, 1, warm_up=False)["once"]


if __name__ == "__main__":
    parser = timing.parser_for(__doc__, ["dense", "million", "pattern_file"])
    parser.add_argument("--patterns", type=Path, help="the file for the pattern_file case")
    arguments = parser.parse_args()
    names = arguments.cases or ["dense"]
    # The dense case shares the card with Transformers.
    fraction = 0.4 if "dense" in names else memory.FULL_MEMORY_FRACTION
    os.environ.setdefault(memory.MEMORY_FRACTION_VARIABLES[0], str(fraction))
    cases = {
        "dense": dense,
        "million": million,
        "pattern_file": lambda: pattern_file(arguments.patterns),
    }
    timing.report(cases, names, arguments.json)
