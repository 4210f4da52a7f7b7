"""The hash by which a rerun knows that a line still asks for what was answered."""

import hashlib
import json
from typing import Any

import numpy as np

from lcattn.batch.items import COMPLETION
from lcattn.engine.frontend.params import Sampling

_ALWAYS_HASHED = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
    "seed",
    "stop",
)


def digest(style: Any, sampling: dict[str, Any], prompt: np.ndarray, defaults: Sampling) -> str:
    """Fields that the first release lacked count only where they are set, so its outputs resume."""
    fields = {
        name: value
        for name, value in sampling.items()
        if name in _ALWAYS_HASHED or value != getattr(defaults, name, None)
    }
    if style == COMPLETION and fields.get("logprobs") == 0:
        del fields["logprobs"]  # That release accepted this too.
    content = json.dumps([style, fields], sort_keys=True).encode()
    return hashlib.sha256(content + prompt.astype("<i4").tobytes()).hexdigest()[:16]
