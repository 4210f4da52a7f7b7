"""Checks prompts in the forms that users pass them."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

type Prompt = str | Sequence[int] | np.ndarray | jax.Array


def as_list(prompts: Any) -> list[Prompt]:
    """One prompt or several, as a list."""
    if isinstance(prompts, bytes | Mapping) or not isinstance(prompts, Iterable):
        raise ValueError(f"prompts={prompts!r:.80} must be a string, token ids, or a list of those")
    if isinstance(prompts, str):
        return [prompts]
    items: Any = prompts.tolist() if isinstance(prompts, np.ndarray | jax.Array) else list(prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items


def token_ids(prompt: Any, vocab_size: int) -> np.ndarray:
    """The prompt as int32 [n], if it is a non-empty list of ids in the vocabulary."""
    try:
        ids = np.asarray(prompt)
    except ValueError:
        ids = np.asarray(None)
    if ids.shape == (0,):
        raise ValueError("the prompt is empty; give at least one token")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(
            f"prompt {prompt!r:.80} must be a string or a list of token ids; use chat() for messages"
        )
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise ValueError(
            f"token id {outside[0]} is outside the vocabulary; ids run from 0 to {vocab_size - 1:,}"
        )
    return ids.astype(np.int32)
