"""Times models with Qwen's shapes and random weights on GPUs, through `lcattn.LLM`.

Peak memory is the process's, so run one case at a time.
"""

import dataclasses
import functools
import itertools
import os
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import timing
import workloads
from flax import nnx
from timing import Row, compared, medians
from workloads import LENGTHS, prompt

import lcattn
from lcattn.engine.memory import card_memory
from lcattn.engine.request import Request
from lcattn.engine.runner import program_cache
from lcattn.engine.speculation.speculator import Speculator
from lcattn.models.config import with_quantization
from lcattn.models.decoder import weight_bytes

NEW_TOKENS = 128
FIRST_TOKEN = lcattn.SamplingParams(max_tokens=1)
OPTIONS: dict[str, Any] = {"backend": "pallas", "speculation": "off", "progress": False}
NO_TIERS: dict[str, Any] = {"host_cache_gib": 0}
ALL_FP8: dict[str, Any] = {"quantization": "fp8", "kv_cache_dtype": "fp8"}

_seeds = itertools.count(1000)


def fresh(length: int) -> np.ndarray:
    """A prompt of which nothing is cached."""
    return prompt(length, next(_seeds))


def dense() -> Iterator[Row]:
    compilations = timing.compilations()
    llm = _load(workloads.QWEN_7B, LENGTHS["128K"])
    first = timed(llm, [fresh(LENGTHS["32K"])], 2)
    compilations.clear()
    again = timed(llm, [fresh(LENGTHS["32K"] - 999)], 2)
    yield {
        "work": "first compile",
        "s": first.seconds - again.seconds,
        "compilations_for_a_new_prompt": len(compilations),
    }
    yield _decode(llm, "decode at 32K", timed(llm, [fresh(LENGTHS["32K"])]))

    import peers  # PyTorch is needed only here.

    peer = peers.transformers_model(workloads.QWEN_7B)
    for name, rounds in (("32K", 3), ("128K", 2)):
        runs: dict[str, Callable[..., Any]] = {
            "lcattn": lambda n=LENGTHS[name]: timed(llm, [fresh(n)], 1),
            "Transformers": functools.partial(peer, fresh(LENGTHS[name]), 1),
        }
        times = medians(runs, rounds, warm_up=name == "32K")
        yield {"work": f"prefill {name}", **compared(times, "Transformers")}
    yield _peak(llm, "memory at 128K")


def quantized() -> Iterator[Row]:
    length = LENGTHS["32K"]
    llms = {
        "bfloat16": _load(workloads.QWEN_7B, length),
        "fp8": _load(workloads.QWEN_7B, length, quantization="fp8"),
        "int4": _load(workloads.QWEN_7B | workloads.INT4, length),
    }
    for llm in llms.values():
        timed(llm, [fresh(length)], 2)
    turns = [{name: timed(llm, [fresh(length)]) for name, llm in llms.items()} for _ in range(2)]
    for name, llm in llms.items():
        prefill = np.mean([turn[name].prefill for turn in turns])
        yield _decode(llm, f"{name} weights, decode at 32K", turns[-1][name]) | {
            "prefill_s": prefill
        }


def experts() -> Iterator[Row]:
    import peers

    length = LENGTHS["32K"]
    llm = _load(workloads.QWEN_30B_A3B, length)
    peer = peers.transformers_model(workloads.QWEN_30B_A3B)
    timed(llm, [fresh(length)], 2)
    peer(fresh(length), 2)
    run, (first, each) = timed(llm, [fresh(length)]), peer(fresh(length), 16)
    for work, ours, theirs in (("prefill of", run.prefill, first), ("decode at", run.step, each)):
        times = {"lcattn": ours, "Transformers": theirs}
        yield {"work": f"30B-A3B, {work} 32K", **compared(times, "Transformers")}


def million(fields: dict[str, Any], length: int = 10**6, **options: Any) -> Iterator[Row]:
    llm = _load(fields, length, **{"pattern": workloads.IMPOSED} | options)
    started = time.perf_counter()
    _warm_up(llm, length)
    yield {"work": "compile and warm up", "s": time.perf_counter() - started}
    run = timed(llm, [fresh(length)])
    (result,) = run.results
    yield {
        "work": f"first token at {length:,}",
        "s": run.prefill,
        "density": result.density,
        "estimated_recall": result.estimated_recall,
    }
    yield _decode(llm, "decode there", run)
    yield _peak(llm, "memory there")


