"""Cuts SmolLM2 down to its first layers and the vocabulary of one text, for a GPU with no hub.

Point LCATTN_CUT_MODEL at the folder, and the GPU tests use it.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from measure_quality import reference_tokens

from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.checkpoints.hub import DEFAULT_MODEL

NUM_LAYERS, NUM_TOKENS = 4, 1500


def cut(folder: Path) -> None:
    checkpoint = Checkpoint.open(DEFAULT_MODEL)
    (weights,) = checkpoint.weight_files(progress=True)
    vocabulary, prompt = np.unique(reference_tokens(NUM_TOKENS), return_inverse=True)
    tensors = {
        name: tensor[vocabulary] if "embed_tokens" in name else tensor
        for name, tensor in safetensors.numpy.load_file(weights).items()
        if ".layers." not in name or int(name.split(".")[2]) < NUM_LAYERS
    }
    config = json.loads((checkpoint.folder / "config.json").read_text())
    config |= {"num_hidden_layers": NUM_LAYERS, "vocab_size": len(vocabulary), "eos_token_id": None}
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "prompt.json").write_text(json.dumps(prompt.tolist()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to write")
    cut(parser.parse_args().folder)
