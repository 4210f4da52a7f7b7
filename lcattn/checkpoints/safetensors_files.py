"""Reads a checkpoint's safetensors files."""

import dataclasses
import functools
import json
import math
import mmap
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import safetensors
import safetensors.numpy

from lcattn.checkpoints import fused_experts, packed, tensors
from lcattn.checkpoints.fused_experts import Piece
from lcattn.checkpoints.tensors import EMBEDDING, HEAD, Read, Stored
from lcattn.fp8 import FP8
from lcattn.models.config import ModelConfig
from lcattn.models.names import WRAPPED_PREFIXES, is_stacked, with_wrapper, without_wrapper
from lcattn.models.ngram_table import TABLE
from lcattn.models.quantization.hf_quantization import Schemes
from lcattn.models.quantization.known_fields import HARMLESS_TENSORS
from lcattn.progress import progress_bar

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD_BYTES = 2**31
_SHARDS = f"{TABLE}ngram_embedding."
_NUMPY_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": FP8}
_SCALES = (".weight_scale", ".weight_scale_inv")

type Others = Mapping[str, tuple[Stored, Callable[[], np.ndarray]]]
"""Tensors that are no part of the decoder, each with a function that reads it as floats."""


class Contents(NamedTuple):
    """The tensors of some files, under the names that a model of text alone has."""

    stored: dict[str, Stored]
    places: dict[str, tuple[Path, str]]  # each one's file, and its name there

    @property
    def prefix(self) -> str:
        """What the files have in place of `model.`."""
        names = [name for _, name in self.places.values()]
        found = (x for x in WRAPPED_PREFIXES if any(name.startswith(x) for name in names))
        return next(found, "model.")


def contents(files: Sequence[Path]) -> Contents:
    found = Contents({}, {})
    for path in files:
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                for own in file.keys():  # noqa: SIM118
                    name, header = without_wrapper(own), file.get_slice(own)
                    if (first := found.places.setdefault(name, (path, own))) != (path, own):
                        raise ValueError(f"{own} is in both {first[0]} and {path}")
                    found.stored[name] = Stored(tuple(header.get_shape()), header.get_dtype())
        except safetensors.SafetensorError as error:
            raise _damaged(path, error) from None
    return found


def reader(
    found: Contents, config: ModelConfig, schemes: Schemes | None, unused: tuple[str, ...]
) -> Read:
    """Checks every tensor's name, shape and type against `config` before any is read.

    Those whose names start with one of `unused` are passed over.
    """
    in_files, places = found
    used = {name: x for name, x in in_files.items() if not name.startswith(unused)}
    pieces, tables = fused_experts.pieces(used, config), _ngram_shards(used, places, config)
    pieces = {name: x for name, x in pieces.items() if _SHARDS not in name}
    if config.tied_embeddings and HEAD in pieces and EMBEDDING not in pieces:
        pieces[EMBEDDING] = pieces.pop(HEAD)  # A tied matrix may be saved under either name.
    of_head = {name for name in pieces if name.startswith("lm_head.")}
    if config.tied_embeddings and schemes is not None and of_head - {HEAD, "lm_head.bias"}:
        pieces = {name: x for name, x in pieces.items() if name not in of_head}  # a quantized copy
    stored, read = {name: piece.stored for name, piece in pieces.items()}, _reader(pieces, places)
    stored |= {name: Stored(x.rows.shape, "F32") for name, x in tables.items()}
    if schemes is None:
        tensors.check(stored, tensors.layout(config))
    unpacked = read if schemes is None else packed.reader(read, stored, schemes, config)
    has_both = config.tied_embeddings and HEAD in stored
    if has_both and not np.array_equal(read(HEAD), read(EMBEDDING)):
        raise ValueError(
            f"the config ties the embeddings, but {HEAD} differs from {EMBEDDING}; "
            "set tie_word_embeddings to false"
        )
    return lambda name: cast(np.ndarray, tables[name]) if name in tables else unpacked(name)