def lengths(fields: dict[str, Any], *counts: int, **options: Any) -> Iterator[Row]:
    """Prefill and decode at each length, with no pattern passed."""
    llm = _load(fields, max(counts), **options)
    for length in counts:
        _warm_up(llm, length)
        run = timed(llm, [fresh(length)])
        yield _decode(llm, f"prefill and decode at {length:,}", run) | {"prefill_s": run.prefill}
    yield _peak(llm, "memory there")


def questions(fields: dict[str, Any], **options: Any) -> Iterator[Row]:
    """The document is new each time, so its prefill is part of both timings."""
    llm = _load(fields, LENGTHS["128K"] + 50, **options)

    def ask(count: int, new_tokens: int = NEW_TOKENS) -> Run:
        document = fresh(LENGTHS["128K"])
        return timed(llm, [np.r_[document, fresh(50)] for _ in range(count)], new_tokens)

    for count in (64, 1):
        ask(count, 2)
    one, many = ask(1), ask(64)
    yield {
        "work": "64 questions at 128K",
        "s": many.seconds,
        "one_question_s": one.seconds,
        "ratio": many.seconds / one.seconds,
        "prefill_s": many.prefill,
        "one_prefill_s": one.prefill,
    }


def batch() -> Iterator[Row]:
    """Run it twice: the checksum of the deterministic tokens must repeat."""
    model, prompts = random_model(workloads.QWEN_7B), [prompt(4096, seed) for seed in range(32)]
    for deterministic in (False, True):
        llm = lcattn.LLM(
            model, max_model_len=4096 + NEW_TOKENS, deterministic=deterministic, **OPTIONS
        )
        timed(llm, [fresh(4096) for _ in prompts], 2)
        run = timed(llm, prompts)
        tokens = [result.token_ids for result in run.results]
        row = _decode(llm, "decode 32 x 4K" + ", deterministic" * deterministic, run)
        row |= {"prefill_s": run.prefill, "checksum": zlib.crc32(repr(tokens).encode())}
        if deterministic:
            alone = [timed(llm, [prompts[n]]).results[0].token_ids for n in (0, 13, 31)]
            row["same_alone"] = alone == [tokens[n] for n in (0, 13, 31)]
        yield row
        del llm


def mixed() -> Iterator[Row]:
    """Many short unrelated prompts. Each run has new ones, of the same lengths."""
    compilations, model = timing.compilations(), random_model(workloads.QWEN_7B)
    lengths, params = workloads.mixed_batch()

    def seconds(llm: lcattn.LLM) -> float:
        prompts, started = list(map(fresh, lengths)), time.perf_counter()
        llm.generate(prompts, params)
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, dict[str, Any]] = {
            "": NO_TIERS,
            ", with both tiers": {"cache_dir": folder},
            ', speculation="auto"': NO_TIERS | {"speculation": "auto"},
        }
        for name, options in settings.items():
            compilations.clear()
            llm = lcattn.LLM(model, max_model_len=8192, **OPTIONS | options)
            first, warm = seconds(llm), seconds(llm)
            yield {
                "work": f"mixed batch{name}",
                "s": warm,
                "first_run_above_warm_s": first - warm,
                "compilations": len(compilations),
            }
            llm._engine.unload()


def host_tier() -> Iterator[Row]:
    """A new question on a document of 128K, which has left the device."""
    length = LENGTHS["128K"]
    llm = _load(workloads.QWEN_7B, length + 50, host_cache_gib=16)
    _warm_up(llm, length + 50)
    yield {"work": "first reading", "s": _ask(llm, length).prefill}
    for _ in range(2):  # The first turn compiles.
        llm._engine.resize(llm._engine.memory, keep=False)  # This empties the device.
        run = _ask(llm, length)
    yield {"work": "from the host", "s": run.prefill, "cached": run.results[0].cached_tokens}


