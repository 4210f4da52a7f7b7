"""The plots. They bypass pyplot, so they choose no back end and open no window."""

import io
import itertools
from typing import Any

import numpy as np
from matplotlib import colors, figure, lines, ticker

from lcattn.analysis.pooling import Pooled

_KEPT = "#00c8e0"


class Figure(figure.Figure):
    """One that a notebook shows."""

    def _repr_png_(self) -> bytes:
        self.savefig(data := io.BytesIO(), format="png")
        return data.getvalue()


def _as_text(name: str) -> str:
    """Matplotlib reads math between dollars, and leaves a leading underscore out of a legend."""
    return (" " if name.startswith("_") else "") + name.replace("$", r"\$")


def canvas(title: str, width: float, height: float, columns: int = 1) -> tuple[Figure, Any]:
    picture = Figure((width, height), dpi=110, layout="constrained")
    picture.suptitle(_as_text(title), wrap=True)
    return picture, picture.subplots(1, columns, squeeze=False)[0]


def heads(title: str, layers: list[int], recall: np.ndarray, density: np.ndarray) -> Figure:
    picture, panels = canvas(title, 9, 6, columns=2)
    for axes, name, values in zip(panels, ("recall", "density"), (recall, density), strict=True):
        picture.colorbar(axes.imshow(values, aspect="auto"))
        axes.set(title=name, xlabel="head", ylabel="layer")
        axes.locator_params(integer=True)
        rows = range(0, len(layers), -(-len(layers) // 12))
        axes.set_yticks(rows, [str(layers[row]) for row in rows])
    return picture


def tradeoff(title: str, layers: list[int], recall: np.ndarray, density: np.ndarray) -> Figure:
    picture, (axes,) = canvas(title, 7, 5)
    layer = np.repeat(layers, recall.shape[1])
    dots = axes.scatter(density, recall, c=layer, s=16)
    picture.colorbar(dots, label="layer", ticks=ticker.MaxNLocator(integer=True))
    axes.set(xlabel="density", ylabel="recall", xlim=0, title="one dot for each head")
    axes.grid(alpha=0.3)
    return picture


def attention(title: str, subtitle: str, pooled: Pooled) -> Figure:
    picture, (axes,) = canvas(title, 7.5, 6.6)
    edge = len(pooled.mass) * pooled.cell_size
    future = ~np.tri(len(pooled.mass), dtype=bool)
    mass = np.ma.array(np.maximum(pooled.mass, 1e-5), mask=future)
    image = axes.imshow(mass, "magma", colors.LogNorm(1e-5, 1), extent=(0, edge, edge, 0))
    picture.colorbar(image, label=f"dense attention on {pooled.cell_size:,} keys")
    # Enlarged first, so that the outline follows the cells' edges.
    kept = np.pad(np.kron(pooled.kept >= 0.5, np.ones((8, 8))), 1)
    at = (np.arange(len(kept)) - 0.5) * pooled.cell_size / 8
    axes.contour(at, at, kept, [0.5], colors=_KEPT, linewidths=0.9)
    axes.contourf(at, at, kept, [-1, 0.5], colors="white", alpha=0.45)
    axes.legend(
        [lines.Line2D([], [], color=_KEPT)],
        ["kept; cells mostly dropped are pale"],
        loc="upper right",
    )
    axes.set(title=subtitle, xlabel="key", ylabel="query", xlim=(0, edge), ylim=(edge, 0))
    return picture


def perplexity(results: dict[str, Any]) -> Figure:
    picture, (axes,) = canvas(f"Perplexity by position: {results['model']}", 8, 4.5)
    edges = np.array(results["edges"])
    for setting, marker in zip(results["settings"], itertools.cycle("osD^v<>")):
        middles = (edges[1:] + edges[:-1]) / 2
        axes.plot(
            middles,
            setting["by_position"],
            f"{marker}-",
            mfc="none",
            label=_as_text(setting["name"]),
        )
    if edges[-1] > results["trained_length"]:
        axes.axvline(results["trained_length"], color="gray", ls=":", label="trained length")
    axes.set(xlabel="position", ylabel="perplexity", yscale="log", xlim=(0, edges[-1]))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(2, 0.6)))
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    return picture


def needle(results: dict[str, Any]) -> Figure:
    settings, lengths, depths = results["settings"], results["lengths"], results["depths"]
    width = max(7, len(settings) * (1.2 + 0.6 * len(lengths)))
    title = f"Keys found, of {results['trials']} in each cell: {results['model']}"
    picture, panels = canvas(title, width, 1.8 + 0.45 * len(depths), len(settings))
    for axes, setting in zip(panels, settings, strict=True):
        found = np.array(setting["found"]).T
        axes.imshow(found, "RdBu", vmin=-0.3 * results["trials"], vmax=1.3 * results["trials"])
        for (row, column), count in np.ndenumerate(found):
            axes.text(column, row, count, ha="center", va="center", weight="bold")
        axes.set_xticks(range(len(lengths)), [f"{n:,}" for n in lengths], rotation=30)
        axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
        axes.set(title=_as_text(setting["name"]), xlabel="tokens", ylabel="depth", aspect="auto")
    return picture


def ruler(results: dict[str, Any]) -> Figure:
    tasks, lengths = results["tasks"], results["lengths"]
    columns = len(tasks) + 1
    picture, panels = canvas(
        f"Retrieval by length: {results['model']}", max(8, 2.9 * columns), 4, columns
    )
    for setting, marker in zip(results["settings"], itertools.cycle("osD^v<>")):
        for axes, values in zip(panels, [*setting["found"], setting["seconds"]], strict=True):
            axes.plot(lengths, values, f"{marker}-", mfc="none", label=_as_text(setting["name"]))
    for axes, task, possible in zip(panels, tasks, results["possible"], strict=False):
        axes.set(
            title=task, ylabel=f"found of {possible}", ylim=(-0.05 * possible, 1.05 * possible)
        )
        axes.locator_params(axis="y", integer=True)
    panels[-1].set(title="first token", ylabel="seconds", ylim=0)
    for axes in panels:
        axes.set(xlabel="tokens", xscale="log")
        axes.set_xticks(lengths, [f"{n:,}" for n in lengths], rotation=45)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return picture
