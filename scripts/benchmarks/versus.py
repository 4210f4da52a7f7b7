"""lcattn and vLLM on the same work, one after the other, with random weights and no speculation.

JAX keeps its memory, so run one case at a time. `--write` puts the results into
docs/benchmarks.md, and draws the README's picture from there.
"""

import dataclasses
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import model
import numpy as np
import timing
import vllm_peer
import vllm_table
import workloads
from model import NEW_TOKENS
from timing import Row, compared
from vllm_peer import Times
from workloads import QWEN_7B, prompt

import lcattn

LENGTHS = {"1K": 2**10} | workloads.LENGTHS
HYBRID = {"language_model_only": True, "additional_config": {"gdn_prefill_backend": "triton"}}
FEW, MANY = ({"max_num_seqs": n} for n in (32, 512))
INT4_KERNELS = ("", "VLLM_DISABLED_KERNELS=MacheteLinearKernel")  # The second is Marlin.

type Params = Sequence[dict[str, Any]]
type Results = Iterator[tuple[str, float]]
"""Each work's name, and its seconds."""


@dataclasses.dataclass
class Engine:
    generate: Callable[[Sequence[np.ndarray], Params, bool], Times]
    loading: float
    compilations: list[str] = dataclasses.field(default_factory=list)

    def timed(self, prompts: Sequence[np.ndarray], params: Params, is_cold: bool = True) -> Times:
        """If it still had something to compile, it does the work again."""
        self.compilations.clear()
        times = self.generate(prompts, params, is_cold)
        return self.generate(prompts, params, is_cold) if self.compilations else times


class Case(NamedTuple):
    name: str
    fields: dict[str, Any]
    works: Callable[[Engine], Results]
    longest: str
    cache_gib: int  # vLLM's, as are the `options`. lcattn sizes its cache as the work comes.
    options: dict[str, Any]
    variables: Sequence[str] = ("",)  # vLLM runs with each, and its best time for a work counts.

    def rows(self) -> Iterator[Row]:
        versions, runs = zip(*map(self.on_vllm, self.variables), strict=True)
        for work, seconds in self.on_lcattn():
            row = compared({"lcattn": seconds, "vLLM": min(x[work] for x in runs)}, "vLLM")
            yield {"work": f"{self.name}: {work}", **row, "peer": f"vLLM {versions[0]}"}

    def on_vllm(self, variable: str = "") -> tuple[str, dict[str, float]]:
        start, config = time.perf_counter(), workloads.for_vllm(self.fields)
        options = self.options | {"max_model_len": self._max_model_len}
        python = f"env {variable} {arguments.vllm_python}"
        with vllm_peer.started(python, config, self.cache_gib, **options) as peer:
            engine = Engine(peer.generate, time.perf_counter() - start)
            return peer.version, dict(self.works(engine))

    def on_lcattn(self) -> Results:
        start = time.perf_counter()
        weights = model.random_model(self.fields)
        llm = lcattn.LLM(weights, max_model_len=self._max_model_len, **model.OPTIONS)

        def generate(prompts: Sequence[np.ndarray], params: Params, is_cold: bool) -> Times:
            own = [lcattn.SamplingParams(**x, ignore_eos=True) for x in params]
            run = model.timed(llm, prompts, own, is_cold=is_cold)
            return Times(run.prefill, run.seconds)

        return self.works(Engine(generate, time.perf_counter() - start, timing.compilations()))

    @property
    def _max_model_len(self) -> int:
        return LENGTHS[self.longest] + 2 * NEW_TOKENS


def prefill_and_decode(engine: Engine, length: str, rounds: int, rows: int = 1) -> Results:
    """Medians after a warm-up, which a single round does without."""
    prompts = [prompt(LENGTHS[length], seed) for seed in range(rows)]
    if rounds > 1:
        engine.generate(prompts, [_greedy(4)] * rows, True)
    turns = [engine.timed(prompts, [_greedy(NEW_TOKENS)] * rows) for _ in range(rounds)]
    if rows == 1:
        yield f"prefill of {length}", statistics.median(x.first_tokens for x in turns)
    decode = statistics.median(x.seconds - x.first_tokens for x in turns)
    yield f"decode at {f'{rows} x ' * (rows > 1)}{length}", decode / (NEW_TOKENS - 1)


def mixed(engine: Engine, *, with_loading: bool = False) -> Results:
    lengths, params = workloads.mixed_batch()
    prompts = [prompt(length, seed) for seed, length in enumerate(lengths)]
    names = ("max_tokens", "temperature", "top_p", "top_k")
    own = [{name: getattr(x, name) for name in names} for x in params]
    first = engine.generate(prompts, own, True)
    yield "mixed batch", engine.timed(prompts, own).seconds
    if with_loading:
        yield "loading and a first mixed batch", engine.loading + first.seconds


def questions(engine: Engine) -> Results:
    """On the document that `prefill_and_decode` has just left in the cache."""
    document = prompt(LENGTHS["128K"])
    first, second = ([np.r_[document, prompt(50, n + x)] for n in range(64)] for x in (1, 65))
    engine.generate(first, [_greedy(4)] * 64, False)
    times = engine.timed(second, [_greedy(NEW_TOKENS)] * 64, is_cold=False)
    yield "64 questions on a cached 128K", times.seconds


def dense(engine: Engine) -> Results:
    yield from mixed(engine, with_loading=True)
    for length, rounds in (("1K", 5), ("32K", 3), ("128K", 1)):
        yield from prefill_and_decode(engine, length, rounds)
    yield from questions(engine)


def quantized(engine: Engine) -> Results:
    """With three rounds, one full garbage collection does not move the median."""
    yield from prefill_and_decode(engine, "1K", 3, rows=32)
    yield from prefill_and_decode(engine, "32K", 3)


def hybrid(engine: Engine) -> Results:
    for length in ("32K", "128K"):
        yield from prefill_and_decode(engine, length, 2)


def experts(engine: Engine) -> Results:
    """It needs an H200, to hold all 512 recurrent states."""
    yield from mixed(engine)
    yield from quantized(engine)


def _greedy(max_tokens: int) -> dict[str, Any]:
    return {"max_tokens": max_tokens, "temperature": 0}


CASES = {
    "dense": Case("7B", QWEN_7B, dense, "128K", 24, {}),
    "fp8": Case("7B in fp8", QWEN_7B | workloads.BLOCK_FP8, quantized, "32K", 3, FEW),
    "awq": Case("7B in AWQ", QWEN_7B | workloads.AWQ, quantized, "32K", 3, FEW, INT4_KERNELS),
    "hybrid": Case("Qwen3.5-9B", workloads.QWEN3_5_9B, hybrid, "128K", 6, HYBRID | FEW),
    "experts": Case(
        "Qwen3.6-35B-A3B in fp8", workloads.QWEN3_6_35B_FP8, experts, "32K", 45, HYBRID | MANY
    ),
}

if __name__ == "__main__":
    parser = timing.parser_for(__doc__, CASES)
    parser.add_argument("--vllm-python", default=sys.executable, help="a Python that has vLLM")
    parser.add_argument("--write", action="store_true", help="update the docs' table and picture")
    arguments: Any = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cases = {name: case.rows for name, case in CASES.items()}
    results = timing.report(cases, arguments.cases or ["dense"], arguments.json)
    if arguments.write:
        vllm_table.update(results)