def disk_tier(
    fields: dict[str, Any], length: int, folder: Path | None, **options: Any
) -> Iterator[Row]:
    """Run it twice. The first process writes the folder, and the second reads it.

    Compiled programs are kept there too, as the command line keeps them.
    """
    if folder is None:
        raise SystemExit("this case needs --cache-dir FOLDER, which is empty on the first run")
    program_cache.use_folder(folder / "programs")
    llm = _load(fields, length + 50, cache_dir=folder, **NO_TIERS, **options)
    disk = llm._engine.tiers.disk
    assert disk is not None
    if not any(disk.files()):
        with mock.patch.object(llm._engine.tiers, "disk", None):
            _warm_up(llm, length + 50)
        llm._engine.replicas[0].transfers.compile_ahead()
        yield {"work": "first reading, while written", "s": _ask(llm, length).prefill}
        return
    for work in ("in a new process", "again", "from a cold disk"):
        for file in disk.files() if "cold" in work else ():
            with file.path.open("rb") as stream:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        run = _ask(llm, length)
        yield {"work": work, "s": run.prefill, "cached": run.results[0].cached_tokens}
        llm.clear_cache()


def _ask(llm: lcattn.LLM, length: int) -> "Run":
    """A new question, on the one document of that length."""
    question = prompt(50, time.time_ns())
    return timed(llm, [np.r_[prompt(length), question]], 1, is_cold=False)


def verification() -> Iterator[Row]:
    """Steps at 1M that verify 4 drafts, none of which is right, against plain ones."""
    document, seconds = fresh(10**6), {}
    llm = _load(workloads.QWEN_7B_1M, len(document), pattern=workloads.IMPOSED)
    scheduler = llm._engine.replicas[0].scheduler
    wrong = mock.Mock(chance=lambda _: 1, cost=lambda _: (0, 0))
    drafting = Speculator(dataclasses.replace(llm._engine.config, speculation="lookup"), [wrong])
    wrong.propose = lambda _, counts, __: [[0] * min(counts[0], 4)]
    for name, speculator in [("plain", None), ("lcattn", drafting)] * 2:  # The first turn compiles.
        scheduler._speculator = speculator
        seconds[name] = timed(llm, [document], is_cold=False).step
    yield {"work": "a step with 4 drafts at 1M", **compared(seconds, "plain")}


def analyze() -> Iterator[Row]:
    llm = _load(workloads.QWEN_7B, LENGTHS["128K"])
    started = time.perf_counter()
    analysis = llm.analyze(fresh(LENGTHS["128K"]), lcattn.BlockSparse())
    yield {
        "work": "analyze 128K",
        "s": time.perf_counter() - started,
        "density": float(analysis.density.mean()),
        "layer_ms": float(np.median(analysis.seconds) * 1e3),
        "dense_layer_ms": float(np.median(analysis.dense_seconds) * 1e3),
    }


def pattern_file(path: Path | None) -> Iterator[Row]:
    """The file's real budgets. On random weights its lines scatter, so this shows that it runs."""
    if path is None:
        raise SystemExit("the pattern_file case needs --patterns FILE, for 28 layers of 28 heads")
    llm = _load(workloads.QWEN_7B_1M, LENGTHS["128K"], pattern=lcattn.load_patterns(path))
    (result,) = llm.generate(fresh(LENGTHS["128K"]), FIRST_TOKEN)
    yield {"work": "prefill 128K", "pattern": result.pattern, "density": result.density}
    yield _peak(llm, "memory at 128K")


class Run(NamedTuple):
    results: list[lcattn.Result]
    seconds: float
    prefill: float  # until every prompt has its first token

    @property
    def step(self) -> float:
        return (self.seconds - self.prefill) / (NEW_TOKENS - 1)


def timed(
    llm: lcattn.LLM,
    prompts: Sequence[np.ndarray],
    params: int | list[lcattn.SamplingParams] = NEW_TOKENS,
    *,
    is_cold: bool = True,
) -> Run:
    """`params` may be the number of new tokens."""
    sampling = lcattn.SamplingParams(max_tokens=params) if isinstance(params, int) else params
    if is_cold:  # The cache would otherwise grow to keep the last prompts, and recompile.
        llm.clear_cache()
    engine, first_tokens = llm._engine, []
    step = engine.step

    def watched() -> list[Request]:
        changed = step()
        if any(len(request.tokens) == 1 for request in changed):
            first_tokens.append(time.perf_counter())
        return changed

    with mock.patch.object(engine, "step", watched):
        started = time.perf_counter()
        results = llm.generate(list(prompts), sampling)
    return Run(results, time.perf_counter() - started, first_tokens[-1] - started)


