"""Times the server on loopback, with Qwen2.5-7B's shapes and random weights on a GPU.

The clients have a process of their own. Run one case at a time.
"""

import asyncio
import contextlib
import dataclasses
import json
import multiprocessing
import os
import socket
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import timing
import workloads
from model import random_model
from timing import Row
from workloads import LENGTHS, prompt

import lcattn
from lcattn.engine.config import EngineArgs
from lcattn.engine.engine import Engine
from lcattn.engine.memory import card_memory
from lcattn.server.app import Server, Settings

OPTIONS: dict[str, Any] = {"backend": "pallas", "progress": False}

type Body = dict[str, Any]


def mixed() -> Iterator[Row]:
    model, (lengths, params) = random_model(workloads.QWEN_7B), workloads.mixed_batch()

    def prompts(run: int) -> list[list[int]]:
        return [prompt(length, 1000 * run + n).tolist() for n, length in enumerate(lengths)]

    llm = lcattn.LLM(model, max_model_len=8192, **OPTIONS)
    for run in range(2):
        batch, started = prompts(run), time.perf_counter()
        llm.generate(batch, params)
        offline = time.perf_counter() - started
    llm._engine.unload()
    fields = [{k: v for k, v in dataclasses.asdict(x).items() if v is not None} for x in params]
    with _serving(model, 8192) as clients:
        first, warm = (
            clients(
                _all_at_once,
                [x | {"prompt": ids} for x, ids in zip(fields, prompts(run), strict=True)],
            )
            for run in (2, 3)
        )
    row = {"s": warm, "first_s": first, "offline_s": offline, "of_offline": offline / warm}
    yield {"work": "mixed batch, streamed", **row}


def document() -> Iterator[Row]:
    length = LENGTHS["128K"]
    with _serving(random_model(workloads.QWEN_7B), length + 256) as clients:
        questions = [np.r_[prompt(length), prompt(50, n)].tolist() for n in (1, 2, 3)]
        pause = clients(_longest_pause, {"prompt": questions[0], "max_tokens": 1})
        yield {"work": "longest pause beside 128K", "s": pause}
        for number, question in enumerate(questions[1:], 2):
            seconds = clients(_all_at_once, [{"prompt": question, "max_tokens": 1}])
            yield {"work": f"first token of question {number} at 128K", "s": seconds}


async def _events(url: str, body: Body, times: list[float]) -> None:
    """Streams an answer, and notes when each event comes."""
    async with (
        httpx.AsyncClient(timeout=None, verify=False) as http,  # It would load certificates.
        http.stream("POST", url, json=body | {"stream": True, "ignore_eos": True}) as response,
    ):
        response.raise_for_status()
        async for line in response.aiter_lines():
            assert not line.startswith('data: {"error"'), line
            if line.startswith("data: "):
                times.append(time.perf_counter())


async def _all_at_once(url: str, bodies: list[Body]) -> float:
    started = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for body in bodies:
            group.create_task(_events(url, body, []))
            await asyncio.sleep(0.001)  # Or httpx opens every connection before it sends on any.
    return time.perf_counter() - started


async def _longest_pause(url: str, body: Body) -> float:
    times: list[float] = []
    stream = asyncio.create_task(
        _events(url, {"prompt": [1], "max_tokens": len(body["prompt"])}, times)
    )
    while len(times) < 10 and not stream.done():
        await asyncio.sleep(0.01)
    await _events(url, body, [])
    assert stream.cancel(), "the stream ended before the prompt did"
    return float(np.diff([*times, time.perf_counter()]).max())


def _in_a_loop(function: Callable[..., Awaitable[float]], *arguments: Any) -> float:
    return asyncio.run(function(*arguments))  # type: ignore[arg-type]


@contextlib.contextmanager
def _serving(model: lcattn.models.Decoder, max_model_len: int) -> Iterator[Callable[..., float]]:
    """Yields a way to run a coroutine against a server that is warm."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        _write_tokenizer(Path(folder), model.config.vocab_size)
        args = EngineArgs(tokenizer=folder, max_model_len=max_model_len, **OPTIONS)
        server = Server(Engine(model, args), Settings(names=["model"]))
        thread = threading.Thread(target=server.run_on, args=[listener])
        thread.start()
        url = "http://{}:{}/v1/completions".format(*listener.getsockname())
        try:
            pool.submit(_in_a_loop, _all_at_once, url, [{"prompt": [1], "max_tokens": 1}]).result()
            yield lambda function, body: pool.submit(_in_a_loop, function, url, body).result()
        finally:
            server.should_exit = True
            thread.join()


def _write_tokenizer(folder: Path, size: int) -> None:
    """Every token has some text, so that each makes an event."""
    vocabulary = {"a": 0} | {f" {n}": n for n in range(1, size)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    definition = {"version": "1.0", "model": model, "decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(definition))


if __name__ == "__main__":
    cases: dict[str, Any] = {"mixed": mixed, "document": document}
    arguments = timing.parser_for(__doc__, cases).parse_args()
    fraction = card_memory.fraction_to_take()
    os.environ.setdefault(card_memory.FRACTION_VARIABLES[0], str(fraction))
    timing.report(cases, arguments.cases or ["mixed"], arguments.json)
