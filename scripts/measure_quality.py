"""Measures what patterns and positions do to a real model: SmolLM2, in float32, on any device.

The text is the language reference that ships with Python, so it varies a little with its version.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import lcattn
from lcattn.analysis import calibration, layers, recall
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.checkpoints.hub import DEFAULT_MODEL
from lcattn.engine.config import EngineArgs
from lcattn.engine.engine import Engine

SETTINGS = (
    "dense",
    "dual-chunk:6144,1024",
    "sliding-window:1024,4",
    "adaptive:0.95+dual-chunk:6144,1024",
)


def reference_text() -> str:
    """The reference's topics, each paragraph once."""
    return "\n\n".join(
        dict.fromkeys(p for key in sorted(topics) for p in topics[key].split("\n\n"))
    )


def reference_tokens(length: int) -> np.ndarray:
    tokenizer = Checkpoint.open(DEFAULT_MODEL).tokenizer
    assert tokenizer is not None
    return np.array(tokenizer.encode(reference_text())[:length])


def adaptive(folder: Path) -> None:
    """Recall and density on the dense model's own q and k, then the sparse model's perplexity."""
    tokens, pattern = reference_tokens(8192), lcattn.Adaptive()
    dense = lcattn.LLM(dtype="float32")
    (analysis := dense.analyze(tokens, pattern)).save(folder)
    _show(**_summary(analysis))
    for name, llm in (("dense", dense), ("adaptive", lcattn.LLM(dense.model, pattern=pattern))):
        _show(setting=name, perplexity=float(np.exp(-llm.score(tokens).mean())))


def calibrate(folder: Path, length: int = 4096) -> None:
    """Calibrated budgets on unseen text, beside the uniform budgets that do as well there."""
    seen, unseen = np.split(reference_tokens(2 * length), 2)
    engine = Engine(DEFAULT_MODEL, EngineArgs(dtype="float32"))
    engine.load_weights()
    (patterns := calibration.calibrate(engine, seen, 0.95)).save(folder / "patterns.json")
    _show(budgets="calibrated", **(own := _summary(recall.analyze(engine, unseen, patterns))))

    model, heads = (
        list(layers.walk(engine, unseen, "Layers")),
        engine.config.policy.config.num_q_heads,
    )
    for verticals, slashes in calibration.MIXES:
        lo, hi, reached = 64.0, float(length), {}
        while hi > 1.05 * lo:
            size = (lo * hi) ** 0.5
            budget = [max(30, round(verticals * size)), max(100, round(slashes * size))]
            found = [calibration.measure(layer, np.array([budget] * heads)) for layer in model]
            kept, density = np.mean([x[:2] for x in found], (0, 2)).tolist()
            lo, hi = (lo, size) if kept >= own["mean_recall"] else (size, hi)
            if hi == size:
                reached = {"budgets": budget, "mean_recall": kept, "density": density}
        _show(**reached)


def perplexity(folder: Path) -> None:
    """By band of 1,024 tokens, past the 8,192 that the model was trained on."""
    (text := folder / "reference.txt").write_text(reference_text(), encoding="utf-8")
    _eval("perplexity", folder, SETTINGS, "--text-file", text, "--length", 14336, "--band", 1024)


def needle(folder: Path) -> None:
    _eval("needle", folder, SETTINGS[:3], "--lengths", "1024,2048,4096,8192,12288")


def _eval(name: str, folder: Path, settings: tuple[str, ...], *options: object) -> None:
    command = [
        sys.executable,
        "-m",
        "lcattn",
        "eval",
        name,
        "--dtype=float32",
        f"--output={folder}",
    ]
    subprocess.run(
        [*command, *(f"--attention={x}" for x in settings), *map(str, options)], check=True
    )


def _summary(analysis: lcattn.Analysis) -> dict[str, float]:
    return {
        "mean_recall": float(analysis.recall.mean()),
        "lowest_head": float(analysis.recall.min()),
        "density": float(analysis.density.mean()),
    }


def _show(**row: Any) -> None:
    print(json.dumps(row), flush=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (adaptive, calibrate, perplexity, needle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("folder", type=Path, help="where to write results and plots")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    cases[arguments.case](arguments.folder)
