"""Writes results of `versus.py` into docs/benchmarks.md, and draws that table for the README."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from lcattn.analysis.figures import canvas

DOCS = Path(__file__).parents[2] / "docs"
_HEAD = "| Work | lcattn | vLLM | Times its speed | Card | Peer |\n|---|---|---|---|---|---|\n"


def update(results: dict[str, Any], docs: Path = DOCS) -> None:
    """A result replaces the row of the same work, and other rows stay."""
    page = docs / "benchmarks.md"
    before, rest = page.read_text(encoding="utf-8").split(_HEAD)
    table, after = rest.split("\n\n", 1)
    rows = {cells[0]: cells for cells in (line[2:-2].split(" | ") for line in table.splitlines())}
    card = re.sub(r"^NVIDIA | \d+GB.*", "", results["card"])
    for x in results["rows"]:
        times = (_shown(x["ms"]), _shown(x["peer_ms"]), f"{x['speedup']:.2f}")
        rows[x["work"]] = [x["work"], *times, card, x["peer"]]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows.values())
    page.write_text(f"{before}{_HEAD}{table}\n\n{after}", encoding="utf-8")

    picture, (axes,) = canvas("Beside vLLM, with random weights", 8.5, 1.4 + 0.3 * len(rows))
    labels = [f"{work} ({card})" for work, *_, card, _ in rows.values()]
    bars = axes.barh(labels, [float(cells[3]) for cells in rows.values()])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    axes.set(xlabel="times vLLM's speed")
    axes.invert_yaxis()
    picture.savefig(docs / "images" / "vllm.png")


def _shown(milliseconds: float) -> str:
    return f"{milliseconds:.3g} ms" if milliseconds < 500 else f"{milliseconds / 1e3:.3g} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="from the option --json")
    for path in parser.parse_args().files:
        update(json.loads(path.read_text(encoding="utf-8")))
