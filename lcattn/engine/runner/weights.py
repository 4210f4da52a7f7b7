"""Modules as the programs take them: a flat list of arrays, and a static structure.

Flattening Flax modules for every dispatch would take longer than a decode step.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from lcattn.engine.batching import Tuning
from lcattn.engine.runner import programs
from lcattn.engine.runner.compiler import Compiler


class Flat(NamedTuple):
    arrays: programs.Weights
    structure: PyTreeDef

    @classmethod
    def of(cls, module: Any) -> "Flat":
        return cls(*jax.tree.flatten(module))


class Block(NamedTuple):
    """The layers of one program."""

    arrays: programs.Weights
    structure: PyTreeDef
    stacks: programs.Stacks = ()


def prefill_blocks(layers: Sequence[Any]) -> list[Block]:
    return [Block(*Flat.of([layer])) for layer in layers]


def decode_blocks(layers: Sequence[Any], tuning: Tuning, compiler: Compiler) -> list[Block]:
    """A dispatch costs the host microseconds for each array, so small ones come in stacks."""
    size = _block_size(list(map(jax.tree.structure, layers)), tuning.decode_layers)
    blocks = []
    for leaves, structure in (Flat.of(list(x)) for x in itertools.batched(layers, size)):
        stacks = _small_and_alike(leaves, tuning.stacked_bytes)
        groups = [[leaves[n] for n in numbers] for numbers in stacks]
        stacked = compiler.run(programs.stack, None, groups) if groups else []
        taken = set(itertools.chain(*stacks))
        others = [x for n, x in enumerate(leaves) if n not in taken]
        blocks.append(Block(stacked + others, structure, stacks))
    return blocks


def _small_and_alike(leaves: programs.Weights, max_bytes: int) -> programs.Stacks:
    found: dict[Hashable, list[int]] = {}
    for n, x in enumerate(leaves):
        is_plain = jnp.issubdtype(x.dtype, jnp.number) and jax.dtypes.itemsize_bits(x.dtype) >= 8
        if is_plain and x.nbytes <= max_bytes:
            found.setdefault((x.shape, x.dtype, x.sharding), []).append(n)
    return tuple(tuple(numbers) for numbers in found.values() if len(numbers) > 1)


def _block_size(kinds: Sequence[Hashable], most: int) -> int:
    """The layers in a decode program. Two unlike blocks that take turns become one."""
    size = max(n for n in range(1, most + 1) if len(kinds) % n == 0)
    blocks, pairs = (set(itertools.batched(kinds, n)) for n in (size, 2 * size))
    return 2 * size if len(pairs) < len(blocks) else size
