"""lcattn and vLLM on the same work, in turns, with random weights and no speculation.

Both hold their weights on the card at once, which takes an H200. Run one case at a time.
`--write` puts the results into docs/benchmarks.md, and draws the README's picture from there.
"""

import contextlib
import dataclasses
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import model
import numpy as np
import timing
import vllm_peer
import vllm_table
import workloads
from model import NEW_TOKENS, fresh
from timing import Row, compared
from vllm_peer import Times

import lcattn

LENGTHS = {"1K": 2**10} | workloads.LENGTHS
HYBRID = {"language_model_only": True, "additional_config": {"gdn_prefill_backend": "triton"}}

type Params = Sequence[dict[str, Any]]
type Generate = Callable[[Sequence[np.ndarray], Params, bool], Times]


@dataclasses.dataclass
class Engines:
    name: str  # of the model
    llm: lcattn.LLM
    peer: vllm_peer.Peer
    loading: dict[str, float]
    compilations: list[str] = dataclasses.field(default_factory=timing.compilations)

    def warm_up(
        self, prompts: Sequence[np.ndarray], params: Params, *, is_cold: bool = True
    ) -> dict[str, Times]:
        runs: dict[str, Generate] = {"lcattn": self._generate, "vLLM": self.peer.generate}
        return {name: run(prompts, params, is_cold) for name, run in runs.items()}

    def turn(self, *work: Any, **options: Any) -> dict[str, Times]:
        """If lcattn still had something to compile, both do the work again."""
        self.compilations.clear()
        times = self.warm_up(*work, **options)
        return self.warm_up(*work, **options) if self.compilations else times

    def row(self, work: str, seconds: dict[str, float]) -> Row:
        row = {"work": f"{self.name}: {work}", **compared(seconds, "vLLM")}
        return row | {"peer": f"vLLM {self.peer.version}"}

    def _generate(self, prompts: Sequence[np.ndarray], params: Params, is_cold: bool) -> Times:
        own = [lcattn.SamplingParams(**x, ignore_eos=True) for x in params]
        run = model.timed(self.llm, prompts, own, is_cold=is_cold)
        return Times(run.prefill, run.seconds)


@contextlib.contextmanager
def loaded(name: str, fields: dict[str, Any], cache_gib: int, **options: Any) -> Iterator[Engines]:
    """`cache_gib` and `options` are vLLM's. lcattn sizes its cache as the work comes."""
    start, config = time.perf_counter(), workloads.for_vllm(fields)
    with vllm_peer.started(arguments.vllm_python, config, cache_gib, **options) as peer:
        middle = time.perf_counter()
        llm = lcattn.LLM(model.random_model(fields), **model.OPTIONS)
        loading = {"vLLM": middle - start, "lcattn": time.perf_counter() - middle}
        yield Engines(name, llm, peer, loading)


def prefill_and_decode(engines: Engines, length: str, rounds: int, rows: int = 1) -> Iterator[Row]:
    """Medians, after a warm-up."""
    prompts = [fresh(LENGTHS[length]) for _ in range(rows)]
    engines.warm_up(prompts, [_greedy(NEW_TOKENS)] * rows)
    turns = [engines.turn(prompts, [_greedy(NEW_TOKENS)] * rows) for _ in range(rounds)]

    def medians(seconds: Callable[[Times], float]) -> dict[str, float]:
        return {name: statistics.median(seconds(x[name]) for x in turns) for name in turns[0]}

    if rows == 1:
        yield engines.row(f"prefill of {length}", medians(lambda x: x.first_tokens))
    steps = medians(lambda x: (x.seconds - x.first_tokens) / (NEW_TOKENS - 1))
    yield engines.row(f"decode at {f'{rows} x ' * (rows > 1)}{length}", steps)


def mixed(engines: Engines, *, is_first: bool = False) -> Iterator[Row]:
    lengths, params = workloads.mixed_batch()
    names = ("max_tokens", "temperature", "top_p", "top_k")
    own = [{name: getattr(x, name) for name in names} for x in params]
    first, warm = (turn(list(map(fresh, lengths)), own) for turn in (engines.warm_up, engines.turn))
    yield engines.row("mixed batch", _seconds(warm))
    if is_first:
        totals = {name: x.seconds + engines.loading[name] for name, x in first.items()}
        yield engines.row("loading and a first mixed batch", totals)


def questions(engines: Engines) -> Row:
    document = fresh(LENGTHS["128K"])

    def ask(turn: Any, count: int, new_tokens: int) -> dict[str, Times]:
        prompts = [np.r_[document, fresh(50)] for _ in range(count)]
        return turn(prompts, [_greedy(new_tokens)] * count, is_cold=count == 1)

    for count in (1, 64):
        ask(engines.warm_up, count, 4)
    return engines.row("64 questions on a cached 128K", _seconds(ask(engines.turn, 64, NEW_TOKENS)))


def dense() -> Iterator[Row]:
    with loaded("7B", workloads.QWEN_7B, 24, max_model_len=LENGTHS["128K"] + 256) as engines:
        yield from mixed(engines, is_first=True)
        for length, rounds in (("1K", 3), ("32K", 3), ("128K", 1)):
            yield from prefill_and_decode(engines, length, rounds)
        yield questions(engines)


def quantized(name: str, fields: dict[str, Any]) -> Iterator[Row]:
    options = {"max_model_len": LENGTHS["32K"] + 256, "max_num_seqs": 32}
    with loaded(name, workloads.QWEN_7B | fields, 3, **options) as engines:
        yield from prefill_and_decode(engines, "32K", 2)
        yield from prefill_and_decode(engines, "1K", 2, rows=32)


def hybrid() -> Iterator[Row]:
    options = HYBRID | {"max_model_len": LENGTHS["128K"] + 256, "max_num_seqs": 4}
    with loaded("Qwen3.5-9B", workloads.QWEN3_5_9B, 6, **options) as engines:
        for length in ("32K", "128K"):
            yield from prefill_and_decode(engines, length, 1)


def experts() -> Iterator[Row]:
    options = HYBRID | {"max_model_len": LENGTHS["32K"] + 256, "max_num_seqs": 256}
    with loaded("Qwen3.6-35B-A3B in fp8", workloads.QWEN3_6_35B_FP8, 24, **options) as engines:
        yield from prefill_and_decode(engines, "32K", 2)
        yield from prefill_and_decode(engines, "1K", 2, rows=32)
        yield from mixed(engines)


def _greedy(max_tokens: int) -> dict[str, Any]:
    return {"max_tokens": max_tokens, "temperature": 0}


def _seconds(turn: dict[str, Times]) -> dict[str, float]:
    return {name: x.seconds for name, x in turn.items()}


CASES: dict[str, Callable[[], Iterator[Row]]] = {
    "dense": dense,
    "fp8": lambda: quantized("7B in fp8", workloads.BLOCK_FP8),
    "awq": lambda: quantized("7B in AWQ", workloads.AWQ),
    "hybrid": hybrid,
    "experts": experts,
}

if __name__ == "__main__":
    parser = timing.parser_for(__doc__, CASES)
    parser.add_argument("--vllm-python", default=sys.executable, help="a Python that has vLLM")
    parser.add_argument("--write", action="store_true", help="update the docs' table and picture")
    arguments: Any = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    results = timing.report(CASES, arguments.cases or ["dense"], arguments.json)
    if arguments.write:
        vllm_table.update(results)
