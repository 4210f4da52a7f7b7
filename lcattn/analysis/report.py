"""What `LLM.analyze` returns."""

import dataclasses
import html
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lcattn.analysis.layers import check_layer
from lcattn.analysis.pooling import Pooled
from lcattn.checks import whole_number
from lcattn.files import local_path, writing

FORMAT_VERSION = 1
"""Of the JSON that `analyze` and `eval` write."""


def plots() -> Any:
    """The module that draws, which needs matplotlib."""
    try:
        from lcattn.analysis import figures
    except ModuleNotFoundError as error:
        raise ValueError(f"plots need {error.name}; run: pip install matplotlib") from None
    return figures


def write(folder: Path, name: str, fields: dict[str, Any]) -> None:
    content = json.dumps({"version": FORMAT_VERSION} | fields, indent=1, default=np.ndarray.tolist)
    with writing(path := folder / f"{name}.json"):
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(content + "\n", encoding="utf-8")


def save_plot(picture: Any, path: Path) -> None:
    with writing(path):
        picture.savefig(path)


def as_text(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Analysis:
    """A pattern against dense attention. It prints as a table, in a notebook too.

    Attributes:
        pattern: the pattern that was measured.
        backend: "pallas", "pallas-portable" or "xla".
        prompt_tokens: the length of the prompt.
        layers: the numbers of the layers in these arrays: all but the recurrent ones.
        recall: [layers, heads]: the mean over queries of `exp(lse_sparse - lse_dense)`.
        density: [layers, heads]: the share of dense causal attention's tiles that were computed.
        error: [layers, heads]: the norm of the output's error, over the norm of the dense output.
        seconds: [layers]: the time of the pattern's attention, estimation included.
        dense_seconds: [layers]: the time of dense attention.
    """

    pattern: str
    backend: str
    prompt_tokens: int
    layers: list[int]
    recall: np.ndarray
    density: np.ndarray
    error: np.ndarray
    seconds: np.ndarray
    dense_seconds: np.ndarray
    _pool: Callable[[int, int], Pooled]

    def plot_heads(self) -> Any:
        """A matplotlib figure of recall and density, by layer and head."""
        return plots().heads(self._title(), self.layers, self.recall, self.density)

    def plot_tradeoff(self) -> Any:
        """A figure of each head's recall against its density."""
        return plots().tradeoff(self._title(), self.layers, self.recall, self.density)

    def plot_attention(self, layer: int | None = None, head: int | None = None) -> Any:
        """A figure of one head's pooled attention under its kept tiles.

        What is left unset is chosen for the lowest recall. Any other head than the lowest of all
        runs the model again, up to its layer.
        """
        draw, num_heads = plots().attention, self.recall.shape[1]
        head = None if head is None else whole_number("head", head, 0, num_heads - 1)
        if layer is None:
            layer = self.layers[
                (self.recall.min(1) if head is None else self.recall[:, head]).argmin()
            ]
        row = self.layers.index(layer := check_layer("layer", layer, self.layers))
        head = int(self.recall[row].argmin()) if head is None else head
        recall, density = self.recall[row, head], self.density[row, head]
        subtitle = f"layer {layer}, head {head}: recall {recall:.3f} at density {density:.2f}"
        return draw(self._title(), subtitle, self._pool(layer, head))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `analysis.json`, and the three plots as PNG files."""
        folder = local_path(folder)
        write(folder, "analysis", {k: v for k, v in vars(self).items() if k != "_pool"})
        for name in ("heads", "tradeoff", "attention"):
            save_plot(getattr(self, f"plot_{name}")(), folder / f"{name}.png")

    def __repr__(self) -> str:
        return f"{self._title()}\n{as_text(self._rows())}"

    def _repr_html_(self) -> str:
        header, *body = self._rows()
        cells = ["".join(f"<th>{name}</th>" for name in header)]
        cells += ["".join(f"<td>{cell}</td>" for cell in row) for row in body]
        rows = "".join(f"<tr>{row}</tr>" for row in cells)
        return f"<table><caption>{html.escape(self._title())}</caption>{rows}</table>"

    def _title(self) -> str:
        return f"{self.pattern} on {self.prompt_tokens:,} tokens, with {self.backend}"

    def _rows(self) -> list[list[str]]:
        rows = [["layer", "recall", "lowest", "density", "error", "ms", "dense ms"]]
        for at in [*range(len(self.recall)), slice(None)]:
            shares = (self.recall[at].mean(), self.recall[at].min(), self.density[at].mean())
            rows.append(
                [str(self.layers[at]) if isinstance(at, int) else "all"]
                + [f"{x:.3f}" for x in (*shares, self.error[at].mean())]
                + [f"{1e3 * x[at].sum():,.1f}" for x in (self.seconds, self.dense_seconds)]
            )
        return rows