def _warm_up(llm: lcattn.LLM, length: int) -> None:
    """Skips the middle of a prompt, whose steps have the shape of the first."""
    llm.clear_cache()
    engine, step = llm._engine, llm._engine.memory.prefill_step
    samples = engine.processor.to_generate(fresh(length), lcattn.SamplingParams(max_tokens=2))
    for _ in engine.run([samples]):
        for running in engine.replicas[0].scheduler.running.values():
            running.position = max(running.position, (running.plan.last_page - 1) // step * step)


def _decode(llm: lcattn.LLM, work: str, run: Run) -> Row:
    """The bandwidth is that of one device."""
    shards, row = llm.model.shards, {"work": work, "ms": run.step * 1e3}
    if shards.config.experts is not None:  # A step reads only some of their weights.
        return row
    # A decode step reads one row of the embedding table, and all of the other weights.
    weights = weight_bytes(shards) - 2 * shards.local.vocab_size * shards.local.hidden_size
    cache = sum(x.prompt_tokens for x in run.results) * sum(
        llm._engine.config.cache_bytes_per_token
    )
    return row | timing.bandwidth(weights + cache, run.step)


def _peak(llm: lcattn.LLM, work: str) -> Row:
    plan, stats = llm._engine.memory, jax.devices()[0].memory_stats()
    return {
        "work": work,
        "peak_GiB": stats["peak_bytes_in_use"] / 2**30,
        "predicted_GiB": plan.peak_bytes / 2**30,
        "step": plan.prefill_step,
    }


def random_model(fields: dict[str, Any], quantization: str = "auto") -> lcattn.models.Decoder:
    config = with_quantization(lcattn.models.ModelConfig.from_dict(fields), quantization)
    return lcattn.models.Decoder(config, rngs=nnx.Rngs(0))


def _load(fields: dict[str, Any], length: int, **options: Any) -> lcattn.LLM:
    model = random_model(fields, options.pop("quantization", "auto"))
    return lcattn.LLM(model, max_model_len=length + NEW_TOKENS, **OPTIONS, **options)


if __name__ == "__main__":
    cases: dict[str, Any] = {
        "dense": dense,
        "quantized": quantized,
        "experts": experts,
        "million": lambda: million(workloads.QWEN_7B_1M),
        "fp8_million": lambda: million(workloads.QWEN_7B_1M, **ALL_FP8),
        "experts_million": lambda: million(
            workloads.QWEN_30B_A3B_1M, 1_010_000 - NEW_TOKENS, **ALL_FP8
        ),
        "questions": lambda: questions(workloads.QWEN_7B),
        "sparse_questions": lambda: questions(workloads.QWEN_7B, pattern=workloads.IMPOSED),
        "hybrid_questions": lambda: questions(workloads.QWEN3_5_9B),
        "hybrid_million": lambda: million(
            workloads.QWEN3_6_35B_1M, quantization="fp8", pattern=None
        ),
        "qwen4": lambda: lengths(workloads.QWEN4_35B, 2**13, 2**17, 10**6, quantization="fp8"),
        "batch": batch,
        "mixed": mixed,
        "host_tier": host_tier,
        "disk_tier": lambda: disk_tier(workloads.QWEN_7B, LENGTHS["128K"], arguments.cache_dir),
        "qwen4_disk_tier": lambda: disk_tier(
            workloads.QWEN4_35B, 10**6, arguments.cache_dir, quantization="fp8"
        ),
        "verification": verification,
        "analyze": analyze,
        "pattern_file": lambda: pattern_file(arguments.patterns),
    }
    parser = timing.parser_for(__doc__, cases)
    parser.add_argument("--patterns", type=Path, help="the file for the pattern_file case")
    parser.add_argument("--cache-dir", type=Path, help="the folder for the disk_tier cases")
    for axis in ("tensor", "context"):
        parser.add_argument(f"--{axis}-parallel", type=int, default=1, help="the GPUs to use")
    arguments: Any = parser.parse_args()
    names = arguments.cases or ["dense"]
    OPTIONS.update({x: getattr(arguments, x) for x in ("tensor_parallel", "context_parallel")})
    # These share the card with another engine.
    fraction = 0.5 if {"dense", "experts"} & set(names) else card_memory.fraction_to_take()
    os.environ.setdefault(card_memory.FRACTION_VARIABLES[0], str(fraction))
    timing.report(cases, names, arguments.json)
