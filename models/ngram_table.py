"""Qwen4's table of n-gram embeddings. It outweighs the model, and stays in the host's memory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from lcattn.models.variants import NgramConfig

NO_TOKEN = -1
"""Stands for a token before the start of a sequence."""
TABLE = ".ple_embedding."
_HASH = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
_NUM_READERS, _WORTH_THREADS = 4, 2**15
_readers = ThreadPoolExecutor(_NUM_READERS, "lcattn-ngrams")


def layout(config: NgramConfig, layer: int, dtype: str) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and type of each of a table's tensors, by its name in a checkpoint."""
    sizes = (config.size, config.num_heads, config.num_heads)
    found: dict[str, Any] = {
        name: ((size,), "int64") for name, size in zip(_HASH, sizes, strict=True)
    }
    for n, shape in enumerate(config.shard_shapes(layer)):
        found[f"ngram_embedding.shard_{n}.weight"] = (shape, dtype)
    return {f"model.layers.{layer}.ple{TABLE}{name}": x for name, x in found.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class NgramTable:
    config: NgramConfig
    dtype: str
    # The disk cache knows a model by its repr, which must therefore hold no address.
    load: Callable[[], dict[str, Any]] = dataclasses.field(repr=False)

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        """As in `layout`. A shard need only take an array of rows as an index."""
        return self.load()

    @classmethod
    def read(cls, config: NgramConfig, layer: int, dtype: str, read: Callable[[str], Any]) -> Self:
        tensors = {name: read(name) for name in layout(config, layer, dtype)}
        _, sizes, offsets, *shards = tensors.values()
        if sizes.min() < 1 or offsets.min() < 0 or (offsets + sizes).max() > sum(map(len, shards)):
            raise ValueError(
                f"the heads of layer {layer}'s n-gram table lie outside it; download it again"
            )
        return cls(config, dtype, tensors.copy)

    @classmethod
    def random(cls, config: NgramConfig, layer: int, dtype: str) -> Self:
        """It takes no memory until it is used."""

        def draw() -> dict[str, Any]:
            rng, sizes = np.random.default_rng(layer), np.array(config.head_rows(layer))
            hashing = [2 * rng.integers(2**40, size=config.size) + 1, sizes, sizes.cumsum() - sizes]
            shards = [
                rng.standard_normal(x, np.float32).astype(dtype) for x in config.shard_shapes(layer)
            ]
            return dict(zip(layout(config, layer, dtype), hashing + shards, strict=True))

        return cls(config, dtype, draw)

    def rows(self, windows: np.ndarray) -> np.ndarray:
        """The embeddings [..., embed_dim] for `windows` [..., size] of tokens, newest last."""
        config, (multipliers, sizes, offsets, *shards) = self.config, self.tensors.values()
        tokens = np.array(windows, np.int64)[..., ::-1]
        earlier = tokens[..., 1:]
        has_ended = np.logical_or.accumulate(np.isin(earlier, [NO_TOKEN, config.end_token]), -1)
        earlier[has_ended] = config.end_token
        hashes = np.bitwise_xor.accumulate(tokens * multipliers, axis=-1)[..., 1:]
        rows = np.repeat(hashes, config.heads_per_ngram, axis=-1) % sizes + offsets
        return self._gather(shards, rows.ravel()).reshape(*rows.shape[:-1], config.embed_dim)

    def _gather(self, shards: Sequence[Any], rows: np.ndarray) -> np.ndarray:
        numbers, places = np.divmod(rows, len(shards[0]))
        found = np.empty((len(rows), self.config.embed_dim // self.config.num_heads), self.dtype)
        order = np.argsort(numbers.astype(np.min_scalar_type(len(shards))), kind="stable")
        by_shard = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)

        def read(some: Sequence[np.ndarray]) -> None:
            for these in some:
                found[these] = shards[numbers[these[0]]][places[these]]

        if len(rows) < _WORTH_THREADS:
            read(by_shard)
        else:
            list(_readers.map(read, (by_shard[n::_NUM_READERS] for n in range(_NUM_READERS))))
        return found
