"""Sends a tree of small host arrays to the device as one, since each transfer takes 0.1 ms."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.tree_util import PyTreeDef

from lcattn.shapes import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle:
    """Arrays of 32-bit numbers, end to end."""

    words: Any
    structure: PyTreeDef = static()
    shapes: tuple[tuple[tuple[int, ...], np.dtype], ...] = static()

    @classmethod
    def of(cls, tree: Any) -> "Bundle":
        arrays, structure = jax.tree.flatten(tree)
        words = np.concatenate([array.ravel().view(np.int32) for array in arrays])
        return cls(words, structure, tuple((array.shape, array.dtype) for array in arrays))

    def open(self) -> Any:
        """The tree again, inside a compiled program."""
        arrays, start = [], 0
        for shape, dtype in self.shapes:
            words = self.words[start : start + math.prod(shape)]
            arrays.append(lax.bitcast_convert_type(words, dtype).reshape(shape))
            start += len(words)
        return jax.tree.unflatten(self.structure, arrays)
