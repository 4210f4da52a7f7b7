"""Reads the matrices that quantizers have packed, as the tensors of `tensors.layout`."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lcattn.checkpoints import tensors
from lcattn.checkpoints.tensors import Read, Stored
from lcattn.fp8 import FP8
from lcattn.models.config import ModelConfig
from lcattn.models.names import checkpoint_names
from lcattn.models.quantization import hf_quantization
from lcattn.models.quantization.formats import WeightFormats
from lcattn.models.quantization.hf_quantization import Scheme, Schemes
from lcattn.models.quantization.known_fields import HARMLESS_TENSORS

_WORD_BITS = 32
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where AWQ keeps each of a word's eight outputs."""


class _Names(NamedTuple):
    """What a layout calls a matrix's tensors."""

    quantized: str
    scales: str
    zeros: str
    groups: str


_GPTQ_NAMES = _Names("qweight", "scales", "qzeros", "g_idx")
_NAMES = {
    "plain": _Names("weight", "weight_scale", "weight_zero_point", "weight_g_idx"),
    "fp8": _Names("weight", "weight_scale_inv", "weight_zero_point", "weight_g_idx"),
    "packed": _Names("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"),
    **dict.fromkeys(["gptq", "gptq_v2", "awq"], _GPTQ_NAMES),
}


def _names(matrix: str, scheme: Scheme, stored: Mapping[str, Stored]) -> _Names:
    """In fp8 either name of the scales means a factor."""
    is_plain = scheme.layout == "fp8" and f"{matrix}.weight_scale" in stored
    return _Names(*(f"{matrix}.{part}" for part in _NAMES["plain" if is_plain else scheme.layout]))


def dequantized_fp8(
    matrix: str, schemes: Schemes, stored: Mapping[str, Stored], read: Read
) -> np.ndarray:
    """A matrix that is no part of the decoder, in float32."""
    scheme, shape = schemes.scheme_of(matrix), stored[f"{matrix}.weight"].shape
    assert scheme is not None
    found = _Matrix(matrix, scheme, shape, stored, read)
    groups = np.arange(shape[1]) // (scheme.format.group_size or shape[1])
    return found.quantized().astype(np.float32) * found.scales()[:, groups]


def formats_of(
    stored: Mapping[str, Stored], schemes: Schemes, config: ModelConfig
) -> WeightFormats:
    """Lists of skipped modules are often incomplete, so a matrix is quantized if it has scales."""

    def scheme_of(matrix: str) -> Scheme | None:
        scheme = schemes.scheme_of(matrix)
        return scheme if scheme and _names(matrix, scheme, stored).scales in stored else None

    return hf_quantization.formats(scheme_of, config)


def reader(read: Read, stored: Mapping[str, Stored], schemes: Schemes, config: ModelConfig) -> Read:
    """Checks every tensor's name, shape and type against `config` before any is read."""
    wanted, matrices = tensors.layout(config), dict[str, _Matrix]()
    for module, _ in config.weight_formats:
        for name in checkpoint_names(module, config):
            scheme = schemes.scheme_of(name)
            assert scheme is not None
            matrices[name] = _Matrix(name, scheme, wanted[f"{name}.weight"].shape, stored, read)

    expected = {
        name: tensor
        for name, tensor in wanted.items()
        if ".scaling." not in name and name.removesuffix(".weight") not in matrices
    }
    for matrix in matrices.values():
        expected |= matrix.expected()
    # AutoGPTQ gives a bias of zeros to every matrix that has none.
    spare_biases = {f"{name}.bias" for name in matrices} & stored.keys() - expected.keys()
    unused = {name for name in spare_biases if not read(name).any()}
    unused |= {name for name in stored if name.endswith(HARMLESS_TENSORS)}
    tensors.check({name: x for name, x in stored.items() if name not in unused}, expected)

    def read_unpacked(name: str) -> np.ndarray:
        module, part = tensors.split_name(name)
        if part == "scaling.groups" and module.endswith("qkv_proj"):
            names = checkpoint_names(module.removeprefix("model."), config)
            return _common_order([matrices[name] for name in names])
        if module not in matrices or part == "bias":
            return read(name)
        matrix = matrices[module]
        parts = {
            "weight": matrix.quantized,
            "scaling.scales": matrix.scales,
            "scaling.zeros": matrix.zeros,
            "scaling.groups": matrix.groups,
        }
        return parts[part]()

    return read_unpacked


