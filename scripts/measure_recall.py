"""Measures patterns on SmolLM3-3B at 32K tokens, on a CPU, from q and k that are saved once.

--save needs PyTorch and Transformers, and takes about half an hour on two cores.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np

MODEL, LENGTH, THETA = "HuggingFaceTB/SmolLM3-3B", 32768, 5e6
WITH_ROPE, WITHOUT_ROPE = (2, 5, 10, 12, 17), (7, 15, 19)
GROUP, HEAD_DIM = 4, 128


def save(folder: Path, text: Path) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(text.read_text(encoding="utf-8"), return_tensors="pt").input_ids[:, :LENGTH]
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    model.layers = model.layers[: max(WITHOUT_ROPE) + 1]

    def keep(path: Path, module: Any, inputs: Any, output: Any) -> None:
        np.save(path, output[0].half().numpy())

    for layer in WITH_ROPE + WITHOUT_ROPE:
        for name in "qk":
            projection = getattr(model.layers[layer].self_attn, f"{name}_proj")
            projection.register_forward_hook(functools.partial(keep, folder / f"{name}{layer}"))
    with torch.no_grad():
        model.float()(ids, use_cache=False)


def measure(folder: Path) -> None:
    """The first KV head of each layer, with its query heads."""
    import jax

    import lcattn
    from lcattn.attn.api import whole_inputs
    from lcattn.attn.attend import attend
    from lcattn.attn.backends.xla import XLA

    @jax.jit
    def run(q: Any, k: Any, rope: Any, pattern: Any) -> Any:
        options: Any = {"dual_chunk": None, "causal": True, "scale": HEAD_DIM**-0.5, "backend": XLA}
        return attend(whole_inputs(q, k, k, None, None, None, rope=rope, **options), pattern)

    rows = []
    for layer in WITH_ROPE + WITHOUT_ROPE:
        q, k = (
            np.load(folder / f"{name}{layer}.npy").reshape(1, LENGTH, -1, HEAD_DIM)[:, :, :heads]
            for name, heads in (("q", GROUP), ("k", 1))
        )
        arrays = (np.float32(q), np.float32(k), lcattn.Rope(THETA) if layer in WITH_ROPE else None)
        dense, sparse = run(*arrays, lcattn.Dense()), run(*arrays, lcattn.Adaptive(0.95))
        pairs, dense_pairs, recalled, estimated = sparse.counts.sum((0, 1))
        recall = np.exp(sparse.lse - dense.lse).mean()
        rows.append([recall, recalled / estimated, pairs / dense_pairs])
        _show(f"layer {layer}", rows[-1])
    _show("mean", np.mean(rows, 0))


def _show(name: str, row: Any) -> None:
    print("{}: recall {:.3f}, estimated {:.3f}, density {:.3f}".format(name, *row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where q and k are kept")
    parser.add_argument("--save", type=Path, metavar="TEXT", help="run the model on this text")
    arguments = parser.parse_args()
    if arguments.save is None:
        measure(arguments.folder)
    else:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        save(arguments.folder, arguments.save)
