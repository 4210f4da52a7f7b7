"""How a quantized matrix is held: `weight = (quantized - zeros) * scales`."""

import dataclasses

from lcattn.checks import whole_number
from lcattn.fp8 import FP8

QUANTIZED_TYPES = (FP8, "int8", "int4")


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    """Each row has a scale, and perhaps a zero, for each group of its columns."""

    dtype: str
    group_size: int | None = None  # None makes the whole row one group
    has_zeros: bool = False
    has_order: bool = False  # whether a table says which group each column is in

    def __post_init__(self) -> None:
        if self.dtype not in QUANTIZED_TYPES:
            raise ValueError(
                f"weights of {self.dtype!r} must be one of {', '.join(QUANTIZED_TYPES)}"
            )
        if self.group_size is not None:
            whole_number("group_size", self.group_size, 1)

    def __str__(self) -> str:
        name = "fp8" if self.dtype == FP8 else self.dtype
        groups = "by channel" if self.group_size is None else f"in groups of {self.group_size}"
        extras = ", asymmetric" * self.has_zeros + ", with activation order" * self.has_order
        return f"{name} {groups}{extras}"

    def num_groups(self, num_columns: int) -> int:
        return -(-num_columns // (self.group_size or num_columns))


type WeightFormats = tuple[tuple[str, WeightFormat], ...]
"""The quantized modules, each by its path in the decoder, as in `layers.0.mlp.up_proj`."""