@dataclasses.dataclass(frozen=True)
class _MappedRows:
    """A shard of an n-gram table, of which only the rows that are used are ever read."""

    rows: np.ndarray
    scale: float | None  # for fp8

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = np.asarray(self.rows[index])
        return rows if self.scale is None else rows.astype(np.float32) * self.scale

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def _ngram_shards(
    stored: Mapping[str, Stored], places: Mapping[str, tuple[Path, str]], config: ModelConfig
) -> dict[str, _MappedRows]:
    """A table that was saved whole is cut as the config says."""
    found, byte_ranges = {}, functools.cache(_byte_ranges)

    def mapped(name: str) -> np.ndarray:
        (path, own), (shape, dtype) = places[name], stored[name]
        if dtype not in _NUMPY_TYPES:
            raise ValueError(
                f"{own} is {dtype}; use a checkpoint whose n-gram table has 16 bits, or fp8"
            )
        first, last = byte_ranges(path)[own]
        return (
            np.memmap(path, np.uint8, "r", first, last - first)
            .view(_NUMPY_TYPES[dtype])
            .reshape(shape)
        )

    for name in (x for x in stored if _SHARDS in x and not x.endswith(".weight_scale")):
        table, _, part = name.partition(_SHARDS)
        rows, scale = mapped(name), None
        if rows.dtype == FP8:
            scales = [x for x in (f"{name}_scale", f"{table}{_SHARDS}weight_scale") if x in stored]
            if not scales or math.prod(stored[scales[0]].shape) != 1:
                raise ValueError(f"{name} is fp8, and needs one weight_scale; download it again")
            scale = float(mapped(scales[0]).ravel()[0])
        if part != "weight" or config.ngrams is None:
            found[name] = _MappedRows(rows, scale)
            continue
        size = -(-len(rows) // config.ngrams.num_shards)
        for n, first in enumerate(range(0, len(rows), size)):
            found[f"{table}{_SHARDS}shard_{n}.weight"] = _MappedRows(
                rows[first : first + size], scale
            )
    return found


def unused_tensors(
    files: Sequence[Path], schemes: Schemes | None, prefixes: tuple[str, ...]
) -> Others:
    """Those that loading passes over."""
    stored, places = contents(files)
    read = _reader({name: Piece(name, x) for name, x in stored.items()}, places)
    found = {}
    for name, tensor in stored.items():
        if not name.startswith(prefixes) or name.endswith((*_SCALES, *HARMLESS_TENSORS)):
            continue
        if schemes is not None and tensor.dtype == "F8_E4M3":
            matrix = name.removesuffix(".weight")
            fetch = functools.partial(packed.dequantized_fp8, matrix, schemes, stored, read)
        elif tensors.is_float(tensor.dtype):
            fetch = functools.partial(read, name)
        else:
            raise ValueError(
                f"{name} is {tensor.dtype}, in a layer that lcattn does not load, and an export "
                "would lose it; export the model's 16-bit or fp8 checkpoint"
            )
        found[places[name][1]] = tensor, fetch
    return found


def _reader(pieces: Mapping[str, Piece], places: Mapping[str, tuple[Path, str]]) -> Read:
    byte_ranges = functools.cache(_byte_ranges)

    def read(wanted: str) -> np.ndarray:
        piece = pieces[wanted]
        path, name = places[piece.name]
        with safetensors.safe_open(path, framework="numpy") as file:
            if piece.stored.dtype == "F8_E4M3":  # The library has no NumPy type for it.
                shape, (first, _) = file.get_slice(name).get_shape(), byte_ranges(path)[name]
                mapped = np.memmap(path, np.uint8, "r", first, tuple(shape))
                tensor = np.array(mapped[piece.part or ()]).view(FP8)
            else:
                tensor = file.get_slice(name)[piece.part] if piece.part else file.get_tensor(name)
        return tensor.T if piece.is_transposed else tensor

    return read


def _byte_ranges(path: Path) -> dict[str, tuple[int, int]]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    offsets = {name: entry["data_offsets"] for name, entry in header.items()}
    return {name: (start + first, start + last) for name, (first, last) in offsets.items()}


def write(
    folder: Path, read: Read, config: ModelConfig, others: Others, prefix: str, progress: bool
) -> None:
    """Writes the weights in shards with an index, as Transformers does, one shard at a time."""
    layout = {with_wrapper(name, prefix): x for name, x in tensors.layout(config).items()}
    shards, total = list[list[str]](), 0
    if config.family is not None and config.family.stacks_experts:
        layout = {name: x for name, x in layout.items() if not is_stacked(name)}
        stacks = fused_experts.stacks(read, config)
        others = {**others, **{with_wrapper(name, prefix): x for name, x in stacks.items()}}
    for name, (tensor, _) in others.items():
        layout[name] = Stored(tensor.shape, "float32" if tensor.dtype == "F32" else config.dtype)
    for name, tensor in layout.items():
        if total // _SHARD_BYTES >= len(shards):
            shards.append([])
        shards[-1].append(name)
        total += math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
    weight_map: dict[str, str] = {}
    for number, names in enumerate(progress_bar(progress, shards, desc="Saving weights"), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else WEIGHTS
        arrays = {
            x: np.ascontiguousarray(
                others[x][1]() if x in others else read(without_wrapper(x)), layout[x].dtype
            )
            for x in names
        }
        # Written here, since the library's own writing hides the system's error.
        (folder / file).write_bytes(safetensors.numpy.save(arrays, metadata={"format": "pt"}))
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def checksums(files: Sequence[Path]) -> dict[str, int]:
    """The CRC-32 of each tensor, on every core and with no copy."""
    found: dict[str, int] = {}
    for path in files:
        try:
            with safetensors.safe_open(path, framework="numpy"):  # This checks the header.
                found |= _checksums_in(path)
        except safetensors.SafetensorError as error:
            raise _damaged(path, error) from None
    return found


def _checksums_in(path: Path) -> dict[str, int]:
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ThreadPoolExecutor() as threads,
    ):
        ranges = _byte_ranges(path)

        def checksum(name: str) -> int:
            first, last = ranges[name]
            return zlib.crc32(memoryview(data)[first:last])

        return dict(zip(ranges, threads.map(checksum, ranges), strict=True))


def _damaged(path: Path, cause: Exception) -> ValueError:
    return ValueError(f"{path} is cut short or damaged ({cause}); download it again")