class _Matrix:
    """One matrix [N, K] of a checkpoint. Its quantized values and zeros come out signed."""

    def __init__(
        self,
        name: str,
        scheme: Scheme,
        shape: tuple[int, ...],
        stored: Mapping[str, Stored],
        read: Read,
    ) -> None:
        self.name, self._scheme, self._format = name, scheme, scheme.format
        self._names = _names(name, scheme, stored)
        self._stored, self._read = stored, read
        self._num_rows, self._num_columns = shape
        self._bits = 4 if scheme.format.dtype == "int4" else 8
        self._is_transposed = _NAMES[scheme.layout] is _GPTQ_NAMES  # Its tensors are [K, N].
        self._scale_rows = scheme.scale_rows or self._num_rows

    def expected(self) -> dict[str, Stored]:
        """The tensors that the checkpoint must have, and those of the optional ones that it has."""
        layout, names, rows, columns = (
            self._scheme.layout,
            self._names,
            self._num_rows,
            self._num_columns,
        )
        grid = (-(-rows // self._scale_rows), self._format.num_groups(columns))

        def words(count: int) -> int:
            return -(-count * self._bits // _WORD_BITS)

        def one_or(name: str, shape: tuple[int, int], dtype: str) -> Stored:
            """A single number is saved in any shape."""
            found = self._stored.get(name)
            is_single = found is not None and np.prod(found.shape) == np.prod(shape) == 1
            return Stored(found.shape if found and is_single else shape, dtype)

        if self._is_transposed:
            stored_shape = (columns, words(rows)) if layout == "awq" else (words(columns), rows)
            quantized, scales = Stored(stored_shape, "I32"), Stored(grid[::-1], "F32")
            zeros = Stored((grid[1], words(rows)), "I32")
        elif layout == "packed":
            quantized, scales = (
                Stored((rows, words(columns)), "I32"),
                one_or(names.scales, grid, "F32"),
            )
            zeros = Stored((words(grid[0]), grid[1]), "I32")
            if self._scheme.scale_rows is None:
                zeros = one_or(names.zeros, grid, "I8")
        else:
            dtype = "F8_E4M3" if self._format.dtype == FP8 else "I8"
            quantized, scales = Stored((rows, columns), dtype), one_or(names.scales, grid, "F32")
            zeros = one_or(names.zeros, grid, dtype)

        found = {names.quantized: quantized, names.scales: scales}
        if self._format.has_zeros or names.zeros in self._stored:
            found[names.zeros] = zeros
        if self._format.has_order or names.groups in self._stored:
            found[names.groups] = Stored((columns,), "I32")
        return found

    def quantized(self) -> np.ndarray:
        self._check_implied_tensors()
        quantized, layout = self._read(self._names.quantized), self._scheme.layout
        if layout == "awq":
            quantized = self._unpack(quantized).T
        elif self._is_transposed:
            quantized = self._unpack(quantized.T)
        elif layout == "packed":
            quantized = self._unpack(quantized)
        return quantized[: self._num_rows, : self._num_columns].astype(
            self._format.dtype, copy=False
        )

    def scales(self) -> np.ndarray:
        scales = self._read(self._names.scales).astype(np.float32)
        return self._for_each_row(scales.T if self._is_transposed else scales)

    def zeros(self) -> np.ndarray:
        zeros = self._read(self._names.zeros)
        if self._scheme.layout == "gptq":  # Version 1 took one from each field, as one subtraction.
            ones = sum(1 << shift for shift in range(0, _WORD_BITS, self._bits))
            zeros = zeros.view(np.uint32) + np.uint32(ones)
        if zeros.dtype.itemsize == 4:
            zeros = self._unpack(zeros if self._is_transposed else zeros.T).T
        return self._for_each_row(zeros)

    def groups(self) -> np.ndarray:
        groups, count = self._read(self._names.groups), self._format.num_groups(self._num_columns)
        if groups.min() < 0 or groups.max() >= count:
            raise ValueError(
                f"{self._names.groups} holds {groups.min()} to {groups.max()}, and there are "
                f"{count} groups; the file is damaged, or its config has another group_size"
            )
        return groups

    def _check_implied_tensors(self) -> None:
        """A tensor that the format has no place for must say only what the format implies."""
        names, format = self._names, self._format
        if not format.has_zeros and names.zeros in self._stored and self.zeros().any():
            raise ValueError(
                f"the config says that {self.name} is symmetric, but {names.zeros} is not centred; "
                "correct its sym, symmetric or checkpoint_format"
            )
        if not format.has_order and names.groups in self._stored:
            in_order = np.arange(self._num_columns) // (format.group_size or self._num_columns)
            if not np.array_equal(self.groups(), in_order):
                raise ValueError(
                    f"the config gives {self.name} no activation order, but {names.groups} has "
                    "one; correct its desc_act or actorder"
                )

    def _for_each_row(self, grid: np.ndarray) -> np.ndarray:
        return np.repeat(np.atleast_2d(grid), self._scale_rows, axis=0)[: self._num_rows]

    def _unpack(self, words: np.ndarray) -> np.ndarray:
        """Splits each word of the last axis into its fields, less half of their range."""
        fields = np.ascontiguousarray(words).view(np.uint8)  # Words fill from their lowest bits.
        if self._bits == 4:
            fields = np.stack([fields & 15, fields >> 4], axis=-1)
        fields = fields.reshape(*words.shape, -1)
        if self._scheme.layout == "awq":
            fields = fields[..., _AWQ_FIELDS]
        return (fields - np.uint8(1 << self._bits - 1)).view(np.int8).reshape(len(words), -1)


def _common_order(matrices: list[_Matrix]) -> np.ndarray:
    first, *others = (matrix.groups() for matrix in matrices)
    if not all(map(functools.partial(np.array_equal, first), others)):
        raise ValueError(
            f"{', '.join(matrix.name for matrix in matrices)} run as one matrix, but have "
            "different activation orders; use a checkpoint without activation order"
        )
    return first
