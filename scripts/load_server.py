"""Starts `lcattn serve` on loopback, and loads it with good, dropped and malformed requests.

Each answer must equal that of `LLM`, in float32. It exits with 1 if one does not, if a page is
still held at the end, or if the server's memory keeps growing. The requests go in four rounds,
and up to four more follow while the memory has grown in each.
"""

import argparse
import asyncio
import collections
import itertools
import json
import multiprocessing
import random
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import httpx

import lcattn

MAX_GROWTH_MIB = 4  # A leak shows in every round, and the allocator or a compilation in a few.
MALFORMED = ['{"prompt": ', '{"prompt": [-1]}', '{"prompt": "a", "n": 0}', "[]", '{"promt": "a"}']

type Case = tuple[dict[str, Any], str]


def make_cases(model: str, longest: int) -> list[Case]:
    """Bodies with their answers. Some share the start of their prompts."""
    llm, rng = lcattn.LLM(model, dtype="float32", progress=False), random.Random(0)
    document = rng.choices(range(llm.config.vocab_size), k=longest)
    prompts = [document[n % 2 * n :][: rng.randint(1, longest)] for n in range(40)]
    counts = [rng.randint(8, 40) for _ in prompts]
    params = [lcattn.SamplingParams(max_tokens=n, temperature=0) for n in counts]
    return [
        ({"prompt": prompt, "max_tokens": count, "temperature": 0}, str(result.text))
        for prompt, count, result in zip(
            prompts, counts, llm.generate(prompts, params), strict=True
        )
    ]


async def ask(http: httpx.AsyncClient, cases: list[Case], number: int) -> str:
    """Sends one request, and names its outcome."""
    rng = random.Random(number)
    (body, want), streams = rng.choice(cases), rng.random() < 0.5
    if number % 20 == 1:
        response = await http.post("/v1/completions", content=rng.choice(MALFORMED))
        return "refused" if response.status_code == 400 and response.json()["error"] else "wrong"
    if number % 5 == 0:
        await drop(http, body | {"max_tokens": 1000, "ignore_eos": True, "stream": streams}, rng)
        return "dropped"
    response = await http.post("/v1/completions", json=body | {"stream": streams})
    events = [response.text]
    if streams:
        *events, end = [x[6:] for x in response.text.split("\n\n") if x.startswith("data: ")]
        if end != "[DONE]":
            return "wrong"
    choices = [json.loads(event)["choices"][0] for event in events]
    ends_once = [bool(x["finish_reason"]) for x in choices] == [False] * (len(choices) - 1) + [True]
    return "right" if ends_once and "".join(x["text"] for x in choices) == want else "wrong"


async def drop(http: httpx.AsyncClient, body: dict[str, Any], rng: random.Random) -> None:
    """Leaves a stream at its first text, and a whole answer after a moment."""
    try:
        async with (
            asyncio.timeout(None if body["stream"] else rng.random()),
            http.stream("POST", "/v1/completions", json=body) as response,
        ):
            async for line in response.aiter_lines():
                if line.startswith("data: "):
                    return
    except TimeoutError:
        return


async def settled(http: httpx.AsyncClient) -> dict[str, float]:
    """The server's metrics, once it is idle or has had long enough."""
    for _ in range(50):
        lines = (await http.get("/metrics")).text.splitlines()
        metrics = {x.split()[0]: float(x.split()[-1]) for x in lines if not x.startswith("#")}
        if not metrics["lcattn_num_requests_running"] + metrics["lcattn_num_requests_waiting"]:
            break
        await asyncio.sleep(0.1)
    return metrics


def keeps_growing(memory: list[int]) -> bool:
    return all(b - a > MAX_GROWTH_MIB for a, b in itertools.pairwise(memory))


async def load(url: str, cases: list[Case], num_requests: int, num_clients: int) -> dict[str, Any]:
    outcomes = collections.Counter[str]()
    # A pool for each client, since one large pool costs httpx more than the server's whole work.
    clients = [httpx.AsyncClient(base_url=url, timeout=600) for _ in range(num_clients)]

    async def work(http: httpx.AsyncClient, numbers: Any) -> None:
        for number in numbers:
            outcomes.update([await ask(http, cases, number)])

    await clients[0].post("/v1/completions", json=cases[0][0])  # It waits for the model.
    started = time.perf_counter()
    memory: list[int] = []
    for part in range(16):  # Each late compilation can grow one round, and there may be ten.
        if part >= 4 and not keeps_growing(memory):
            break
        numbers = iter(range(part * num_requests // 4, (part + 1) * num_requests // 4))
        await asyncio.gather(*(work(http, numbers) for http in clients))
        metrics = await settled(clients[0])
        memory.append(round(metrics["process_resident_memory_bytes"] / 2**20))
    await asyncio.gather(*(http.aclose() for http in clients))
    return {
        "outcomes": outcomes,
        "seconds": round(time.perf_counter() - started, 1),
        "pages_held": metrics["lcattn_kv_cache_usage_perc"],
        "mib_after_each_round": memory,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--longest", type=int, default=600, help="tokens in a prompt")
    arguments = parser.parse_args()
    # In a process of its own, which gives a GPU back before the server needs it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        cases = pool.submit(make_cases, arguments.model, arguments.longest).result()
    command = [
        sys.executable,
        "-m",
        "lcattn",
        "serve",
        arguments.model,
        "--port=0",
        "--dtype=float32",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            url = server.stdout.readline().split()[-1].removesuffix("/v1")
            report = asyncio.run(load(url, cases, arguments.requests, arguments.clients))
        finally:
            server.kill()
    print(json.dumps(report))
    leaks = keeps_growing(report["mib_after_each_round"])
    sys.exit(bool(report["outcomes"]["wrong"] or report["pages_held"] or leaks))


if __name__ == "__main__":
    main()
