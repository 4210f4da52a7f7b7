"""Draws the manual's pictures of patterns and positions, and its speed chart from its own table."""

import re
from pathlib import Path

import numpy as np
from measure_quality import reference_tokens

import lcattn
from lcattn.analysis.figures import canvas

DOCS = Path(__file__).parents[1] / "docs"


def patterns() -> None:
    llm = lcattn.LLM(dtype="float32")
    q, k, _ = llm.qkv(reference_tokens(2048), layer=4)
    shown = [
        lcattn.SlidingWindow(400, 24),
        lcattn.VerticalSlash(60, 104),
        lcattn.BlockSparse(4),
        lcattn.Adaptive(0.9),
    ]
    picture, panels = canvas("The pairs attended in one head of SmolLM2", 11, 3.4, len(shown))
    for axes, pattern in zip(panels, shown, strict=True):
        mask = lcattn.attention_mask(q, k, pattern, rope=llm.config.rope)[0, 0]
        axes.imshow(np.tri(2048) * 0.15 + mask, "Blues", vmin=0, vmax=1.3)
        axes.set(title=re.sub(r"\w+=", "", str(pattern)), xlabel="key")
    panels[0].set(ylabel="query")
    picture.savefig(DOCS / "images" / "patterns.png")


def positions() -> None:
    i, j = np.indices((48, 48))
    size, c, window, sinks = 16, 12, 12, 4
    choices = [i % c, np.minimum(i % c + c, size), np.full_like(i, size)]
    behind = np.where(j < sinks, np.minimum(i, sinks + window - 1) - j, np.nan)
    distances = {
        "plain RoPE": i - j,
        f"DualChunk({size}, {size - c})": np.choose(np.clip(i // c - j // c, 0, 2), choices)
        - j % c,
        f"SlidingWindow({window}, {sinks})": np.where(i - j < window, i - j, behind),
    }
    picture, panels = canvas("The distance from query to key, as RoPE sees it", 10, 3.6, 3)
    for axes, (name, distance) in zip(panels, distances.items(), strict=True):
        image = axes.imshow(np.where(j <= i, distance, np.nan), "turbo", vmin=0, vmax=47)
        axes.set(title=name, xlabel="key")
    panels[0].set(ylabel="query")
    picture.colorbar(image, ax=panels, shrink=0.8)
    picture.savefig(DOCS / "images" / "positions.png")


def speed() -> None:
    row = r"^\| (.+?) \| ([\d.]+) \| (cuDNN|FlexAttention) \| ([\d.]+) \|"
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    hopper, _ = page.split("## Training")
    rows = re.findall(row, hopper, re.MULTILINE)
    picture, (axes,) = canvas("Attention on one H200, in Qwen2.5-7B's shapes", 8.5, 4.2)
    labels = [f"{work}, against {peer}" for work, _, peer, _ in rows]
    bars = axes.barh(labels, [float(theirs) / float(ours) for _, ours, _, theirs in rows])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="times the peer's speed", xlim=(0, 1.9))
    axes.invert_yaxis()
    picture.savefig(DOCS / "images" / "speed.png")


if __name__ == "__main__":
    for draw in (patterns, positions, speed):
        draw()
