"""Reads the settings of version 1 records that have no `started`.

They know a model by a sample of its bytes or by its commit, and a pattern file as it was written.
"""

import hashlib
from pathlib import Path
from typing import Any

from lcattn.attn.patterns import load_patterns
from lcattn.checkpoints import checkpoint as names
from lcattn.checkpoints.checkpoint import Checkpoint

_FILES = (
    *(names.CONFIG, names.GENERATION_CONFIG, names.PATTERNS),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def migrate(settings: dict[str, Any], checkpoint: Checkpoint, model: str) -> dict[str, Any]:
    """With version 2's name for each setting that has not changed. `model` is the checkpoint's."""
    settings, path = dict(settings), checkpoint.folder / names.PATTERNS
    if _is_same_model(checkpoint, str(settings.get("model")), model):
        settings["model"] = model
    if path.exists() and checkpoint.patterns is not None:
        renamed = load_patterns(path).fingerprint(), checkpoint.patterns.fingerprint()
        settings["pattern"] = str(settings.get("pattern")).replace(*renamed)
    return settings


def _is_same_model(checkpoint: Checkpoint, then: str, now: str) -> bool:
    if _fingerprint(checkpoint, checkpoint.folder) == then:
        return True
    # The hub's cache keeps the folder of each commit.
    for folder in checkpoint.folder.parent.iterdir() if checkpoint.source.on_hub else ():
        if _fingerprint(checkpoint, folder) == then:
            return Checkpoint.open(checkpoint.name, folder.name).fingerprint(False) == now
    return False


def _fingerprint(checkpoint: Checkpoint, folder: Path) -> str:
    paths = (folder / name for name in _FILES)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.exists()))
    if checkpoint.manifest is not None:
        digest.update(repr(sorted(checkpoint.manifest.checksums.items())).encode())
    elif checkpoint.source.on_hub:
        digest.update(folder.name.encode())
    else:
        for path in sorted(folder.glob("*.safetensors")):
            with path.open("rb") as file:
                for n in range(_SAMPLES):
                    file.seek(path.stat().st_size * n // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
