"""Measures the host's peak memory while a random model loads onto four simulated CPU devices."""

import argparse
import json
import multiprocessing
import os
import tempfile
import threading
from pathlib import Path

import jax
import numpy as np
import psutil
import safetensors.numpy

import lcattn
from lcattn.checkpoints import tensors
from lcattn.models import ModelConfig

SHAPE = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "dtype": "float16",
}


def write(folder: Path, num_layers: int) -> None:
    fields, rng = SHAPE | {"num_hidden_layers": num_layers}, np.random.default_rng(0)
    weights = {
        name: rng.integers(2**13, size=shape, dtype=np.uint16).view(np.float16)
        for name, shape in tensors.shapes(ModelConfig.from_dict(fields)).items()
    }
    (source := folder / "safetensors").mkdir()
    (source / "config.json").write_text(json.dumps(fields))
    safetensors.numpy.save_file(weights, source / "model.safetensors")
    lcattn.LLM(source, progress=False).save(folder / "orbax")


def load(folder: Path) -> None:
    """Counts all resident memory, mapped files included, over what the libraries took."""
    import orbax.checkpoint  # noqa: F401

    jax.devices()
    process, loaded = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not loaded.wait(0.002):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    llm = lcattn.LLM(folder, tensor_parallel=4, progress=False)
    jax.block_until_ready(held := jax.live_arrays())
    loaded.set()
    row = {
        "on_devices_MiB": sum(x.nbytes for x in held),
        "largest_tensor_MiB": max(x.nbytes for x in jax.tree.leaves(llm.model)),
        "peak_MiB": max(sizes) - sizes[0],
    }
    print(json.dumps({"format": folder.name} | {k: v >> 20 for k, v in row.items()}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    layers = parser.parse_args().layers
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    with tempfile.TemporaryDirectory() as name:
        write(Path(name), layers)
        for kind in ("safetensors", "orbax"):
            child = multiprocessing.get_context("spawn").Process(
                target=load, args=[Path(name, kind)]
            )
            child.start()
            child.join()
