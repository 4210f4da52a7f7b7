"""Timing and reporting for the benchmarks."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from lcattn.engine.runner.programs import ASYNC_DISPATCH_VARIABLE

type Row = dict[str, Any]

_DATASHEET_BANDWIDTH = {"H200": 4.8e12, "H100 80GB HBM3": 3.35e12}


def medians(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, calls: int = 1, warm_up: bool = True
) -> dict[str, float]:
    """Median seconds per call. Contenders take turns, so that all meet the same clocks and heat.

    A turn queues `calls` calls back to back, and waits for the last.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(-warm_up, rounds):
        for name, run in contenders.items():
            started = time.perf_counter()
            for _ in range(calls - 1):
                run()
            jax.block_until_ready(run())
            if turn >= 0:
                times[name].append((time.perf_counter() - started) / calls)
    return {name: statistics.median(values) for name, values in times.items()}


def compilations() -> list[str]:
    """A list that gains an entry for each XLA compilation from now on."""
    seen: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: seen.append(event) if "backend_compile" in event else None
    )
    return seen


def compared(times: Mapping[str, float], peer: str) -> Row:
    """The columns that set our time beside a peer's."""
    ours, theirs = times["lcattn"], times[peer]
    return {"ms": ours * 1e3, "peer": peer, "peer_ms": theirs * 1e3, "speedup": theirs / ours}


def bandwidth(num_bytes: float, seconds: float) -> Row:
    """The rate, and its share of the datasheet's if the card is a known one."""
    card = jax.devices()[0].device_kind
    row = {"TB/s": num_bytes / seconds / 1e12}
    for name, peak in _DATASHEET_BANDWIDTH.items():
        if card.endswith(name):
            row["of_datasheet"] = num_bytes / seconds / peak
    return row


def parser_for(description: str | None, cases: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(cases)}")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser


def report(
    cases: Mapping[str, Callable[[], Iterable[Row]]], names: list[str], path: Path | None
) -> dict[str, Any]:
    """Runs the named cases, printing a table row as each result comes, and JSON at the end."""
    os.environ.setdefault(ASYNC_DISPATCH_VARIABLE, "1")  # as the commands do
    device = jax.devices()[0]
    if unknown := set(names) - set(cases):
        sys.exit(f"unknown case {', '.join(sorted(unknown))}; choose from {', '.join(cases)}")
    if device.platform != "gpu":
        sys.exit(f"the benchmarks need a GPU, but JAX found only {device.device_kind}")
    results: dict[str, Any] = {"card": device.device_kind, "jax": jax.__version__, "rows": []}
    print(f"{device.device_kind}, jax {jax.__version__}")
    for name in names:
        for row in cases[name]():
            cells = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items())
            print(f"{row['work']:34}", " | ".join(list(cells)[1:]), flush=True)
            results["rows"].append(row)
            if path is not None:
                path.write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results))
    return results
